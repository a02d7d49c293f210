"""Sending a job to W&B. The run folder holds everything, so no failure of W&B ever reaches the job."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from calib_lightning.base import digest, distributed, error_in_one_line, log
from calib_lightning.runs import RunFolder
from calib_lightning.tracking.settings import CsvLoggerSettings, WandbLoggerSettings

if TYPE_CHECKING:
    from calib_lightning.tracking.wandb_run import WandbRun


class Tracker:
    """The sender of one job's progress and results to W&B. With no settings, it does nothing."""

    def __init__(self, settings: WandbLoggerSettings | None, task: str, config: dict[str, Any], parent: Path) -> None:
        self._settings = settings
        self._task = task
        self._config = config
        self._parent = parent
        self._run: RunFolder | None = None
        self._remote: WandbRun | None = None
        self._is_all_sent = True  # Whether everything so far has reached W&B.

    def log_epochs(self, stage: str, history: list[dict[str, float]]) -> None:
        self._send(lambda remote: remote.log_epochs(stage, history))

    @contextmanager
    def following(self, run: RunFolder) -> Iterator[None]:
        """Wrap the job's work, and send its run folder afterwards.

        A job that has been sent whole before, and adds nothing, is not sent again.
        """
        self._run = run
        if not self._settings:
            yield
            return
        sent = run.records.read("wandb") or {}
        if self._identity() not in sent:
            self._open()
        yield
        if self._identity() not in sent:
            self._send(lambda remote: remote.log_folder(run))
            if remote := self._finish(failed=False):
                run.records.write("wandb", sent | {self._identity(): remote.id})

    def close(self, failed: bool) -> None:
        """End the W&B run, if one is still open, and tell W&B whether the job failed."""
        if failed:
            self._open()  # A job that fails before it has a folder gets a run too.
        self._finish(failed)

    def _identity(self) -> str:
        """Return a digest of the job and its results so far, by which one that was already sent is recognised."""
        assert self._run is not None
        results = self._run.results.read_text(encoding="utf-8") if self._run.results.exists() else None
        return digest(self._task, self._config, results)

    def _open(self) -> None:
        """Start the W&B run, if it has not started."""
        self._send(lambda _: None)

    def _send(self, message: Callable[["WandbRun"], None]) -> None:
        """Call `message` on the W&B run, which starts on first use. After a failure, send nothing more."""
        if not (self._settings and self._is_all_sent):
            return
        with self._guard():
            if self._remote is None:
                from calib_lightning.tracking.wandb_run import WandbRun  # It takes a second to import.

                folder = self._run.path / "logs" if self._run else self._parent
                name = self._run.path.name if self._run else None
                self._remote = WandbRun(self._settings, self._task, self._config, folder, name)
            message(self._remote)

    def _finish(self, failed: bool) -> "WandbRun | None":
        """End the W&B run, and return it if all of it was sent."""
        remote = self._remote
        self._remote = None
        if remote:
            with self._guard():
                remote.finish(failed)
        return remote if self._is_all_sent else None

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """Turn any failure of W&B into a warning."""
        try:
            yield
        except Exception as error:
            self._is_all_sent = False
            log.warning(
                "W&B failed (%s). Results are kept, and the same command sends them again", error_in_one_line(error)
            )


@contextmanager
def track_job(
    settings: CsvLoggerSettings | WandbLoggerSettings, task: str, config: dict[str, Any], parent: Path, in_sweep: bool
) -> Iterator[Tracker]:
    """Yield a tracker for the job, and close it however the job ends. Only the first rank's sends anything.

    `parent` is where a job that never gets a run folder keeps its W&B files. It also names a sweep's group.
    """
    wandb_settings = settings if isinstance(settings, WandbLoggerSettings) and distributed.is_first() else None
    if wandb_settings and in_sweep and not wandb_settings.group:
        wandb_settings = wandb_settings.model_copy(update={"group": parent.name})
    tracker = Tracker(wandb_settings, task, config, parent)
    failed = True
    try:
        yield tracker
        failed = False
    finally:
        tracker.close(failed)
