"""When a dry run is made, and what it says."""

import io
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path

from calib_lightning.base import UserError, distributed, format_bytes, log, nearest_existing_path
from calib_lightning.evaluation import EvaluationPlan
from calib_lightning.report import Cell, Table, print_table
from calib_lightning.runs import IMAGES_KEY
from calib_lightning.studies.command import Command
from calib_lightning.studies.dry_run.forecast import Cost, Forecaster
from calib_lightning.studies.dry_run.rates import time_untrained_pass
from calib_lightning.studies.dry_run.rehearsal import make_rehearsal
from calib_lightning.studies.dry_run.shorter import shorter_command
from calib_lightning.studies.dry_run.workload import Study
from calib_lightning.studies.jobs import build_checked_job, describe_run
from calib_lightning.studies.settings import Request, read_request
from calib_lightning.training import Job

_HOUR = 3600
_DAY = 86_400
_SECONDS_BY_UNIT = {"weeks": 7 * _DAY, "days": _DAY, "hours": _HOUR, "minutes": 60, "seconds": 1}


def run_dry(command: Command) -> None:
    """Forecast the task in place of running it, as `dry_run=true` asks. No run is written."""
    request, job, plan, _ = build_checked_job(read_request(command))
    log.info("%s", job.splits.description)
    _forecast(Study(request, job, plan), distributed.broadcast(time_untrained_pass(job)))


def dry_run_if_long(request: Request, job: Job, plan: EvaluationPlan) -> None:
    """Make a dry run under `dry_run=auto`, if there is training left and the study seems to need over an hour."""
    study = Study(request, job, plan)
    if request.dry_run != "auto" or not study.epochs_left():
        return
    passes = distributed.broadcast(study.total_passes())  # Each rank may have a cache of its own.
    if not passes:  # A probe whose features are all cached.
        return
    seconds_per_pass = distributed.broadcast(time_untrained_pass(job, enough=_HOUR / passes))
    if passes * seconds_per_pass > _HOUR:
        _forecast(study, seconds_per_pass)
        log.info("Going on as typed.")


def format_duration(seconds: float) -> str:
    """Return the time in words, in the largest unit of which there are two or more."""
    unit = next((unit for unit, length in _SECONDS_BY_UNIT.items() if seconds >= 2 * length), "seconds")
    count = seconds / _SECONDS_BY_UNIT[unit]
    return f"{count:.1f} {unit}" if count < 10 else f"{count:,.0f} {unit}"


def _forecast(study: Study, seconds_per_pass: float) -> None:
    """Rehearse the study and print what each stage will cost. Refuse a new run that will not fit on the disk."""
    seconds = study.total_passes() * seconds_per_pass
    if seconds > _HOUR:
        log.info("By the time of one forward pass, this takes roughly %s here.", format_duration(seconds))
    if seconds > _DAY and (shorter := shorter_command(study, seconds_per_pass)):
        command_line, shorter_seconds = shorter
        log.info("This shorter one would take roughly %s:\n  %s", format_duration(shorter_seconds), command_line)
    log.info("Dry run: trying every stage for a few steps. dry_run=false leaves this out.")
    run = study.job.run.path
    with _scratch_folder(run) as folder, _quietly():
        rehearsal = make_rehearsal(study, folder, seconds_per_pass)
        if distributed.is_first():
            rehearsal.job.run.write_config(rehearsal.request.stored() | {IMAGES_KEY: None})
            describe_run(rehearsal.request, rehearsal.job, [])
        distributed.broadcast(None)  # The other ranks read that next.
        costs = dict(Forecaster(study, rehearsal, seconds_per_pass).costs())
    if distributed.is_first():
        print_table(_table(costs, study.job.trainers.device.type))
    if not study.job.run.has_checkpoints():  # Or some of it may be on the disk already.
        needed = sum(cost.disk for cost in costs.values())
        free = shutil.disk_usage(nearest_existing_path(run)).free
        if needed > free:
            raise UserError(
                f"the run needs {format_bytes(needed)} of disk, and {format_bytes(free)} is free: choose another out="
            )


@contextmanager
def _scratch_folder(run: Path) -> Iterator[Path]:
    """Yield a temporary run folder on the run's own disk, which all ranks share and whose speed counts."""
    with ExitStack() as stack:
        scratch = None
        if distributed.is_first():
            scratch = stack.enter_context(
                tempfile.TemporaryDirectory(
                    prefix=".dry-run-", dir=nearest_existing_path(run), ignore_cleanup_errors=True
                )
            )
        yield Path(distributed.broadcast(scratch) or "", "run")
        distributed.gather(None)  # The other ranks may still be reading it.


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide all output but errors: a verdict and warnings about a model of a few steps would only mislead."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        log.setLevel(level)


def _table(costs: dict[str, Cost], device: str) -> Table:
    """Return the table of each stage's time, memory and disk, with their totals."""
    total = Cost(
        seconds=sum(cost.seconds for cost in costs.values()),
        memory=max((cost.memory for cost in costs.values()), default=0),
        disk=sum(cost.disk for cost in costs.values()),
    )
    rows = {
        stage: [Cell(format_duration(cost.seconds)), Cell(format_bytes(cost.memory)), Cell(format_bytes(cost.disk))]
        for stage, cost in (costs | {"in all": total}).items()
    }
    header = ["Stage", "Expected time", f"Peak {device} memory", "Disk"]
    return Table(f"Every stage works. Expect {format_duration(total.seconds)} in all.", "", header, rows)
