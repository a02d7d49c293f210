"""Thresholds and prediction sets with a guarantee. The verdict, bundles, exports and `task=calibrate` all ask here."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from calib_lightning.base import Rate, ScoreName, Settings, derive_seed, digest, listed, log
from calib_lightning.metrics import (
    CertifiedThreshold,
    RiskCoverage,
    best_risk,
    class_set_thresholds,
    holdout_sizes,
    one_of_each,
    refutes,
    risk_threshold,
    set_threshold,
)
from calib_lightning.runs import (
    CLEAN,
    HOLDOUT,
    VALIDATION,
    Abstention,
    PredictorInfo,
    Record,
    Records,
    RunFolder,
    set_abstention,
)

_EVERY_PREDICTOR_HAS = "one_minus_confidence"


class AbstentionSettings(Settings):
    risk: Rate
    confidence: Rate
    score: Literal["one_minus_confidence", "entropy", "mutual_information", "spread", "vacuity", ScoreName]
    set_coverage: Rate
    set_confidence: Rate | None
    per_class: bool = False


@dataclass(frozen=True)
class Guarantee:
    """One predictor's thresholds. `answers` and `sets` are what the holdout certified, which may since be refuted."""

    score: str
    holdout: int  # The number of images behind them.
    is_by_group: bool  # Whether those are one of each group.
    answers: CertifiedThreshold
    sets: list[CertifiedThreshold]  # One for all classes, or one for each.
    is_refuted: bool = False
    are_sets_refuted: bool = False

    @property
    def threshold(self) -> float | None:
        """The highest uncertainty to accept, if a risk can be promised."""
        return None if self.is_refuted else self.answers.threshold

    @property
    def set_threshold(self) -> float | list[float] | None:
        return None if self.are_sets_refuted else self.certified_set_threshold

    @property
    def certified_set_threshold(self) -> float | list[float] | None:
        """A log-probability. A class that has too few images for one of its own is in every set."""
        if len(self.sets) == 1 or all(each.threshold is None for each in self.sets):
            return self.sets[0].threshold
        return [-np.inf if each.threshold is None else each.threshold for each in self.sets]

    def stored(self, settings: AbstentionSettings) -> Abstention:
        thresholds = {"threshold": self.threshold, "set_threshold": self.set_threshold}
        finite = {name: value and np.nan_to_num(value).tolist() for name, value in thresholds.items()}  # For JSON.
        return Abstention.model_validate(settings.model_dump() | finite | {"score": self.score})


def announce_best_risk(count: int, are_groups: bool, settings: AbstentionSettings, remedy: str) -> None:
    """Before any work, what a holdout of this many images or groups can support."""
    best, unit = best_risk(count, settings.confidence), "groups" if are_groups else "images"
    sentence = (
        f"holdout of {count:,} {unit}{', of which one random image each counts,' * are_groups} can guarantee a risk of "
        f"{best:.3g} at best, with confidence {settings.confidence:g}"
    )
    if best <= settings.risk:
        log.info("The %s.", sentence)
    else:
        fewest = holdout_sizes(settings.risk, settings.confidence)[0]
        log.warning("the %s. A risk of %g needs %s or more: %s", sentence, settings.risk, f"{fewest:,}", remedy)


def fit_guarantee(
    validation: Record, holdout: Record, settings: AbstentionSettings, groups: np.ndarray | None = None
) -> Guarantee:
    """`groups` are those of the holdout's images. Which of each counts depends on no predictor's answers."""
    holdout = _independent(holdout, groups)
    is_recorded = settings.score in holdout.uncertainties and settings.score in validation.uncertainties
    score = settings.score if is_recorded else _EVERY_PREDICTOR_HAS
    sets = [CertifiedThreshold()]
    if holdout.has_every_class:
        asked = holdout.log_probs, holdout.labels, settings.set_coverage, settings.set_confidence
        sets = class_set_thresholds(*asked) if settings.per_class else [set_threshold(*asked)]
    answers = risk_threshold(
        risk_coverage(validation, score), risk_coverage(holdout, score), settings.risk, settings.confidence
    )
    return Guarantee(score, len(holdout.ids), groups is not None, answers, sets)


def tested(guarantee: Guarantee, test: Record, settings: AbstentionSettings, groups: np.ndarray | None) -> Guarantee:
    """Returns the guarantee with each promise withdrawn that the test images refute, by a one-sided binomial test.

    The mathematics holds only for images that are independent, were never trained on, and are like the holdout's.
    Where one of those premises is badly broken, this is how it shows.
    """
    test = _independent(test, groups)
    if guarantee.answers.threshold is not None and guarantee.score in test.uncertainties:
        accepted = test.uncertainties[guarantee.score] <= guarantee.answers.threshold
        guarantee = replace(guarantee, is_refuted=refutes(~test.correct[accepted], settings.risk))
    # A coverage that is promised only on average over holdouts may fall short for any one of them.
    if guarantee.certified_set_threshold is not None and settings.set_confidence:
        included = test.log_probs >= guarantee.certified_set_threshold
        missed = ~included[np.arange(len(included)), test.labels]
        guarantee = replace(guarantee, are_sets_refuted=refutes(missed, 1 - settings.set_coverage))
    return guarantee


