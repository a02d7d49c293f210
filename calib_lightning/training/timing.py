"""The work of each training stage, kept in the checkpoints so that it adds up over resumes."""

from dataclasses import asdict
from typing import Any

from pytorch_lightning import Callback

from calib_lightning.runtime.work import Stopwatch, Work


class Timekeeper(Callback):
    """A stage that starts from another's checkpoint inherits that one's entry."""

    def __init__(self, stage: str) -> None:
        self._stage = stage
        self.work: dict[str, Work] = {}

    def on_train_start(self, *_: Any) -> None:
        self._stopwatch = Stopwatch()

    def on_train_epoch_end(self, *_: Any) -> None:
        self.work[self._stage] = self.work.get(self._stage, Work()) + self._stopwatch.lap()

    def state_dict(self) -> dict[str, Any]:
        return {stage: asdict(work) for stage, work in self.work.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.work = _read(state_dict)


def work_in(callbacks: dict[str, Any]) -> dict[str, Work]:
    """By stage, from the callbacks' states in a checkpoint."""
    return _read(callbacks.get(Timekeeper.__qualname__, {}))


def _read(state: dict[str, Any]) -> dict[str, Work]:
    return {stage: Work(**work) for stage, work in state.items()}
