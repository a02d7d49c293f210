"""The threshold that the verdict names, and what it does on the test images."""

import math
from dataclasses import dataclass

from calib_lightning.analysis.guarantees import AbstentionSettings, Guarantee, lowest_risk
from calib_lightning.runs import CLEAN, PredictorInfo, Record, Records


@dataclass(frozen=True)
class OperatingPoint:
    """Only a guaranteed threshold is ever offered. Without one, the figures are those of deferring nothing."""

    score: str
    threshold: float | None  # None defers nothing.
    guaranteed: bool
    coverage: float
    risk: float | None
    lowest_risk: float | None  # That could be promised, if the one that was asked for cannot.
    sentence: str


def operating_point(
    records: Records, predictor: PredictorInfo, guarantee: Guarantee | None, settings: AbstentionSettings
) -> OperatingPoint:
    test, score = records.load(predictor, CLEAN), guarantee.score if guarantee else "one_minus_confidence"
    lowest = None
    if guarantee is None:
        sentence = "There is no threshold for sending images to a person, since none were held out to certify one."
    elif guarantee.threshold is not None:
        coverage, risk = _at(test, score, guarantee.threshold)
        sentence = f"{_rule(score, guarantee.threshold, coverage, risk)} {_promise(guarantee, settings)}"
        finite = None if guarantee.threshold == math.inf else guarantee.threshold
        return OperatingPoint(score, finite, True, coverage, risk, None, sentence)
    elif guarantee.answers.threshold is not None:
        sentence = (
            f"The holdout gave a threshold for a risk of {_percent(settings.risk)}, but with it the model gets "
            f"{_at(test, score, guarantee.answers.threshold)[1]:.1%} of its answers on the test images wrong. So it is "
            "withdrawn. Look for a way in which the test images differ from the others, or for copies between splits."
        )
    else:
        lowest = lowest_risk(records, predictor, settings)
        sentence = _shortfall(guarantee, lowest, settings)
    return OperatingPoint(score, None, False, *_at(test, score, math.inf), lowest, sentence)


def _at(test: Record, score: str, threshold: float) -> tuple[float, float | None]:
    """Returns the coverage and the risk."""
    accepted = test.uncertainties[score] <= threshold
    return float(accepted.mean()), float((~test.correct[accepted]).mean()) if accepted.any() else None


def _percent(share: float) -> str:
    return f"{100 * share:.4g}%"


def _rule(score: str, threshold: float, coverage: float, risk: float | None) -> str:
    if threshold == math.inf:
        return f"No image need go to a person. The model gets {risk:.1%} of the test images wrong."
    when = f"its {score} is above {threshold:.3g}"
    if score == "one_minus_confidence" and threshold > 1e-4:
        when = f"its confidence is under {_percent(1 - threshold)}"
    mistakes = "" if risk is None else f", and gets {risk:.1%} of those wrong"
    return f"Send an image to a person when {when}. The model then handles {coverage:.0%} of the test images{mistakes}."


def _promise(guarantee: Guarantee, settings: AbstentionSettings) -> str:
    subject = "a random image of a new group" if guarantee.is_by_group else "images"
    return (
        f"A risk of at most {_percent(settings.risk)} is guaranteed, with {_percent(settings.confidence)} "
        f"confidence, for {subject} like these."
    )


def _shortfall(guarantee: Guarantee, lowest: float | None, settings: AbstentionSettings) -> str:
    unit = "groups" if guarantee.is_by_group else "images"
    sentence = (
        f"No threshold can promise a risk of {_percent(settings.risk)} from {guarantee.holdout:,} held-out {unit}."
    )
    if lowest is not None:
        sentence += f" The lowest risk that can be promised is {_percent(lowest)}."
    if needed := guarantee.answers.rows_needed:
        return f"{sentence} Reaching {_percent(settings.risk)} would take about {needed - guarantee.holdout:,} more."
    return f"{sentence} More labels are unlikely to help, since even its surest answers are wrong too often."
