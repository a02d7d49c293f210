"""The threshold that the verdict names, and what it does on the test images."""

import math
from dataclasses import dataclass

import numpy as np

from calib_lightning.report.guarantees import AbstentionSettings, Guarantee
from calib_lightning.report.selective import risk_coverage
from calib_lightning.store.conditions import CLEAN, VALIDATION
from calib_lightning.store.predictors import PredictorInfo
from calib_lightning.store.records import Records


@dataclass(frozen=True)
class OperatingPoint:
    score: str
    threshold: float | None  # None defers nothing.
    guaranteed: bool
    coverage: float
    risk: float | None
    sentence: str


def operating_point(
    records: Records, predictor: PredictorInfo, guarantee: Guarantee | None, settings: AbstentionSettings
) -> OperatingPoint:
    """The guaranteed threshold or, failing that, the loosest that meets the risk on the validation images."""
    clean, validation = records.load(predictor, CLEAN), records.find(predictor, VALIDATION)
    score = guarantee.score if guarantee else "one_minus_confidence"
    threshold = guarantee.answers.threshold if guarantee else None
    is_guaranteed = threshold is not None
    if threshold is None and validation is not None:
        curve = risk_coverage(validation, score)
        if level := np.flatnonzero(curve.risk[0] <= settings.risk)[-1]:
            # Rounded, so that the figures are those of the number that is typed.
            threshold = math.inf if level == len(curve.thresholds) - 1 else float(f"{curve.thresholds[level]:.3g}")

    accepted = clean.uncertainties[score] <= (math.inf if threshold is None else threshold)
    risk = float((~clean.correct[accepted]).mean()) if accepted.any() else None
    errs = "" if risk is None else f", and errs on {risk:.1%}"
    if threshold is None:
        sentence = f"No threshold reaches a risk of {100 * settings.risk:.3g}% on the validation images."
        if validation is None:
            sentence = "There is no threshold for deferring, since no images were kept back to choose one."
    elif threshold == math.inf:
        opening = "It" if is_guaranteed else "By the validation images it"
        sentence = f"{opening} need defer nothing for a risk of {100 * settings.risk:.3g}%{errs} of the test images."
    else:
        sentence = f"Deferring where {score} is above {threshold:.3g}, it answers {accepted.mean():.1%} of the test"
        sentence += f" images{errs}{' of those' * bool(errs)}."
    if threshold is not None:
        sentence += " " + _promise(guarantee, settings)
    finite = None if threshold in (None, math.inf) else threshold
    return OperatingPoint(score, finite, is_guaranteed, float(accepted.mean()), risk, sentence)


def _promise(guarantee: Guarantee | None, settings: AbstentionSettings) -> str:
    if guarantee is None:
        return "That is not guaranteed: there is no holdout."
    if guarantee.answers.threshold is None:
        why = "has too few images to tell" if guarantee.answers.rows_needed else "does not bear it out"
        return f"That is not guaranteed: the holdout {why}."
    subject = "a random image of a new group" if guarantee.is_by_group else "images"
    return (
        f"A risk of at most {100 * settings.risk:.3g}% is guaranteed, with {100 * settings.confidence:.4g}% "
        f"confidence, for {subject} like these."
    )
