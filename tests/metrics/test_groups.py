"""Images that come in groups: intervals and guarantees that allow for it."""

import numpy as np
import pytest
from scipy.special import expit, log_softmax
from scipy.stats import binom

from calib_lightning.analysis import AbstentionSettings, HeldOut, fit_guarantee
from calib_lightning.metrics import (
    Outcomes,
    bootstrap,
    measure_resamples,
    rate_interval,
    score_detection,
    summarise_outcomes,
)
from calib_lightning.runs import HOLDOUT, Record

SETTINGS = AbstentionSettings(
    risk=0.1, confidence=0.95, score="one_minus_confidence", set_coverage=0.9, set_confidence=0.95
)


def predictions(rows=90, seed=0):
    generator = np.random.default_rng(seed)
    labels = generator.choice(4, rows, p=[0.55, 0.3, 0.1, 0.05])
    return log_softmax(generator.normal(size=(rows, 4)) + 2 * np.eye(4)[labels], 1), labels


def test_resamples_of_different_sizes_are_measured_as_the_sets_that_they_stand_for():
    log_probs, labels = predictions()
    outcomes, counts = (
        Outcomes.from_logits(log_probs, labels),
        np.random.default_rng(1).poisson([[0.5], [1], [3]], (3, 90)),
    )
    found = measure_resamples(outcomes, counts[:, outcomes.rows].astype(float))
    for place, rows in enumerate(np.arange(90).repeat(each) for each in counts):
        expected = summarise_outcomes(Outcomes.from_logits(log_probs[rows], labels[rows]), 0)
        assert {name: values[place] for name, values in found.items()} == pytest.approx(expected, abs=1e-5)


def test_copies_of_an_image_narrow_no_interval():
    (log_probs, labels), groups = predictions(), np.arange(90).repeat(5)
    once = summarise_outcomes(Outcomes.from_logits(log_probs, labels), 200)
    copied = summarise_outcomes(Outcomes.from_logits(log_probs[groups], labels[groups]), 200, groups=groups)
    for name in (f"{metric}_{end}" for metric in ("accuracy", "nll", "ece", "brier") for end in ("low", "high")):
        assert copied[name] == pytest.approx(once[name], abs=0.01)  # Student's t for 90 groups widens it a little.
    scores, outliers = log_probs[:, 0], log_probs[:40, 1]
    assert score_detection(scores[groups], outliers, 200, groups=groups)["auroc_low"] == pytest.approx(
        score_detection(scores, outliers, 200)["auroc_low"], abs=0.01
    )


def test_the_interval_of_a_rate_covers_it():
    generator, covered = np.random.default_rng(0), []
    for _ in range(1000):
        groups = np.arange(30).repeat(generator.integers(1, 16, 30))
        events = generator.random(len(groups)) < generator.beta(1.6, 0.4, 30)[groups]
        covered.append([low <= 0.8 <= high for low, high in (rate_interval(events, each) for each in (groups, None))])
    by_group, by_image = np.mean(covered, 0)
    assert by_group > 0.93 and by_image < 0.8


def grouped_answers(generator, count):
    """Two classes, and groups of 1 to 30 images. A group is hard or easy as a whole, beyond what its score shows."""
    groups = np.arange(count).repeat(generator.integers(1, 31, count))
    score = (0.7 * generator.random(count)[groups] + 0.3 * generator.random(len(groups))) / 2
    is_wrong = generator.random(len(groups)) < expit(40 * score - 17 + 4 * generator.normal(size=count)[groups])
    log_probs = np.log(np.stack([1 - score, score], 1))
    return Record(
        HOLDOUT, "", generator.permutation(len(groups)), is_wrong * 1, log_probs, {SETTINGS.score: score}, {}
    ), groups


@pytest.mark.slow
def test_the_guarantee_fails_no_more_often_than_it_allows():
    generator, trials = np.random.default_rng(0), 1000
    world, groups = grouped_answers(generator, 100_000)
    order = world.uncertainties[SETTINGS.score].argsort()
    scores, weights = world.uncertainties[SETTINGS.score][order], 1 / np.bincount(groups)[groups][order]
    risks = (weights * world.labels[order]).cumsum() / weights.cumsum()  # For a random image of a new group.
    right = world.log_probs[order, world.labels[order]]
    right, coverages = np.sort(right), 1 - weights[right.argsort()].cumsum() / weights.sum()

    outcomes = []
    for _ in range(trials):
        (validation, _), (holdout, groups) = grouped_answers(generator, 100), grouped_answers(generator, 400)
        for guarantee in (fit_guarantee(HeldOut(validation, holdout, each), SETTINGS) for each in (groups, None)):
            threshold = guarantee.answers.threshold
            broken = threshold is not None and risks[scores.searchsorted(threshold) - 1] > SETTINGS.risk
            outcomes.append(
                [threshold is not None, broken, coverages[right.searchsorted(guarantee.set_threshold)] < 0.9]
            )
    by_group, by_image = np.reshape(outcomes, (trials, 2, 3)).mean(0)
    print(f"given, risk broken, sets broken: {by_group} by group, and {by_image} as if images were independent")
    allowed = binom.ppf(0.99, trials, 0.05) / trials  # The simulation's own noise.
    assert by_group[0] > 0.2 and (by_group[1:] <= allowed).all() and (by_image[1:] > allowed).all()


def test_a_metric_that_is_no_share_keeps_its_interval_in_groups():
    values = np.random.default_rng(0).normal(-50, 5, 200)
    summary = bootstrap(lambda counts: {"own": counts @ values / counts.sum(1)}, [200], 100, groups=np.arange(200) // 4)
    assert summary["own_low"] < summary["own"] < summary["own_high"] < -45
