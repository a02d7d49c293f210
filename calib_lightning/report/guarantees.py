"""Abstention and prediction sets with a guarantee: what was promised, and what each condition made of it."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from calib_lightning.base.errors import listed
from calib_lightning.base.hashing import derive_seed, digest
from calib_lightning.base.settings import Rate, ScoreName, Settings
from calib_lightning.metrics.guarantees import (
    CertifiedThreshold,
    best_risk,
    class_set_thresholds,
    holdout_sizes,
    one_of_each,
    risk_threshold,
    set_threshold,
)
from calib_lightning.metrics.reliability import rate_interval
from calib_lightning.report.results import labelled_records
from calib_lightning.report.selective import risk_coverage
from calib_lightning.report.style import in_order
from calib_lightning.runtime.console import log
from calib_lightning.store.bundles import Abstention
from calib_lightning.store.conditions import HOLDOUT, VALIDATION
from calib_lightning.store.predictors import PredictorInfo
from calib_lightning.store.records import Record, Records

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
    """One predictor's thresholds."""

    score: str
    holdout: int  # The number of images behind them.
    is_by_group: bool  # Whether those are one of each group.
    answers: CertifiedThreshold
    sets: list[CertifiedThreshold]  # One for all classes, or one for each.

    @property
    def set_threshold(self) -> float | list[float] | None:
        """A log-probability. A class that has too few images for one of its own is in every set."""
        if len(self.sets) == 1 or all(each.threshold is None for each in self.sets):
            return self.sets[0].threshold
        return [-np.inf if each.threshold is None else each.threshold for each in self.sets]

    def stored(self, settings: AbstentionSettings) -> Abstention:
        thresholds = {"threshold": self.answers.threshold, "set_threshold": self.set_threshold}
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
    if groups is not None:
        rows = one_of_each(groups, derive_seed(0, "guarantee", digest(holdout.ids)))
        kept = {name: getattr(holdout, name)[rows] for name in ("ids", "labels", "log_probs")}
        holdout = replace(holdout, **kept, uncertainties={name: u[rows] for name, u in holdout.uncertainties.items()})
    is_recorded = settings.score in holdout.uncertainties and settings.score in validation.uncertainties
    score = settings.score if is_recorded else _EVERY_PREDICTOR_HAS
    curves = risk_coverage(validation, score), risk_coverage(holdout, score)
    sets, asked = (
        [CertifiedThreshold()],
        (holdout.log_probs, holdout.labels, settings.set_coverage, settings.set_confidence),
    )
    if holdout.has_every_class:
        sets = class_set_thresholds(*asked) if settings.per_class else [set_threshold(*asked)]
    answers = risk_threshold(*curves, settings.risk, settings.confidence)
    return Guarantee(score, len(holdout.ids), groups is not None, answers, sets)


def fit_guarantees(records: Records, settings: AbstentionSettings) -> dict[str, Guarantee]:
    """By predictor. There are none under `data.holdout=0`."""
    return {
        predictor.name: fit_guarantee(records.load(predictor, VALIDATION), holdout, settings, records.groups(holdout))
        for predictor in in_order(records.predictors())
        if (holdout := records.find(predictor, HOLDOUT))
    }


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


def observe(records: Records, guarantees: dict[str, Guarantee], settings: AbstentionSettings) -> pd.DataFrame | None:
    """abstention.csv: a row for each predictor and condition."""
    rows = [
        _row(predictor, record, records.groups(record), guarantees[predictor.name], settings)
        for predictor in in_order(records.predictors())
        if predictor.name in guarantees
        for record in labelled_records(records, predictor)
    ]
    return pd.DataFrame(rows) if rows else None


def _row(
    predictor: PredictorInfo,
    record: Record,
    groups: np.ndarray | None,
    guarantee: Guarantee,
    settings: AbstentionSettings,
) -> dict[str, Any]:
    row = {"predictor": predictor.name, **asdict(record.condition), "n": len(record.ids), "score": guarantee.score}
    answers = dict.fromkeys(["threshold", "promised_risk", "risk", "risk_low", "risk_high", "coverage"], np.nan)
    if (threshold := guarantee.answers.threshold) is not None and guarantee.score in record.uncertainties:
        accepted = record.uncertainties[guarantee.score] <= threshold
        answers |= {"threshold": threshold, "promised_risk": settings.risk, "coverage": accepted.mean()}
        if accepted.any():
            wrong = ~record.correct[accepted]
            low, high = rate_interval(wrong, None if groups is None else groups[accepted])
            answers |= {"risk": wrong.mean(), "risk_low": float(low), "risk_high": float(high)}
    sets = dict.fromkeys(["set_threshold", "promised_set_coverage", "set_coverage", "set_size"], np.nan)
    lowest = np.nan
    if (thresholds := guarantee.set_threshold) is not None:
        included = record.log_probs >= thresholds
        covered = included[np.arange(len(included)), record.labels]
        lowest = pd.Series(covered).groupby(record.labels).mean().min()
        sets = {
            "set_threshold": np.nan if isinstance(thresholds, list) else np.exp(thresholds),
            "promised_set_coverage": settings.set_coverage,
            "set_coverage": covered.mean(),
            "set_size": included.sum(axis=1).mean(),
        }
    holdout = {"holdout": guarantee.holdout, "holdout_needed": guarantee.answers.rows_needed}
    return row | answers | sets | holdout | {"lowest_class_coverage": lowest}
