"""The checks of a study that need no torch, and so can come before the seconds that importing it takes."""

from pathlib import Path

from pydantic import ConfigDict, NonNegativeInt

from calib_lightning.analysis import AbstentionSettings
from calib_lightning.base import Settings, UserError, UserPath, check_settings
from calib_lightning.data import DataSettings, find_images
from calib_lightning.report import ReportSettings
from calib_lightning.runs import DecisionSettings, RunFolder
from calib_lightning.studies.command import Command
from calib_lightning.tracking import LoggerSettings
from calib_lightning.training import OptimizerSettings, SchedulerSettings, TrainerSettings, with_auto_rates

# The settings that no run reads, each with the task that it is for.
OF_OTHER_TASKS = {
    **dict.fromkeys(("members", "selection"), "ensemble; a method's own number is method.members"),
    **dict.fromkeys(("file", "labels", "score"), "score"),
    **dict.fromkeys(("bundle", "threshold", "unknown_rate"), "predict"),
    "monitor": "monitor",
    "export": "export",
    "clear": "cache",
}


class _EarlySettings(Settings):
    """Those settings of a `Request` whose classes need no torch."""

    model_config = ConfigDict(extra="ignore")

    seed: NonNegativeInt
    out: UserPath | None
    data: DataSettings
    optimizer: OptimizerSettings
    scheduler: SchedulerSettings
    trainer: TrainerSettings
    abstention: AbstentionSettings
    decision: DecisionSettings
    logger: LoggerSettings
    report: ReportSettings


def check_early(command: Command) -> Command:
    """Refuse the faults that can be found without torch, and return the command with its table of images read.

    A stored run's settings, and the defaults of an earlier release, are left to the study itself.
    """
    values = command.complete_values()
    refuse_unread_keys(command)
    if values["run"] is not None:
        return command
    abstention = values["abstention"] | {"custom_scores": list(values["scores"] or {})}
    settings = check_settings(_EarlySettings, with_auto_rates(values) | {"abstention": abstention})
    data = settings.data
    has_missing_root = data.root and not data.loader and not data.root.exists()
    if has_missing_root or (data.name == "csv" and not _may_have_earlier_defaults(settings.out)):
        return command.with_values(data=values["data"] | {"given": find_images(data)})
    return command


def refuse_unread_keys(command: Command) -> None:
    """Refuse a typed setting that this task on a run would not read."""
    values = command.values
    if values["runs"] is not None:
        raise UserError(f"runs= is for task=report and task=ensemble; task={values['task']} takes run=")
    for key in command.typed:
        group = key.partition(".")[0]
        if task := OF_OTHER_TASKS.get(group):
            raise UserError(f"{key}= is for task={task}")
        if group == "input" and values["task"] != "explain":
            raise UserError(f"{key}= is for task=predict, monitor, calibrate and explain")
        if group == "distill" and values["task"] != "distill":
            raise UserError(f"{key}= is for task=distill")
        if key in ("data.holdout", "data.test") and values["data"]["folds"]:
            raise UserError(
                f"{key} has no effect with data.folds, which tests on every image or on the data's test part"
            )


def _may_have_earlier_defaults(out: Path | None) -> bool:
    """Tell whether the study may go on with a run of an earlier release, which read its table by other rules."""
    parent = out or Path("outputs")
    try:
        return any(RunFolder(path).has_earlier_defaults() for path in (parent, *parent.glob("csv-*/")))
    except UserError:  # The study says what is wrong with that folder, if it matters.
        return True
