"""The threshold that the verdict names, and what it does on the test images."""

import math
from dataclasses import dataclass

from calib_lightning.analysis.guarantees import AbstentionSettings, Guarantee, lowest_risk
from calib_lightning.analysis.held_out import PRETRAINED_ON_HOLDOUT
from calib_lightning.analysis.labels import percent
from calib_lightning.analysis.screen import SUGGEST_FOLDS
from calib_lightning.runs import CLEAN, Decision, PredictorInfo, Record, Records

_CUT_AND_DEFERRING = (
    "It defers nothing, since a cut answers every image. If you do defer some with threshold=, count those as flagged: "
    "a promised sensitivity then still holds, but a specificity or a precision does not."
)


@dataclass(frozen=True)
class OperatingPoint:
    """A threshold for sending images to a person, with its coverage and risk on the test images.

    Only a guaranteed or cross-validated threshold is offered. Without one, the figures are those of deferring nothing.
    """

    score: str
    threshold: float | None  # None defers nothing.
    guaranteed: bool
    cross_validated: bool
    coverage: float
    risk: float | None
    lowest_risk: float | None  # The lowest that could be promised, if the one that was asked for cannot.
    sentence: str


def choose_operating_point(
    records: Records,
    predictor: PredictorInfo,
    guarantee: Guarantee | None,
    settings: AbstentionSettings,
    decision: Decision | None = None,
) -> OperatingPoint:
    """Return the threshold to offer and what it does on the test images or, if there is none, the reason."""
    test = records.load(predictor, CLEAN)
    if decision:
        test = decision.in_use(test)
    score = guarantee.score if guarantee else "one_minus_confidence"
    lowest = None
    if decision and decision.settings.promise:
        sentence = _CUT_AND_DEFERRING
    elif records.about().was_pretrained_on_holdout:
        sentence = PRETRAINED_ON_HOLDOUT
    elif guarantee is None:
        sentence = "There is no threshold for sending images to a person, since none were held out to certify one."
    elif guarantee.threshold is not None:
        coverage, risk = _coverage_and_risk(test, score, guarantee.threshold)
        sentence = (
            f"{_describe_rule(score, guarantee.threshold, coverage, risk)} {_describe_promise(guarantee, settings)}"
        )
        finite = None if guarantee.threshold == math.inf else guarantee.threshold
        is_cross_validated = guarantee.is_cross_validated
        return OperatingPoint(score, finite, not is_cross_validated, is_cross_validated, coverage, risk, None, sentence)
    elif guarantee.answers.threshold is not None:  # It was certified, and the test images refute it.
        _, risk = _coverage_and_risk(test, score, guarantee.answers.threshold)
        sentence = (
            f"Held-out images gave a threshold for a risk of {percent(settings.risk)}, but with it the model gets "
            f"{risk:.1%} of its answers on the test images wrong. So it is "
            "withdrawn. Look for a way in which the test images differ from the others, or for copies between splits."
        )
    else:
        lowest = lowest_risk(records, predictor, settings)
        sentence = _describe_shortfall(guarantee, lowest, settings)
        if guarantee.answers.rows_needed and records.about().could_cross_validate:
            sentence += f" {SUGGEST_FOLDS}"
    coverage, risk = _coverage_and_risk(test, score, math.inf)
    return OperatingPoint(score, None, False, False, coverage, risk, lowest, sentence)


def _coverage_and_risk(test: Record, score: str, threshold: float) -> tuple[float, float | None]:
    """Return the share of images that the threshold accepts, and the error among them, if there are any."""
    accepted = test.uncertainties[score] <= threshold
    risk = float((~test.correct[accepted]).mean()) if accepted.any() else None
    return float(accepted.mean()), risk


def _describe_rule(score: str, threshold: float, coverage: float, risk: float | None) -> str:
    """Say when to send an image to a person, and what that does on the test images."""
    if threshold == math.inf:
        return f"No image need go to a person. The model gets {risk:.1%} of the test images wrong."
    when = f"its {score} is above {threshold:.3g}"
    if score == "one_minus_confidence" and threshold > 1e-4:
        when = f"its confidence is under {percent(1 - threshold)}"
    mistakes = "" if risk is None else f", and gets {risk:.1%} of those wrong"
    return f"Send an image to a person when {when}. The model then handles {coverage:.0%} of the test images{mistakes}."


def _describe_promise(guarantee: Guarantee, settings: AbstentionSettings) -> str:
    subject = "a random image of a new group" if guarantee.is_by_group else "images"
    if guarantee.is_cross_validated:
        return (
            f"A risk of at most {percent(settings.risk)} is cross-validated, at {percent(settings.confidence)} "
            f"confidence, for {subject} like these. That is no proof, since the bundle is the folds' mean."
        )
    return (
        f"A risk of at most {percent(settings.risk)} is guaranteed, with {percent(settings.confidence)} "
        f"confidence, for {subject} like these."
    )


def _describe_shortfall(guarantee: Guarantee, lowest: float | None, settings: AbstentionSettings) -> str:
    """Say that the risk cannot be promised, which `lowest` risk can, and whether more labels would help."""
    unit = "groups" if guarantee.is_by_group else "images"
    sentence = (
        f"No threshold can promise a risk of {percent(settings.risk)} from {guarantee.holdout:,} held-out {unit}."
    )
    if lowest is not None:
        sentence += f" The lowest risk that can be promised is {percent(lowest)}."
    if needed := guarantee.answers.rows_needed:
        return f"{sentence} Reaching {percent(settings.risk)} would take about {needed - guarantee.holdout:,} more."
    return f"{sentence} More labels are unlikely to help, since even its surest answers are wrong too often."
