"""Following a job. The run folder is the truth, so no failure of W&B ever reaches the job."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from calib_lightning.base import digest, distributed, log, one_line
from calib_lightning.runs import RunFolder
from calib_lightning.tracking.settings import Csv, Wandb

if TYPE_CHECKING:
    from calib_lightning.tracking.wandb_run import WandbRun


class Tracker:
    """With no settings, it does nothing."""

    def __init__(self, settings: Wandb | None, task: str, config: dict[str, Any], parent: Path) -> None:
        self._settings, self._task, self._config, self._parent = settings, task, config, parent
        self._run: RunFolder | None = None
        self._remote: WandbRun | None = None
        self._whole = True  # Whether everything so far has reached W&B.

    def log_epochs(self, stage: str, history: list[dict[str, float]]) -> None:
        self._send(lambda remote: remote.log_epochs(stage, history))

    @contextmanager
    def following(self, run: RunFolder) -> Iterator[None]:
        """Around the job's work. A job that has been sent whole before, and adds nothing, is not sent again."""
        self._run = run
        if not self._settings:
            yield
            return
        sent = run.records.read("wandb") or {}
        if self._identity() not in sent:
            self._send(lambda _: None)
        yield
        if self._identity() not in sent:
            self._send(lambda remote: remote.log_folder(run))
            if remote := self._finish(failed=False):
                run.records.write("wandb", sent | {self._identity(): remote.id})

    def close(self, failed: bool) -> None:
        if failed:
            self._send(lambda _: None)  # A job that fails before it has a folder gets a run too.
        self._finish(failed)

    def _identity(self) -> str:
        assert self._run is not None
        results = self._run.results.read_text(encoding="utf-8") if self._run.results.exists() else None
        return digest(self._task, self._config, results)

    def _send(self, message: Callable[["WandbRun"], None]) -> None:
        if not (self._settings and self._whole):
            return
        with self._guard():
            if self._remote is None:
                from calib_lightning.tracking.wandb_run import WandbRun  # It takes a second to import.

                folder, name = (self._run.path / "logs", self._run.path.name) if self._run else (self._parent, None)
                self._remote = WandbRun(self._settings, self._task, self._config, folder, name)
            message(self._remote)

    def _finish(self, failed: bool) -> "WandbRun | None":
        """Returns the run if all of it was sent."""
        remote, self._remote = self._remote, None
        if remote:
            with self._guard():
                remote.finish(failed)
        return remote if self._whole else None

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._whole = False
            log.warning("W&B failed (%s). Results are kept, and the same command sends them again", one_line(error))


@contextmanager
def tracked(
    settings: Csv | Wandb, task: str, config: dict[str, Any], parent: Path, in_sweep: bool
) -> Iterator[Tracker]:
    """`parent` is where a job that never gets a run folder keeps its W&B files. It names a sweep's group."""
    active = settings if isinstance(settings, Wandb) and distributed.is_first() else None
    if active and in_sweep and not active.group:
        active = active.model_copy(update={"group": parent.name})
    tracker, failed = Tracker(active, task, config, parent), True
    try:
        yield tracker
        failed = False
    finally:
        tracker.close(failed)
