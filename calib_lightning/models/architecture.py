"""What every value of `model=` has: an input, a backbone, and a choice of what is trained."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import ConfigDict, Field, PositiveInt
from torch import nn

from calib_lightning.base import Settings, UserPath
from calib_lightning.models.network import InputSpec, Network
from calib_lightning.models.weights import load_weights

ImageSide = Annotated[int, Field(ge=8)]
Finetune = Literal["all", "head", "lora"]


class Finetuning(Settings):
    """What is trained: all the weights, a linear head on frozen features, or LoRA updates of rank `lora_rank`."""

    finetune: Finetune = "all"
    lora_rank: PositiveInt = 8


class Architecture(Settings):
    """The settings of one value of `model=`, and the way to build its network."""

    kind: str
    image_size: ImageSide | None

    @property
    def label(self) -> str:
        """The name that users see for this model."""
        return self.kind

    @property
    def finetuning(self) -> Finetuning:
        """What is trained. By default, all the weights."""
        return Finetuning()

    def class_names(self) -> list[str]:
        """Return the names of the model's outputs, if it comes with any."""
        return []

    def input_spec(self) -> InputSpec:
        """Return the size, crop and normalisation that the model's input needs."""
        return InputSpec(self.image_size)

    def backbone(self, classes: int, channels: int) -> nn.Module:
        """Build the module from normalised pixels to logits, with any weights that these settings name."""
        raise NotImplementedError

    def network(self, classes: int, mean: Sequence[float], std: Sequence[float]) -> Network:
        """Build the network from raw pixels to logits.

        `mean` and `std` are the training images'. They serve an architecture that has no normalisation of its own.
        """
        input_spec = self.input_spec()
        mean = input_spec.mean or mean
        std = input_spec.std or std
        backbone = self.backbone(classes, len(mean))
        # Convolutions are faster in this layout, but a third party's forward pass may rely on the usual one.
        if self.kind not in ("custom", "python", "transformers"):
            backbone.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        network = Network(backbone, mean, std, input_spec.size, input_spec.interpolation)
        network.classes = classes
        network.recipe = {"model": self.without_weights().blueprint(), "outputs": classes, "channels": len(mean)}
        return network

    def blueprint(self) -> dict[str, Any]:
        """Return these settings as JSON values, without those that say what is trained."""
        return self.model_dump(mode="json", by_alias=True, exclude=set(self.finetuning.model_fields_set))

    def without_weights(self) -> Self:
        """Return settings for the same architecture that read no file and download nothing."""
        return self


class Pretrainable(Architecture, Finetuning):
    """An architecture that may come with weights, of which only some need be trained."""

    @property
    def finetuning(self) -> Finetuning:
        return Finetuning(finetune=self.finetune, lora_rank=self.lora_rank)


class ArchitectureWithArguments(Architecture):
    """An architecture whose constructor gets any further `+model.x=`, and whose weights may come from a file."""

    model_config = ConfigDict(extra="allow")

    weights: UserPath | None = None
    weights_prefix: str | None = None

    def construct_backbone(self, classes: int, channels: int) -> nn.Module:
        """Build the backbone, without loading the file `weights`."""
        raise NotImplementedError

    def backbone(self, classes: int, channels: int) -> nn.Module:
        model = self.construct_backbone(classes, channels)
        if self.weights:
            load_weights(
                model,
                self.weights,
                self.weights_prefix,
                for_classes=lambda saved_classes: self.construct_backbone(saved_classes, channels),
            )
        return model

    def without_weights(self) -> Self:
        return self.model_copy(update={"weights": None, "weights_prefix": None})
