"""The rivals that every other method is measured against: plain training, and a model as it comes."""

from collections.abc import Iterator
from typing import Any, Literal

from calib_lightning.base import UserError, copy_model
from calib_lightning.evaluation import function_digest
from calib_lightning.methods.fitted import FittedPredictor, attach_validation_outputs
from calib_lightning.methods.method import CustomisableMethod, Method
from calib_lightning.models import weights_digest
from calib_lightning.predictors import Members, Predictor
from calib_lightning.runs import PredictorInfo
from calib_lightning.training import Job, Learner, LearningRateSchedule, Stage, TrainedStage, TrainingOptions

_DATA_LEAKAGE_WARNING = (
    "if the model was trained on this data's training images, its calibrators and guarantees rest on images it has seen"
)


def baseline_stage(
    job: Job, parent: Stage | None = None, name: str = "baseline", learner: Learner | None = None
) -> Stage:
    """Return a stage that follows the job's schedule to the last epoch, and collects nothing."""
    epochs = job.trainers.max_epochs
    return Stage(name, LearningRateSchedule(job.scheduler, epochs), epochs, parent, learner)


def fit_baseline(job: Job, trained: TrainedStage) -> FittedPredictor:
    """Make the baseline's predictor, which is the trained network alone."""
    info = PredictorInfo(job.baseline, trained.digest, {"members": 1}, training_seconds=trained.seconds)
    return attach_validation_outputs(job, info, Predictor(Members([trained.network])))


class Baseline(CustomisableMethod):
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

    def fit(self, job: Job) -> Iterator[FittedPredictor]:
        yield fit_baseline(job, job.trained(baseline_stage(job)))


class Pretrained(Method):
    """`method=pretrained`: the model with the weights that it comes with, and no training."""

    name: Literal["pretrained"]

    def predictor_names(self, baseline: str) -> list[str]:
        return [self.name]

    def check(self, job: Job) -> None:
        super().check(job)
        if job.options != TrainingOptions():
            raise UserError("method=pretrained trains nothing, so training.* has no effect on it")
        classes = len(job.splits.classes)
        has_random_weights = weights_digest(job.network) != weights_digest(job.new_network(classes, job.seed + 1))
        if has_random_weights or self._has_blank_head(job):
            raise UserError(
                f"a model that is not trained needs weights for every layer, and this has none for {classes} classes: "
                "give model.weights=, list all of its classes in data.classes, or fine-tune it with another method"
            )

    def stages(self, job: Job) -> list[Stage]:
        return []

    def fit(self, job: Job) -> Iterator[FittedPredictor]:
        network = copy_model(job.network).requires_grad_(False).eval().to(job.trainers.device)
        network_digest = function_digest(
            network, weights_digest(network), job.run.records, job.splits.test, job.inference.identity
        )
        warnings = [] if job.data.is_audit else [_DATA_LEAKAGE_WARNING]
        info = PredictorInfo(self.name, job.inference.identity(network_digest), {"members": 1}, warnings)
        yield attach_validation_outputs(job, info, Predictor(Members([network])))

    def _has_blank_head(self, job: Job) -> bool:
        """Tell whether a head's weights are all zero, as those of a ViT's new head are for every seed."""
        heads = (job.network.backbone.get_submodule(name) for name in job.network.heads)
        return any(not head.weight.any() for head in heads)  # type: ignore[operator]
