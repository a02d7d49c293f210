"""Evidential learning (Sensoy et al. 2018), and binary evidential learning (Pautsch et al. 2023)."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt
from torch import nn

from calib_lightning import training
from calib_lightning.base import UserError, copy_model, derive_seed, digest, format_bytes, free_memory
from calib_lightning.methods.baseline import baseline_stage
from calib_lightning.methods.fitted import FittedPredictor, attach_validation_outputs
from calib_lightning.methods.method import Method
from calib_lightning.models import SideBySide
from calib_lightning.predictors import Dirichlet, Evidence, Members, OneVsRest, Predictor
from calib_lightning.runs import PredictorInfo
from calib_lightning.training import Job, Learner, Stage


class _Evidential(Method):
    """What both evidential methods share: one stage, which trains a network to give evidence in place of logits."""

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

    def fit(self, job: Job) -> Iterator[FittedPredictor]:
        trained = job.trained(self._stage(job))
        info = PredictorInfo(
            self.name, digest(trained.digest, self.evidence), {"members": 1}, training_seconds=trained.seconds
        )
        yield attach_validation_outputs(job, info, Predictor(Members([trained.network]), self._readout()))

    def _stage(self, job: Job) -> Stage:
        loss_settings = self.model_dump(include={"kl_weight", "kl_epochs", "correct_evidence_weight"})

        def module(network: nn.Module) -> "training.EvidentialClassifier":
            return self._classifier_class()(network, self._readout(), **loss_settings)

        learner = Learner(lambda: self._initial_network(job), job.seed, module)
        return baseline_stage(job, name=self.name, learner=learner)

    def _initial_network(self, job: Job) -> nn.Module:
        return copy_model(job.network)

    def _readout(self) -> Dirichlet | OneVsRest:
        return Dirichlet(self.evidence)

    def _classifier_class(self) -> type["training.EvidentialClassifier"]:
        return training.EvidentialClassifier


class Evidential(_Evidential):
    """`method=evidential`: one Dirichlet over all classes."""

    name: Literal["evidential"]


class BinaryEvidential(_Evidential):
    """`method=binary_evidential`: a yes/no Dirichlet for each class, from one network or from `separate` ones."""

    name: Literal["binary_evidential"]
    separate: bool

    def check(self, job: Job) -> None:
        super().check(job)
        classes = len(job.splits.classes)
        # It is built even if the networks are not separate: a user's model may not take another number of outputs.
        network = job.new_network(self._outputs_per_network(job), job.seed)
        if not self.separate:
            return
        copies = 2 + job.optimizer.state_vectors  # The weights, their gradients and the optimiser's state.
        needed = classes * copies * sum(parameter.nbytes for parameter in network.parameters())
        free = free_memory(job.trainers.device)
        if needed > free:
            raise UserError(
                f"{classes} separate networks need {format_bytes(needed)} to train, and {format_bytes(free)} is free: "
                "set method.separate=false"
            )

    def _outputs_per_network(self, job: Job) -> int:
        return 2 if self.separate else 2 * len(job.splits.classes)

    def _initial_network(self, job: Job) -> nn.Module:
        if not self.separate:
            return job.new_network(self._outputs_per_network(job), job.seed)
        seeds = (derive_seed(job.seed, "class", label) for label in range(len(job.splits.classes)))
        return SideBySide(job.new_network(self._outputs_per_network(job), seed) for seed in seeds)

    def _readout(self) -> OneVsRest:
        return OneVsRest(self.evidence)

    def _classifier_class(self) -> type["training.EvidentialClassifier"]:
        return training.BinaryEvidentialClassifier