def fit_guarantees(records: Records, settings: AbstentionSettings) -> dict[str, Guarantee]:
    """Returns each predictor's, once it has met the test images. There are none under `data.holdout=0`."""
    guarantees = {}
    for predictor in records.predictors():
        if holdout := records.find(predictor, HOLDOUT):
            fitted = fit_guarantee(records.load(predictor, VALIDATION), holdout, settings, records.groups(holdout))
            test = records.load(predictor, CLEAN)
            guarantees[predictor.name] = tested(fitted, test, settings, records.groups(test))
    return guarantees


def thresholds_to_ship(records: Records, settings: AbstentionSettings) -> dict[str, Abstention]:
    """Returns what each predictor's bundle may promise, by its name."""
    return {name: guarantee.stored(settings) for name, guarantee in fit_guarantees(records, settings).items()}


def renew_thresholds(run: RunFolder, settings: AbstentionSettings) -> None:
    """Makes bundles that were saved under other settings, or by an earlier release, promise what the verdict does."""
    if not run.bundles.exists():
        return
    thresholds = thresholds_to_ship(run.records, settings)
    for predictor in run.records.predictors():
        if predictor.name in thresholds:
            set_abstention(run.bundles / predictor.name, predictor.digest, thresholds[predictor.name])


def lowest_risk(records: Records, predictor: PredictorInfo, settings: AbstentionSettings) -> float | None:
    """Returns the lowest whole percentage above the risk that was asked for, up to a half, that gets a guarantee."""
    validation, holdout, test = (records.load(predictor, each) for each in (VALIDATION, HOLDOUT, CLEAN))
    holdout = _independent(holdout, records.groups(holdout))
    test = _independent(test, records.groups(test))
    for percent in range(math.floor(100 * settings.risk) + 1, 51):
        higher = settings.model_copy(update={"risk": percent / 100, "per_class": False})
        if tested(fit_guarantee(validation, holdout, higher), test, higher, None).threshold is not None:
            return percent / 100
    return None


def _independent(record: Record, groups: np.ndarray | None) -> Record:
    """Keeps one random image of each group."""
    if groups is None:
        return record
    rows = one_of_each(groups, derive_seed(0, "guarantee", digest(record.ids)))
    kept = {name: getattr(record, name)[rows] for name in ("ids", "labels", "log_probs")}
    return replace(record, **kept, uncertainties={name: each[rows] for name, each in record.uncertainties.items()})


def risk_coverage(record: Record, score: str) -> RiskCoverage:
    return RiskCoverage.of(record.uncertainties[score], record.correct)


def shortfalls(
    guarantees: dict[str, Guarantee], settings: AbstentionSettings, share: str, classes: list[str]
) -> Iterator[tuple[str, str]]:
    """Each predictor with what was asked of it and could not be given. Those that lack images share one sentence."""
    needs = sorted({rows for guarantee in guarantees.values() if (rows := guarantee.answers.rows_needed)})
    about = " to ".join(dict.fromkeys(f"{rows:,}" for rows in needs[:1] + needs[-1:]))
    for name, guarantee in guarantees.items():
        unit = "groups" if guarantee.is_by_group else "images"
        remedy = f"holdout {unit}, and there are {guarantee.holdout:,}: raise {share}"
        if guarantee.score != settings.score:
            yield name, f"it has no {settings.score}, so it abstains by {guarantee.score}"
        if guarantee.is_refuted:
            yield name, f"the test images refute its risk of {settings.risk:g}, so it has no threshold"
        if guarantee.are_sets_refuted:
            yield name, f"the test images refute its sets' coverage of {settings.set_coverage:g}, so it has no sets"
        if guarantee.answers.rows_needed:
            yield name, f"guaranteeing a risk of {settings.risk:g} needs about {about} {remedy}"
        elif guarantee.answers.threshold is None:
            yield name, f"no threshold reaches a risk of {settings.risk:g} on held-out images: raise abstention.risk"
        if lacking := {label: each.rows_needed for label, each in enumerate(guarantee.sets) if each.rows_needed}:
            need = f"sets with a coverage of {settings.set_coverage:g} need at least {max(lacking.values()):,}"
            if settings.per_class:
                names = listed((classes[label] for label in lacking), 4)
                outcome = "there are none" if guarantee.set_threshold is None else f"every set holds {names}"
                remedy = f"holdout {unit} of each class, so {outcome}: raise {share}"
            yield name, f"{need} {remedy}"
