"""`decision.*`: the rule from probabilities to answers, by costs, a class prior, or a cut for the positive class."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Self

import numpy as np
from pydantic import PositiveFloat, model_validator
from scipy.special import entr, expit, log_softmax, logsumexp

from calib_lightning.base import Name, OneOrMore, Rate, Settings, UserError, derive_seed, digest, quote_names
from calib_lightning.runs.records import Record
from calib_lightning.tables import match_names

PROMISED_RATES = ("sensitivity", "specificity", "precision")  # The rates of which a cut can promise one.
_LARGEST_LOG_ODDS = 1000.0  # It stands for a probability that was rounded to 0 or 1.
_ROUNDED_SUM_ERROR = 0.011  # How far from 1 the typed shares of all classes may add up.


class DecisionSettings(Settings):
    """The settings `decision.*`."""

    positive: OneOrMore[Name] | None = None
    sensitivity: Rate | None = None
    specificity: Rate | None = None
    precision: Rate | None = None
    costs: dict[Name, PositiveFloat] | list[PositiveFloat] | Literal[False] | None = None
    prevalence: Rate | dict[Name, Rate] | list[Rate] | None = None

    @model_validator(mode="after")
    def _one_promise(self) -> Self:
        if len(promised := [rate for rate in PROMISED_RATES if getattr(self, rate)]) > 1:
            raise ValueError(f"one cut cannot promise {' and '.join(promised)}: set decision.{promised[0]}=null")
        return self

    @property
    def promise(self) -> tuple[str, float] | None:
        """The rate that a cut is to promise and its level, such as ("sensitivity", 0.95), if there is one."""
        return next(((rate, getattr(self, rate)) for rate in PROMISED_RATES if getattr(self, rate)), None)


class Decision(Settings):
    """A rule from a predictor's probabilities p to its answers. It is stored in bundle.json.

    With the class shares π that p assumes and those in use q, the probabilities move to p′ ∝ p · q / π. The answer is
    argmax(cost · p′): among all classes or, under a cut, among those on the side that the cut chooses.
    """

    settings: DecisionSettings
    positive: list[int]  # The classes to find. It may be empty.
    costs: list[float] | None = None  # Of missing each class.
    prior: list[float] | None = None  # q
    prior_ratio: list[float] | None = None  # q / π
    log_odds_cut: float | None = None  # An image is flagged if its log-odds of being positive are at least this.
    basis: Literal["guaranteed", "cross_validated", "costs", "none"] = "none"
    confidence: float | None = None  # Of the cut's promise.

    @classmethod
    def of(
        cls, settings: DecisionSettings, classes: list[str], shares: np.ndarray, class_weights: Sequence[float] = ()
    ) -> Self:
        """Return the rule of these settings, with no cut yet. Refuse settings that do not fit the classes.

        `shares` [K] are the class shares that the probabilities assume. `class_weights` are the default costs.
        """
        positive = sorted(set(_class_numbers(settings.positive or [], classes, "positive")))
        if len(positive) == len(classes):
            raise UserError("decision.positive names every class: leave out those that are not to be found")
        if not positive and len(classes) == 2:
            positive = [0 if shares[0] < shares[1] else 1]
        if not positive and (settings.promise or isinstance(settings.prevalence, float)):
            key = settings.promise[0] if settings.promise else "prevalence"
            raise UserError(f"decision.{key} needs decision.positive=, the class to find among {quote_names(classes)}")
        costs = list(class_weights) if settings.costs is None and len(class_weights) else None
        if settings.costs:
            by_number = _by_class_number(settings.costs, classes, "costs")
            costs = [by_number.get(label, 1.0) for label in range(len(classes))]
        rule = cls(settings=settings, positive=positive, costs=costs)
        if settings.prevalence:
            ratio = _prior_ratio(settings.prevalence, positive, classes, shares)
            rule = rule.model_copy(update={"prior": (ratio * shares).tolist(), "prior_ratio": ratio.tolist()})
        return rule.model_copy(update={"basis": "costs"}) if rule.is_set and not settings.promise else rule

    @property
    def is_set(self) -> bool:
        """Whether anything was asked of it. If not, the answer is the most probable class."""
        return bool(self.costs or self.prior or self.settings.promise)

    @property
    def prevalence(self) -> float | None:
        """The positive classes' share of the images in use, if a class prior was given."""
        return sum(self.prior[label] for label in self.positive) if self.prior and self.positive else None

    def cut(self, class_count: int) -> float | None:
        """Return the positive probability from which an image is flagged, if that alone decides."""
        if self.log_odds_cut is not None:
            return float(expit(self.log_odds_cut))
        if class_count > 2:
            return None
        costs = self.costs or [1, 1]
        return costs[1 - self.positive[0]] / sum(costs)

    def move(self, log_probs: np.ndarray) -> np.ndarray:
        """Return the log-probabilities [N, K] under the class prior in use."""
        if self.prior_ratio is None:
            return log_probs
        return log_softmax(log_probs + np.log(self.prior_ratio), axis=1).astype(log_probs.dtype)

    def log_odds(self, log_probs: np.ndarray) -> np.ndarray:
        """Return each image's log-odds [N] of being positive, under the class prior in use."""
        moved = self.move(log_probs.astype(np.float64))
        is_positive = self.is_positive(np.arange(moved.shape[1]))
        log_odds = logsumexp(moved[:, is_positive], axis=1) - logsumexp(moved[:, ~is_positive], axis=1)
        return log_odds.clip(-_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS)

    def is_positive(self, labels: np.ndarray) -> np.ndarray:
        return np.isin(labels, self.positive)

    def answers(self, log_probs: np.ndarray) -> np.ndarray:
        """Return the class [N] to answer with, for a predictor's own log-probabilities [N, K]."""
        gains = self.move(log_probs) + np.log(self.costs) if self.costs else self.move(log_probs)
        if self.log_odds_cut is None:
            return gains.argmax(axis=1)
        is_flagged = self.log_odds(log_probs) >= self.log_odds_cut
        is_on_that_side = self.is_positive(np.arange(gains.shape[1])) == is_flagged[:, None]
        return np.where(is_on_that_side, np.nan_to_num(gains), -np.inf).argmax(axis=1)

    def sample_at_prior(self, record: Record) -> Record:
        """Return a random part of the record whose classes have the shares in use, by rejection sampling."""
        if self.prior is None:
            return record
        labels = record.labels
        is_known = labels >= 0
        counts = np.bincount(labels[is_known], minlength=len(self.prior))
        chances = np.where(counts > 0, self.prior / np.maximum(counts, 1), 0)
        draws = np.random.default_rng(derive_seed(0, "prior", digest(record.ids))).random(len(labels))
        return record.select(np.flatnonzero(~is_known | (draws * chances.max() < chances[labels])))

    def in_use(self, record: Record) -> Record:
        """Return the record as it would be in use: at the class prior, with moved probabilities and these answers."""
        if not self.is_set:
            return record
        record = self.sample_at_prior(record)
        record = replace(record, decided=self.answers(record.log_probs))
        if self.prior is None:
            return record
        log_probs = self.move(record.log_probs)
        probs = np.exp(log_probs)
        moved_scores = {"one_minus_confidence": np.sort(probs)[:, :-1].sum(axis=1), "entropy": entr(probs).sum(axis=1)}
        # These two are read at the most probable class, which may now be another.
        kept_scores = {
            name: values for name, values in record.uncertainties.items() if name not in ("spread", "vacuity")
        }
        return replace(record, log_probs=log_probs, uncertainties=kept_scores | moved_scores)


