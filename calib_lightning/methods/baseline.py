"""Plain training: the rival that every other method is measured against."""

from collections.abc import Iterator
from typing import Any, Literal

from calib_lightning.methods.fitted import Fitted, validated
from calib_lightning.methods.method import OverAnyClassifier
from calib_lightning.predictors.members import Members
from calib_lightning.predictors.predictor import Predictor
from calib_lightning.store.predictors import PredictorInfo
from calib_lightning.training.job import Job
from calib_lightning.training.schedules import Schedule
from calib_lightning.training.stage import Learner, Stage, Trained


def baseline_stage(
    job: Job, parent: Stage | None = None, name: str = "baseline", learner: Learner | None = None
) -> Stage:
    epochs = job.trainers.max_epochs
    return Stage(name, Schedule(job.scheduler, epochs), epochs, parent, learner)


def fit_baseline(job: Job, trained: Trained) -> Fitted:
    info = PredictorInfo(job.baseline, trained.digest, {"members": 1}, training_seconds=trained.seconds)
    return validated(job, info, Predictor(Members([trained.network])))


class Baseline(OverAnyClassifier):
    """`method=sgd`, `adam` and `custom`: one stage, whose predictor is named for the optimiser or the user's class."""

    name: Literal["sgd", "adam", "custom"]

    def predictor_names(self, baseline: str) -> list[str]:
        return [baseline]

    def label(self, baseline: str) -> str:
        return baseline

    def training_settings(self) -> dict[str, Any]:
        return {"name": "baseline"} | (self.custom_class or {})

    def stages(self, job: Job) -> list[Stage]:
        return [baseline_stage(job)]

    def fit(self, job: Job) -> Iterator[Fitted]:
        yield fit_baseline(job, job.trained(baseline_stage(job)))
