"""Under `-m`, a failed job stops no other. The failures are listed at the end, and then the exit status is 1."""

import math
import signal
import sys
import uuid
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from calib_lightning.base import SIGTERM_EXIT_STATUS, log, show_messages
from calib_lightning.runs import Failure, SweepFolder
from calib_lightning.tasks import as_reportable_error


class Sweep(Callback):
    """The Hydra callback that lets a sweep go on after a job fails, and lists the failures at the end.

    A launcher may copy it to the process or machine of each job, so the jobs report through the sweep's folder.
    """

    def __init__(self) -> None:
        self._attempt: str | None = None  # Marks the failures of this run of the sweep. None outside a sweep.

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        self._attempt = uuid.uuid4().hex
        # An exception lets the launcher end its jobs, which would outlive a process that just died.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(SIGTERM_EXIT_STATUS))

    def on_job_start(self, config: DictConfig, **_: Any) -> None:
        if self._attempt:
            show_messages()
            log.info("Job %d: %s", config.hydra.job.num + 1, " ".join(config.hydra.overrides.task))

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **_: Any) -> None:
        if not self._attempt:
            return
        overrides = list(config.hydra.overrides.task)
        if job_return.status == JobStatus.COMPLETED:
            _sweep_folder(config).forget_failure(overrides)
            return
        error = as_reportable_error(job_return._return_value)
        failure = Failure(overrides, str(error), getattr(error, "traceback", ""), self._attempt)
        log.error("%s", failure.traceback or failure.reason)
        _sweep_folder(config).note_failure(failure)
        # Hydra would raise it, and start no later batch. To a sweeper that searches, this is the worst result.
        job_return.status, job_return.return_value = JobStatus.COMPLETED, math.inf

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        folder = _sweep_folder(config)
        failures = [failure for failure in folder.failures() if failure.attempt == self._attempt]
        for failure in failures:
            log.error("failed: %s", failure)
        if failures:
            log.error("%d of the jobs failed. The same command does only what is missing.", len(failures))
            sys.exit(1)
        if config.task == "study" and config.dry_run is not True and any(folder.path.glob("*/config.yaml")):
            log.info("To compare the runs: task=report runs=%s", folder.path)


def _sweep_folder(config: DictConfig) -> SweepFolder:
    return SweepFolder(Path(config.hydra.sweep.dir))
