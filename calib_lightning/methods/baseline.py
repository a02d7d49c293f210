"""Plain training with a decaying learning rate: the rival that every other method is measured against."""

from collections.abc import Iterator
from typing import Any, Literal

from calib_lightning.methods.fitted import Fitted, validated
from calib_lightning.methods.method import Method
from calib_lightning.predictors.predictor import Predictor
from calib_lightning.store.records import PredictorInfo
from calib_lightning.training.job import Job, Learner, Stage, Trained
from calib_lightning.training.optimizers import Schedule

_FINAL_SHARE = 0.01  # Of the initial rate. The last iterate of a run at a constant rate would be a straw man.


def baseline_stage(
    job: Job, parent: Stage | None = None, name: str = "baseline", learner: Learner | None = None
) -> Stage:
    rate, epochs = job.optimizer.lr, job.trainers.max_epochs
    return Stage(name, Schedule(rate, _FINAL_SHARE * rate, epochs), epochs, parent, learner)


def fit_baseline(job: Job, trained: Trained) -> Fitted:
    info = PredictorInfo(job.optimizer.name, trained.digest, {"members": 1}, training_seconds=trained.seconds)
    return validated(job, info, Predictor([trained.network]))


class Baseline(Method):
    """`method=sgd` and `method=adam`. They differ in the optimiser that they select, and are named for it."""

    name: Literal["sgd", "adam"]

    def predictor_names(self, baseline: str) -> list[str]:
        return [baseline]

    def label(self, baseline: str) -> str:
        return baseline

    def training_settings(self) -> dict[str, Any]:
        return {"name": "baseline"}

    def train(self, job: Job) -> None:
        job.train(baseline_stage(job))

    def fit(self, job: Job) -> Iterator[Fitted]:
        yield fit_baseline(job, job.trained(baseline_stage(job)))
