"""Saving a stage at the ends of epochs, the only points from which training resumes exactly."""

import copy
import time
from pathlib import Path
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins import CheckpointIO

from calib_lightning.base import distributed
from calib_lightning.runs import load_checkpoint, save_checkpoint
from calib_lightning.training.early_stopping import KeepBestEpoch

# Seconds of training between two checkpoints, for each second that saving took. One with a ViT's posterior is 16 GB.
WORK_PER_SAVE = 10


class AtomicCheckpointIO(CheckpointIO):
    """Checkpoint files that are written straight to disk and replaced atomically.

    Lightning's own plugin builds the whole file in memory, and is atomic only if /tmp is on the same file system.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        save_checkpoint(checkpoint, Path(path))

    def load_checkpoint(self, path: str | Path, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        checkpoint = load_checkpoint(Path(path))
        # An optimiser keeps the tensors that it is given, which would hold the replaced file on the disk.
        return checkpoint | {"optimizer_states": copy.deepcopy(checkpoint["optimizer_states"])}

    def remove_checkpoint(self, path: str | Path) -> None:
        Path(path).unlink(missing_ok=True)


class EpochCheckpoint(Checkpoint):
    """A callback that saves after an epoch, as often as `WORK_PER_SAVE` allows and whenever training is about to stop.

    Without `saves_last`, the caller must save the last epoch.
    """

    def __init__(self, path: Path, best_epoch: KeepBestEpoch, saves_last: bool = True) -> None:
        self._path = path
        self._best_epoch = best_epoch
        self._saves_last = saves_last
        self._next_save_time = 0.0

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning calls this hook also for an epoch that a time limit cut short.
        is_last = trainer.current_epoch + 1 == trainer.max_epochs or self._best_epoch.has_stopped
        if not trainer.is_last_batch or (is_last and not self._saves_last):
            return
        began = time.monotonic()
        is_stopping = is_last or trainer.should_stop or trainer.received_sigterm
        if distributed.broadcast(is_stopping or began >= self._next_save_time):
            trainer.save_checkpoint(self._path, weights_only=False)  # Here False means: with the optimiser's state.
            ended = time.monotonic()
            self._next_save_time = ended + WORK_PER_SAVE * (ended - began)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # A restored timer would count the earlier attempts, and stop the next one at once.
        checkpoint["callbacks"].pop("Timer", None)
        checkpoint.pop("hyper_parameters", None)  # They would hold a user's network. config.yaml has the settings.
