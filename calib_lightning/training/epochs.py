"""The callback that makes an epoch depend on its number alone, and not on resuming or the number of devices."""

from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from calib_lightning.base.hashing import derive_seed
from calib_lightning.base.seeding import seed_globally
from calib_lightning.data.loaders import TrainingLoader
from calib_lightning.runtime import distributed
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
