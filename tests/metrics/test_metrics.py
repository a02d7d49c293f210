"""Metrics against known answers, and against slow versions written from the definitions."""

import itertools

import numpy as np
import pytest
from scipy import special, stats
from sklearn.metrics import balanced_accuracy_score, log_loss, roc_auc_score

from calib_lightning.metrics import Outcomes, bin_reliability, measure_resamples, resampling, summarise_outcomes


def binary(confidence, correct):
    """Two-class outcomes with exactly these confidences."""
    order = np.argsort(confidence, kind="stable")
    confidence, correct = np.array(confidence, float)[order], np.array(correct, float)[order]
    probs = np.stack([confidence, 1 - confidence], 1)
    return Outcomes(confidence, correct, 0 * correct, probs, 1 - correct.astype(int), order)


def from_logits(logits, labels, resamples=0):
    return summarise_outcomes(Outcomes.from_logits(np.array(logits, float), np.array(labels)), resamples)


def random_predictions(seed, rows=120, classes=4, sharpening=2.0):
    generator = np.random.default_rng(seed)
    true = 1.5 * generator.normal(size=(rows, classes))
    return sharpening * true, (true + generator.gumbel(size=true.shape)).argmax(1)


def test_a_confidence_of_one_has_no_bin_of_its_own():
    assert summarise_outcomes(binary([0.96, 1.0], [1, 0]), 0)["ece"] == pytest.approx(0.48)


@pytest.mark.parametrize("edge", range(8, 15))
def test_bins_are_closed_on_the_right(edge):
    on, below, above = edge / 15, edge / 15 - 0.01, edge / 15 + 0.01
    assert summarise_outcomes(binary([on, below], [1, 0]), 0)["ece"] == pytest.approx(abs(on + below - 1) / 2)
    assert summarise_outcomes(binary([on, above], [1, 0]), 0)["ece"] == pytest.approx((1 - on + above) / 2)


def test_logits_that_look_like_probabilities_are_still_logits():
    assert from_logits([[0.2, 0.8]], [1])["confidence"] == pytest.approx(0.6457, abs=5e-5)
    assert from_logits([[0.2, 0.8], [3, -1]], [1, 0])["confidence"] == pytest.approx((0.6457 + 0.9820) / 2, abs=5e-5)


@pytest.mark.parametrize("copies", [1, 2])
def test_nll_is_a_mean(copies):
    logits = np.log([[0.5, 0.5], [0.25, 0.75]] * copies)
    assert from_logits(logits, [0, 0] * copies)["nll"] == pytest.approx(1.0397, abs=5e-5)


def test_nll_is_not_clipped():
    assert from_logits([[0, 2000]], [0])["nll"] == 2000


def test_aurc():
    assert summarise_outcomes(binary([0.9, 0.8, 0.7, 0.6], [1, 1, 0, 1]), 0)["aurc"] == pytest.approx(0.1458, abs=5e-5)


def test_aurc_averages_over_the_orders_of_a_tie():
    confidence, correct = [0.9, 0.9, 0.7, 0.7, 0.7, 0.6], np.array([1, 0, 1, 0, 0, 1])
    orders = [[*a, *b, 5] for a in itertools.permutations([0, 1]) for b in itertools.permutations([2, 3, 4])]
    expected = np.mean([np.cumsum(1 - correct[order]) / np.arange(1, 7) for order in orders])
    for order in orders:
        assert summarise_outcomes(binary(confidence, correct[order]), 0)["aurc"] == pytest.approx(expected)


def binned_gaps(values, hits, edges):
    bins = [(values > low) & (values <= high) for low, high in itertools.pairwise([-1, *edges])]
    return [(rows.mean(), abs(values[rows].mean() - hits[rows].mean())) for rows in bins if rows.any()]


def slow_smooth_ece(confidence, correct):
    grid = (np.arange(1000) + 0.5) / 1000
    images = np.concatenate([2 * k + sign * confidence for k in (-1, 0, 1) for sign in (1, -1)])
    low, high = 0, 1
    for _ in range(14):
        sigma = (low + high) / 2
        smoothed = stats.norm.pdf(grid[:, None], images, sigma) @ np.tile(confidence - correct, 6)
        error = np.abs(smoothed).mean() / len(correct)
        low, high = (sigma, high) if error > sigma else (low, sigma)
    return error


