"""Each epoch's row of the training curves, and stopping when the loss is no longer finite."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from torch import Tensor
from torch.nn import functional
from torchmetrics import MeanMetric

from calib_lightning.base import UserError
from calib_lightning.training.diagnostics import collection_diagnostics
from calib_lightning.training.learning_rate import FollowSchedule
from calib_lightning.training.stage import History

LOGGED_METRICS = ("val_nll", "val_accuracy", "train_loss", "lr")  # Those that a callback can monitor.
# The steps between checks that the loss is finite. Each check stalls a GPU.
_CPU_CHECK_INTERVAL = 25
_GPU_CHECK_INTERVAL = 1000


class EpochMetrics(Callback):
    """A callback that logs `lr`, `train_loss`, `val_nll` and `val_accuracy`, and stops training that has diverged.

    `shard_weight` multiplies this rank's loss before the ranks' losses are averaged.
    """

    def __init__(self, schedule: FollowSchedule, shard_weight: float) -> None:
        self._schedule = schedule
        self._shard_weight = shard_weight
        self._validation_metrics = {name: MeanMetric("disable") for name in ("val_nll", "val_accuracy")}
        self._losses: list[Tensor] = []
        self._first_loss_of_step: Tensor | None = None
        self._validated: dict[str, float] = {}  # The metrics of this epoch's validation, if it has had one.
        self.row: dict[str, float] = {}
        self.has_begun = False

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._losses = []
        self._validated = {}
        self.has_begun = True

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        """Keep the step's first loss, which manual optimisation need not return. In float16 it is scaled, so no use."""
        if self._first_loss_of_step is None and getattr(trainer.precision_plugin, "scaler", None) is None:
            self._first_loss_of_step = loss.detach()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if not isinstance(loss, Tensor):
            loss = self._first_loss_of_step
        self._first_loss_of_step = None
        if loss is None:
            return
        factor = self._shard_weight * trainer.accumulate_grad_batches  # Lightning has divided by the latter.
        self._losses.append((loss.detach() if factor == 1 else loss.detach() * factor).reshape(()))
        interval = _CPU_CHECK_INTERVAL if loss.is_cpu else _GPU_CHECK_INTERVAL
        if len(self._losses) % interval == 0:
            self._require_finite(trainer, self._losses[-interval:])

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for metric in self._validation_metrics.values():
            metric.to(pl_module.device).reset()

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: Any
    ) -> None:
        if isinstance(outputs, Mapping) and (logits := outputs.get("logits")) is not None:
            labels = batch[1]
            self._validation_metrics["val_nll"](functional.cross_entropy(logits, labels, reduction="none"))
            self._validation_metrics["val_accuracy"]((logits.argmax(1) == labels).float())

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = self._validation_metrics.items()
        self._validated = {name: metric.compute().item() for name, metric in metrics if metric.update_called}
        pl_module.log_dict(self._validated, sync_dist=True)  # A monitor may read them as soon as validation ends.

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # This hook runs before the checkpoint is saved, so a diverged epoch never replaces a good one.
        self._require_finite(trainer, [*self._losses, *(parameter.sum() for parameter in pl_module.parameters())])
        self.row = {"lr": self._schedule.rate}
        if self._losses:
            self.row["train_loss"] = float(trainer.strategy.reduce(torch.stack(self._losses).mean()))
        pl_module.log_dict(self.row, sync_dist=True)
        self.row |= self._validated

    def _require_finite(self, trainer: Trainer, values: list[Tensor]) -> None:
        """Stop training, with the likely cause, if one of these scalars is NaN or infinite."""
        if torch.stack([value.float() for value in values]).isfinite().all():
            return
        if trainer.current_epoch == 0 and self._losses and not self._losses[0].isfinite():
            cause = "it was so before any step, so the model itself gives NaN or infinity: check it and its weights"
        else:
            setting = "method.collection_lr" if self._schedule.rate > self._schedule.initial else "optimizer.lr"
            cause = f"the learning rate ({self._schedule.rate:.3g}) is probably too high: lower {setting}"
            if trainer.precision.startswith("16"):
                cause += ", or use trainer.precision=bf16-mixed, since float16 overflows easily"
            elif trainer.precision.startswith("bf16"):
                cause += ", or use trainer.precision=32-true"
        raise UserError(f"the loss turned NaN or infinite in epoch {trainer.current_epoch + 1}; {cause}")


class KeepHistory(Checkpoint):
    """A callback that adds each epoch's row, with whatever the method logged, to `history` and to the checkpoints.

    It is a `Checkpoint` because Lightning calls those after the module's own end of the epoch.
    """

    def __init__(self, history: History, metrics: EpochMetrics, on_epoch: Callable[[History], None]) -> None:
        self._history = history
        self._metrics = metrics
        self._on_epoch = on_epoch
        self._built_in_names: set[str] = set()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        row = {"epoch": trainer.current_epoch + 1, **self._metrics.row, **collection_diagnostics(trainer)}
        # Lightning keeps a value until it is logged again, which would repeat val_nll in an epoch with no validation.
        self._built_in_names |= row.keys()
        logged_by_method = {
            name: value.item() for name, value in trainer.callback_metrics.items() if name not in self._built_in_names
        }
        self._history.append(row | logged_by_method)
        self._on_epoch(self._history)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["history"] = self._history

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._history[:] = checkpoint["history"]
