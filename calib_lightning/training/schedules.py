"""The values of `scheduler=`, and the callback that sets the learning rate before each step."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat
from pytorch_lightning import Callback, LightningModule, Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from calib_lightning.base import Settings, Target, UserError, call, describe

_COLLECTION_SHARE = 0.4  # Of the initial rate, when no collection rate is given.


class _Scheduler(Settings):
    warmup: NonNegativeFloat = 0

    def final_rate(self, initial: float) -> float:
        """Where it ends if nothing is collected."""
        return initial

    def rate(self, initial: float, final: float, epoch: float, span: int) -> float:
        """At a fractional `epoch` before `span`, and without the warm-up."""
        return initial

    def flat_epochs(self, span: int) -> int:
        """The whole epochs that do not depend on `final`, nor on a longer `span`."""
        return 0


class SwagScheduler(_Scheduler):
    """Holds for half of the span, and falls linearly until 0.9 of it (Maddox et al. 2019)."""

    name: Literal["swag"] = "swag"

    def final_rate(self, initial: float) -> float:
        return 0.01 * initial  # The last iterate of a run at a constant rate would be a straw man.

    def rate(self, initial: float, final: float, epoch: float, span: int) -> float:
        return final if epoch >= 0.9 * span else float(np.interp(epoch / span, [0.5, 0.9], [initial, final]))

    def flat_epochs(self, span: int) -> int:
        return span // 2


class Cosine(_Scheduler):
    """Half a cosine wave, from the end of the warm-up (Loshchilov and Hutter 2017)."""

    name: Literal["cosine"]

    def final_rate(self, initial: float) -> float:
        return 0

    def rate(self, initial: float, final: float, epoch: float, span: int) -> float:
        done = (epoch - self.warmup) / (span - self.warmup) if epoch > self.warmup else 0
        return final + (initial - final) * (1 + math.cos(math.pi * done)) / 2


class Constant(_Scheduler):
    name: Literal["constant"]

    def flat_epochs(self, span: int) -> int:
        return span


class CustomScheduler(_Scheduler, Target):
    """Any further `+scheduler.x=` goes to its constructor."""

    name: Literal["custom"]
    interval: Literal["epoch", "step"]

    def build(self, optimizer: Optimizer) -> LRScheduler:
        if not isinstance(scheduler := call(self.config, "scheduler", optimizer), LRScheduler):
            raise UserError(
                f"scheduler._target_={self.target} must make a torch LRScheduler, not {describe(scheduler)}"
            )
        return scheduler


SchedulerSettings = Annotated[SwagScheduler | Cosine | Constant | CustomScheduler, Field(discriminator="name")]


@dataclass(frozen=True)
class Schedule:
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
        """At a fractional epoch, and without the warm-up."""
        final = (
            self.collection_lr or _COLLECTION_SHARE * initial if self.collects else self.scheduler.final_rate(initial)
        )
        return final if epoch >= self.span else self.scheduler.rate(initial, final, epoch, self.span)

    def warmth(self, epoch: float) -> float:
        """What the warm-up multiplies the rate by, in the step that ends at this fractional epoch."""
        return min(1, epoch / self.scheduler.warmup) if self.scheduler.warmup else 1


class FollowSchedule(Callback):
    """Ours depend on the epoch and the step alone. A torch scheduler's state goes into the checkpoints.

    Each group of parameters keeps its ratio to the first optimiser's own rate. A method that brings schedulers of its
    own is left to them until collection starts.
    """

    def __init__(self, schedule: Schedule, history: list[dict[str, float]]) -> None:
        self._schedule, self._history = schedule, history
        self._scheduler: LRScheduler | None = None
        self._restored: dict[str, Any] = {}
        self.initial = self.rate = 0.0  # The latter is that of the latest step, as the optimiser had it.

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning restores the optimisers after this, so they still have their first rates.
        settings, optimizer = self._schedule.scheduler, trainer.optimizers[0] if trainer.optimizers else None
        if not isinstance(optimizer, Optimizer) or not all(group.get("lr") for group in _groups(trainer)):
            raise UserError("training needs a torch Optimizer with a positive learning rate, `lr`")
        self.initial = float(optimizer.defaults.get("lr") or optimizer.param_groups[0]["lr"])
        if trainer.lr_scheduler_configs and settings != SwagScheduler():
            raise UserError(f"{type(pl_module).__name__} configures a scheduler of its own, so leave scheduler= alone")
        for group in _groups(trainer):
            if "factor" in group and not trainer.lr_scheduler_configs:
                group["lr"] = self.initial * group["factor"]
            group.setdefault("factor", group.get("initial_lr", group["lr"]) / self.initial)
        if isinstance(settings, CustomScheduler):
            self._scheduler = settings.build(optimizer)
            if self._restored:
                self._scheduler.load_state_dict(self._restored)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch:  # Not at an epoch's end, where its validation NLL is not known yet.
            self._step(trainer, "epoch")
        self._set(trainer, 0)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._set(trainer, batch_idx)
        self._step_before_batch = trainer.global_step

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._read(trainer)  # A method may have changed it.

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step != self._step_before_batch or not pl_module.automatic_optimization:
            self._step(trainer, "step")

    def state_dict(self) -> dict[str, Any]:
        return self._scheduler.state_dict() if self._scheduler else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = dict(state_dict)

    def _set(self, trainer: Trainer, batch_idx: int) -> None:
        start, end = (
            trainer.current_epoch + done / trainer.num_training_batches for done in (batch_idx, batch_idx + 1)
        )
        is_collecting, groups = start >= self._schedule.span, _groups(trainer)
        rates = [self._schedule.rate(self.initial, start) * group.setdefault("factor", 1.0) for group in groups]
        if self._scheduler and not is_collecting:
            own = [float(rate) for rate in self._scheduler.get_last_lr()]
            rates[: len(own)] = own
        if is_collecting or not trainer.lr_scheduler_configs:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate * self._schedule.warmth(end)
        self._read(trainer)

    def _read(self, trainer: Trainer) -> None:
        self.rate = float(min(trainer.optimizers[0].param_groups, key=lambda group: abs(group["factor"] - 1))["lr"])

    def _step(self, trainer: Trainer, interval: str) -> None:
        scheduler, is_collecting = self._scheduler, trainer.current_epoch >= self._schedule.span
        if not scheduler or is_collecting or getattr(self._schedule.scheduler, "interval", None) != interval:
            return
        for group, rate in zip(scheduler.optimizer.param_groups, scheduler.get_last_lr(), strict=True):
            group["lr"] = rate  # Without the warm-up: most schedulers go on from the rate that they find.
        if not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()
        elif self._history and "val_nll" in self._history[-1]:
            scheduler.step(self._history[-1]["val_nll"])


def _groups(trainer: Trainer) -> list[dict[str, Any]]:
    return [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
