"""The overrides that the user has just typed: checking them, and laying them over a stored run's settings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from calib_lightning.base.errors import UserError
from calib_lightning.base.validation import S, checked
from calib_lightning.tasks.config import plain
from calib_lightning.tasks.invocation import overridden

HARDWARE = {"accelerator", "devices", "num_nodes"}


def own_settings(kind: type[S], config: DictConfig) -> S:
    """For a task that trains nothing. A setting that it does not read is refused, not ignored."""
    for key in overridden():
        group, _, name = key.partition(".")
        field = kind.model_fields.get(group)
        known = field is not None and (not name or name in getattr(field.annotation, "model_fields", [name]))
        if not known and group not in ("task", "experiment"):
            raise UserError(f"task={config.task} does not read {key}")
    values = plain(OmegaConf.masked_copy(config, list(kind.model_fields)))
    for name, field in kind.model_fields.items():
        if values[name] is None and field.annotation is Path:
            raise UserError(f"task={config.task} needs {name}=")
    return checked(kind, values)


def with_stored(values: dict[str, Any], stored: dict[str, Any], groups: Sequence[str]) -> dict[str, Any]:
    """The command's `values`, with these `groups` taken from `stored` wherever the command line does not set them."""
    merged = values | {group: stored[group] for group in groups if group in stored}
    # A run goes on wherever it is now, not on the hardware where it began.
    merged["trainer"] = merged["trainer"] | {key: values["trainer"][key] for key in HARDWARE}
    if "report" in stored and "report.images" not in overridden():  # Private images stay out until they are asked for.
        merged["report"] = merged["report"] | {"images": stored["report"].get("images", True)}
    for group, *keys in (key.split(".") for key in overridden()):
        if group in groups:
            merged[group] = _with_typed(merged[group], values[group], keys)
    return merged


def _with_typed(stored: Any, typed: Any, keys: list[str]) -> Any:
    """`stored`, with what `typed` has at the end of the path `keys`."""
    if not keys or not isinstance(stored, dict) or not isinstance(typed, dict) or keys[0] not in typed:
        return typed
    return stored | {keys[0]: _with_typed(stored.get(keys[0]), typed[keys[0]], keys[1:])}