@pytest.mark.parametrize("seed", range(4))
def test_every_metric_matches_its_definition(seed):
    logits, labels = random_predictions(seed, rows=100 + seed, sharpening=[2, 1, 0.3, 6][seed])
    probs, onehot = special.softmax(logits, 1), np.eye(4)[labels]
    confidence, correct = probs.max(1), probs.argmax(1) == labels
    edges = np.arange(1, 16) / 15
    quantiles = np.quantile(confidence, edges, method="inverted_cdf")

    def ece(*arguments):
        return sum(share * gap for share, gap in binned_gaps(*arguments))

    expected = {
        "accuracy": correct.mean(),
        "nll": log_loss(labels, probs) if seed < 3 else -np.log(probs[onehot == 1]).mean(),
        "ece": ece(confidence, correct, edges),
        "mce": max(gap for _, gap in binned_gaps(confidence, correct, edges)),
        "brier": ((probs - onehot) ** 2).sum(1).mean(),
        "aurc": np.mean(np.cumsum(~correct[np.argsort(-confidence)]) / np.arange(1, len(labels) + 1)),
        "augrc": (1 - roc_auc_score(correct, confidence)) * correct.var()
        + (1 - correct.mean()) ** 2 / 2,  # Traub et al.
        "confidence": confidence.mean(),
        "balanced_accuracy": balanced_accuracy_score(labels, probs.argmax(1)),
        "ece_equal_mass": ece(confidence, correct, quantiles),
        "ece_classwise": np.mean([ece(probs[:, k], onehot[:, k], edges) for k in range(4)]),
    }
    ours = from_logits(logits, labels)
    assert ours.pop("ece_smooth") == pytest.approx(slow_smooth_ece(confidence, correct), abs=5e-4)
    assert ours == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_a_resample_scores_like_the_rows_written_out(seed):
    logits, labels = random_predictions(seed)
    outcomes = Outcomes.from_logits(logits.round(), labels)  # Rounded, so that there are ties.
    counts = np.random.default_rng(seed).multinomial(len(labels), np.full(len(labels), 1 / len(labels)), size=3)
    measured = measure_resamples(outcomes, counts.astype(float))
    for index, row in enumerate(counts):
        written_out = Outcomes(*(np.repeat(column, row, axis=0) for column in vars(outcomes).values()))
        assert {name: values[index] for name, values in measured.items()} == pytest.approx(
            summarise_outcomes(written_out, 0), abs=1e-5
        )


@pytest.mark.parametrize("seed", range(10))
def test_properties(seed):
    logits, labels = random_predictions(seed, rows=1 + 13 * seed, classes=2 + seed, sharpening=0.5 + seed)
    ours = from_logits(logits, labels, resamples=50)
    assert ours["nll"] >= (1 - ours["accuracy"]) * np.log(2)
    assert abs(ours["confidence"] - ours["accuracy"]) - 1e-12 <= ours["ece"] <= ours["mce"] + 1e-12
    for name in ("ece", "mce", "ece_equal_mass", "ece_classwise", "ece_smooth"):
        assert 0 <= ours[f"{name}_low"] <= ours[name] + 1e-6 <= ours[f"{name}_high"] + 2e-6
    order = np.random.default_rng(0).permutation(len(labels))
    assert from_logits(logits[order] + 100, labels[order]) == pytest.approx(from_logits(logits, labels), abs=1e-6)


def test_intervals_cover_the_truth():
    """Confidence is uniform on [0.6, 1] and accuracy is 0.15 below it, so accuracy is 0.65 and ECE 0.15."""
    generator, covered = np.random.default_rng(0), []
    for seed in range(100):
        confidence = generator.uniform(0.6, 1, 400)
        ours = summarise_outcomes(binary(confidence, generator.random(400) < confidence - 0.15), 200, seed)
        covered.append([ours[f"{k}_low"] <= v <= ours[f"{k}_high"] for k, v in (("accuracy", 0.65), ("ece", 0.15))])
    assert (np.mean(covered, axis=0) >= 0.88).all()
    width = 2 * 1.96 * np.sqrt(0.65 * 0.35 / 400)
    assert ours["accuracy_high"] - ours["accuracy_low"] == pytest.approx(width, rel=0.2)


@pytest.mark.parametrize("equal_mass", [False, True])
def test_a_band_narrows_with_the_count(equal_mass):
    few, many = (bin_reliability(np.full(n, 0.7), np.arange(n) < 0.7 * n, equal_mass) for n in (10, 1000))
    for curve, n in ((few, 10), (many, 1000)):
        assert (curve.count, curve.confidence, curve.accuracy) == ([n], pytest.approx([0.7]), pytest.approx([0.7]))
        assert (*curve.low, *curve.high) == pytest.approx(stats.binomtest(7 * n // 10, n).proportion_ci())
    assert few.high - few.low > 9 * (many.high - many.low)


def test_the_little_bootstraps_of_many_rows_are_as_wide_as_the_plain_one(monkeypatch):
    generator = np.random.default_rng(0)
    logits = 2 * generator.normal(size=(8000, 3))
    outcomes = Outcomes.from_logits(2 * logits, (logits + generator.gumbel(size=logits.shape)).argmax(1))
    plain = summarise_outcomes(outcomes)
    monkeypatch.setattr(resampling, "_PLAIN_UP_TO", 0)
    monkeypatch.setattr(resampling, "_SUBSET", 2000)
    little = summarise_outcomes(outcomes)
    for name in plain.keys() - {"mce"}:
        if f"{name}_low" in plain:
            assert little[name] == plain[name]
            widths = [each[f"{name}_high"] - each[f"{name}_low"] for each in (little, plain)]
            assert widths[0] == pytest.approx(widths[1], rel=0.15), name
