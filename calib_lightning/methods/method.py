"""What a study asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from calib_lightning._console import progress
from calib_lightning._errors import UserError
from calib_lightning._hashing import digest
from calib_lightning._settings import OneOrMore, Settings
from calib_lightning.data.images import to_unit
from calib_lightning.evaluation.evaluate import Entry
from calib_lightning.evaluation.predict import chunk_size, predict
from calib_lightning.predictors.predictor import Predictor
from calib_lightning.predictors.temperature import Temperature, fit_temperature
from calib_lightning.store.records import PredictorInfo
from calib_lightning.training.job import Job


@dataclass(frozen=True)
class Fitted:
    """A predictor before calibration, with its log-probabilities [N, K] on the validation split."""

    info: PredictorInfo
    predictor: Predictor
    validation: Tensor
    redraw: Callable[[], Predictor] | None = None


class Method(Settings, ABC):
    name: str
    predictors: OneOrMore[str] | None
    calibrators: list[Literal["temperature"]]

    # These can change without training again.
    evaluation_settings: ClassVar[set[str]] = {"predictors", "calibrators"}

    @abstractmethod
    def offers(self, baseline: str) -> list[str]:
        """The names of its predictors. `baseline` is the optimiser's name."""

    @abstractmethod
    def train(self, job: Job) -> None:
        """Do what is left of the training that the wanted predictors need."""

    @abstractmethod
    def fit(self, job: Job) -> Iterator[Fitted]:
        """The wanted predictors, from finished training."""

    def check(self, job: Job) -> None:
        """Refuse, before any work, what cannot succeed."""
        self.wanted(job)

    def label(self, baseline: str) -> str:
        return self.name

    def training_settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=self.evaluation_settings, exclude_defaults=True)

    def wanted(self, job: Job) -> list[str]:
        """The offered predictors that `method.predictors` names. `swagbm` also names `swagbm_5`."""
        offered = self.offers(job.optimizer.name)
        names = {name: {name, name.rstrip("0123456789").removesuffix("_")} for name in offered}
        if unknown := set(self.predictors or []).difference(*names.values()):
            raise UserError(f"method.predictors: no {min(unknown)} here; {self.name} has {', '.join(offered)}")
        return [name for name in offered if self.predictors is None or names[name].intersection(self.predictors)]

    def entries(self, job: Job) -> Iterator[Entry]:
        """Each predictor, followed by its calibrated variant."""
        for fitted in self.fit(job):
            info = fitted.info
            facts = info.facts | {"validation_nll": validation_nll(job, fitted.validation)}
            yield Entry(PredictorInfo(info.name, info.digest, facts, info.warnings), fitted.predictor, fitted.redraw)
            if "temperature" in self.calibrators:
                yield _with_temperature(job, fitted)


def _with_temperature(job: Job, fitted: Fitted) -> Entry:
    temperature, warning = fit_temperature(fitted.validation, torch.from_numpy(job.splits.validation.labels))
    calibrator = Temperature(temperature)
    info = PredictorInfo(
        f"{fitted.info.name}+temperature",
        digest(fitted.info.digest, "temperature", job.splits.validation.fingerprint),
        fitted.info.facts
        | {"temperature": temperature, "validation_nll": validation_nll(job, calibrator(fitted.validation))},
        [warning] if warning else [],
    )
    return Entry(info, fitted.predictor.calibrated(calibrator.to(job.trainers.device)))


def predict_validation(job: Job, predictor: Predictor) -> Tensor:
    images = job.splits.validation
    with progress(None, "Validating", total=len(images) * len(predictor.members), unit="pass", leave=False) as bar:
        return predict([predictor], map(to_unit, images.batches(chunk_size(images))), job.data.eval_batch_size, bar)[
            0
        ].log_probs


def validation_nll(job: Job, log_probs: Tensor) -> float:
    return torch.nn.functional.nll_loss(log_probs.double(), torch.from_numpy(job.splits.validation.labels)).item()
