"""Thresholds and prediction sets with a guarantee. The verdict, bundles, exports and `task=calibrate` all ask here."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from calib_lightning.analysis.cuts import decision_rule, fit_decisions
from calib_lightning.analysis.held_out import HeldOut, class_counts, one_image_per_group
from calib_lightning.base import BUILT_IN_SCORES, Name, Rate, Settings, log, quote_names
from calib_lightning.metrics import (
    CertifiedThreshold,
    RiskCoverage,
    best_risk,
    class_set_thresholds,
    holdout_sizes,
    refutes_rate,
    risk_threshold,
    set_threshold,
)
from calib_lightning.runs import (
    CLEAN,
    Abstention,
    Decision,
    PredictorInfo,
    Record,
    Records,
    RunFolder,
    Thresholds,
    set_thresholds,
)

_FALLBACK_SCORE = "one_minus_confidence"  # Every predictor has it.


class AbstentionSettings(Settings):
    """The settings `abstention.*`: the risk to promise for answers, and the coverage for prediction sets."""

    risk: Rate
    confidence: Rate
    score: Name
    set_coverage: Rate
    set_confidence: Rate | None
    per_class: bool = False
    custom_scores: list[str] = Field(default_factory=list, exclude=True)  # The names under `scores.*`.

    @model_validator(mode="after")
    def _score_exists(self) -> Self:
        if self.score not in (names := [*BUILT_IN_SCORES, *self.custom_scores]):
            raise ValueError(f"score={self.score} is not one of {', '.join(names)}")
        return self


@dataclass(frozen=True)
class Guarantee:
    """One predictor's thresholds. `answers` and `sets` are what the holdout certified, which may since be refuted."""

    score: str
    holdout: int  # The number of images behind them.
    is_by_group: bool  # Whether those are one of each group.
    answers: CertifiedThreshold
    sets: list[CertifiedThreshold]  # One for all classes, or one for each.
    is_cross_validated: bool = False  # If so, out-of-fold answers stand in for the holdout, and nothing is proved.
    decision: Decision | None = None  # The thresholds are for its answers and its class prior.
    is_refuted: bool = False
    are_sets_refuted: bool = False

    @property
    def may_defer(self) -> bool:
        """Whether a threshold was looked for. A promised cut answers every image, and takes the place of one."""
        return not (self.decision and self.decision.settings.promise)

    def in_use(self, record: Record) -> Record:
        """Return the record as the thresholds meet it, under any decision."""
        return self.decision.in_use(record) if self.decision else record

    @property
    def threshold(self) -> float | None:
        """The highest uncertainty to accept, if a risk can be promised."""
        return None if self.is_refuted else self.answers.threshold

    @property
    def set_threshold(self) -> float | list[float] | None:
        """The `certified_set_threshold`, unless the test images refute it."""
        return None if self.are_sets_refuted else self.certified_set_threshold

    @property
    def certified_set_threshold(self) -> float | list[float] | None:
        """The lowest log-probability that puts a class in a set: one for all classes, or one for each.

        A class that has too few images for a threshold of its own is in every set.
        """
        if len(self.sets) == 1 or all(certified.threshold is None for certified in self.sets):
            return self.sets[0].threshold
        return [-np.inf if certified.threshold is None else certified.threshold for certified in self.sets]

    def stored(self, settings: AbstentionSettings) -> Abstention:
        """Return the thresholds and their settings in the form that a bundle stores."""
        thresholds = {"threshold": self.threshold, "set_threshold": self.set_threshold}
        finite = {name: value and np.nan_to_num(value).tolist() for name, value in thresholds.items()}  # For JSON.
        basis = {"score": self.score, "cross_validated": self.is_cross_validated}
        return Abstention.model_validate(settings.model_dump() | finite | basis)


def announce_best_risk(count: int, are_groups: bool, settings: AbstentionSettings, remedy: str) -> None:
    """Log the lowest risk that a holdout of `count` images or groups can guarantee, and warn if it is too high."""
    best = best_risk(count, settings.confidence)
    unit = "groups, of which one random image each counts," if are_groups else "images"
    sentence = (
        f"holdout of {count:,} {unit} can guarantee a risk of {best:.3g} at best, "
        f"with confidence {settings.confidence:g}"
    )
    if best <= settings.risk:
        log.info("The %s.", sentence)
    else:
        fewest = holdout_sizes(settings.risk, settings.confidence)[0]
        log.warning("the %s. A risk of %g needs %s or more: %s", sentence, settings.risk, f"{fewest:,}", remedy)


