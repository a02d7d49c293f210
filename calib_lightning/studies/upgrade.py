"""Going on with a run that an earlier release began: with its defaults, its class names and its heads."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from calib_lightning.base import UserError, check_settings
from calib_lightning.models import last_linear
from calib_lightning.runs import IMAGES_KEY, RunFolder
from calib_lightning.studies.settings import Request, RunSettings
from calib_lightning.training import Job

# Each setting's default in release 0.1, and today's.
_CHANGED_DEFAULTS: dict[str, tuple[object, object]] = {
    "data.flip": (True, False),
    "data.resize": ("crop", "squash"),
    "data.reduce_jpeg": (False, True),
    "data.holdout": (0.05, "auto"),
    "data.pixel_range": ("whole", "auto"),
    "data.layout": ("plain", "auto"),
    "data.group_column": (False, None),
    "data.duplicates": ("keep", "group"),
    "decision.costs": (False, None),
    "method.batchnorm_augment": (False, None),
    "method.correct_evidence_weight": (0, 1),
}
_EARLIER_LEARNING_RATES = {"sgd": 0.05, "adam": 1e-3}  # Each optimiser's learning rate in release 0.1, for every model.


def find_runs_with_earlier_defaults(request: Request, folders: list[Path]) -> Iterator[tuple[RunFolder, Request]]:
    """Yield each folder whose run this command began under earlier defaults, with the request as it read then."""
    for run in map(RunFolder, folders):
        with suppress(UserError):  # It holds no run of ours.
            if not run.has_earlier_defaults():
                continue
            stored = check_settings(
                RunSettings, {key: value for key, value in run.read_study().items() if key != IMAGES_KEY}
            )
            earlier = _with_defaults_of(stored, request)
            if earlier.training_settings() == stored.training_settings():
                yield run, earlier


def list_kept_defaults(today: Request, earlier: Request) -> list[str]:
    """Return the settings, as they would be typed, in which the `earlier` request differs from that of `today`."""
    not_worth_naming = {"data.pixel_range", "data.layout", "data.reduce_jpeg"}  # They differ for few sets.
    if not today.training.augments_strongly:
        not_worth_naming.add("method.batchnorm_augment")  # Both mean plain images.
    changed = (
        key
        for key in _changed_defaults(today)
        if key not in not_worth_naming and _value(earlier, key) != _value(today, key)
    )
    return [f"{key}={_value(earlier, key)}".lower() for key in changed]


def _with_defaults_of(stored: RunSettings, request: Request) -> Request:
    """Return the request with each earlier default that the `stored` run has, unless that setting is typed."""
    for key, (before, now) in _changed_defaults(request).items():
        if key not in request.command.typed and (_value(stored, key), _value(request, key)) == (before, now):
            group, name = key.split(".")
            request = request.model_copy(update={group: getattr(request, group).model_copy(update={name: before})})
    return request


def _changed_defaults(request: Request) -> dict[str, tuple[object, object]]:
    """Return the earlier default and today's, by dotted key, of each setting whose default has changed."""
    if request.command.values["optimizer"].get("lr") != "auto":  # It was typed, or comes from an experiment.
        return _CHANGED_DEFAULTS
    return _CHANGED_DEFAULTS | {
        "optimizer.lr": (_EARLIER_LEARNING_RATES[request.optimizer.name], request.optimizer.lr),
        "optimizer.head_lr_factor": (1, request.optimizer.head_lr_factor),
    }


def _value(settings: RunSettings, key: str) -> object:
    """Return the setting at a dotted key, or Ellipsis if this method or optimiser does not have it."""
    group, name = key.split(".")
    return getattr(getattr(settings, group), name, ...)


def keep_trained_heads(settings: RunSettings, job: Job) -> None:
    """Give the network the heads that it was trained with, if training has depended on which layers those are."""
    if (settings.method.name == "mc_dropout" or settings.optimizer.head_lr_factor != 1) and job.run.has_checkpoints():
        heads = job.run.records.identity().heads
        if heads is None:  # Format 1 stored none, and took the last linear layer.
            last = last_linear(job.network.backbone)
            heads = [] if last is None else [last]
        job.network.heads[:] = heads


def earlier_classes(settings: RunSettings, run: RunFolder | None) -> list[str]:
    """Return the names that a run of release 0.1 gave to a table's classes, where it spelt `042` as `42`."""
    if run and settings.data.name == "csv" and not settings.data.is_audit and run.has_earlier_defaults():
        return run.records.about().classes
    return []
