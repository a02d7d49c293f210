"""What a study asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from calib_lightning.base.errors import UserError
from calib_lightning.base.settings import CalibratorName, OneOrMore, Settings, ZeroOrMore
from calib_lightning.evaluation.evaluate import NamedPredictor
from calib_lightning.evaluation.tuning import TuneOn
from calib_lightning.methods.calibrators import calibrate
from calib_lightning.methods.fitted import Fitted, validation_nll
from calib_lightning.predictors.calibrators import check_calibrators
from calib_lightning.runtime import distributed
from calib_lightning.runtime.work import Stopwatch
from calib_lightning.store.records import method_of
from calib_lightning.store.timings import add_timing
from calib_lightning.training.job import Job


class Method(Settings, ABC):
    name: str
    predictors: OneOrMore[str] | None
    calibrators: ZeroOrMore[CalibratorName]
    tune_on: TuneOn = "clean"

    # These can change without training again.
    evaluation_settings: ClassVar[set[str]] = {"predictors", "calibrators", "tune_on"}

    @abstractmethod
    def predictor_names(self, baseline: str) -> list[str]:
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
        check_calibrators(self.calibrators, len(job.splits.classes))

    def label(self, baseline: str) -> str:
        return self.name

    def training_settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=self.evaluation_settings, exclude_defaults=True)

    def settings_of(self, job: Job, name: str) -> dict[str, Any]:
        """Those that bear on one predictor. A comparison takes predictors that agree in them for the same."""
        if name == job.optimizer.name:
            return {}
        return self.model_dump(mode="json", exclude={"name", *Method.evaluation_settings})

    def wanted(self, job: Job) -> list[str]:
        """The offered predictors that `method.predictors` names. `swagbm` also names `swagbm_5`."""
        offered = self.predictor_names(job.optimizer.name)
        names = {name: {name, method_of(name)} for name in offered}
        if unknown := set(self.predictors or []).difference(*names.values()):
            raise UserError(f"method.predictors: no {min(unknown)} here; {self.name} has {', '.join(offered)}")
        return [name for name in offered if self.predictors is None or names[name].intersection(self.predictors)]

    def own(self, job: Job) -> str:
        """The predictor that stands for the run: the method's own, unless `method.predictors` leaves it out."""
        return self.wanted(job)[-1]

    def entries(self, job: Job) -> list[NamedPredictor]:
        """Each predictor, followed by its calibrated variants."""
        stopwatch = Stopwatch()
        entries = distributed.rank_zero_first(
            lambda: [entry for fitted in self.fit(job) for entry in self._variants(job, fitted)]
        )
        distributed.require_same([entry.info.digest for entry in entries], "weights")
        add_timing(job.run.records, "fit", stopwatch.lap())
        return entries

    def fit_one(self, job: Job, name: str) -> Fitted:
        return next(self.model_copy(update={"predictors": [name]}).fit(job))

    def entry(self, job: Job, name: str) -> NamedPredictor:
        """One predictor, with no calibrator."""
        return next(self._variants(job, self.fit_one(job, name)))

    def _variants(self, job: Job, fitted: Fitted) -> Iterator[NamedPredictor]:
        settings = self.settings_of(job, fitted.info.name)
        tuned = settings if self.tune_on == "clean" else settings | {"tune_on": self.tune_on}
        info = replace(fitted.info, settings=tuned if "auto" in settings.values() else settings)
        info = replace(info, passes=fitted.predictor.passes)
        if not len(job.splits.validation):  # An audit that keeps no image back.
            yield NamedPredictor(info, fitted.predictor)
            return
        metadata = info.metadata | {"validation_nll": validation_nll(job, fitted.validation)}
        yield NamedPredictor(replace(info, metadata=metadata), fitted.predictor, fitted.redraw)
        for kind in self.calibrators:
            yield calibrate(job, replace(fitted, info=replace(info, settings=tuned)), kind)
