import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from calib_lightning.metrics import score_detection


def test_scores_far_from_zero():
    assert score_detection(np.array([40, 41]), np.array([42, 43]), 0) == {"auroc": 1, "aupr": 1, "fpr95": 0}


def test_fpr95_takes_in_distribution_as_positive():
    confidence, outliers = np.arange(1, 101), np.repeat([0, 50.5], [90, 10])
    assert score_detection(-confidence, -outliers, 0)["fpr95"] == pytest.approx(0.10)


@pytest.mark.parametrize("seed", range(6))
def test_against_scikit_learn_with_ties(seed):
    generator = np.random.default_rng(seed)
    in_distribution, outliers = (
        generator.normal(size=40 + 7 * seed).round(seed % 3),
        generator.normal(1, size=50).round(1),
    )
    truth, score = np.repeat([1, 0], [len(in_distribution), 50]), -np.concatenate([in_distribution, outliers])
    false, true, _ = roc_curve(truth, score, drop_intermediate=False)
    expected = [roc_auc_score(truth, score), average_precision_score(truth, score), false[true >= 0.95][0]]
    assert list(score_detection(in_distribution, outliers, 0).values()) == pytest.approx(expected)


def test_the_interval_of_auroc_has_the_known_width():
    """With no signal, its variance is (m + n + 1) / 12mn (Mann and Whitney)."""
    generator = np.random.default_rng(0)
    found = score_detection(generator.random(300), generator.random(100))
    assert found["auroc_low"] < found["auroc"] < found["auroc_high"]
    assert found["auroc_high"] - found["auroc_low"] == pytest.approx(3.92 * np.sqrt(401 / 12 / 30_000), rel=0.15)
