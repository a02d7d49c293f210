"""Evidential learning (Sensoy et al. 2018), and binary evidential learning (Pautsch et al. 2023)."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt
from torch import nn

from calib_lightning.base import UserError, copy_model, derive_seed, digest, format_bytes, free_memory
from calib_lightning.methods.baseline import baseline_stage
from calib_lightning.methods.fitted import Fitted, validated
from calib_lightning.methods.method import Method
from calib_lightning.models import SideBySide
from calib_lightning.predictors import Dirichlet, Evidence, Members, OneVsRest, Predictor
from calib_lightning.runs import PredictorInfo
from calib_lightning.training import BinaryEvidentialClassifier, EvidentialClassifier, Job, Learner, Stage


class _Evidential(Method):
    evidence: Evidence
    kl_weight: NonNegativeFloat
    kl_epochs: NonNegativeInt
    correct_evidence_weight: NonNegativeFloat = 0

    def predictor_names(self, baseline: str) -> list[str]:
        return [self.name]

    def check(self, job: Job) -> None:
        super().check(job)
        for option in ("loss", "label_smoothing", "focal_gamma", "class_weights"):
            if getattr(job.options, option):
                raise UserError(f"training.{option} changes the cross-entropy, and method={self.name} has another loss")

    def settings_of(self, job: Job, name: str) -> dict[str, Any]:
        settings = super().settings_of(job, name)
        if not self.correct_evidence_weight:  # So that it is pooled with runs whose records lack that setting.
            del settings["correct_evidence_weight"]
        return settings

    def stages(self, job: Job) -> list[Stage]:
        return [self._stage(job)]

    def fit(self, job: Job) -> Iterator[Fitted]:
        trained = job.trained(self._stage(job))
        info = PredictorInfo(
            self.name, digest(trained.digest, self.evidence), {"members": 1}, training_seconds=trained.seconds
        )
        yield validated(job, info, Predictor(Members([trained.network]), self._readout()))

    def _stage(self, job: Job) -> Stage:
        terms = self.model_dump(include={"kl_weight", "kl_epochs", "correct_evidence_weight"})
        module = partial(self._module(), readout=self._readout(), **terms)
        return baseline_stage(job, name=self.name, learner=Learner(lambda: self._network(job), job.seed, module))

    def _network(self, job: Job) -> nn.Module:
        return copy_model(job.network)

    def _readout(self) -> Dirichlet | OneVsRest:
        return Dirichlet(self.evidence)

    def _module(self) -> type[EvidentialClassifier]:
        return EvidentialClassifier


class Evidential(_Evidential):
    name: Literal["evidential"]


class BinaryEvidential(_Evidential):
    name: Literal["binary_evidential"]
    separate: bool

    def check(self, job: Job) -> None:
        super().check(job)
        outputs, classes = self._outputs(job), len(job.splits.classes)
        one = job.new_network(outputs, job.seed)  # A user's model may not take another number of outputs.
        needed = classes * (2 + job.optimizer.state_vectors) * sum(parameter.nbytes for parameter in one.parameters())
        if self.separate and needed > (free := free_memory(job.trainers.device)):
            raise UserError(
                f"{classes} separate networks need {format_bytes(needed)} to train, and {format_bytes(free)} is free: "
                "set method.separate=false"
            )

    def _outputs(self, job: Job) -> int:
        return 2 if self.separate else 2 * len(job.splits.classes)

    def _network(self, job: Job) -> nn.Module:
        if not self.separate:
            return job.new_network(self._outputs(job), job.seed)
        seeds = (derive_seed(job.seed, "class", label) for label in range(len(job.splits.classes)))
        return SideBySide(job.new_network(self._outputs(job), seed) for seed in seeds)

    def _readout(self) -> OneVsRest:
        return OneVsRest(self.evidence)

    def _module(self) -> type[EvidentialClassifier]:
        return BinaryEvidentialClassifier
