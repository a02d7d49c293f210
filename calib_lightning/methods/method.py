"""What a study asks of a method."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Self

from pydantic import ConfigDict, model_validator

from calib_lightning.base import (
    TARGET,
    CalibratorName,
    OneOrMore,
    Settings,
    Stopwatch,
    UserError,
    ZeroOrMore,
    distributed,
)
from calib_lightning.evaluation import NamedPredictor, TuneOn
from calib_lightning.methods.distilled import students
from calib_lightning.methods.fitted import Fitted, calibrate, mirrored, validation_nll
from calib_lightning.methods.footprint import Footprint
from calib_lightning.predictors import check_calibrators
from calib_lightning.runs import ADAPT, BASELINE_NAMES, PredictorInfo, add_timing
from calib_lightning.training import Job, Schedule, Stage


class Method(Settings, ABC):
    """The settings of one value of `method=`, with the stages that it trains and the predictors that come of them."""

    name: str
    predictors: OneOrMore[str] | None
    calibrators: ZeroOrMore[CalibratorName]
    tune_on: TuneOn = "clean"

    # These can change without training again.
    evaluation_settings: ClassVar[set[str]] = {"predictors", "calibrators", "tune_on"}

    @abstractmethod
    def predictor_names(self, baseline: str) -> list[str]:
        """The names of its predictors. `baseline` is that of the one that plain training gives."""

    @abstractmethod
    def stages(self, job: Job) -> list[Stage]:
        """The training that the wanted predictors need, in order. Each stage brings its parent."""

    @abstractmethod
    def fit(self, job: Job) -> Iterator[Fitted]:
        """The wanted predictors, from finished training."""

    def train(self, job: Job) -> None:
        """Does what is left of its stages."""
        for stage in self.stages(job):
            job.train(stage)

    def check(self, job: Job) -> None:
        """Refuse, before any work, what cannot succeed."""
        self.shown_names(job)
        self.check_schedule(job)
        check_calibrators(self.calibrators, len(job.splits.classes))

    def check_schedule(self, job: Job) -> None:
        """Refuses a job with too few epochs or steps for what is to happen in them."""
        Schedule(job.scheduler, job.trainers.max_epochs)  # It refuses a warm-up that is too long.

    def passes_of(self, job: Job, name: str) -> int:
        """Says, before any training, how many forward passes a predictor will take for an image."""
        return 1

    def fitting_passes(self, job: Job) -> int:
        """Says, before any training, about how many images will go through a network in `fit`."""
        return len(job.splits.validation) * sum(self.passes_of(job, name) for name in self.wanted(job))

    def footprint(self, job: Job) -> Footprint:
        """Says what its posteriors and members will take."""
        return Footprint(0, 0, 0)

    def for_dry_run(self, job: Job, steps: int) -> Self:
        """Returns the method with two members, to be trained for two epochs of so many `steps`."""
        return self.with_members(2)

    def with_members(self, most: int) -> Self:
        members = getattr(self, "members", None) if "members" in type(self).model_fields else None
        return self.model_copy(update={"members": min(most, members)}) if members else self

    def label(self, baseline: str) -> str:
        return self.name

    def training_settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=self.evaluation_settings, exclude_defaults=True)

    @property
    def custom_class(self) -> dict[str, Any] | None:
        """The `_target_` and the arguments of the user's own `Classifier`, if one is trained."""
        return self.model_extra or None

    def settings_of(self, job: Job, name: str) -> dict[str, Any]:
        """Those that bear on one predictor. A comparison takes predictors that agree in them for the same."""
        if name == job.baseline:
            return self.custom_class or {}
        return self.model_dump(mode="json", exclude={"name", *Method.evaluation_settings})

    def origin_of(self, name: str) -> tuple[str, list[int]]:
        """The method that a predictor comes from, and the numbers that tell it from others of that method."""
        return name, []

    def is_baseline(self, job: Job, name: str) -> bool:
        return name == job.baseline and not job.custom

    def wanted(self, job: Job) -> list[str]:
        """The predictors that `method.predictors` asks for. `swagbm` also asks for `swagbm_5`."""
        offered = self.predictor_names(job.baseline)
        names = {name: {name, self.origin_of(name)[0]} for name in offered}
        if job.name and job.name not in offered:
            names[offered[-1]].add(job.name)
        if unknown := set(self.predictors or []).difference(*names.values()):
            raise UserError(f"method.predictors: no {min(unknown)} here; {self.name} has {', '.join(offered)}")
        return [name for name in offered if self.predictors is None or names[name].intersection(self.predictors)]

    def own(self, job: Job) -> str:
        """The predictor that stands for the run: the method's own, unless `method.predictors` leaves it out."""
        return self.wanted(job)[-1]

    def shown_names(self, job: Job) -> dict[str, str]:
        """Every name that a report of this run can show, with the predictor that it is or is a variant of."""
        own, calibrators = self.own(job), ["", *(f"+{kind}" for kind in [*self.calibrators, *[ADAPT] * job.adapt])]
        suffixes = [tta + kind for tta in ["", *[f"+{job.tta}"] * bool(job.tta)] for kind in calibrators]
        shown = [
            ((job.name if job.name and key == own else key) + suffix, key)
            for key in self.predictor_names(job.baseline)
            for suffix in suffixes
        ]
        for name, count in Counter(name.casefold() for name, _ in shown).items():
            if count > 1:
                raise UserError(
                    f"two of this run's predictors would be called {name}: choose another name= or class name"
                )
        return dict(shown)

    def entries(self, job: Job, only: str | None = None) -> list[NamedPredictor]:
        """Each wanted predictor and student, or `only` one, followed by its variants with calibrators and `tta`."""
        stopwatch, chosen, own = Stopwatch(), self._narrowed(only) if only else self, self.own(job)
        entries = distributed.rank_zero_first(
            lambda: [entry for fitted in chosen.fit(job) for entry in self._variants(job, fitted)]
        )
        distributed.require_same([entry.info.digest for entry in entries], "weights")
        add_timing(job.run.records, "fit", stopwatch.lap())
        entries = [replace(each, info=_named(each.info, own, job.name)) for each in entries]
        return entries if only else entries + distributed.rank_zero_first(lambda: self._students(job, entries))

    def named(self, job: Job, name: str | None, setting: str) -> tuple[NamedPredictor, list[NamedPredictor]]:
        """The predictor that a report shows under this name, by default the run's own, and all variants of it."""
        shown, name = self.shown_names(job), name or job.name or self.own(job)
        family = self.entries(job, only=shown[name]) if name in shown else []
        if not (found := [each for each in family if each.info.name == name]):
            raise UserError(f"{setting}={name} is not one of {', '.join([each.info.name for each in family] or shown)}")
        return found[0], family

    def fit_one(self, job: Job, name: str) -> Fitted:
        return next(self._narrowed(name).fit(job))

    def entry(self, job: Job, name: str) -> NamedPredictor:
        """One predictor, with no calibrator."""
        return next(self._variants(job, self.fit_one(job, name)))

    def _students(self, job: Job, teachers: list[NamedPredictor]) -> list[NamedPredictor]:
        found = students(job, {each.info.file_name: each.info.name for each in teachers})
        return [entry for fitted in found for entry in self._family(job, fitted, self._tuned(fitted.info.settings))]

    def _tuned(self, settings: dict[str, Any]) -> dict[str, Any]:
        return settings if self.tune_on == "clean" else settings | {"tune_on": self.tune_on}

    def _narrowed(self, name: str) -> Self:
        return self.model_copy(update={"predictors": [name]})

    def _variants(self, job: Job, fitted: Fitted) -> Iterator[NamedPredictor]:
        name, members = fitted.info.name, fitted.predictor.members
        settings, (method, variant) = self.settings_of(job, name), self.origin_of(name)
        tuned = self._tuned(settings)
        info = replace(
            fitted.info,
            metadata=fitted.info.metadata | ({"members": members.count} if members.count > len(members) else {}),
            settings=tuned if "auto" in settings.values() else settings,
            passes=fitted.predictor.passes,
            method=method,
            variant=variant,
            is_baseline=self.is_baseline(job, name),
        )
        return self._family(job, replace(fitted, info=info), tuned)

    def _family(self, job: Job, fitted: Fitted, tuned: dict[str, Any]) -> Iterator[NamedPredictor]:
        """`tuned` are the settings of the calibrated variants."""
        yield from self._with_calibrators(job, fitted, tuned)
        if job.tta:
            yield from self._with_calibrators(job, mirrored(job, fitted), tuned)

    def _with_calibrators(self, job: Job, fitted: Fitted, tuned: dict[str, Any]) -> Iterator[NamedPredictor]:
        info = fitted.info
        if not len(job.splits.validation):  # An audit that keeps no image back.
            yield NamedPredictor(info, fitted.predictor)
            return
        metadata = info.metadata | {"validation_nll": validation_nll(job, fitted.validation)}
        yield NamedPredictor(replace(info, metadata=metadata), fitted.predictor, fitted.redraw)
        for kind in self.calibrators:
            yield calibrate(job, replace(fitted, info=replace(info, settings=tuned)), kind)


def _named(info: PredictorInfo, own: str, name: str | None) -> PredictorInfo:
    """The variants of the predictor `own` get the `name`. Weights from elsewhere become a baseline by taking one's."""
    if name is None or info.key != own + (tta := f"+{info.tta}" * bool(info.tta)):
        return info
    name += tta
    return replace(info.named(name), is_baseline=info.is_baseline or (name in BASELINE_NAMES and not info.calibrator))


class OverAnyClassifier(Method):
    """A method that can train a user's own `Classifier`. Any further `+method.x=` then goes to its constructor."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _arguments_need_a_class(self) -> Self:
        if self.model_extra and TARGET not in self.model_extra:
            raise ValueError(f"there is no setting method.{next(iter(self.model_extra))}")
        return self
