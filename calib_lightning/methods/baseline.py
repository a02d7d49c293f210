"""Plain training with a decaying learning rate: the rival that every other method is measured against."""

from collections.abc import Iterator
from typing import Any, Literal

from calib_lightning.methods.method import Fitted, Method, predict_validation
from calib_lightning.predictors.predictor import Predictor
from calib_lightning.store.checkpoints import remembered
from calib_lightning.store.records import PredictorInfo
from calib_lightning.training.job import Job, Stage
from calib_lightning.training.optimizers import Schedule

_FINAL_SHARE = 0.01  # Of the initial rate. The last iterate of a run at a constant rate would be a straw man.


def baseline_stage(job: Job, parent: Stage | None = None) -> Stage:
    rate, epochs = job.optimizer.lr, job.trainers.max_epochs
    return Stage("baseline", Schedule(rate, _FINAL_SHARE * rate, epochs), epochs, parent)


def fit_baseline(job: Job) -> Fitted:
    trained = job.trained(baseline_stage(job))
    info, predictor = PredictorInfo(job.optimizer.name, trained.digest, {"members": 1}), Predictor([trained.network])
    path = job.run.checkpoints / "fitted" / f"{info.name}-{info.digest}.pt"
    return Fitted(
        info, predictor, remembered(path, lambda: {"validation": predict_validation(job, predictor)})["validation"]
    )


class Baseline(Method):
    """`method=sgd` and `method=adam`. They differ in the optimiser that they select, and are named for it."""

    name: Literal["sgd", "adam"]

    def offers(self, baseline: str) -> list[str]:
        return [baseline]

    def label(self, baseline: str) -> str:
        return baseline

    def training_settings(self) -> dict[str, Any]:
        return {"name": "baseline"}

    def train(self, job: Job) -> None:
        job.train(baseline_stage(job))

    def fit(self, job: Job) -> Iterator[Fitted]:
        yield fit_baseline(job)
