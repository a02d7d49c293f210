"""`model=timm` and `model=transformers`. Both libraries take seconds to import, so only their models do."""

import re
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator
from torch import nn

from calib_lightning.base import UserError, instantiate, names_code, one_line, suggest
from calib_lightning.models.architecture import Pretrainable, WithArguments
from calib_lightning.models.network import InputSpec

if TYPE_CHECKING:
    from timm.models import PretrainedCfg

    from calib_lightning.models.hugging_face import Description

_TIMM_LOADS_FROM = {"checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay", "cache_dir"}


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


class Timm(Pretrainable, WithArguments):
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

    def class_names(self) -> list[str]:
        names = self._config().label_names if _described(self.name) else None
        return list(map(str, names.values() if isinstance(names, dict) else names or []))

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


def _absolute_if_a_folder(name: str) -> str:
    return str(folder.absolute()) if ((folder := Path(name).expanduser()) / "config.json").is_file() else name


class Transformers(Pretrainable, WithArguments):
    kind: Literal["transformers"]
    name: Annotated[str, AfterValidator(_absolute_if_a_folder)]
    pretrained: bool
    described: dict[str, Any] | None = None  # For a bundle, which must not need the repository again.

    @property
    def label(self) -> str:
        return Path(self.name).name

    def _description(self) -> "Description":
        from calib_lightning.models.hugging_face import Description, describe

        return Description(**self.described) if self.described else describe(self.name)

    def class_names(self) -> list[str]:
        return self._description().labels

    def input_spec(self) -> InputSpec:
        own = {key: value for key, value in self._description().preprocessing.items() if key != "is_bgr"}
        return replace(InputSpec(**own), size=self.image_size or own["size"])

    def without_weights(self) -> Self:
        described = vars(replace(self._description(), labels=[]))
        changes = {"name": self.label, "pretrained": False, "described": described}
        return super().without_weights().model_copy(update=changes)

    def construct_backbone(self, classes: int, channels: int) -> nn.Module:
        from calib_lightning.models.hugging_face import classifier

        own, changes = self._description(), self.model_extra or {}
        for key in changes.keys() - own.config.keys():
            raise UserError(f"model.{key} is not in the config of {self.name}{suggest(key, own.config)}")
        weights, size = self.name if self.pretrained and not self.weights else None, self.input_spec().size or 0
        return classifier(own.config | changes, classes, weights, size, own.preprocessing["is_bgr"])
