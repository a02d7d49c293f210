"""A model as it comes, with no training: to measure it, calibrate it, or make it a member of an ensemble."""

from collections.abc import Iterator
from typing import Literal

from calib_lightning.base.copying import copy_model
from calib_lightning.base.errors import UserError
from calib_lightning.evaluation.identity import function_digest
from calib_lightning.methods.fitted import Fitted, validated
from calib_lightning.methods.method import Method
from calib_lightning.models.network import weights_digest
from calib_lightning.predictors.members import Members
from calib_lightning.predictors.predictor import Predictor
from calib_lightning.store.predictors import PredictorInfo
from calib_lightning.training.job import Job
from calib_lightning.training.options import TrainingOptions
from calib_lightning.training.stage import Stage

_SEEN = (
    "if the model was trained on this data's training images, its calibrators and guarantees rest on images it has seen"
)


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
