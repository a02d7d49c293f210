"""MC dropout (Gal and Ghahramani 2016). Its baseline is the same network with dropout off."""

from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveInt
from torch import nn

from calib_lightning.base import UserError, copy_model, derive_seed, digest
from calib_lightning.methods.baseline import baseline_stage, fit_baseline
from calib_lightning.methods.fitted import FittedPredictor, attach_validation_outputs
from calib_lightning.methods.method import Method
from calib_lightning.models import name_in_network
from calib_lightning.predictors import Members, Predictor, dropout_layers, share_member_features, with_dropout_masks
from calib_lightning.runs import PredictorInfo
from calib_lightning.training import Job, Learner, Stage

_DEFAULT_DROPOUT_RATE = 0.2  # Of the dropout that is added to a model with none, unless `method.dropout` is set.


class McDropout(Method):
    """`method=mc_dropout`: one trained network, whose members each have fixed dropout masks of their own."""

    name: Literal["mc_dropout"]
    dropout: Annotated[float, Field(gt=0, lt=1)] | None
    members: PositiveInt

    evaluation_settings: ClassVar[set[str]] = {*Method.evaluation_settings, "members"}

    def predictor_names(self, baseline: str) -> list[str]:
        return [baseline, self.name]

    def settings_of(self, job: Job, name: str) -> dict[str, Any]:
        if name == job.baseline and self._head_needing_dropout(job):  # It is not the baseline of the other methods.
            return {"dropout": self.dropout or _DEFAULT_DROPOUT_RATE}
        return super().settings_of(job, name)

    def check(self, job: Job) -> None:
        super().check(job)
        has_dropout = bool(dropout_layers(job.network))
        if has_dropout and self.dropout:
            raise UserError("method.dropout is for a model with no dropout: set this model's own, as in model.dropout")
        if not has_dropout and job.network.head() is None:
            raise UserError(
                "method=mc_dropout needs a model with an nn.Dropout layer, or a linear one to put it before"
            )

    def stages(self, job: Job) -> list[Stage]:
        return [self._stage(job)]

    def passes_of(self, job: Job, name: str) -> int:
        return self.members if name == self.name and not self._head_needing_dropout(job) else 1

    def fit(self, job: Job) -> Iterator[FittedPredictor]:
        wanted = self.wanted(job)
        trained = job.trained(self._stage(job))
        if job.baseline in wanted:
            yield fit_baseline(job, trained)

        def draw(stream: str) -> Predictor:
            layers = dropout_layers(trained.network)
            members = []
            for index in range(self.members):
                seed_by_layer = {name: derive_seed(job.seed, stream, index, name) for name in layers}
                members.append(with_dropout_masks(trained.network, seed_by_layer))
            head = self._head_needing_dropout(job)
            return Predictor(share_member_features(members, head, job.example_inputs()) if head else Members(members))

        if self.name in wanted:
            identity = digest(trained.digest, self.name, self.members, job.seed)
            info = PredictorInfo(self.name, identity, {"members": self.members}, training_seconds=trained.seconds)
            yield attach_validation_outputs(job, info, draw("member"), cache(lambda: draw("fresh")))

    def _head_needing_dropout(self, job: Job) -> str | None:
        """Return the name of the head, which gets dropout before it, or None if the model has dropout already."""
        return None if dropout_layers(job.network) else name_in_network(job.network.head())

    def _stage(self, job: Job) -> Stage:
        def initial() -> nn.Module:
            network = copy_model(job.network)
            if self._head_needing_dropout(job):
                network.add_dropout(self.dropout or _DEFAULT_DROPOUT_RATE)
            return network

        return baseline_stage(job, learner=Learner(initial, job.seed))
