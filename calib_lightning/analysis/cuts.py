"""Each predictor's decision, with the cut that keeps a promised sensitivity, specificity or precision."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import expit

from calib_lightning.analysis.held_out import HeldOut, class_counts, one_image_per_group
from calib_lightning.base import UserError
from calib_lightning.metrics import CertifiedThreshold, RiskCoverage, refutes_rate, risk_threshold, set_threshold
from calib_lightning.runs import CLEAN, Decision, DecisionSettings, PredictorInfo, Record, Records, ReportSubject

# The cut lies this far from the log-odds of the image that sets it, so that rounding moves no tied image across it.
_MARGIN = 1e-4
NO_DECISION_FROM_ANSWERS = "decision.* needs every class's probability, and the file has only the answer's"


@dataclass(frozen=True)
class FittedDecision:
    """A predictor's decision, and what stands behind its cut."""

    certified: Decision  # With the cut that the held-out images gave, which may since be refuted.
    held_out: int = 0  # The images that bear on the promise, such as the positive ones for a sensitivity.
    needed: int | None = None  # How many of those a cut would take, if they are too few.
    is_by_group: bool = False  # Whether they are one of each group.
    is_refuted: bool = False

    @property
    def shipped(self) -> Decision:
        """The decision that a bundle gets. A refuted cut still decides, but promises nothing."""
        return self.certified.model_copy(update={"basis": "none"}) if self.is_refuted else self.certified

    def checked_on(self, test: Record, groups: np.ndarray | None) -> Self:
        """Return the decision with its promise withdrawn if the test images refute it, by a one-sided binomial test."""
        decision = self.certified
        if decision.log_odds_cut is None or decision.settings.promise is None:
            return self
        rate, level = decision.settings.promise
        trials = _trials(decision, test, groups)
        is_flagged = decision.log_odds(trials.log_probs) >= decision.log_odds_cut
        failures = {
            "sensitivity": ~is_flagged,
            "specificity": is_flagged,
            "precision": ~decision.is_positive(trials.labels[is_flagged]),
        }
        return replace(self, is_refuted=refutes_rate(failures[rate], 1 - level))


def describe_decision(records: Records, settings: DecisionSettings) -> None:
    """Store other settings for the run's decision. Refuse them if they do not fit its classes."""
    about = replace(records.about(), decision=settings.model_dump(exclude_defaults=True))
    decision_rule(records, about)
    records.describe(about)


def decision_rule(records: Records, about: ReportSubject | None = None) -> Decision | None:
    """Return the run's rule, with no cut yet, or None if it has neither a positive class nor any setting."""
    about = about or records.about()
    settings = DecisionSettings(**about.decision)
    if len(about.classes) > 2 and settings == DecisionSettings() and not about.class_weights:
        return None
    counts = class_counts(records, records.predictors()[0])
    if counts is None:
        if about.decision:
            raise UserError(NO_DECISION_FROM_ANSWERS)
        return None
    rule = Decision.of(settings, about.classes, counts / counts.sum(), about.class_weights)
    return rule if rule.positive or rule.is_set else None


def fit_decisions(records: Records, confidence: float) -> dict[str, FittedDecision]:
    """Return each predictor's decision by its name, checked on the test images. A run with no rule has none."""
    rule = decision_rule(records)
    if rule is None:
        return {}
    return {predictor.name: fit_decision(records, predictor, rule, confidence) for predictor in records.predictors()}


def fit_decision(records: Records, predictor: PredictorInfo, rule: Decision, confidence: float) -> FittedDecision:
    """Return the rule with any cut that this predictor's held-out answers give, checked on the test images."""
    held_out = HeldOut.of(records, predictor) if rule.settings.promise else None
    if held_out is None:
        return FittedDecision(rule)
    test = records.load(predictor, CLEAN)
    return fit_cut(rule, held_out, confidence).checked_on(test, records.groups(test))


def fit_cut(rule: Decision, held_out: HeldOut, confidence: float) -> FittedDecision:
    """Return the rule with the cut that promises its rate with this confidence, and does best on the other side.

    For a sensitivity it is an order statistic of the n positives' scores: the k-th lowest, counted from 0, for the
    largest k with BinomCDF(k; n, 1 − sensitivity) ≤ 1 − confidence (Tong et al. 2018). That is the conformal threshold
    of the positive class. Specificity is its mirror image, and a precision is a risk among the flagged images.
    """
    if rule.settings.promise is None:
        return FittedDecision(rule)
    rate, level = rule.settings.promise
    trials = _trials(rule, held_out.holdout, held_out.groups)
    if rate == "precision":
        certified = _precision_threshold(rule, held_out.validation, trials, level, confidence)
        cut = None if certified.threshold is None else -certified.threshold - _MARGIN
    else:
        sign = 1 if rate == "sensitivity" else -1
        scores = sign * rule.log_odds(trials.log_probs)
        certified = set_threshold(scores[:, None], np.zeros(len(scores), int), level, confidence)
        cut = None if certified.threshold is None else sign * (certified.threshold - _MARGIN)
    if cut is not None:
        basis = "cross_validated" if held_out.is_cross_validated else "guaranteed"
        rule = rule.model_copy(
            update={"log_odds_cut": float(np.nan_to_num(cut)), "basis": basis, "confidence": confidence}
        )
    return FittedDecision(rule, len(trials.ids), certified.rows_needed, held_out.groups is not None)


def describe_trials(decision: Decision, is_by_group: bool) -> str:
    """Return the words for the images that bear on the decision's promise, such as "positive images"."""
    assert decision.settings.promise is not None
    kind = {"sensitivity": "positive ", "specificity": "negative ", "precision": ""}[decision.settings.promise[0]]
    return kind + ("groups" if is_by_group else "images")


def _trials(rule: Decision, record: Record, groups: np.ndarray | None) -> Record:
    """Return the independent images that bear on the promise: positives, negatives, or for a precision both."""
    if rule.settings.precision:
        return rule.sample_at_prior(one_image_per_group(record, groups))
    rows = np.flatnonzero(rule.is_positive(record.labels) == bool(rule.settings.sensitivity))
    return one_image_per_group(record.select(rows), None if groups is None else groups[rows])


def _precision_threshold(
    rule: Decision, validation: Record | None, holdout: Record, precision: float, confidence: float
) -> CertifiedThreshold:
    """Return the threshold on the negated log-odds under which few enough of the flagged images are negative."""

    def curve(record: Record) -> RiskCoverage:
        return RiskCoverage.of(-rule.log_odds(record.log_probs), rule.is_positive(record.labels))

    if validation is None:
        log_odds = rule.log_odds(holdout.log_probs)
        proposal = RiskCoverage.expected(-log_odds, expit(log_odds))
    else:
        proposal = curve(rule.sample_at_prior(validation))
    return risk_threshold(proposal, curve(holdout), 1 - precision, confidence)
