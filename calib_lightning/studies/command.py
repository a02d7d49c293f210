"""One command: its resolved settings, and which of them the user typed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from calib_lightning.base import SettingsT, UserError, check_settings

TRAINER_HARDWARE_KEYS = {"accelerator", "devices", "num_nodes"}  # The keys of `trainer.*` that say where a job runs.
_MISSING = "???"  # How `conf/` marks a setting that has no default.


@dataclass(frozen=True)
class Command:
    """What the command line or `study` asks for. A worker gets it whole, and so never composes it again."""

    values: dict[str, Any]  # Every setting, with interpolations resolved.
    overrides: Sequence[str] = ()  # Each as `key=value`.
    words: Sequence[str] = ()  # All that was typed after `calib`, Hydra's own flags too.
    in_sweep: bool = False
    owns_process: bool = False  # False within a program of the user's, whose process is not ours to tune.

    @property
    def task(self) -> str:
        return self.values["task"]

    @property
    def typed(self) -> list[str]:
        """The keys that the user typed, such as `data.root`."""
        return [override.partition("=")[0].lstrip("+") for override in self.overrides]

    def with_values(self, **values: Any) -> Self:
        """Return a copy with these top-level settings replaced."""
        return replace(self, values=self.values | values)

    def complete_values(self) -> dict[str, Any]:
        """Return a copy of the values. Refuse them if a required one is missing."""
        if missing := sorted(key for key, value in flatten_settings(self.values).items() if _is_missing(value)):
            raise UserError(f"{missing[0]}= is required")
        return dict(self.values)

    def own_settings(self, kind: type[SettingsT], only_if_typed: Collection[str] = ()) -> SettingsT:
        """Return the settings of a task that trains nothing. One that it does not read is refused, not ignored.

        The keys `only_if_typed` otherwise have the defaults of `kind`, and not those of `conf/`.
        """
        for key in self.typed:
            group, _, name = key.partition(".")
            field = kind.model_fields.get(group)
            is_read = field is not None and (not name or name in getattr(field.annotation, "model_fields", [name]))
            if not is_read and group not in ("task", "experiment"):
                raise UserError(f"task={self.task} does not read {key}")

        left_out = set(only_if_typed).difference(self.typed)
        values = {}
        for group, field in kind.model_fields.items():
            values[group] = self.values[group]
            if values[group] is None and field.annotation is Path:
                raise UserError(f"task={self.task} needs {group}=")
            names = getattr(field.annotation, "model_fields", None)
            if names and isinstance(values[group], dict):
                read_names = (name for name in values[group] if name in names and f"{group}.{name}" not in left_out)
                values[group] = {name: values[group][name] for name in read_names}
        return check_settings(kind, replace(self, values=values).complete_values())

    def laid_over(self, stored: dict[str, Any], groups: Sequence[str]) -> dict[str, Any]:
        """Return the values, with these `groups` taken from a run's `stored` settings wherever they are not typed."""
        merged = self.values | {group: stored[group] for group in groups if group in stored}
        # A run goes on wherever it is now, not on the hardware where it began.
        merged["trainer"] = merged["trainer"] | {key: self.values["trainer"][key] for key in TRAINER_HARDWARE_KEYS}
        if "report" in stored and "report.images" not in self.typed:  # Private images stay out until asked for.
            merged["report"] = merged["report"] | {"images": stored["report"].get("images", True)}
        for key in self.typed:
            group, *path = key.split(".")
            if group in groups:
                merged[group] = _with_typed(merged[group], self.values[group], path)
        return merged


@dataclass(frozen=True)
class Outcome:
    """What a task that works on one run folder returns."""

    folder: Path
    validation_nll: float | None = None  # Of the run's own predictor. A Hydra sweeper minimises it.


def flatten_settings(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten_settings(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _is_missing(value: object) -> bool:
    return isinstance(value, str) and value == _MISSING


def _with_typed(stored: Any, typed: Any, keys: list[str]) -> Any:
    """Return `stored`, with what `typed` has at the end of the path `keys`."""
    if not keys or not isinstance(stored, dict) or not isinstance(typed, dict) or keys[0] not in typed:
        return typed
    return stored | {keys[0]: _with_typed(stored.get(keys[0]), typed[keys[0]], keys[1:])}
