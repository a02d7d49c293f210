"""Whether to ship a predictor. The answer can be no."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np
from scipy.special import bdtrc, stdtrit

from calib_lightning.analysis.cuts import FittedDecision
from calib_lightning.analysis.guarantees import AbstentionSettings, Guarantee
from calib_lightning.analysis.held_out import class_counts
from calib_lightning.analysis.labels import percent
from calib_lightning.analysis.screen import describe_promise
from calib_lightning.metrics import independent_rows, lower_rate_p_value
from calib_lightning.runs import CLEAN, Decision, PredictorInfo, Record, Records, RunFolder

_SIGNIFICANCE_LEVEL = 0.05
_OPENINGS = {"ship": "Ready to ship", "not_yet": "Not ready to ship yet", "do_not_ship": "Do not ship it"}

_USER_DATA_FORMATS = ("folder", "csv", "parquet")
_LOWEST_SAFE_TEMPERATURE = 0.2
_RUN_AGAIN = "Type its command again with another out=."


@dataclass(frozen=True)
class ConstantModel:
    """The model that looks at no image, and always answers with the class prior. It is scored on the test set."""

    label: int  # The commonest class.
    accuracy: float
    nll: float

    @classmethod
    def of(cls, records: Records, predictor: PredictorInfo) -> Self | None:
        """Score the class prior on the test images. Return None if the predictor has no probability for each class."""
        counts = class_counts(records, predictor)
        if counts is None:
            return None
        test = records.load(predictor, CLEAN)
        with np.errstate(divide="ignore"):  # A class that it has never seen makes the NLL infinite.
            nll = -np.log(counts / counts.sum())[test.labels].mean()
        return cls(int(counts.argmax()), float(np.mean(test.labels == counts.argmax())), float(nll))


@dataclass(frozen=True)
class Advice:
    """Whether to ship a predictor, the reasons, and the constant model that it was compared with."""

    advice: Literal["ship", "not_yet", "do_not_ship"]
    reasons: list[str]
    constant: ConstantModel | None

    @property
    def sentence(self) -> str:
        return f"{_OPENINGS[self.advice]}: {', and '.join(self.reasons)}."


@dataclass
class _Evidence:
    """The reasons for and against shipping, and those that are still missing."""

    favouring: list[str] = field(default_factory=list)
    against: list[str] = field(default_factory=list)
    lacking: list[str] = field(default_factory=list)


def advise(
    records: Records,
    predictor: PredictorInfo,
    guarantee: Guarantee | None,
    settings: AbstentionSettings | None,
    fitted: FittedDecision | None = None,
) -> Advice:
    """Advise shipping if the predictor clearly beats a constant, and has a promise that the test images uphold.

    Both are judged by what is asked of it: the promise of a cut, the costs of a decision, or else accuracy and a risk.
    With no `settings` it never defers, as one of several labels does not, and so only a cut can promise anything.
    """
    test = records.load(predictor, CLEAN)
    groups = records.groups(test)
    constant = ConstantModel.of(records, predictor)
    classes = records.about().classes
    evidence = _Evidence()
    if fitted and fitted.certified.settings.promise:
        _weigh_cut(evidence, fitted, test, groups)
    else:
        if fitted and fitted.certified.is_set:
            _weigh_costs(evidence, fitted.certified, test, groups, classes)
        elif constant:
            _weigh_accuracy(evidence, constant, test, groups, classes)
        if settings:
            _weigh_risk(evidence, guarantee, settings)
        else:
            evidence.lacking.append("its cut promises nothing")
    nll = -test.log_probs[np.arange(len(test.labels)), test.labels].mean(dtype=np.float64) if constant else 0
    if constant and nll >= constant.nll and not evidence.against:
        evidence.against.append(
            f"its probabilities are no better than the class shares (NLL {nll:.3f} against {constant.nll:.3f})"
        )
    if evidence.against:
        return Advice("do_not_ship", evidence.against, constant)
    if evidence.lacking:
        return Advice("not_yet", evidence.lacking, constant)
    return Advice("ship", evidence.favouring, constant)


def outdated_run_warnings(run: RunFolder, predictor: PredictorInfo) -> Iterator[str]:
    """Yield a sentence, with the remedy, on each known fault that an earlier release left in this run."""
    config = run.read_config()
    if "made_by" in config or not run.has_earlier_defaults():
        return
    if config["data"]["name"] in _USER_DATA_FORMATS and config["data"].get("duplicates", "keep") == "keep":
        yield (
            "An earlier release made these splits, and did not keep copies together. If the images have any, the "
            f"figures are too good and no guarantee holds. {_RUN_AGAIN}"
        )
    was_bfloat16 = run.records.load(predictor, CLEAN).notes.get("precision") == "bf16-mixed"
    if run.first_format() == 1 and config["training"].get("augmix") and was_bfloat16:
        yield f"An earlier release trained it with AugMix in bfloat16, which spoilt the rotated images. {_RUN_AGAIN}"
    if (temperature := predictor.metadata.get("temperature", 1)) < _LOWEST_SAFE_TEMPERATURE:
        yield (
            f"An earlier release gave it a temperature of {temperature:.2g}, which makes a mistake ruinous. "
            f"{_RUN_AGAIN}"
        )


def _weigh_risk(evidence: _Evidence, guarantee: Guarantee | None, settings: AbstentionSettings) -> None:
    """Note whether there is a threshold for the risk, and whether the test images uphold it."""
    promise = f"to get at most {percent(settings.risk, 3)} of its answers wrong"
    if guarantee and guarantee.is_refuted:
        evidence.against.append(f"the test images refute its promise {promise}")
    elif guarantee is None or guarantee.threshold is None:
        evidence.lacking.append(f"it cannot yet promise {promise}")
    elif guarantee.is_cross_validated:
        evidence.favouring.append("its threshold is cross-validated")
    else:
        evidence.favouring.append("the test images do not refute its guarantee")


def _weigh_cut(evidence: _Evidence, fitted: FittedDecision, test: Record, groups: np.ndarray | None) -> None:
    """Note whether the cut exists, is upheld, and flags positives clearly more often than negatives."""
    decision = fitted.certified
    promise = describe_promise(fitted)
    if decision.log_odds_cut is None:
        evidence.lacking.append(f"it cannot yet promise {promise}")
        return
    is_flagged = decision.is_positive(decision.answers(test.log_probs))
    is_positive = decision.is_positive(test.labels)
    negatives, positives = (
        (is_flagged[rows], None if groups is None else groups[rows]) for rows in (~is_positive, is_positive)
    )
    if 0 < is_positive.mean() < 1 and is_flagged[is_positive].mean() <= is_flagged[~is_positive].mean():
        evidence.against.append("its cut flags the positive images no more often than the others")
    elif lower_rate_p_value(*negatives, *positives) > _SIGNIFICANCE_LEVEL:
        evidence.lacking.append("the test images cannot tell its cut from flagging at random")
    else:
        evidence.favouring.append("its cut clearly beats flagging at random")
    if fitted.is_refuted:
        evidence.against.append(f"the test images refute its promise of {promise}")
    else:
        evidence.favouring.append(f"{promise} is {decision.basis.replace('_', '-')}")


def _weigh_costs(
    evidence: _Evidence, decision: Decision, test: Record, groups: np.ndarray | None, classes: list[str]
) -> None:
    """Note whether the decision costs clearly less than the best constant answer, by a one-sided paired t-test."""
    counts = np.bincount(test.labels, minlength=len(classes))
    weights = np.array(decision.costs or np.ones(len(classes)))  # What missing one test image of each class counts.
    if decision.prior:
        weights = weights * decision.prior * len(test.labels) / np.maximum(counts, 1)
    constant = int((weights * counts).argmax())
    always = f"always answering {classes[constant]!r}"
    is_right = decision.answers(test.log_probs) == test.labels
    savings = weights[test.labels] * (is_right.astype(int) - (test.labels == constant))
    independent = savings[independent_rows(len(savings), groups)]
    margin = math.inf
    if len(independent) > 1:
        margin = (
            stdtrit(len(independent) - 1, 1 - _SIGNIFICANCE_LEVEL) * independent.std(ddof=1) / len(independent) ** 0.5
        )
    if savings.mean() <= 0:
        evidence.against.append(f"its mistakes cost no less than {always}")
    elif independent.mean() <= margin:
        evidence.lacking.append(f"there are too few test images to tell its cost from that of {always}")
    else:
        evidence.favouring.append(f"its mistakes cost clearly less than {always}")


def _weigh_accuracy(
    evidence: _Evidence, constant: ConstantModel, test: Record, groups: np.ndarray | None, classes: list[str]
) -> None:
    """Note whether the predictor is right clearly more often than the constant model."""
    always = f"always answering {classes[constant.label]!r}, which gets {constant.accuracy:.1%}"
    if test.correct.mean() <= constant.accuracy:
        evidence.against.append(f"it is right no more often than {always}")
    elif not _clearly_beats(constant, test, groups):
        evidence.lacking.append(f"there are too few test images to tell it from {always}")
    else:
        evidence.favouring.append(f"it clearly beats a constant answer ({constant.accuracy:.1%} right)")


def _clearly_beats(constant: ConstantModel, test: Record, groups: np.ndarray | None) -> bool:
    """Tell whether the predictor is right significantly more often than the constant model.

    This is McNemar's exact test, one-sided, on the images that just one of the two gets right:

        p = P(X ≥ wins),   X ~ Binomial(wins + losses, ½)
    """
    rows = independent_rows(len(test.labels), groups)
    model_right = test.correct[rows]
    constant_right = test.labels[rows] == constant.label
    wins = int(np.sum(model_right & ~constant_right))
    losses = int(np.sum(constant_right & ~model_right))
    return bool(wins and bdtrc(wins - 1, wins + losses, 0.5) <= _SIGNIFICANCE_LEVEL)
