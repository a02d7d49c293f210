"""Callbacks around a stage's epochs, which make them repeatable, show their progress and time them."""

import time
from dataclasses import asdict
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from calib_lightning.base import Stopwatch, Work, derive_seed, distributed, progress, seed_globally
from calib_lightning.data import TrainingLoader
from calib_lightning.training.classifier import Recipe


def shard_weight(loader: TrainingLoader) -> float:
    """This rank's share of a batch, over an even share. DDP takes the plain mean, and shares may differ by an image."""
    return len(range(loader.batch_size)[distributed.shard(loader.batch_size)]) * distributed.size() / loader.batch_size


class RepeatableEpochs(Callback):
    def __init__(self, loader: TrainingLoader, recipe: Recipe) -> None:
        self._loader, self._recipe, self._weight = loader, recipe, shard_weight(loader)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seed_globally(self._seed("dropout", trainer.current_epoch))
        self._loader.epoch = trainer.current_epoch

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._recipe.step_seed = self._seed("pgd", trainer.current_epoch, batch_idx)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._weight != 1:
            loss.register_hook(lambda gradient: gradient * self._weight)

    def _seed(self, purpose: str, *parts: int) -> int:
        return derive_seed(self._loader.seed, purpose, *parts) + distributed.rank()


class StageProgress(Callback):
    def __init__(self, title: str) -> None:
        self._title = title

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epochs = (trainer.max_epochs or 0) - trainer.current_epoch
        self._bar = progress(None, self._title, total=epochs * trainer.num_training_batches, unit="batch")

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        latest = {name: f"{value:.3g}" for name, value in trainer.callback_metrics.items() if name != "lr"}
        self._bar.set_postfix({"epoch": f"{trainer.current_epoch + 1}/{trainer.max_epochs}", **latest}, refresh=False)

    def on_train_batch_end(self, *_: Any) -> None:
        self._bar.update()

    def on_train_end(self, *_: Any) -> None:
        self._bar.close()

    def on_exception(self, *_: Any) -> None:
        if hasattr(self, "_bar"):
            self._bar.close()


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
