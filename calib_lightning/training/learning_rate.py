"""The callback that sets the learning rate before each step."""

from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from calib_lightning.base import UserError
from calib_lightning.training.schedules import CustomScheduler, LearningRateSchedule, SwagScheduler


class FollowSchedule(Callback):
    """A callback that sets the learning rate before each step.

    The built-in schedules depend on the epoch and the step alone. A torch scheduler's state goes into the checkpoints.

    Each group of parameters keeps its ratio to the first optimiser's own rate. A method that brings schedulers of its
    own is left to them until collection starts.
    """

    def __init__(self, schedule: LearningRateSchedule, history: list[dict[str, float]]) -> None:
        self._schedule = schedule
        self._history = history
        self._torch_scheduler: LRScheduler | None = None
        self._restored_state: dict[str, Any] = {}
        self.initial = 0.0  # The first optimiser's own rate, before any schedule.
        self.rate = 0.0  # The rate of the latest step, as the optimiser had it.

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning restores the optimisers after this, so they still have their first rates.
        settings = self._schedule.scheduler
        optimizer = trainer.optimizers[0] if trainer.optimizers else None
        if not isinstance(optimizer, Optimizer) or not all(group.get("lr") for group in _parameter_groups(trainer)):
            raise UserError("training needs a torch Optimizer with a positive learning rate, `lr`")
        self.initial = float(optimizer.defaults.get("lr") or optimizer.param_groups[0]["lr"])
        if trainer.lr_scheduler_configs and settings != SwagScheduler():
            raise UserError(f"{type(pl_module).__name__} configures a scheduler of its own, so leave scheduler= alone")
        for group in _parameter_groups(trainer):
            if "factor" in group and not trainer.lr_scheduler_configs:
                group["lr"] = self.initial * group["factor"]
            group.setdefault("factor", group.get("initial_lr", group["lr"]) / self.initial)
        if isinstance(settings, CustomScheduler):
            self._torch_scheduler = settings.build(optimizer)
            if self._restored_state:
                self._torch_scheduler.load_state_dict(self._restored_state)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch:  # Not at an epoch's end, where its validation NLL is not known yet.
            self._step_torch_scheduler(trainer, "epoch")
        self._set_rates(trainer, 0)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._set_rates(trainer, batch_idx)
        self._step_before_batch = trainer.global_step

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._read_rate(trainer)  # A method may have changed it.

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step != self._step_before_batch or not pl_module.automatic_optimization:
            self._step_torch_scheduler(trainer, "step")

    def state_dict(self) -> dict[str, Any]:
        return self._torch_scheduler.state_dict() if self._torch_scheduler else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored_state = dict(state_dict)

    def _set_rates(self, trainer: Trainer, batch_idx: int) -> None:
        """Give each group of parameters its learning rate for this batch of the current epoch."""
        # The batch's start and end, in fractional epochs.
        start = trainer.current_epoch + batch_idx / trainer.num_training_batches
        end = trainer.current_epoch + (batch_idx + 1) / trainer.num_training_batches
        is_collecting = start >= self._schedule.span
        groups = _parameter_groups(trainer)
        rates = [self._schedule.rate(self.initial, start) * group.setdefault("factor", 1.0) for group in groups]
        if self._torch_scheduler and not is_collecting:
            # It schedules only the first optimiser, whose groups come first.
            scheduled_rates = [float(rate) for rate in self._torch_scheduler.get_last_lr()]
            rates[: len(scheduled_rates)] = scheduled_rates
        if is_collecting or not trainer.lr_scheduler_configs:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate * self._schedule.warmup_factor(end)
        self._read_rate(trainer)

    def _read_rate(self, trainer: Trainer) -> None:
        """Set `rate` from the first optimiser's group whose factor is nearest to 1."""
        main_group = min(trainer.optimizers[0].param_groups, key=lambda group: abs(group["factor"] - 1))
        self.rate = float(main_group["lr"])

    def _step_torch_scheduler(self, trainer: Trainer, interval: str) -> None:
        """Step the user's scheduler, if there is one with this interval and collection has not started."""
        scheduler = self._torch_scheduler
        is_collecting = trainer.current_epoch >= self._schedule.span
        if not scheduler or is_collecting or getattr(self._schedule.scheduler, "interval", None) != interval:
            return
        for group, rate in zip(scheduler.optimizer.param_groups, scheduler.get_last_lr(), strict=True):
            group["lr"] = rate  # Without the warm-up: most schedulers go on from the rate that they find.
        if not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()
        elif self._history and "val_nll" in self._history[-1]:
            scheduler.step(self._history[-1]["val_nll"])


def _parameter_groups(trainer: Trainer) -> list[dict[str, Any]]:
    return [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
