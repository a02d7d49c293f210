"""Early stopping. Lightning's `EarlyStopping` decides when, and the stage ends with its best epoch's weights."""

import copy
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint, EarlyStopping

from calib_lightning.base import UserError, log
from calib_lightning.training.history import LOGGED_METRICS
from calib_lightning.training.stage import STOPPED_EARLY, History


def check_early_stopping(trainer: Trainer, logs_more: bool) -> None:
    """Refuse an `EarlyStopping` that would fail later. With `logs_more`, a user's method may log what it monitors."""
    for stopper in trainer.early_stopping_callbacks:
        if not logs_more and stopper.monitor not in LOGGED_METRICS:
            raise UserError(f"EarlyStopping monitors {stopper.monitor}, and training logs {', '.join(LOGGED_METRICS)}")
    if trainer.val_check_interval != 1.0 or trainer.limit_val_batches == 0:
        raise UserError("early stopping judges whole epochs: leave out val_check_interval and limit_val_batches=0")


def stop_by_validation_nll(patience: int) -> EarlyStopping:
    """Return the callback of `training.patience`."""
    return EarlyStopping("val_nll", patience=patience)


class KeepBestEpoch(Checkpoint):
    """A callback that puts the best epoch's weights back when a stage ends, if the Trainer has an `EarlyStopping`.

    It is a `Checkpoint` because Lightning calls those last, once that callback has judged the epoch.
    """

    def __init__(self, history: History) -> None:
        self._history = history
        self._best: dict[str, Any] = {}  # The best epoch's number, score and weights.
        self.has_stopped = False

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        stopper = trainer.early_stopping_callback
        if stopper is None or not trainer.is_last_batch:
            return
        if stopper.best_score.isfinite() and stopper.best_score.item() != self._best.get("score"):
            weights = {name: _copy_to_cpu(value) for name, value in pl_module.state_dict().items()}
            self._best = {"epoch": trainer.current_epoch, "score": stopper.best_score.item(), "weights": weights}
        self.has_stopped = _has_asked_to_stop(trainer)
        if self._best and (self.has_stopped or trainer.current_epoch + 1 == trainer.max_epochs):
            epoch = self._best["epoch"]
            pl_module.load_state_dict(self._best["weights"])
            self._history[epoch]["kept"] = 1
            self._best = {}
            log.info("Keeping epoch %d of %d, which had the best %s.", epoch + 1, len(self._history), stopper.monitor)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self.has_stopped:
            checkpoint[STOPPED_EARLY] = True

    def state_dict(self) -> dict[str, Any]:
        return self._best

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._best = copy.deepcopy(state_dict)  # Its tensors would hold the replaced file on the disk.


def _has_asked_to_stop(trainer: Trainer) -> bool:
    """Tell whether training ends here because of an `EarlyStopping`, and not of a time limit."""
    is_long_enough = trainer.current_epoch + 1 >= (trainer.min_epochs or 0) and trainer.global_step >= (
        trainer.min_steps or 0
    )
    has_asked = any(stopper.stopping_reason.name != "NOT_STOPPED" for stopper in trainer.early_stopping_callbacks)
    return trainer.should_stop and is_long_enough and has_asked


def _copy_to_cpu(value: Any) -> Any:
    """Copy an entry of a state dict, which is a tensor unless a module keeps extra state."""
    return value.detach().to("cpu", copy=True) if hasattr(value, "detach") else copy.deepcopy(value)
