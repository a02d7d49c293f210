"""The rivals that every other method is measured against: plain training, and a model as it comes."""

from collections.abc import Iterator
from typing import Any, Literal

from calib_lightning.base import UserError, copy_model
from calib_lightning.evaluation import function_digest
from calib_lightning.methods.fitted import Fitted, validated
from calib_lightning.methods.method import Method, OverAnyClassifier
from calib_lightning.models import weights_digest
from calib_lightning.predictors import Members, Predictor
from calib_lightning.runs import PredictorInfo
from calib_lightning.training import Job, Learner, Schedule, Stage, Trained, TrainingOptions

_SEEN = (
    "if the model was trained on this data's training images, its calibrators and guarantees rest on images it has seen"
)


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


class Pretrained(Method):
    name: Literal["pretrained"]

    def predictor_names(self, baseline: str) -> list[str]:
        return [self.name]

    def check(self, job: Job) -> None:
        super().check(job)
        if job.options != TrainingOptions():
            raise UserError("method=pretrained trains nothing, so training.* has no effect on it")
        classes = len(job.splits.classes)
        is_random = weights_digest(job.network) != weights_digest(job.new_network(classes, job.seed + 1))
        if is_random or self._blank_head(job):
            raise UserError(
                f"a model that is not trained needs weights for every layer, and this has none for {classes} classes: "
                "give model.weights=, list all of its classes in data.classes, or fine-tune it with another method"
            )

    def stages(self, job: Job) -> list[Stage]:
        return []

    def fit(self, job: Job) -> Iterator[Fitted]:
        network = copy_model(job.network).requires_grad_(False).eval().to(job.trainers.device)
        function = function_digest(
            network, weights_digest(network), job.run.records, job.splits.test, job.inference.identity
        )
        info = PredictorInfo(
            self.name, job.inference.identity(function), {"members": 1}, [_SEEN] * (not job.data.is_audit)
        )
        yield validated(job, info, Predictor(Members([network])))

    def _blank_head(self, job: Job) -> bool:
        """A ViT's new head starts from zero, so it does not depend on the seed."""
        return any(not job.network.backbone.get_submodule(head).weight.any() for head in job.network.heads)  # type: ignore[operator]
