"""Timing a stage of training."""

import time
from dataclasses import asdict
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from calib_lightning.runtime.work import Stopwatch, Work


class Timekeeper(Callback):
    """Keeps each stage's work in the checkpoints, so that it adds up over resumes, and a branch has its parent's."""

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


def now(device: torch.device) -> float:
    """Returns the time once the device has done all that it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


class TrainingClock(Callback):
    """Times the batches of a stage's last epoch, and its last checkpoint."""

    seconds_per_batch = seconds_to_save = 0.0

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx == 0:
            self._began = now(pl_module.device)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx + 1 == trainer.num_training_batches:
            self.seconds_per_batch = (now(pl_module.device) - self._began) / (batch_idx + 1)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._saving_began = time.perf_counter()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.seconds_to_save = time.perf_counter() - self._saving_began
