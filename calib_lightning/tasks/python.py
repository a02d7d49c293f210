"""`study`: the command line's tasks from Python, with objects in place of settings where the caller has them."""

import os
from collections.abc import Mapping
from dataclasses import replace

import torch
from numpy.typing import ArrayLike
from torch import nn

from calib_lightning.base import UserError, describe_value, seeded
from calib_lightning.data import DatasetParts, TorchData, read_dataset_parts
from calib_lightning.models import Finetuning, GivenModule
from calib_lightning.studies import Command, Results
from calib_lightning.tasks.catalogue import TASKS
from calib_lightning.tasks.composing import compose_command
from calib_lightning.tasks.dispatch import run_task

_TASKS_WITH_A_RUN = [name for name, task in TASKS.items() if task.leaves_a_run]


def study(
    *settings: str,
    model: nn.Module | None = None,
    data: TorchData | Mapping[str, TorchData] | None = None,
    groups: ArrayLike | None = None,
    test_sets: Mapping[str, TorchData | str | os.PathLike[str]] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Results:
    """Train, test and report, as `calib` does. Called again, it does only what is missing in the run's folder.

    Args:
        settings: The command line's own words, such as `"method=swag"`. `"task=evaluate"` tests a model as it is.
        model: A module from pixels in [0, 1] to logits. A copy is trained, from the weights that it has.
        data: A Dataset or a DataLoader of (image, label), or a dict of them with keys among `train`, `validation`,
            `holdout` and `test`. The images are of one size, and not normalised. They are read once, with 8 bits.
        groups: For each item of `data`, the name of its group, such as a patient. No split divides a group.
        test_sets: Further labelled sets by name, each a Dataset or a path.
        out: The run's folder. By default it is named for its settings, in `outputs/`.

    Returns:
        The run's table, verdict and bundles.

    Example:
        ```python
        results = study("method=swagbm", model=my_module, data=my_dataset, out="run")
        if results.verdict["advice"] == "ship":
            results.bundle().export("model.onnx")
        ```
    """
    words = [*settings] if out is None else [*settings, f"out={os.fspath(out)}"]
    command = compose_command(words, untyped=[] if data is None else ["data=folder"])
    if command.task not in _TASKS_WITH_A_RUN or command.values["dry_run"] is True:
        raise UserError(
            "study() returns a run's results, so it takes no dry_run=true, "
            f"and only task={'|'.join(_TASKS_WITH_A_RUN)}. To label, monitor, recalibrate or export, load() a bundle"
        )
    if groups is not None and data is None:
        raise UserError("groups= is for data=: a table has data.group_column")
    with seeded(0), torch.inference_mode(False), torch.enable_grad():
        if model is not None:
            command = _with_model(command, model)
        if data is not None:
            command = _with_data(command, read_dataset_parts(data, groups))
        if test_sets:
            command = _with_test_sets(command, test_sets)
        outcome = run_task(command)
    if outcome is None:
        raise UserError("the comparison is written, and is no run: give one run's folder to get its results")
    return Results(outcome.folder, model=model)


def _with_model(command: Command, model: nn.Module) -> Command:
    """Return the command with the caller's module as its model, and with its fine-tuning and typed model settings."""
    if not isinstance(model, nn.Module):
        raise UserError(
            f"model= must be an nn.Module, not {describe_value(model)}: a built-in one is the setting 'model=...'"
        )
    if "model" in command.typed:
        raise UserError("give the model as an object or as a setting, not both")
    kept_settings = {
        key: value
        for key, value in command.values["model"].items()
        if key in Finetuning.model_fields or f"model.{key}" in command.typed
    }
    values = GivenModule.of(model).model_dump() | kept_settings | {"module": model}
    typed_key = "model.module" if command.values["run"] else "model"  # A stored run keeps its other settings.
    return replace(command.with_values(model=values), overrides=[*command.overrides, typed_key])


def _with_data(command: Command, parts: DatasetParts) -> Command:
    """Return the command with the caller's data sets as its data."""
    if {"data", "data.root"}.intersection(command.typed):
        raise UserError("give the data as an object or as a setting, not both")
    values = command.values["data"] | {"name": "dataset", "root": None, "given": parts}
    return replace(command.with_values(data=values), overrides=[*command.overrides, "data.name", "data.given"])


def _with_test_sets(command: Command, sets: Mapping[str, TorchData | str | os.PathLike[str]]) -> Command:
    """Return the command with the paths among `sets` as settings, which the run stores, and the others beside them."""
    paths = {name: os.fspath(test_set) for name, test_set in sets.items() if isinstance(test_set, str | os.PathLike)}
    objects = {name: test_set for name, test_set in sets.items() if name not in paths}
    command = command.with_values(test_sets=command.values["test_sets"] | paths, given_test_sets=objects)
    return replace(command, overrides=[*command.overrides, *(f"test_sets.{name}" for name in paths)])