def _class_numbers(names: Sequence[str], classes: list[str], key: str) -> list[int]:
    """Return the number of each class that `decision.<key>` names, or refuse a name that no class has."""
    numbers = list(match_names(list(names), classes)) if names else []
    for name, number in zip(names, numbers, strict=True):
        if number < 0:
            raise UserError(f"decision.{key} names {name!r}, and the classes are {quote_names(classes)}")
    return numbers


def _by_class_number(values: dict[str, float] | list[float], classes: list[str], key: str) -> dict[int, float]:
    """Return the values of `decision.<key>`, which are by name or else one for each class in order."""
    if isinstance(values, list):
        if len(values) != len(classes):
            raise UserError(f"decision.{key} has {len(values)} values, for the classes {quote_names(classes)}")
        return dict(enumerate(values))
    return dict(zip(_class_numbers(list(values), classes, key), values.values(), strict=True))


def _prior_ratio(
    prevalence: float | dict[str, float] | list[float], positive: list[int], classes: list[str], shares: np.ndarray
) -> np.ndarray:
    """Return q / π [K]. Classes that are given one share together, or none, keep their proportions to each other."""
    if isinstance(prevalence, float):
        parts = [(positive, prevalence)]
    else:
        parts = [([label], share) for label, share in _by_class_number(prevalence, classes, "prevalence").items()]
    named = [label for labels, _ in parts for label in labels]
    others = [label for label in range(len(classes)) if label not in named]
    total = sum(share for _, share in parts)
    if (others and total >= 1) or (not others and abs(total - 1) > _ROUNDED_SUM_ERROR):
        raise UserError(f"the shares of decision.prevalence add up to {total:g}, and all classes' must add up to 1")
    if others:
        parts.append((others, 1 - total))
    ratio = np.ones(len(classes))
    for labels, share in parts:
        if not shares[labels].sum():
            raise UserError(f"decision.prevalence gives a share to {classes[labels[0]]!r}, of which there is no image")
        ratio[labels] = share / shares[labels].sum()
    return ratio / (ratio @ shares)
