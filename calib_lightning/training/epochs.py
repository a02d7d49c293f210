"""Callbacks around a stage's epochs, which make them repeatable, show their progress and time them."""

import time
from dataclasses import asdict
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from calib_lightning.base import Stopwatch, Work, derive_seed, distributed, progress, seed_globally
from calib_lightning.data import TrainingLoader
from calib_lightning.training.classifier import TrainingRecipe
from calib_lightning.training.speed import synchronised_time
from calib_lightning.training.stage import WORK_STATE_KEY, read_stage_work


def shard_weight(loader: TrainingLoader) -> float:
    """Return this rank's share of a batch, divided by an even share.

    It weights the rank's loss, since DDP takes the plain mean of the ranks and their shares may differ by an image.
    """
    shard_size = len(range(loader.batch_size)[distributed.shard(loader.batch_size)])
    return shard_size * distributed.size() / loader.batch_size


class RepeatableEpochs(Callback):
    """A callback that seeds each epoch and step by its number, and weights this rank's gradient by its shard's size."""

    def __init__(self, loader: TrainingLoader, recipe: TrainingRecipe) -> None:
        self._loader = loader
        self._recipe = recipe
        self._shard_weight = shard_weight(loader)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seed_globally(self._seed("dropout", trainer.current_epoch))
        self._loader.epoch = trainer.current_epoch

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._recipe.step_seed = self._seed("pgd", trainer.current_epoch, batch_idx)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._shard_weight != 1:
            loss.register_hook(lambda gradient: gradient * self._shard_weight)

    def _seed(self, purpose: str, *parts: int) -> int:
        return derive_seed(self._loader.seed, purpose, *parts) + distributed.rank()


class StageProgress(Callback):
    """One progress bar for all the epochs that are left of a stage."""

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
    """A callback that keeps each stage's work in the checkpoints, so that it adds up over resumes and branches."""

    state_key = WORK_STATE_KEY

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
        self.work = read_stage_work({self.state_key: state_dict})


class TrainingClock(Callback):
    """A callback that times the batches of a stage's last epoch, and its last checkpoint."""

    seconds_per_batch = 0.0
    seconds_to_save = 0.0

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx == 0:
            self._epoch_began = synchronised_time(pl_module.device)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx + 1 == trainer.num_training_batches:
            self.seconds_per_batch = (synchronised_time(pl_module.device) - self._epoch_began) / (batch_idx + 1)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._saving_began = time.perf_counter()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.seconds_to_save = time.perf_counter() - self._saving_began
