"""The values of `scheduler=`, and the learning rate that each gives."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat

from calib_lightning.base import Settings, Target, UserError, call_target, describe_value

if TYPE_CHECKING:
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler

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

    def build(self, optimizer: "Optimizer") -> "LRScheduler":
        from torch.optim.lr_scheduler import LRScheduler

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
