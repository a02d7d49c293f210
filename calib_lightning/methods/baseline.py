"""The rivals that every other method is measured against: plain training, and a model as it comes."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Self, get_args

from pydantic import PositiveInt

from calib_lightning import training
from calib_lightning.base import TARGET, UserError, bind_target, copy_model
from calib_lightning.evaluation import function_digest
from calib_lightning.methods.custom_posterior import fit_sampled
from calib_lightning.methods.fitted import FittedPredictor, attach_validation_outputs
from calib_lightning.methods.footprint import MemoryFootprint, weight_bytes
from calib_lightning.methods.method import CustomisableMethod, Method
from calib_lightning.models import weights_digest
from calib_lightning.predictors import Members, Predictor
from calib_lightning.runs import PredictorInfo
from calib_lightning.training import (
    Job,
    Learner,
    LearningRateSchedule,
    Stage,
    TrainedStage,
    TrainingOptions,
)

_USUAL_MEMBERS = 30  # The draws from a user's posterior.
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
    posterior_members: PositiveInt | None = None  # `method.members`, if the user's class has `sample`.

    evaluation_settings: ClassVar[set[str]] = {*Method.evaluation_settings, "posterior_members"}

    def predictor_names(self, baseline: str) -> list[str]:
        return [baseline, f"{baseline}_sampled"] if self.posterior_members else [baseline]

    def label(self, baseline: str) -> str:
        return baseline

    def training_settings(self) -> dict[str, Any]:
        return {"name": "baseline"} | (self.custom_class or {})

    def settings_of(self, job: Job, name: str) -> dict[str, Any]:
        settings = self.custom_class or {}
        return settings if name == job.baseline else settings | {"members": self.posterior_members}

    def passes_of(self, job: Job, name: str) -> int:
        return 1 if name == job.baseline else self.posterior_members or 1

    def footprint(self, job: Job) -> MemoryFootprint:
        return MemoryFootprint(0, (self.posterior_members or 0) * weight_bytes(job.network), 0)

    def with_members(self, most: int) -> Self:
        return self.model_copy(
            update={"posterior_members": self.posterior_members and min(most, self.posterior_members)}
        )

    def stages(self, job: Job) -> list[Stage]:
        return [baseline_stage(job)]

    def fit(self, job: Job) -> Iterator[FittedPredictor]:
        stage = baseline_stage(job)
        trained = job.trained(stage)
        for name in self.wanted(job):
            if name == job.baseline:
                yield fit_baseline(job, trained)
            else:
                yield fit_sampled(job, stage, trained, name, self.passes_of(job, name))


def with_posterior_members(method: dict[str, Any]) -> dict[str, Any]:
    """Return the settings `method.*`, with `members` as the number of draws if they name a class that has `sample`.

    For any other class of the user's it is an argument of the constructor.
    """
    if method.get("name") not in get_args(Baseline.model_fields["name"].annotation) or TARGET not in method:
        return method
    others = {key: value for key, value in method.items() if key != "members"}
    if training.has_posterior(bind_target({TARGET: method[TARGET]}, "method").func):
        members = method.get("members")
        return others | {
            "posterior_members": method.get("posterior_members") or _USUAL_MEMBERS if members is None else members
        }
    return (others if method.get("members") is None else method) | {"posterior_members": None}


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
