"""The values of `task=`. A new one needs only a function of a `Command`, and a line in `TASKS`."""

import importlib
from dataclasses import dataclass

from calib_lightning import studies
from calib_lightning.base import UserError, lasting_imports
from calib_lightning.studies import Command, Outcome


@dataclass(frozen=True)
class Task:
    """A value of `task=`: its function, and how it is run.

    The function is named and not imported: Lightning takes seconds, and most tasks do without it.
    """

    module: str
    function: str
    uses_devices: bool = False  # Whether it gets a process for each of `trainer.devices`.
    has_dry_run: bool = False
    checks_early: bool = False  # Whether `check_early` sees its command before torch is imported.
    leaves_a_run: bool = False  # Whether it can end in one run folder, whose results `study` then returns.
    has_output: bool = False  # Whether it writes to an `out=` that is no run. Under `-m`, each job gets its own.

    def run(self, command: Command) -> Outcome | None:
        with lasting_imports(command.owns_process):
            if self.checks_early:
                command = studies.check_early(command)
            module = importlib.import_module(self.module)
        return getattr(module, self.function)(command)


_STUDIES = "calib_lightning.studies"
_TASKS = "calib_lightning.tasks"


def _step(function: str) -> Task:
    """Return the task of a whole study, or of one of its two halves."""
    return Task(
        f"{_STUDIES}.steps", function, uses_devices=True, has_dry_run=True, checks_early=True, leaves_a_run=True
    )


TASKS = {
    "study": _step("run_study"),
    "train": _step("run_train"),
    "evaluate": _step("run_evaluate"),
    "explain": Task(f"{_STUDIES}.explaining", "run_explain", uses_devices=True, leaves_a_run=True),
    "distill": Task(f"{_STUDIES}.steps", "run_distill", uses_devices=True, leaves_a_run=True),
    "ensemble": Task(f"{_STUDIES}.ensemble", "run_ensemble", uses_devices=True, leaves_a_run=True),
    "report": Task(f"{_STUDIES}.reporting", "run_report", has_output=True, leaves_a_run=True),
    "dashboard": Task(f"{_TASKS}.dashboard", "run_dashboard", has_output=True),
    "score": Task(f"{_STUDIES}.scoring", "run_score", has_output=True, leaves_a_run=True),
    "predict": Task(f"{_TASKS}.serving", "run_predict", has_output=True),
    "monitor": Task(f"{_TASKS}.monitor", "run_monitor", has_output=True),
    "export": Task(f"{_TASKS}.serving", "run_export", has_output=True),
    "calibrate": Task(f"{_TASKS}.calibrate", "run_calibrate", has_output=True),
    "cache": Task(f"{_TASKS}.cache", "run_cache"),
}
_DRY_RUN = Task(f"{_STUDIES}.dry_run.announce", "run_dry", uses_devices=True, checks_early=True)


def task_for(command: Command) -> Task:
    """Return the command's task, or the dry run that takes its place under `dry_run=true`."""
    if not isinstance(command.task, str) or command.task not in TASKS:
        raise UserError(f"task={command.task} is not one of {', '.join(TASKS)}")
    if command.values["dry_run"] is not True:
        return TASKS[command.task]
    if not TASKS[command.task].has_dry_run:
        others = ", ".join(name for name, task in TASKS.items() if task.has_dry_run)
        raise UserError(f"task={command.task} has no dry run: that is for {others}")
    return _DRY_RUN
