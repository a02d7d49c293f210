"""Thresholds that carry a finite-sample guarantee, for new rows drawn like the held-out ones."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr, bdtrc, bdtrik, bdtrin, betaincinv, ndtri

from calib_lightning.metrics.outcomes import label_log_probs
from calib_lightning.metrics.ranking import RiskCoverage

_CANDIDATES = 200  # Thresholds to try, at even steps of coverage.
_LEVELS = 8  # The number of quantiles that stand for a distribution in a mean over it.
_ERRORS_ALLOWED = 3  # In the larger of the two holdout sizes that are advised.
_REFUTING_LEVEL = 0.05  # The significance level at which test rows refute a promise.
# The power for which the advised holdout is sized. The sizing assumes the luckiest candidate's error rate, so the true
# power is about 80%.
_POWER = 0.9


@dataclass(frozen=True)
class CertifiedThreshold:
    """A threshold or, if none can be guaranteed, the held-out rows that one needs. With neither, no number would do."""

    threshold: float | None = None
    rows_needed: int | None = None


def best_risk(rows: int, confidence: float) -> float:
    """Return the lowest risk that this many held-out rows can guarantee, if all are accepted and none is wrong.

    It solves (1 − risk)^rows = 1 − confidence.
    """
    return -math.expm1(math.log1p(-confidence) / rows)


def holdout_sizes(risk: float, confidence: float) -> tuple[int, int]:
    """Return the fewest held-out rows that guarantee the risk with no error among them, and with up to three."""
    return _fewest_rows(1 - risk, confidence), math.ceil(bdtrin(_ERRORS_ALLOWED, 1 - confidence, risk))


def pick_one_per_group(groups: np.ndarray, seed: int) -> np.ndarray:
    """Return the index of one random row of each group. Unlike all the rows, those are independent."""
    shuffled = np.random.default_rng(seed).permutation(len(groups))
    return np.sort(shuffled[np.unique(groups[shuffled], return_index=True)[1]])


def independent_rows(count: int, groups: np.ndarray | None) -> np.ndarray:
    """Return the indices of all `count` rows or, if they have groups, of one row of each group."""
    return np.arange(count) if groups is None else pick_one_per_group(groups, 0)


def refutes_rate(failures: np.ndarray, promised_rate: float) -> bool:
    """Tell whether independent rows [N] fail too often for the promised rate, by a one-sided binomial test.

    A true promise is refuted at most 5% of the time.
    """
    count = int(failures.sum())
    return bool(count and bdtrc(count - 1, len(failures), promised_rate) <= _REFUTING_LEVEL)


def risk_threshold(proposal: RiskCoverage, holdout: RiskCoverage, risk: float, confidence: float) -> CertifiedThreshold:
    """Return a threshold on the score under which, with probability `confidence`, the error is at most `risk`.

    This is Learn then Test (Angelopoulos et al. 2021) with a fixed sequence. The `proposal` rows supply the candidates,
    and the one to begin with. Each in turn gets an exact binomial test on the `holdout` rows, until one fails. A
    candidate passes if

        P(X ≤ errors) ≤ 1 − confidence,   X ~ Binomial(accepted, risk).

    A bad threshold can come out only if the first bad candidate passes, so the search costs no confidence.
    """
    quantiles = np.searchsorted(proposal.coverage[0], np.arange(1, _CANDIDATES) / _CANDIDATES)
    candidates = np.append(np.unique(proposal.thresholds[quantiles]), np.inf)
    # The accepted and the wrong rows [2, C] under each candidate.
    proposed, held = (
        np.stack([rows.accepted[0], rows.errors[0]])[:, rows.level(candidates)] for rows in (proposal, holdout)
    )
    holdout_rows = int(holdout.accepted[0, -1])
    start = _chances_of_passing(proposed, holdout_rows, risk, confidence).argmax()
    accepted, errors = held[:, start:].astype(int)
    passed = np.logical_and.accumulate(bdtr(errors, accepted, risk) <= 1 - confidence)
    if passed.any():
        return CertifiedThreshold(float(candidates[start:][passed][-1]))
    return CertifiedThreshold(rows_needed=_rows_needed(proposed + held, holdout_rows, risk, confidence))


def set_threshold(
    log_probs: np.ndarray, labels: np.ndarray, coverage: float, confidence: float | None
) -> CertifiedThreshold:
    """Return the lowest log-probability that puts a class in a split-conformal set (Sadinle et al. 2019).

    The sets hold the right class at a rate of at least `coverage`, with probability `confidence` over the held-out rows
    (Vovk 2012) or, if that is None, on average over them.
    """
    rows = len(labels)
    ranks = np.arange(1, rows + 1)
    if confidence is None:
        enough = ranks >= (rows + 1) * coverage - 1e-9
        fewest = math.ceil(coverage / (1 - coverage) - 1e-9)
    else:
        # The coverage of the k-th score is Beta(k, n + 1 − k), whose distribution function is this binomial tail.
        enough = bdtrc(ranks - 1, rows, coverage) <= 1 - confidence
        fewest = _fewest_rows(coverage, confidence)
    if not enough.any():
        return CertifiedThreshold(rows_needed=fewest)
    place = enough.argmax()
    if place >= (labels >= 0).sum():  # No set holds a class that the model lacks.
        return CertifiedThreshold()
    return CertifiedThreshold(float(np.sort(label_log_probs(log_probs, labels))[::-1][place]))


def class_set_thresholds(
    log_probs: np.ndarray, labels: np.ndarray, coverage: float, confidence: float | None
) -> list[CertifiedThreshold]:
    """Return a `set_threshold` for each class from its own rows, so that the promise holds within each (Vovk 2012)."""
    by_class = (log_probs[labels == label, label, None] for label in range(log_probs.shape[1]))
    return [set_threshold(column, np.zeros(len(column), int), coverage, confidence) for column in by_class]


def _fewest_rows(success: float, confidence: float) -> int:
    """Return the shortest run of successes that shows, with this confidence, that their rate is above `success`.

    That is the least n with successⁿ ≤ 1 − confidence.
    """
    return math.ceil(math.log1p(-confidence) / math.log(success))


def _chances_of_passing(proposed: np.ndarray, holdout_rows: int, risk: float, confidence: float) -> np.ndarray:
    """Return each candidate's chance [C] on a holdout of this size, from its accepted and wrong proposal rows [2, C].

    It is a mean over how many rows the holdout will accept, and over the Jeffreys posterior of their error rate, since
    a start that was only lucky would end the search at once.
    """
    accepted, errors = proposed
    levels = (np.arange(_LEVELS)[:, None] + 0.5) / _LEVELS
    coverage = accepted / accepted[-1]
    spread = np.sqrt(coverage * (1 - coverage) * (1 / holdout_rows + 1 / accepted[-1]))
    trials = np.round(holdout_rows * (coverage + ndtri(levels) * spread).clip(0, 1)).astype(int)
    errors_allowed = np.nan_to_num(bdtrik(1 - confidence, trials, risk)).astype(int)
    rates = betaincinv(errors + 0.5, accepted - errors + 0.5, levels)[:, None]
    chances = np.where(bdtr(errors_allowed, trials, risk) <= 1 - confidence, bdtr(errors_allowed, trials, rates), 0)
    return chances.mean(axis=(0, 1))


def _rows_needed(counts: np.ndarray, holdout_rows: int, risk: float, confidence: float) -> int | None:
    """Estimate how many held-out rows would guarantee the risk, or return None if no number would.

    `counts` [2, C] are each candidate's accepted and wrong answers, and `holdout_rows` were too few. For the best
    candidate, whose error rate is p, a one-sided test needs this many accepted rows:

        ((z_confidence √(risk (1 − risk)) + z_power √(p (1 − p))) / (risk − p))²
    """
    accepted, errors = counts[:, _margins(counts[0], counts[1], risk).argmax()]
    if errors >= risk * accepted:
        return None
    rate = (errors + risk) / (accepted + 1)  # Never quite zero.
    spread = ndtri(confidence) * math.sqrt(risk * (1 - risk)) + ndtri(_POWER) * math.sqrt(rate * (1 - rate))
    needed = max((spread / (risk - rate)) ** 2, _fewest_rows(1 - risk, confidence))
    needed = max(needed * counts[0, -1] / accepted, 2 * holdout_rows)
    step = 10 ** max(0, int(math.log10(needed)) - 1)  # Two digits are all that it is good for.
    return step * math.ceil(needed / step)


def _margins(accepted: np.ndarray, errors: np.ndarray, risk: float) -> np.ndarray:
    """Return how far the errors fall short of `risk`, in proportion to their standard error."""
    return (risk * accepted - errors) / np.sqrt(np.maximum(accepted, 1))