def fit_guarantee(held_out: HeldOut, settings: AbstentionSettings, decision: Decision | None = None) -> Guarantee:
    """Return the thresholds for answers and for prediction sets that the holdout certifies, under any `decision`.

    The validation images propose the candidates. Only one image of each of the holdout's groups counts.
    """
    guarantee = Guarantee(
        score=_FALLBACK_SCORE,
        holdout=0,
        is_by_group=held_out.groups is not None,
        answers=CertifiedThreshold(),
        sets=[CertifiedThreshold()],
        is_cross_validated=held_out.is_cross_validated,
        decision=decision,
    )
    holdout = guarantee.in_use(one_image_per_group(held_out.holdout, held_out.groups))
    validation = held_out.validation and guarantee.in_use(held_out.validation)
    is_recorded = settings.score in holdout.uncertainties and settings.score in (validation or holdout).uncertainties
    score = settings.score if is_recorded else _FALLBACK_SCORE
    guarantee = replace(guarantee, score=score, holdout=len(holdout.ids))
    if holdout.has_every_class:
        arguments = holdout.log_probs, holdout.labels, settings.set_coverage, settings.set_confidence
        sets = class_set_thresholds(*arguments) if settings.per_class else [set_threshold(*arguments)]
        guarantee = replace(guarantee, sets=sets)
    if not guarantee.may_defer:
        return guarantee
    if validation:
        proposal = risk_coverage(validation, score)
    else:
        proposal = RiskCoverage.expected(holdout.uncertainties[score], np.exp(holdout.log_probs.max(axis=1)))
    answers = risk_threshold(proposal, risk_coverage(holdout, score), settings.risk, settings.confidence)
    return replace(guarantee, answers=answers)


def fit_guarantees(records: Records, settings: AbstentionSettings) -> dict[str, Guarantee]:
    """Return each predictor's guarantee by its name, checked on the test images. `data.holdout=0` gives none."""
    rule = decision_rule(records)
    guarantees = {}
    for predictor in records.predictors():
        if held_out := HeldOut.of(records, predictor):
            test = records.load(predictor, CLEAN)
            fitted = fit_guarantee(held_out, settings, rule)
            guarantees[predictor.name] = _withdraw_refuted(fitted, test, settings, records.groups(test))
    return guarantees


def thresholds_to_ship(records: Records, settings: AbstentionSettings) -> dict[str, Thresholds]:
    """Return what each predictor's bundle may promise, and how it decides, by the predictor's name."""
    if not records.predictors():  # A dry run saves its bundles before it has records.
        return {}
    guarantees = fit_guarantees(records, settings)
    decisions = fit_decisions(records, settings.confidence)
    counts = class_counts(records, records.predictors()[0])
    thresholds = {}
    for name in (predictor.name for predictor in records.predictors()):
        thresholds[name] = Thresholds(
            abstention=guarantees[name].stored(settings) if name in guarantees else None,
            decision=decisions[name].shipped if name in decisions and decisions[name].shipped.is_set else None,
            class_shares=None if counts is None else (counts / counts.sum()).tolist(),
        )
    return thresholds


def renew_thresholds(run: RunFolder, settings: AbstentionSettings) -> None:
    """Make bundles that were saved under other settings, or by an earlier release, promise what the verdict does."""
    if not run.bundles.exists():
        return
    thresholds = thresholds_to_ship(run.records, settings)
    for predictor in run.records.predictors():
        set_thresholds(run.bundles / predictor.name, predictor.digest, thresholds[predictor.name])


