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
from calib_lightning.training.schedules import FollowSchedule

History = list[dict[str, float]]
_CHECK_ON_CPU, _CHECK_ON_GPU = 25, 1000  # Steps between looks at the loss, each of which stalls a GPU.


class EpochMetrics(Callback):
    """Logs `lr`, `train_loss`, `val_nll` and `val_accuracy`. `weight` is that of this rank's loss."""

    def __init__(self, schedule: FollowSchedule, weight: float) -> None:
        self._schedule, self._weight = schedule, weight
        self._validation = {name: MeanMetric("disable") for name in ("val_nll", "val_accuracy")}
        self._losses: list[Tensor] = []
        self._first_backward: Tensor | None = None
        self.row: dict[str, float] = {}
        self.has_begun = False

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._losses, self.has_begun = [], True

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        """For manual optimisation, which need not return its loss. In float16 this one is scaled, and so no use."""
        if self._first_backward is None and getattr(trainer.precision_plugin, "scaler", None) is None:
            self._first_backward = loss.detach()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        loss, self._first_backward = loss if isinstance(loss, Tensor) else self._first_backward, None
        if loss is None:
            return
        factor = self._weight * trainer.accumulate_grad_batches  # Lightning has divided by the latter.
        self._losses.append((loss.detach() if factor == 1 else loss.detach() * factor).reshape(()))
        if len(self._losses) % (steps := _CHECK_ON_CPU if loss.is_cpu else _CHECK_ON_GPU) == 0:
            self._require_finite(trainer, self._losses[-steps:])

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for metric in self._validation.values():
            metric.to(pl_module.device).reset()

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: Any
    ) -> None:
        if isinstance(outputs, Mapping) and (logits := outputs.get("logits")) is not None:
            self._validation["val_nll"](functional.cross_entropy(logits, batch[1], reduction="none"))
            self._validation["val_accuracy"]((logits.argmax(1) == batch[1]).float())

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # This hook runs before the checkpoint is saved, so a diverged epoch never replaces a good one.
        self._require_finite(trainer, [*self._losses, *(parameter.sum() for parameter in pl_module.parameters())])
        self.row = {"lr": self._schedule.rate}
        if self._losses:
            self.row["train_loss"] = float(trainer.strategy.reduce(torch.stack(self._losses).mean()))
        for name, metric in self._validation.items():
            if metric.update_called:
                self.row[name] = metric.compute().item()
                metric.reset()
        pl_module.log_dict(self.row, sync_dist=True)

    def _require_finite(self, trainer: Trainer, values: list[Tensor]) -> None:
        if torch.stack([value.float() for value in values]).isfinite().all():
            return
        if trainer.current_epoch == 0 and self._losses and not self._losses[0].isfinite():
            cause = "it was so before any step, so the model itself gives NaN or infinity: check it and its weights"
        else:
            setting = "method.collection_lr" if self._schedule.rate > self._schedule.initial else "optimizer.lr"
            cause = f"the learning rate ({self._schedule.rate:.3g}) is probably too high: lower {setting}"
            if trainer.precision.startswith("16"):
                cause += ", or use trainer.precision=bf16-mixed, since float16 overflows easily"
        raise UserError(f"the loss turned NaN or infinite in epoch {trainer.current_epoch + 1}; {cause}")


class KeepHistory(Checkpoint):
    """Adds each epoch's row to `history`, which the checkpoints hold, with whatever the method has logged.

    It is a `Checkpoint` because Lightning calls those after the module's own end of the epoch.
    """

    def __init__(self, history: History, metrics: EpochMetrics, on_epoch: Callable[[History], None]) -> None:
        self._history, self._metrics, self._on_epoch = history, metrics, on_epoch
        self._ours: set[str] = set()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        ours = {"epoch": trainer.current_epoch + 1, **self._metrics.row, **collection_diagnostics(trainer)}
        # Lightning keeps a value until it is logged again, which would repeat ours where an epoch has no validation.
        self._ours |= ours.keys()
        logged = {name: value.item() for name, value in trainer.callback_metrics.items() if name not in self._ours}
        self._history.append(ours | logged)
        self._on_epoch(self._history)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["history"] = self._history

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._history[:] = checkpoint["history"]
