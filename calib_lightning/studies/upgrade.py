"""A command whose run was begun under earlier defaults goes on with that run, and so with those defaults."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from calib_lightning.base import UserError, checked
from calib_lightning.runs import IMAGES_KEY, RunFolder
from calib_lightning.studies.settings import Request, RunSettings

# Each setting's default in release 0.1, and today's.
_CHANGED: dict[str, tuple[object, object]] = {
    "data.flip": (True, False),
    "data.resize": ("crop", "squash"),
    "data.holdout": (0.05, "auto"),
    "data.pixel_range": ("whole", "auto"),
    "data.layout": ("plain", "auto"),
    "data.group_column": (False, None),
    "data.duplicates": ("keep", "group"),
    "method.batchnorm_augment": (False, None),
    "method.correct_evidence_weight": (0, 1),
}
_RATES = {"sgd": 0.05, "adam": 1e-3}  # In release 0.1, for every model.


def earlier_readings(request: Request, folders: list[Path]) -> Iterator[tuple[RunFolder, Request]]:
    """Yields each of the folders whose run has the settings that the command had then, with that request."""
    for run in map(RunFolder, folders):
        with suppress(UserError):  # It holds no run of ours.
            if not run.has_earlier_defaults():
                continue
            stored = checked(RunSettings, {key: each for key, each in run.read_study().items() if key != IMAGES_KEY})
            if (earlier := _with_defaults_of(stored, request)).training_settings() == stored.training_settings():
                yield run, earlier


def kept_defaults(today: Request, earlier: Request) -> list[str]:
    """Returns the settings, as they would be typed, by which the `earlier` request does something else."""
    idle = {"data.pixel_range", "data.layout"}  # They differ for few sets.
    if not today.training.augments_strongly:
        idle.add("method.batchnorm_augment")  # Both mean plain images.
    changed = (key for key in _changed(today) if key not in idle and _value(earlier, key) != _value(today, key))
    return [f"{key}={_value(earlier, key)}".lower() for key in changed]


def _with_defaults_of(stored: RunSettings, request: Request) -> Request:
    for key, (before, now) in _changed(request).items():
        if key not in request.command.typed and (_value(stored, key), _value(request, key)) == (before, now):
            group, name = key.split(".")
            request = request.model_copy(update={group: getattr(request, group).model_copy(update={name: before})})
    return request


def _changed(request: Request) -> dict[str, tuple[object, object]]:
    if request.command.values["optimizer"].get("lr") != "auto":  # It was typed, or comes from an experiment.
        return _CHANGED
    rate = _RATES[request.optimizer.name], request.optimizer.lr
    return _CHANGED | {"optimizer.lr": rate, "optimizer.head_lr_factor": (1, request.optimizer.head_lr_factor)}


def _value(settings: RunSettings, key: str) -> object:
    """Returns Ellipsis for a setting that this method does not have."""
    group, name = key.split(".")
    return getattr(getattr(settings, group), name, ...)
