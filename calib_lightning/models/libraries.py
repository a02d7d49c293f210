"""`model=timm` and `model=transformers`. Both libraries take seconds to import, so only their models import them."""

import re
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator
from torch import nn

from calib_lightning.base import UserError, did_you_mean, error_in_one_line, instantiate, names_code
from calib_lightning.models.architecture import ArchitectureWithArguments, Pretrainable
from calib_lightning.models.network import InputSpec

if TYPE_CHECKING:
    from timm.models import PretrainedCfg

    from calib_lightning.models.hugging_face import RepositoryDescription

# The arguments by which timm reads a file or downloads one.
_TIMM_LOADS_FROM = {"checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay", "cache_dir"}


class Timm(Pretrainable, ArchitectureWithArguments):
    """A model of timm, by its name there, or from `hf-hub:` or `local-dir:`."""

    kind: Literal["timm"]
    name: str
    pretrained: bool
    resize_by: str | None = None  # For a bundle: the interpolation of a model that was described on the Hub.

    @property
    def label(self) -> str:
        return self.name

    def _config(self) -> "PretrainedCfg":
        """Return timm's record of the model's input and weights."""
        import timm

        if repository := _read_timm_repository(self.name):
            stated, _, _ = repository
            field_names = {field.name for field in fields(timm.models.PretrainedCfg)}
            return timm.models.PretrainedCfg(**{key: value for key, value in stated.items() if key in field_names})
        try:
            config = timm.models.get_pretrained_cfg(_timm_name(self.name))
        except RuntimeError as error:
            raise UserError(f"model.name={self.name}: {error_in_one_line(error)}") from error
        if config is None:
            raise UserError(f"model.name={self.name}: timm has no such model; timm.list_models() names them")
        return config

    def class_names(self) -> list[str]:
        names = self._config().label_names if _read_timm_repository(self.name) else None
        if isinstance(names, dict):
            names = list(names.values())
        return [str(name) for name in names or []]

    def input_spec(self) -> InputSpec:
        config = self._config()
        size = self.image_size or config.input_size[-1]
        squash = config.crop_mode == "squash"
        return InputSpec(size, config.crop_pct, self.resize_by or config.interpolation, squash, config.mean, config.std)

    def without_weights(self) -> Self:
        settings = {key: value for key, value in super().without_weights() if key not in _TIMM_LOADS_FROM}
        if repository := _read_timm_repository(self.name):  # A bundle must not need the repository again.
            _, architecture, arguments = repository
            spec = self.input_spec()
            resolved = {"name": architecture, "image_size": spec.size, "resize_by": spec.interpolation}
            settings = arguments | settings | resolved
        return self.model_validate(settings | {"pretrained": False})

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
            raise UserError(f"timm could not make {self.name}: {error_in_one_line(error)}") from error


def _absolute_if_a_folder(name: str) -> str:
    """Return the absolute path if `name` is a model's folder, and otherwise `name` as it is."""
    folder = Path(name).expanduser()
    return str(folder.absolute()) if (folder / "config.json").is_file() else name


class Transformers(Pretrainable, ArchitectureWithArguments):
    """A model of transformers, from a repository on the Hub or a folder."""

    kind: Literal["transformers"]
    name: Annotated[str, AfterValidator(_absolute_if_a_folder)]
    pretrained: bool
    described: dict[str, Any] | None = None  # For a bundle, which must not need the repository again.

    @property
    def label(self) -> str:
        return Path(self.name).name

    def _description(self) -> "RepositoryDescription":
        from calib_lightning.models.hugging_face import RepositoryDescription, describe_repository

        return RepositoryDescription(**self.described) if self.described else describe_repository(self.name)

    def class_names(self) -> list[str]:
        return self._description().labels

    def input_spec(self) -> InputSpec:
        preprocessing = {key: value for key, value in self._description().preprocessing.items() if key != "is_bgr"}
        return replace(InputSpec(**preprocessing), size=self.image_size or preprocessing["size"])

    def without_weights(self) -> Self:
        described = vars(replace(self._description(), labels=[]))
        changes = {"name": self.label, "pretrained": False, "described": described}
        return super().without_weights().model_copy(update=changes)

    def construct_backbone(self, classes: int, channels: int) -> nn.Module:
        from calib_lightning.models.hugging_face import build_transformers_classifier

        description = self._description()
        changes = self.model_extra or {}
        for key in changes:
            if key not in description.config:
                raise UserError(
                    f"model.{key} is not in the config of {self.name}{did_you_mean(key, description.config)}"
                )
        weights = self.name if self.pretrained and not self.weights else None
        size = self.input_spec().size or 0
        return build_transformers_classifier(
            description.config | changes, classes, weights, size, description.preprocessing["is_bgr"]
        )


def _timm_name(name: str) -> str:
    """Return `name` without the prefix of timm's own repositories on the Hub, which timm knows without asking there."""
    import timm

    bare_name = re.sub(r"^(hf[-_]hub:)?timm/", "", name)
    is_built_in = ":" not in name or (timm.is_model(bare_name) and "@" not in bare_name)
    return bare_name if is_built_in else name


@cache
def _read_timm_repository(name: str) -> tuple[dict[str, Any], str, dict[str, Any]] | None:
    """Return the preprocessing, the architecture and its arguments, from the config.json of a repository.

    That is for a name that starts with `hf-hub:` or `local-dir:`. A built-in name gives None.
    """
    from timm.models import _hub

    source, _, location = _timm_name(name).partition(":")
    if not location:
        return None
    readers = {"hf-hub": _hub.load_model_config_from_hf, "local-dir": _hub.load_model_config_from_path}
    try:
        return readers[source.replace("_", "-")](location)  # type: ignore[operator]
    except Exception as error:  # The Hub client's network errors share no base class.
        raise UserError(
            f"model.name={name}: timm could not read its config.json: {error_in_one_line(error)}"
        ) from error
