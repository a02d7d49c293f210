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
    Target,
    UserError,
    ZeroOrMore,
    distributed,
)
from calib_lightning.evaluation import NamedPredictor, TuneOn
from calib_lightning.methods.custom_scores import add_custom_scores
from calib_lightning.methods.distilled import load_students
from calib_lightning.methods.fitted import (
    FittedPredictor,
    average_folds,
    fit_calibrated_variant,
    make_mirrored_variant,
    validation_nll,
)
from calib_lightning.methods.footprint import MemoryFootprint
from calib_lightning.predictors import calibrator_name, check_calibrators
from calib_lightning.runs import ADAPT, BASELINE_NAMES, PredictorInfo, add_timing
from calib_lightning.training import Job, LearningRateSchedule, Stage


class Method(Settings, ABC):
    """The settings of one value of `method=`, with the stages that it trains and the predictors that come of them."""

    name: str
    predictors: OneOrMore[str] | None
    calibrators: ZeroOrMore[CalibratorName | Target]
    tune_on: TuneOn = "clean"

    # These can change without training again.
    evaluation_settings: ClassVar[set[str]] = {"predictors", "calibrators", "tune_on"}

    @abstractmethod
    def predictor_names(self, baseline: str) -> list[str]:
        """Return the names of the method's predictors. `baseline` is the name of the one that plain training gives."""

    @abstractmethod
    def stages(self, job: Job) -> list[Stage]:
        """Return the stages that the wanted predictors need, in order. Each stage brings its parent."""

    @abstractmethod
    def fit(self, job: Job) -> Iterator[FittedPredictor]:
        """Yield the wanted predictors, from finished training."""

    def train(self, job: Job) -> None:
        """Train what is left of the method's stages, for each fold if there are any."""
        for fold_job in job.folds():
            for stage in self.stages(fold_job):
                fold_job.train(stage)

    def check(self, job: Job) -> None:
        """Refuse, before any work, what cannot succeed."""
        self.shown_names(job)  # It refuses unknown predictors, and names that clash.
        self.check_schedule(job)
        check_calibrators(self.calibrators, len(job.splits.classes))

    def check_schedule(self, job: Job) -> None:
        """Refuse a job with too few epochs or steps for what is to happen in them."""
        LearningRateSchedule(job.scheduler, job.trainers.max_epochs)  # It refuses a warm-up that is too long.

    def passes_of(self, job: Job, name: str) -> int:
        """Say, before any training, how many forward passes a predictor will take for an image."""
        return 1

    def fitting_passes(self, job: Job) -> int:
        """Say, before any training, about how many images will go through a network in `fit`."""
        return len(job.splits.validation) * sum(self.passes_of(job, name) for name in self.wanted(job))

    def footprint(self, job: Job) -> MemoryFootprint:
        """Say how much memory the method's posteriors and members will take."""
        return MemoryFootprint(posterior=0, members=0, offloaded=0)

    def for_dry_run(self, job: Job, steps: int) -> Self:
        """Return the method with two members, to be trained for two epochs of so many `steps`."""
        return self.with_members(2)

    def with_members(self, most: int) -> Self:
        """Return the method with at most so many members, or as it is if it has no such setting."""
        members = getattr(self, "members", None) if "members" in type(self).model_fields else None
        return self.model_copy(update={"members": min(most, members)}) if members else self

    def label(self, baseline: str) -> str:
        """Return a short name for a run of this method. `baseline` is the name of plain training's predictor."""
        return self.name

    def training_settings(self) -> dict[str, Any]:
        """Return the settings that bear on the trained weights, without those that are at their defaults."""
        return self.model_dump(mode="json", exclude=self.evaluation_settings, exclude_defaults=True)

    @property
    def custom_class(self) -> dict[str, Any] | None:
        """The `_target_` and the arguments of the user's own `Classifier`, if one is trained."""
        return self.model_extra or None

    def settings_of(self, job: Job, name: str) -> dict[str, Any]:
        """Return the settings that bear on one predictor. A comparison pools the predictors that agree in them."""
        if name == job.baseline:
            return self.custom_class or {}
        return self.model_dump(mode="json", exclude={"name", *Method.evaluation_settings})

    def origin_of(self, name: str) -> tuple[str, list[int]]:
        """Return the method that a predictor comes from, and the numbers that tell it from others of that method."""
        return name, []

    def is_baseline(self, job: Job, name: str) -> bool:
        """Tell whether this predictor is one that others are compared with. A user's own method is not."""
        return name == job.baseline and not job.custom

    def wanted(self, job: Job) -> list[str]:
        """Return the names of the predictors that `method.predictors` asks for. `swagbm` also asks for `swagbm_5`."""
        offered = self.predictor_names(job.baseline)
        aliases = {name: {name, self.origin_of(name)[0]} for name in offered}
        if job.name and job.name not in offered:
            aliases[offered[-1]].add(job.name)
        if unknown := set(self.predictors or []).difference(*aliases.values()):
            raise UserError(f"method.predictors: no {min(unknown)} here; {self.name} has {', '.join(offered)}")
        return [name for name in offered if self.predictors is None or aliases[name].intersection(self.predictors)]

    def own(self, job: Job) -> str:
        """Name the run's main predictor, which is the method's own unless `method.predictors` leaves that out."""
        return self.wanted(job)[-1]

    def shown_names(self, job: Job) -> dict[str, str]:
        """Map every name that a report of this run can show to the predictor that it is, or is a variant of."""
        main_predictor = self.own(job)
        calibrator_suffixes = ["", *(f"+{calibrator_name(choice)}" for choice in self.calibrators)]
        if job.adapt:
            calibrator_suffixes.append(f"+{ADAPT}")
        tta_suffixes = ["", f"+{job.tta}"] if job.tta else [""]
        suffixes = [tta + calibrator for tta in tta_suffixes for calibrator in calibrator_suffixes]
        shown: list[tuple[str, str]] = []
        for predictor in self.predictor_names(job.baseline):
            stem = job.name if job.name and predictor == main_predictor else predictor
            shown += [(stem + suffix, predictor) for suffix in suffixes]
        for name, count in Counter(name.casefold() for name, _ in shown).items():
            if count > 1:
                raise UserError(
                    f"two of this run's predictors would be called {name}: choose another name= or class name"
                )
        return dict(shown)

    def entries(self, job: Job, only: str | None = None) -> list[NamedPredictor]:
        """Return each wanted predictor and student, or `only` one, followed by its calibrated and `tta` variants."""
        stopwatch = Stopwatch()
        method = self._narrowed(only) if only else self
        main_predictor = self.own(job)
        entries = distributed.rank_zero_first(
            lambda: [entry for fitted in method._fit_over_folds(job) for entry in self._variants(job, fitted)]
        )
        distributed.require_same([entry.info.digest for entry in entries], "weights")
        add_timing(job.run.records, "fit", stopwatch.lap())
        entries = [replace(entry, info=_with_user_name(entry.info, main_predictor, job.name)) for entry in entries]
        if not only:
            entries += distributed.rank_zero_first(lambda: self._students(job, entries))
        return distributed.rank_zero_first(lambda: add_custom_scores(job, entries))

    def named(self, job: Job, name: str | None, setting: str) -> tuple[NamedPredictor, list[NamedPredictor]]:
        """Return the predictor that a report shows under this name, by default the main one, and all its variants.

        `setting` is where the user gave the name, for the error if there is no such predictor.
        """
        shown = self.shown_names(job)
        name = name or job.name or self.own(job)
        family = self.entries(job, only=shown[name]) if name in shown else []
        for entry in family:
            if entry.info.name == name:
                return entry, family
        choices = [entry.info.name for entry in family] or list(shown)
        raise UserError(f"{setting}={name} is not one of {', '.join(choices)}")

    def fit_one(self, job: Job, name: str) -> FittedPredictor:
        """Fit this predictor alone, from finished training."""
        return next(self._narrowed(name)._fit_over_folds(job))

    def entry(self, job: Job, name: str) -> NamedPredictor:
        """Return one predictor, with no calibrator, as an entry for the records."""
        return next(self._variants(job, self.fit_one(job, name)))

    def _fit_over_folds(self, job: Job) -> Iterator[FittedPredictor]:
        """Yield the wanted predictors. Under cross-validation, each is the mean of the folds' own."""
        if not job.splits.folds:
            return self.fit(job)
        return (average_folds(job, by_fold) for by_fold in zip(*map(self.fit, job.folds()), strict=True))

    def _students(self, job: Job, teachers: list[NamedPredictor]) -> list[NamedPredictor]:
        """Return the run's distilled students, each followed by its variants."""
        teacher_names = {teacher.info.file_name: teacher.info.name for teacher in teachers}
        entries: list[NamedPredictor] = []
        for student in load_students(job, teacher_names):
            entries += self._family(job, student, self._with_tune_on(student.info.settings))
        return entries

    def _with_tune_on(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Add `tune_on` to the settings of something that is tuned on validation images, unless those are clean."""
        return settings if self.tune_on == "clean" else settings | {"tune_on": self.tune_on}

    def _narrowed(self, name: str) -> Self:
        """Return the method with this as its only wanted predictor."""
        return self.model_copy(update={"predictors": [name]})

    def _variants(self, job: Job, fitted: FittedPredictor) -> Iterator[NamedPredictor]:
        """Add the method's settings and origin to a predictor's entry, and yield it followed by its variants."""
        name = fitted.info.name
        members = fitted.predictor.members
        settings = self.settings_of(job, name)
        method, variant = self.origin_of(name)
        tuned_settings = self._with_tune_on(settings)
        metadata = dict(fitted.info.metadata)
        if members.count > len(members):
            metadata["members"] = members.count
        info = replace(
            fitted.info,
            metadata=metadata,
            settings=tuned_settings if "auto" in settings.values() else settings,
            passes=fitted.predictor.passes,
            method=method,
            variant=variant,
            is_baseline=self.is_baseline(job, name),
        )
        return self._family(job, replace(fitted, info=info), tuned_settings)

    def _family(self, job: Job, fitted: FittedPredictor, tuned_settings: dict[str, Any]) -> Iterator[NamedPredictor]:
        """Yield the predictor and its calibrated variants, and then the same with `tta`.

        `tuned_settings` are the settings that the calibrated variants are recorded with.
        """
        yield from self._with_calibrators(job, fitted, tuned_settings)
        if job.tta:
            yield from self._with_calibrators(job, make_mirrored_variant(job, fitted), tuned_settings)

    def _with_calibrators(
        self, job: Job, fitted: FittedPredictor, tuned_settings: dict[str, Any]
    ) -> Iterator[NamedPredictor]:
        """Yield the predictor, and then its variant with each calibrator, which is recorded with `tuned_settings`."""
        info = fitted.info
        if not len(job.splits.validation):  # An audit that keeps no image back.
            yield NamedPredictor(info, fitted.predictor)
            return
        metadata = info.metadata | {"validation_nll": validation_nll(job, fitted.validation)}
        yield NamedPredictor(replace(info, metadata=metadata), fitted.predictor, fitted.redraw, folds=fitted.folds)
        for kind in self.calibrators:
            yield fit_calibrated_variant(job, replace(fitted, info=replace(info, settings=tuned_settings)), kind)


class CustomisableMethod(Method):
    """A method that can train a user's own `Classifier`. Any further `+method.x=` then goes to its constructor."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _arguments_need_a_class(self) -> Self:
        if self.model_extra and TARGET not in self.model_extra:
            unknown_setting = next(iter(self.model_extra))
            raise ValueError(f"there is no setting method.{unknown_setting}")
        return self


def _with_user_name(info: PredictorInfo, main_predictor: str, name: str | None) -> PredictorInfo:
    """Give the user's `name=` to the main predictor or a variant of it, and leave any other as it is.

    Weights from elsewhere become a baseline by taking a baseline's name.
    """
    tta_suffix = f"+{info.tta}" if info.tta else ""
    if name is None or info.key != main_predictor + tta_suffix:
        return info
    name += tta_suffix
    return replace(info.named(name), is_baseline=info.is_baseline or (name in BASELINE_NAMES and not info.calibrator))
