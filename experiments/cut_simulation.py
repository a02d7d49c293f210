"""How often each cut breaks its promise, and each screening interval misses: python experiments/cut_simulation.py

The log-odds are those of two Gaussian classes, so every true rate has a closed form. In groups of five images, which
share their label, four fifths of the noise is shared too.
"""

import argparse

import numpy as np
import pandas as pd
from scipy.special import log_expit, logit, ndtr

from calib_lightning.analysis import HeldOut, fit_cut
from calib_lightning.metrics import summarise_screening
from calib_lightning.runs import CLEAN, Decision, DecisionSettings, Record

SHARE = 0.3  # Of the positives.
SEPARATION = 2.5  # Of the two classes' means, in standard deviations.
GROUP_SIZE = 5
PROMISES = [
    {"sensitivity": 0.95},
    {"specificity": 0.95},
    {"precision": 0.8},
    {"precision": 0.6, "prevalence": 0.1},
    {"sensitivity": 0.95, "prevalence": 0.1},
]


def draw(generator, units, is_grouped):
    """Return a calibrated model's record of so many images or groups, and the groups if there are any."""
    groups = np.arange(units).repeat(GROUP_SIZE if is_grouped else 1)
    labels = (generator.random(units) < SHARE).astype(int)[groups]
    noise = 0.8**0.5 * generator.standard_normal(units)[groups] + 0.2**0.5 * generator.standard_normal(len(groups))
    log_odds = SEPARATION * (noise + SEPARATION * (labels - 0.5)) + logit(SHARE)
    log_probs = log_expit(np.stack([-log_odds, log_odds], axis=1))
    ids = generator.integers(2**62, size=len(groups))
    scores = {"one_minus_confidence": np.exp(log_probs.min(axis=1))}
    return Record(CLEAN, "", ids, labels, log_probs, scores, {}), groups if is_grouped else None


def true_rates(log_odds_cut, prevalence=SHARE):
    """Return the rates of a cut on the log-odds at this prevalence."""
    position = (log_odds_cut - logit(prevalence)) / SEPARATION
    sensitivity = ndtr(SEPARATION / 2 - position)
    specificity = ndtr(SEPARATION / 2 + position)
    flagged = prevalence * sensitivity + (1 - prevalence) * (1 - specificity)
    return {"sensitivity": sensitivity, "specificity": specificity, "precision": prevalence * sensitivity / flagged}


def broken_promises(trials, promise, is_grouped, is_cross_validated=False, ignores_groups=False, units=400):
    """Return the shares of trials that get a cut, and that get one which falls short."""
    generator = np.random.default_rng(0)
    settings = DecisionSettings(**promise)
    rule = Decision.of(settings, ["good", "bad"], np.array([1 - SHARE, SHARE]))
    rate, level = settings.promise
    reached = []
    for _ in range(trials):
        validation = None if is_cross_validated else draw(generator, units // 2, is_grouped)[0]
        holdout, groups = draw(generator, units, is_grouped)
        held_out = HeldOut(validation, holdout, None if ignores_groups else groups)
        if (cut := fit_cut(rule, held_out, 0.95).certified.log_odds_cut) is not None:
            reached.append(true_rates(cut, promise.get("prevalence", SHARE))[rate])
    return {"has a cut": len(reached) / trials, "falls short": np.sum(np.array(reached) < level) / trials}


def interval_coverage(trials, units, is_grouped, prevalence=None, resamples=1000):
    """Return the share of trials in which each metric's interval holds its true value, at a cut of even odds."""
    generator = np.random.default_rng(0)
    share = prevalence or SHARE
    curve = true_rates(np.linspace(12, -12, 4001), share)
    rates = true_rates(logit(share) - logit(SHARE), share)
    truth = {
        "auroc": ndtr(SEPARATION / 2**0.5),
        "average_precision": (np.diff(curve["sensitivity"], prepend=0) * curve["precision"]).sum(),
        "sensitivity": rates["sensitivity"],
        "specificity": rates["specificity"],
        "precision_positive": rates["precision"],
    }
    covered = []
    for _ in range(trials):
        record, groups = draw(generator, units, is_grouped)
        log_odds = record.log_probs[:, 1] - record.log_probs[:, 0]
        summary = summarise_screening(log_odds, record.labels == 1, log_odds >= 0, prevalence, resamples, groups)
        if np.isfinite(summary["auroc"]):
            covered.append(
                {name: summary[f"{name}_low"] <= value <= summary[f"{name}_high"] for name, value in truth.items()}
            )
    return pd.DataFrame(covered).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    trials = parser.parse_args().trials
    cases = {"independent": {"is_grouped": False}, "in groups": {"is_grouped": True}}
    cases |= {"groups ignored": {"is_grouped": True, "ignores_groups": True}}
    cases |= {"no validation images": {"is_grouped": False, "is_cross_validated": True}}
    cuts = {
        (str(promise), name): broken_promises(trials, promise, **case)
        for promise in PROMISES
        for name, case in cases.items()
    }
    print(pd.DataFrame(cuts).T.round(3).to_string())
    sizes = [(30, False), (100, False), (500, False), (30, True), (500, False, 0.02)]
    print(pd.DataFrame({str(size): interval_coverage(trials, *size) for size in sizes}).T.round(3).to_string())
