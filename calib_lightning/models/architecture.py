"""What every value of `model=` has: an input, a backbone, and a choice of what is trained."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import ConfigDict, Field, PositiveInt
from torch import nn

from calib_lightning.base import Settings, UserPath
from calib_lightning.models.network import InputSpec, Network
from calib_lightning.models.weights import load_weights

Side = Annotated[int, Field(ge=8)]
Finetune = Literal["all", "head", "lora"]


class Finetuning(Settings):
    finetune: Finetune = "all"
    lora_rank: PositiveInt = 8


class Architecture(Settings):
    kind: str
    image_size: Side | None

    @property
    def label(self) -> str:
        return self.kind

    @property
    def finetuning(self) -> Finetuning:
        return Finetuning()

    def class_names(self) -> list[str]:
        """Those of its outputs, if it comes with any."""
        return []

    def input_spec(self) -> InputSpec:
        return InputSpec(self.image_size)

    def backbone(self, classes: int, channels: int) -> nn.Module:
        raise NotImplementedError

    def network(self, classes: int, mean: Sequence[float], std: Sequence[float]) -> Network:
        """`mean` and `std` are the training images', for an architecture that has none of its own."""
        input_spec = self.input_spec()
        mean, std = input_spec.mean or mean, input_spec.std or std
        backbone = self.backbone(classes, len(mean))
        # Convolutions are faster in this layout, but a stranger's forward pass may rely on the usual one.
        if self.kind not in ("custom", "python", "transformers"):
            backbone.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        network = Network(backbone, mean, std, input_spec.size, input_spec.interpolation)
        network.classes = classes
        network.recipe = {"model": self.without_weights().blueprint(), "outputs": classes, "channels": len(mean)}
        return network

    def blueprint(self) -> dict[str, Any]:
        """Its settings, but for those that say what is trained."""
        return self.model_dump(mode="json", by_alias=True, exclude=set(self.finetuning.model_fields_set))

    def without_weights(self) -> Self:
        """The same architecture, which reads no file and downloads nothing."""
        return self


class Pretrainable(Architecture, Finetuning):
    """One that may come with weights, of which only some need be trained."""

    @property
    def finetuning(self) -> Finetuning:
        return Finetuning(finetune=self.finetune, lora_rank=self.lora_rank)


class WithArguments(Architecture):
    """Any further `+model.x=` goes to the constructor."""

    model_config = ConfigDict(extra="allow")

    weights: UserPath | None = None
    weights_prefix: str | None = None

    def construct_backbone(self, classes: int, channels: int) -> nn.Module:
        raise NotImplementedError

    def backbone(self, classes: int, channels: int) -> nn.Module:
        model = self.construct_backbone(classes, channels)
        if self.weights:
            load_weights(
                model, self.weights, self.weights_prefix, lambda other: self.construct_backbone(other, channels)
            )
        return model

    def without_weights(self) -> Self:
        return self.model_copy(update={"weights": None, "weights_prefix": None})
