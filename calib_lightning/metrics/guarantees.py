"""Thresholds that carry a finite-sample guarantee, for new rows drawn like the held-out ones."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr, bdtrc, bdtrik, bdtrin, betaincinv, ndtri

from calib_lightning.metrics.outcomes import label_log_probs
from calib_lightning.metrics.ranking import RiskCoverage

_CANDIDATES = 200
_LEVELS = 8  # Quantiles that stand for a distribution.
_ERRORS_ALLOWED = 3
_REFUTING_LEVEL = 0.05
_POWER = 0.9  # Of the test that sizes our advice. Its error rate is the luckiest candidate's, so about 80% comes of it.


@dataclass(frozen=True)
class CertifiedThreshold:
    """A threshold or, if none can be guaranteed, the held-out rows that one needs. With neither, no number would do."""

    threshold: float | None = None
    rows_needed: int | None = None


def _fewest_rows(success: float, confidence: float) -> int:
    """The shortest run of successes that shows, with this confidence, that their rate is above `success`."""
    return math.ceil(math.log1p(-confidence) / math.log(success))


def best_risk(rows: int, confidence: float) -> float:
    """The lowest risk that this many held-out rows can guarantee: if all are accepted, and none is wrong."""
    return -math.expm1(math.log1p(-confidence) / rows)


def holdout_sizes(risk: float, confidence: float) -> tuple[int, int]:
    """The fewest held-out rows that guarantee the risk with no error among them, and with up to three."""
    return _fewest_rows(1 - risk, confidence), math.ceil(bdtrin(_ERRORS_ALLOWED, 1 - confidence, risk))


def one_of_each(groups: np.ndarray, seed: int) -> np.ndarray:
    """The place of one random row of each group. Unlike all the rows, those are independent."""
    shuffled = np.random.default_rng(seed).permutation(len(groups))
    return np.sort(shuffled[np.unique(groups[shuffled], return_index=True)[1]])


def independent_rows(count: int, groups: np.ndarray | None) -> np.ndarray:
    """Returns the places of all `count` rows or, if they have groups, of one of each."""
    return np.arange(count) if groups is None else one_of_each(groups, 0)


def refutes(failures: np.ndarray, promised_rate: float) -> bool:
    """Tells whether independent rows [N] fail too often for the rate. A true one is refuted at most 5% of the time."""
    count = int(failures.sum())
    return bool(count and bdtrc(count - 1, len(failures), promised_rate) <= _REFUTING_LEVEL)


def _margins(accepted: np.ndarray, errors: np.ndarray, risk: float) -> np.ndarray:
    """How far the errors fall short of `risk`, in proportion to their standard error."""
    return (risk * accepted - errors) / np.sqrt(np.maximum(accepted, 1))


def risk_threshold(proposal: RiskCoverage, holdout: RiskCoverage, risk: float, confidence: float) -> CertifiedThreshold:
    """With probability `confidence`, the error among answers whose score is at most the threshold is at most `risk`.

    This is Learn then Test (Angelopoulos et al. 2021) with a fixed sequence. The `proposal` rows supply the candidates,
    and the one to begin with. Each in turn gets an exact binomial test on the `holdout` rows, until one fails. A bad
    threshold can come out only if the first bad candidate passes, so the search costs no confidence.
    """
    quantiles = np.searchsorted(proposal.coverage[0], np.arange(1, _CANDIDATES) / _CANDIDATES)
    candidates = np.append(np.unique(proposal.thresholds[quantiles]), np.inf)
    proposed, held = (
        np.stack([rows.accepted[0], rows.errors[0]])[:, rows.level(candidates)] for rows in (proposal, holdout)
    )
    start = _chances_of_passing(proposed, int(holdout.accepted[0, -1]), risk, confidence).argmax()
    accepted, errors = held[:, start:].astype(int)
    passed = np.logical_and.accumulate(bdtr(errors, accepted, risk) <= 1 - confidence)
    if passed.any():
        return CertifiedThreshold(float(candidates[start:][passed][-1]))
    return CertifiedThreshold(rows_needed=_rows_needed(proposed + held, int(holdout.accepted[0, -1]), risk, confidence))


def _chances_of_passing(proposed: np.ndarray, holdout_rows: int, risk: float, confidence: float) -> np.ndarray:
    """Returns each candidate's chance [C] on a holdout of this size, from its accepted and wrong proposal rows [2, C].

    It is a mean over how many rows the holdout will accept, and over the Jeffreys posterior of their error rate, since
    a start that was only lucky would end the search at once.
    """
    (accepted, errors), levels = proposed, (np.arange(_LEVELS)[:, None] + 0.5) / _LEVELS
    coverage = accepted / accepted[-1]
    spread = np.sqrt(coverage * (1 - coverage) * (1 / holdout_rows + 1 / accepted[-1]))
    trials = np.round(holdout_rows * (coverage + ndtri(levels) * spread).clip(0, 1)).astype(int)
    allowed = np.nan_to_num(bdtrik(1 - confidence, trials, risk)).astype(int)
    rates = betaincinv(errors + 0.5, accepted - errors + 0.5, levels)[:, None]
    chances = np.where(bdtr(allowed, trials, risk) <= 1 - confidence, bdtr(allowed, trials, rates), 0)
    return chances.mean(axis=(0, 1))


def _rows_needed(counts: np.ndarray, rows: int, risk: float, confidence: float) -> int | None:
    """An estimate, from the accepted and the wrong answers [2, C] of each candidate. `rows` were too few."""
    accepted, errors = counts[:, _margins(counts[0], counts[1], risk).argmax()]
    if errors >= risk * accepted:
        return None
    rate = (errors + risk) / (accepted + 1)  # Never quite zero.
    spread = ndtri(confidence) * math.sqrt(risk * (1 - risk)) + ndtri(_POWER) * math.sqrt(rate * (1 - rate))
    needed = max((spread / (risk - rate)) ** 2, _fewest_rows(1 - risk, confidence))
    needed = max(needed * counts[0, -1] / accepted, 2 * rows)
    step = 10 ** max(0, int(math.log10(needed)) - 1)  # Two digits are all that it is good for.
    return step * math.ceil(needed / step)


def set_threshold(
    log_probs: np.ndarray, labels: np.ndarray, coverage: float, confidence: float | None
) -> CertifiedThreshold:
    """Split-conformal sets: the classes whose log-probability is at least the threshold (Sadinle et al. 2019).

    They hold the right class at a rate of at least `coverage`, with probability `confidence` over the held-out rows
    (Vovk 2012) or, if that is None, on average over them.
    """
    rows = len(labels)
    ranks = np.arange(1, rows + 1)
    if confidence is None:
        enough, fewest = ranks >= (rows + 1) * coverage - 1e-9, math.ceil(coverage / (1 - coverage) - 1e-9)
    else:
        # The coverage of the k-th score is Beta(k, n + 1 − k), whose distribution function is this binomial tail.
        enough, fewest = bdtrc(ranks - 1, rows, coverage) <= 1 - confidence, _fewest_rows(coverage, confidence)
    if not enough.any():
        return CertifiedThreshold(rows_needed=fewest)
    place = enough.argmax()
    if place >= (labels >= 0).sum():  # No set holds a class that the model lacks.
        return CertifiedThreshold()
    return CertifiedThreshold(float(np.sort(label_log_probs(log_probs, labels))[::-1][place]))


def class_set_thresholds(
    log_probs: np.ndarray, labels: np.ndarray, coverage: float, confidence: float | None
) -> list[CertifiedThreshold]:
    """A `set_threshold` for each class from its own rows, so that the promise holds within each (Vovk 2012)."""
    own = (log_probs[labels == label, label, None] for label in range(log_probs.shape[1]))
    return [set_threshold(each, np.zeros(len(each), int), coverage, confidence) for each in own]