def lowest_risk(records: Records, predictor: PredictorInfo, settings: AbstentionSettings) -> float | None:
    """Return the lowest risk that gets a guarantee, among whole percentages above `settings.risk` and up to 50%."""
    held_out = HeldOut.of(records, predictor)
    assert held_out is not None
    rule = decision_rule(records)
    test = records.load(predictor, CLEAN)
    # The groups are thinned here, and not again for each risk.
    held_out = replace(held_out, holdout=one_image_per_group(held_out.holdout, held_out.groups), groups=None)
    test = one_image_per_group(test, records.groups(test))
    for percent in range(math.floor(100 * settings.risk) + 1, 51):
        higher = settings.model_copy(update={"risk": percent / 100, "per_class": False})
        if _withdraw_refuted(fit_guarantee(held_out, higher, rule), test, higher, None).threshold is not None:
            return percent / 100
    return None


def risk_coverage(record: Record, score: str) -> RiskCoverage:
    """Return the record's risk–coverage curve under the uncertainty score of this name."""
    return RiskCoverage.of(record.uncertainties[score], record.correct)


def guarantee_warnings(
    guarantees: dict[str, Guarantee], settings: AbstentionSettings, holdout_setting: str, classes: list[str]
) -> Iterator[tuple[str, str]]:
    """Yield a predictor's name and a warning for each promise that was asked of it and could not be given.

    Predictors that lack holdout images all get the same sentence, so that it can be shown once. `holdout_setting` names
    the setting that would give them more.
    """
    sizes_needed = sorted({rows for guarantee in guarantees.values() if (rows := guarantee.answers.rows_needed)})
    least_and_most = dict.fromkeys(sizes_needed[:1] + sizes_needed[-1:])
    needed_range = " to ".join(f"{rows:,}" for rows in least_and_most)
    for name, guarantee in guarantees.items():
        unit = "groups" if guarantee.is_by_group else "images"
        unit = f"out-of-fold {unit}" if guarantee.is_cross_validated else f"holdout {unit}"
        more = "label more" if guarantee.is_cross_validated else f"raise {holdout_setting}"
        remedy = f"{unit}, and there are {guarantee.holdout:,}: {more}"
        if guarantee.score != settings.score:
            yield name, f"it has no {settings.score}, so it abstains by {guarantee.score}"
        if guarantee.is_refuted:
            yield name, f"the test images refute its risk of {settings.risk:g}, so it has no threshold"
        if guarantee.are_sets_refuted:
            yield name, f"the test images refute its sets' coverage of {settings.set_coverage:g}, so it has no sets"
        if guarantee.answers.rows_needed:
            aim = "promising" if guarantee.is_cross_validated else "guaranteeing"
            yield name, f"{aim} a risk of {settings.risk:g} needs about {needed_range} {remedy}"
        elif guarantee.answers.threshold is None and guarantee.may_defer:
            yield name, f"no threshold reaches a risk of {settings.risk:g} on held-out images: raise abstention.risk"
        lacking = {
            label: certified.rows_needed for label, certified in enumerate(guarantee.sets) if certified.rows_needed
        }
        if lacking:
            need = f"sets with a coverage of {settings.set_coverage:g} need at least {max(lacking.values()):,}"
            if settings.per_class:
                names = quote_names((classes[label] for label in lacking), 4)
                outcome = "there are none" if guarantee.set_threshold is None else f"every set holds {names}"
                remedy = f"{unit} of each class, so {outcome}: {more}"
            yield name, f"{need} {remedy}"


def _withdraw_refuted(
    guarantee: Guarantee, test: Record, settings: AbstentionSettings, groups: np.ndarray | None
) -> Guarantee:
    """Return the guarantee with each promise withdrawn that the test images refute, by a one-sided binomial test.

    The mathematics holds only for images that are independent, were never trained on, and are like the holdout's.
    Where one of those premises is badly broken, this is how it shows.
    """
    test = guarantee.in_use(one_image_per_group(test, groups))
    if guarantee.answers.threshold is not None and guarantee.score in test.uncertainties:
        accepted = test.uncertainties[guarantee.score] <= guarantee.answers.threshold
        guarantee = replace(guarantee, is_refuted=refutes_rate(~test.correct[accepted], settings.risk))
    # A coverage that is promised only on average over holdouts may fall short for any one of them.
    if guarantee.certified_set_threshold is not None and settings.set_confidence:
        included = test.log_probs >= guarantee.certified_set_threshold
        missed = ~included[np.arange(len(included)), test.labels]
        guarantee = replace(guarantee, are_sets_refuted=refutes_rate(missed, 1 - settings.set_coverage))
    return guarantee
