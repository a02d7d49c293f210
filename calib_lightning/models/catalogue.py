"""The values of `model=`: each one's settings, and how they become a network."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import nn

from calib_lightning.base import TARGET, Share, UserError, bind_target, call_target, check_settings, copy_model, digest
from calib_lightning.models.architecture import (
    Architecture,
    ArchitectureWithArguments,
    Finetune,
    Finetuning,
    ImageSide,
    Pretrainable,
)
from calib_lightning.models.convnets import fast_cnn, mnist_cnn, preresnet, small_cnn, vgg16
from calib_lightning.models.libraries import Timm, Transformers
from calib_lightning.models.network import InputSpec, stored_tensors

if TYPE_CHECKING:
    from calib_lightning.models.hugging_face import RepositoryDescription


_GOOGLES_VIT = "google/vit-base-patch16-224"


class SmallCnn(Architecture):
    """A small CNN with two convolutions for each of its `widths`. `fast_cnn` whitens its input first."""

    kind: Literal["cnn", "fast_cnn"]
    widths: Annotated[list[PositiveInt], Field(min_length=1)]

    def backbone(self, classes: int, channels: int) -> nn.Module:
        build = small_cnn if self.kind == "cnn" else fast_cnn
        return build(classes, channels, self.widths)


class MnistCnn(Architecture):
    """The MNIST network of Pautsch et al. 2023."""

    kind: Literal["mnist_cnn"]
    image_size: ImageSide
    dropout: Share

    def backbone(self, classes: int, channels: int) -> nn.Module:
        return mnist_cnn(classes, channels, self.image_size, self.dropout)


class Vgg16(Architecture):
    """VGG-16, without or with BatchNorm."""

    kind: Literal["vgg16", "vgg16bn"]
    dropout: Share

    def backbone(self, classes: int, channels: int) -> nn.Module:
        return vgg16(classes, channels, self.kind == "vgg16bn", self.dropout)


class PreResNet(Architecture):
    """A pre-activation ResNet."""

    kind: Literal["preresnet"]
    depth: int

    @property
    def label(self) -> str:
        return f"preresnet{self.depth}"

    def backbone(self, classes: int, channels: int) -> nn.Module:
        return preresnet(classes, channels, self.depth)


class Vit(Pretrainable):
    """ViT-B/16. Its `weights` are a repository on the Hugging Face Hub, or a folder."""

    kind: Literal["vit"]
    image_size: Annotated[int, Field(ge=16, multiple_of=16)]
    weights: str
    pretrained: bool

    def _description(self) -> "RepositoryDescription | None":
        """Return what the weights' repository says of itself, or None if the default preprocessing applies.

        It applies to random weights, to Google's weights, and to a folder that holds weights alone.
        """
        folder = Path(self.weights).expanduser()
        has_weights_alone = folder.is_dir() and not (folder / "preprocessor_config.json").is_file()
        if not self.pretrained or self.weights == _GOOGLES_VIT or has_weights_alone:
            return None
        from calib_lightning.models.hugging_face import describe_repository

        return describe_repository(str(folder) if folder.is_dir() else self.weights)

    def class_names(self) -> list[str]:
        description = self._description()
        return description.labels if description else []

    def input_spec(self) -> InputSpec:
        description = self._description()
        if description is None:
            return InputSpec(self.image_size, crop=0.9, mean=(0.5,) * 3, std=(0.5,) * 3)
        preprocessing = {key: description.preprocessing[key] for key in ("crop", "squash", "mean", "std")}
        return InputSpec(self.image_size, **preprocessing)

    def backbone(self, classes: int, channels: int) -> nn.Module:
        from calib_lightning.models.vision_transformer import vit

        return vit(classes, self.image_size, self.weights if self.pretrained else None)

    def without_weights(self) -> Self:
        return self.model_copy(update={"pretrained": False, "weights": ""})


class CustomArchitecture(ArchitectureWithArguments):
    """A user's model, which the function or class `_target_` builds."""

    kind: Literal["custom"]
    target: str = Field(alias=TARGET)
    mean: Annotated[list[float], Field(min_length=1)] | None
    std: Annotated[list[PositiveFloat], Field(min_length=1)] | None
    crop: Annotated[float, Field(gt=0, le=1)] = 1
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"

    @property
    def label(self) -> str:
        return self.target.rpartition(".")[2]

    @model_validator(mode="before")
    @classmethod
    def _without_unset_finetuning(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Drop `finetune` and `lora_rank` where they are null, so that they do not reach the constructor."""
        return {key: value for key, value in values.items() if value is not None or key not in Finetuning.model_fields}

    @property
    def finetuning(self) -> Finetuning:
        """What is trained. If the constructor has a parameter `finetune` or `lora_rank`, it gets that setting."""
        requested = {key: value for key, value in (self.model_extra or {}).items() if key in Finetuning.model_fields}
        if requested.get("finetune") not in get_args(Finetune):
            return Finetuning()
        parameters = inspect.signature(bind_target({TARGET: self.target}, "model").func).parameters
        if "finetune" in parameters:
            return Finetuning()
        return check_settings(Finetuning, {key: value for key, value in requested.items() if key not in parameters})

    def input_spec(self) -> InputSpec:
        if len(self.mean or ()) != len(self.std or ()):
            raise UserError("give model.mean and model.std together, each with one value for each channel")
        return InputSpec(self.image_size, self.crop, self.interpolation, mean=self.mean, std=self.std)

    def construct_backbone(self, classes: int, channels: int) -> nn.Module:
        finetuning_keys = self.finetuning.model_fields_set
        arguments = {key: value for key, value in (self.model_extra or {}).items() if key not in finetuning_keys}
        config = {TARGET: self.target} | arguments
        if self.target.startswith("torchvision.models."):  # Their signatures hide num_classes in **kwargs.
            config.setdefault("num_classes", classes)
        model = call_target(config, "model", num_classes=classes, in_chans=channels, in_channels=channels)
        if not isinstance(model, nn.Module):
            raise UserError(f"model._target_={self.target} returned a {type(model).__name__}, not an nn.Module")
        return model


class GivenModule(Pretrainable):
    """A model given as a Python object. Only its weights are stored, so whoever opens them brings an instance."""

    kind: Literal["python"]
    name: str  # The name of the module's class.
    layers: str  # A digest of its tensors' names and shapes.
    pretrained: bool
    module: Any = Field(default=None, exclude=True, repr=False)

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        """Return the settings that describe `module`."""
        shapes = {name: list(tensor.shape) for name, tensor in stored_tensors(module).items()}
        # A normalisation layer starts with one scale for all its channels, and only training makes them differ.
        scales = (tensor for name, tensor in module.named_parameters() if name.endswith("weight") and tensor.ndim == 1)
        return cls(
            kind="python",
            name=type(module).__name__,
            layers=digest(shapes),
            pretrained=any(scale.min() < scale.max() for scale in scales),
            image_size=None,
            module=module,
        )

    @property
    def label(self) -> str:
        return self.name

    def with_instance(self, modules: Sequence[nn.Module]) -> Self:
        """Return these settings with the one of the `modules` that has the stored layers."""
        candidates = [self.of(module) for module in modules]
        matches = [candidate for candidate in candidates if candidate.layers == self.layers]
        if modules and not matches:
            raise UserError(f"model= has other layers than the {self.name} that was saved")
        matches.sort(key=lambda match: match.name != self.name)  # One of the saved class comes first.
        return self.model_copy(update={"module": matches[0].module}) if matches else self

    def backbone(self, classes: int, channels: int) -> nn.Module:
        if self.module is None:
            raise UserError(
                f"this model was given in Python, and only its weights are stored: pass model={self.name}(...) "
                "to load() or study()"
            )
        return copy_model(self.module).float().cpu()


ModelSettings = Annotated[
    SmallCnn | MnistCnn | Vgg16 | PreResNet | Vit | Timm | Transformers | CustomArchitecture | GivenModule,
    Field(discriminator="kind"),
]
