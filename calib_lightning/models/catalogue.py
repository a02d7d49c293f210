"""The values of `model=`: each one's settings, and how they become a network."""

import re
from collections.abc import Sequence
from dataclasses import fields
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import torch
from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt
from torch import nn

from calib_lightning.base.errors import UserError, one_line
from calib_lightning.base.settings import Settings, Share, UserPath
from calib_lightning.base.targets import TARGET, call, instantiate, names_code
from calib_lightning.models.cnn import mnist_cnn, small_cnn
from calib_lightning.models.network import InputSpec, Network
from calib_lightning.models.preresnet import preresnet
from calib_lightning.models.vgg import vgg16
from calib_lightning.models.weights import load_weights

if TYPE_CHECKING:  # timm takes seconds to import, so only the models that need it do.
    from timm.models import PretrainedCfg

_Side = Annotated[int, Field(ge=8)]
_TIMM_LOADS_FROM = {"checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay", "cache_dir"}


class _Architecture(Settings):
    kind: str
    image_size: _Side | None

    @property
    def label(self) -> str:
        return self.kind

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
        if not isinstance(self, Custom):
            backbone.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        network = Network(backbone, mean, std, input_spec.size, input_spec.interpolation)
        network.classes = classes
        model = self.without_weights().model_dump(mode="json", by_alias=True)
        network.recipe = {"model": model, "outputs": classes, "channels": len(mean)}
        return network

    def without_weights(self) -> Self:
        """The same architecture, which reads no file and downloads nothing."""
        return self


class SmallCnn(_Architecture):
    kind: Literal["cnn"]
    widths: Annotated[list[PositiveInt], Field(min_length=1)]

    def backbone(self, classes: int, channels: int) -> nn.Module:
        return small_cnn(classes, channels, self.widths)


class MnistCnn(_Architecture):
    kind: Literal["mnist_cnn"]
    image_size: _Side
    dropout: Share

    def backbone(self, classes: int, channels: int) -> nn.Module:
        return mnist_cnn(classes, channels, self.image_size, self.dropout)


class Vgg16(_Architecture):
    kind: Literal["vgg16", "vgg16bn"]
    dropout: Share

    def backbone(self, classes: int, channels: int) -> nn.Module:
        return vgg16(classes, channels, self.kind == "vgg16bn", self.dropout)


class PreResNet(_Architecture):
    kind: Literal["preresnet"]
    depth: int

    @property
    def label(self) -> str:
        return f"preresnet{self.depth}"

    def backbone(self, classes: int, channels: int) -> nn.Module:
        return preresnet(classes, channels, self.depth)


class Vit(_Architecture):
    kind: Literal["vit"]
    image_size: Annotated[int, Field(ge=16, multiple_of=16)]
    weights: str
    pretrained: bool

    def input_spec(self) -> InputSpec:
        return InputSpec(self.image_size, crop=0.9, mean=(0.5,) * 3, std=(0.5,) * 3)

    def backbone(self, classes: int, channels: int) -> nn.Module:
        from calib_lightning.models.vit import vit

        return vit(classes, self.image_size, self.weights if self.pretrained else None)

    def without_weights(self) -> Self:
        return self.model_copy(update={"pretrained": False, "weights": ""})


class _WithArguments(_Architecture):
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


def _timm_name(name: str) -> str:
    """timm knows its own repositories on the Hub without asking there."""
    import timm

    own = re.sub(r"^(hf[-_]hub:)?timm/", "", name)
    return own if ":" not in name or (timm.is_model(own) and "@" not in own) else name


@cache
def _described(name: str) -> tuple[dict[str, Any], str, dict[str, Any]] | None:
    """The preprocessing, the architecture and its arguments, for `hf-hub:` or `local-dir:` and a repository."""
    from timm.models import _hub

    source, _, place = _timm_name(name).partition(":")
    read = {"hf-hub": _hub.load_model_config_from_hf, "local-dir": _hub.load_model_config_from_path}
    try:
        return read[source.replace("_", "-")](place) if place else None  # type: ignore[operator]
    except Exception as error:  # The Hub client's network errors share no base class.
        raise UserError(f"model.name={name}: timm could not read its config.json: {one_line(error)}") from error


class Timm(_WithArguments):
    kind: Literal["timm"]
    name: str
    pretrained: bool
    resize_by: str | None = None  # For a bundle: the interpolation of a model that was described on the Hub.

    @property
    def label(self) -> str:
        return self.name

    def _config(self) -> "PretrainedCfg":
        import timm

        if described := _described(self.name):
            known = {field.name for field in fields(timm.models.PretrainedCfg)}
            return timm.models.PretrainedCfg(**{key: value for key, value in described[0].items() if key in known})
        try:
            config = timm.models.get_pretrained_cfg(_timm_name(self.name))
        except RuntimeError as error:
            raise UserError(f"model.name={self.name}: {one_line(error)}") from error
        if config is None:
            raise UserError(f"model.name={self.name}: timm has no such model; timm.list_models() names them")
        return config

    def input_spec(self) -> InputSpec:
        config = self._config()
        size = self.image_size or config.input_size[-1]
        squash = config.crop_mode == "squash"
        return InputSpec(size, config.crop_pct, self.resize_by or config.interpolation, squash, config.mean, config.std)

    def without_weights(self) -> Self:
        kept = {key: value for key, value in super().without_weights() if key not in _TIMM_LOADS_FROM}
        if described := _described(self.name):  # A bundle must not need that description again.
            _, architecture, arguments = described
            spec = self.input_spec()
            kept = arguments | kept | {"name": architecture, "image_size": spec.size, "resize_by": spec.interpolation}
        return self.model_validate(kept | {"pretrained": False})

    def construct_backbone(self, classes: int, channels: int) -> nn.Module:
        import timm

        arguments = instantiate(self.model_extra) if names_code(self.model_extra) else dict(self.model_extra or {})
        arguments.setdefault("num_classes", classes)
        if self.image_size and self._config().fixed_input_size:
            arguments["img_size"] = self.image_size
        try:
            pretrained = self.pretrained and not self.weights
            return timm.create_model(_timm_name(self.name), pretrained, **arguments)
        except Exception as error:  # Bad arguments, or any of the Hub client's network errors.
            raise UserError(f"timm could not make {self.name}: {one_line(error)}") from error


class Custom(_WithArguments):
    kind: Literal["custom"]
    target: str = Field(alias=TARGET)
    mean: Annotated[list[float], Field(min_length=1)] | None
    std: Annotated[list[PositiveFloat], Field(min_length=1)] | None
    crop: Annotated[float, Field(gt=0, le=1)] = 1
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"

    @property
    def label(self) -> str:
        return self.target.rpartition(".")[2]

    def input_spec(self) -> InputSpec:
        if len(self.mean or ()) != len(self.std or ()):
            raise UserError("give model.mean and model.std together, each with one value for each channel")
        return InputSpec(self.image_size, self.crop, self.interpolation, mean=self.mean, std=self.std)

    def construct_backbone(self, classes: int, channels: int) -> nn.Module:
        config = {TARGET: self.target, **(self.model_extra or {})}
        model = call(config, "model", num_classes=classes, in_chans=channels, in_channels=channels)
        if not isinstance(model, nn.Module):
            raise UserError(f"model._target_={self.target} returned a {type(model).__name__}, not an nn.Module")
        return model


ModelSettings = Annotated[SmallCnn | MnistCnn | Vgg16 | PreResNet | Vit | Timm | Custom, Field(discriminator="kind")]
