"""MC dropout (Gal and Ghahramani 2016). Its baseline is the same network with dropout off."""

from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveInt
from torch import nn

from calib_lightning.base import UserError, copy_model, derive_seed, digest
from calib_lightning.methods.baseline import baseline_stage, fit_baseline
from calib_lightning.methods.fitted import Fitted, validated
from calib_lightning.methods.method import Method
from calib_lightning.models import in_network
from calib_lightning.predictors import Members, Predictor, dropout_layers, sharing_features, with_masks
from calib_lightning.runs import PredictorInfo
from calib_lightning.training import Job, Learner, Stage

_ADDED_RATE = 0.2


class McDropout(Method):
    name: Literal["mc_dropout"]
    dropout: Annotated[float, Field(gt=0, lt=1)] | None
    members: PositiveInt

    evaluation_settings: ClassVar[set[str]] = {*Method.evaluation_settings, "members"}

    def predictor_names(self, baseline: str) -> list[str]:
        return [baseline, self.name]

    def settings_of(self, job: Job, name: str) -> dict[str, Any]:
        if name == job.baseline and self._added_at(job):  # It is not the baseline of the other methods.
            return {"dropout": self.dropout or _ADDED_RATE}
        return super().settings_of(job, name)

    def check(self, job: Job) -> None:
        super().check(job)
        own = dropout_layers(job.network)
        if own and self.dropout:
            raise UserError("method.dropout is for a model with no dropout: set this model's own, as in model.dropout")
        if not own and job.network.head() is None:
            raise UserError(
                "method=mc_dropout needs a model with an nn.Dropout layer, or a linear one to put it before"
            )

    def stages(self, job: Job) -> list[Stage]:
        return [self._stage(job)]

    def passes_of(self, job: Job, name: str) -> int:
        return self.members if name == self.name and not self._added_at(job) else 1

    def fit(self, job: Job) -> Iterator[Fitted]:
        wanted, trained = self.wanted(job), job.trained(self._stage(job))
        if job.baseline in wanted:
            yield fit_baseline(job, trained)

        def draw(stream: str) -> Predictor:
            layers = dropout_layers(trained.network)
            seeds = (
                {name: derive_seed(job.seed, stream, index, name) for name in layers} for index in range(self.members)
            )
            members, head = [with_masks(trained.network, each) for each in seeds], self._added_at(job)
            return Predictor(sharing_features(members, head, job.example_inputs()) if head else Members(members))

        if self.name in wanted:
            identity = digest(trained.digest, self.name, self.members, job.seed)
            info = PredictorInfo(self.name, identity, {"members": self.members}, training_seconds=trained.seconds)
            yield validated(job, info, draw("member"), cache(lambda: draw("fresh")))

    def _added_at(self, job: Job) -> str | None:
        """The layer that gets dropout before it, if the model has none."""
        return None if dropout_layers(job.network) else in_network(job.network.head())

    def _stage(self, job: Job) -> Stage:
        def initial() -> nn.Module:
            network = copy_model(job.network)
            if self._added_at(job):
                network.add_dropout(self.dropout or _ADDED_RATE)
            return network

        return baseline_stage(job, learner=Learner(initial, job.seed))
