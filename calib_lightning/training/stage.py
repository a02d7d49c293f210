"""A stage of training: what it trains, from where, and for how long."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from calib_lightning.base import Work
from calib_lightning.training.schedules import LearningRateSchedule

if TYPE_CHECKING:
    from pytorch_lightning import Callback

    from calib_lightning.training.classifier import Classifier

History = list[dict[str, float]]  # One row of metrics for each epoch.

STOPPED_EARLY = "stopped_early"  # A checkpoint that has this key is the end of its stage, whatever its epoch.
WORK_STATE_KEY = "Timekeeper"  # Among a checkpoint's callbacks, the one that has each stage's work.


@dataclass(frozen=True)
class Learner:
    """What a stage trains."""

    initial: Callable[[], nn.Module]  # Makes the network afresh, with the same weights each time.
    seed: int  # Of the shuffling, augmentation and dropout.
    module: Callable[[nn.Module], "Classifier"] | None = None  # Wraps the network. None is a plain `Classifier`.


@dataclass(frozen=True)
class Stage:
    """Training up to the end of epoch `until`, from where `parent` ends or else from the initial weights."""

    name: str
    schedule: LearningRateSchedule
    until: int
    parent: "Stage | None" = None
    learner: Learner | None = None  # None is the job's network and seed.
    collectors: Callable[[], Sequence["Callback"]] | None = None  # Makes the callbacks that collect its posteriors.

    def own(self, history: History) -> History:
        """Return the rows of the stage's own epochs, without its parent's."""
        first_epoch = self.parent.until if self.parent else 0
        return history[first_epoch:]


@dataclass(frozen=True)
class TrainedStage:
    """The end of a stage."""

    network: nn.Module  # Frozen, on the device.
    digest: str  # Of its weights, and of how it is run in evaluation.
    callbacks: dict[str, Any]  # Their states, by state key.
    seconds: float  # Of training, from the initial weights.


def read_stage_work(callbacks: dict[str, Any]) -> dict[str, Work]:
    """Return the work that each stage took, from the callbacks' states in a checkpoint."""
    return {stage: Work(**work) for stage, work in callbacks.get(WORK_STATE_KEY, {}).items()}
