"""The values of `scheduler=`, and the callback that sets the learning rate before each step."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat
from pytorch_lightning import Callback, LightningModule, Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from calib_lightning.base import Settings, Target, UserError, call_target, describe_value

_COLLECTION_SHARE = 0.4  # Of the initial rate, when no collection rate is given.


class _Scheduler(Settings):
    """A learning-rate schedule, which is constant unless a subclass says otherwise."""

    warmup: NonNegativeFloat = 0  # In epochs.

    def final_rate(self, initial: float) -> float:
        """Return the rate at which it ends if no posterior is collected."""
        return initial

    def rate(self, initial: float, final: float, epoch: float, span: int) -> float:
        """Return the rate at a fractional `epoch` before `span`, without the warm-up."""
        return initial

    def flat_epochs(self, span: int) -> int:
        """Count the first epochs, whose rates depend neither on the final rate nor on a longer `span`."""
        return 0


class SwagScheduler(_Scheduler):
    """A rate that holds for half of the span, and falls linearly until 0.9 of it (Maddox et al. 2019)."""

    name: Literal["swag"] = "swag"

    def final_rate(self, initial: float) -> float:
        return 0.01 * initial  # The last iterate of a run at a constant rate would be a straw man.

    def rate(self, initial: float, final: float, epoch: float, span: int) -> float:
        return final if epoch >= 0.9 * span else float(np.interp(epoch / span, [0.5, 0.9], [initial, final]))

    def flat_epochs(self, span: int) -> int:
        return span // 2


class Cosine(_Scheduler):
    """Half a cosine wave, from the end of the warm-up (Loshchilov and Hutter 2017).

    rate = final + (initial − final) (1 + cos πt) / 2,   where t goes from 0 to 1
    """

    name: Literal["cosine"]

    def final_rate(self, initial: float) -> float:
        return 0

    def rate(self, initial: float, final: float, epoch: float, span: int) -> float:
        progress = (epoch - self.warmup) / (span - self.warmup) if epoch > self.warmup else 0
        return final + (initial - final) * (1 + math.cos(math.pi * progress)) / 2


class Constant(_Scheduler):
    name: Literal["constant"]

    def flat_epochs(self, span: int) -> int:
        return span


class CustomScheduler(_Scheduler, Target):
    """`scheduler=custom`: any torch scheduler. Any further `+scheduler.x=` goes to its constructor."""

    name: Literal["custom"]
    interval: Literal["epoch", "step"]

    def build(self, optimizer: Optimizer) -> LRScheduler:
        scheduler = call_target(self.config, "scheduler", optimizer)
        if not isinstance(scheduler, LRScheduler):
            raise UserError(
                f"scheduler._target_={self.target} must make a torch LRScheduler, not {describe_value(scheduler)}"
            )
        return scheduler


SchedulerSettings = Annotated[SwagScheduler | Cosine | Constant | CustomScheduler, Field(discriminator="name")]


@dataclass(frozen=True)
class LearningRateSchedule:
    """The scheduler over `span` epochs. If it `collects`, it ends at the collection rate, which then stays."""

    scheduler: SchedulerSettings
    span: int
    collects: bool = False
    collection_lr: float | None = None

    def __post_init__(self) -> None:
        if self.scheduler.warmup > self.span:
            end = "collection starts (method.start)" if self.collects else "training ends"
            raise UserError(f"scheduler.warmup={self.scheduler.warmup:g} is in epochs, and {end} after {self.span}")

    def rate(self, initial: float, epoch: float) -> float:
        """Return the rate at a fractional epoch, without the warm-up."""
        if self.collects:
            final = self.collection_lr or _COLLECTION_SHARE * initial
        else:
            final = self.scheduler.final_rate(initial)
        return final if epoch >= self.span else self.scheduler.rate(initial, final, epoch, self.span)

    def warmup_factor(self, epoch: float) -> float:
        """Return what the warm-up multiplies the rate by, in the step that ends at this fractional epoch."""
        return min(1, epoch / self.scheduler.warmup) if self.scheduler.warmup else 1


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
