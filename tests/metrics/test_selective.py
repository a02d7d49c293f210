"""Selective classification, and the guarantees of abstention and of prediction sets."""

import numpy as np
import pytest
from scipy import stats

from calib_lightning.metrics import RiskCoverage, risk_threshold, set_threshold

TRIALS = 1000


def allowed(rate):
    """The stated rate of failure, plus three standard errors."""
    return rate + 3 * np.sqrt(rate * (1 - rate) / TRIALS)


def test_right_right_wrong_right():
    curve = RiskCoverage.of(np.array([0.1, 0.2, 0.3, 0.4]), np.array([True, True, False, True]))
    assert curve.risk[0, 1:] == pytest.approx([0, 0, 1 / 3, 1 / 4])
    assert (curve.aurc()[0], curve.augrc()[0]) == pytest.approx((7 / 48, 0.09375))
    assert curve.selective_accuracy[0] == pytest.approx([0.25, 0.5, 0.75, 0.5, 0.75])
    assert [curve.coverage_at(risk)[0] for risk in (0, 0.24, 0.25)] == [0.5, 0.5, 1]
    assert curve.best_threshold() == np.inf


@pytest.mark.parametrize("seed", range(5))
def test_ties_and_row_order_change_nothing(seed):
    generator = np.random.default_rng(seed)
    scores = generator.integers(6, size=40) - 1.0
    correct, order = generator.random(40) > scores / 5, generator.permutation(40)
    curve, shuffled = RiskCoverage.of(scores, correct), RiskCoverage.of(scores[order], correct[order])
    np.testing.assert_equal(vars(curve), vars(shuffled))
    by_definition = {t: np.mean((scores <= t) == correct) for t in (-9, *scores, 2.5, np.inf)}
    assert {t: curve.selective_accuracy[0, curve.level(t)] for t in by_definition} == pytest.approx(by_definition)
    assert by_definition[curve.best_threshold()] == max(by_definition.values())


# Scores are uniform, so a threshold is its own coverage. Each world gives the chance of an error at each score.
WORLDS = {
    "errors rise slowly": lambda score: 0.2 * score,
    "errors rise steeply": lambda score: 0.7 * score**4,
    "confident errors too": lambda score: np.where(score < 0.02, 0.2, 0.01 + 0.5 * score**5),
    "just too many everywhere": lambda score: np.full_like(score, 0.0501),
}
GRID = (np.arange(100_000) + 0.5) / 100_000


def draw(generator, world, rows):
    scores = generator.random(rows)
    return RiskCoverage.of(scores, generator.random(rows) >= WORLDS[world](scores))


@pytest.mark.slow
@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize(("validation", "rows"), [(100, 400), (1000, 4000), (1000, 5000)])
def test_the_risk_guarantee(world, validation, rows):
    """The validation rows propose thresholds, and the holdout `rows` certify them."""
    generator = np.random.default_rng(0)
    true_risk = WORLDS[world](GRID).cumsum() / np.arange(1, len(GRID) + 1)
    found = [
        risk_threshold(draw(generator, world, validation), draw(generator, world, rows), 0.05, 0.95).threshold
        for _ in range(TRIALS)
    ]
    coverage = np.minimum([threshold or 0 for threshold in found], 1)
    failures = np.mean((coverage > 0) & (np.interp(coverage, GRID, true_risk) > 0.05))
    oracle = GRID[true_risk <= 0.05].max(initial=0)
    print(f"{world}, {rows} rows: fails {failures:.3f}, coverage {coverage.mean():.3f} of the oracle's {oracle:.3f}")
    assert failures <= allowed(0.05)
    if rows == 5000:
        assert coverage.mean() >= 0.8 * oracle


def perfect(rows):
    return RiskCoverage.of(np.zeros(rows), np.ones(rows))


def test_fifty_nine_right_answers_are_the_fewest_that_will_do():
    """0.95⁵⁸ > 0.05 > 0.95⁵⁹."""
    assert risk_threshold(perfect(100), perfect(59), 0.05, 0.95).threshold == np.inf
    assert risk_threshold(perfect(100), perfect(58), 0.05, 0.95).threshold is None
    assert 59 <= risk_threshold(perfect(100), perfect(5), 0.05, 0.95).rows_needed < 100


@pytest.mark.slow
def test_the_advised_number_of_rows_usually_does():
    generator, world = np.random.default_rng(0), "errors rise slowly"
    proposal = draw(generator, world, 5000)
    needed = risk_threshold(proposal, draw(generator, world, 50), 0.05, 0.95).rows_needed

    def success(rows):
        found = [risk_threshold(proposal, draw(generator, world, rows), 0.05, 0.95).threshold for _ in range(200)]
        return np.mean([threshold is not None for threshold in found])

    assert success(needed) > 0.6 > success(needed // 3)


def test_no_number_of_rows_helps_a_poor_predictor():
    poor = RiskCoverage.of(np.zeros(1000), np.arange(1000) % 2)
    assert vars(risk_threshold(poor, poor, 0.05, 0.95)) == {"threshold": None, "rows_needed": None}


@pytest.mark.parametrize("rows", [29, 200])
def test_conformal_coverage(rows):
    """The right class's probability is uniform, so a threshold t has the coverage 1 − t."""
    generator, labels = np.random.default_rng(0), np.arange(rows) % 2

    def coverages(confidence):
        right = generator.random((TRIALS, rows, 1))
        probs = np.where(labels[:, None] == np.arange(2), right, 1 - right)
        return 1 - np.exp([set_threshold(np.log(each), labels, 0.9, confidence).threshold for each in probs])

    on_average, surely = coverages(None), coverages(0.95)
    print(
        f"{rows} rows: mean coverage {on_average.mean():.4f}; short of 0.9 in {np.mean(surely < 0.9):.3f} if promised"
    )
    assert 0.9 - 3 * stats.sem(on_average) <= on_average.mean() <= 0.9 + 1 / (rows + 1) + 3 * stats.sem(on_average)
    assert 0.02 < np.mean(surely < 0.9) <= allowed(0.05)


@pytest.mark.parametrize(("confidence", "fewest"), [(None, 9), (0.95, 29)])
def test_the_fewest_rows_for_a_set(confidence, fewest):
    log_probs, labels = -np.arange(fewest, dtype=float)[:, None], np.zeros(fewest, int)
    assert set_threshold(log_probs, labels, 0.9, confidence).threshold == 1 - fewest
    assert vars(set_threshold(log_probs[1:], labels[1:], 0.9, confidence)) == {"threshold": None, "rows_needed": fewest}
