"""AUROC, average precision and the rates at a cut, against scikit-learn; and each interval, by simulation."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, precision_score, recall_score, roc_auc_score

from calib_lightning.metrics import measure_screening, summarise_screening
from experiments import cut_simulation


@pytest.mark.parametrize("seed", range(10))
def test_the_metrics_are_scikit_learns_with_ties_and_weights(seed):
    generator = np.random.default_rng(seed)
    positive = np.arange(60) % 4 == 0
    scores = (generator.normal(size=60) + positive).round(seed % 3)
    flagged = scores > 0.4
    weights = generator.integers(1, 4, (1, 60)).astype(float)
    weighted = {"sample_weight": weights[0]}
    assert {name: value[0] for name, value in measure_screening(scores, positive, flagged, weights, None).items()} == (
        pytest.approx(
            {
                "auroc": roc_auc_score(positive, scores, **weighted),
                "average_precision": average_precision_score(positive, scores, **weighted),
                "sensitivity": recall_score(positive, flagged, **weighted),
                "specificity": recall_score(~positive, ~flagged, **weighted),
                "precision_positive": precision_score(positive, flagged, **weighted),
            }
        )
    )
    at_two_per_cent = {"sample_weight": np.where(positive, 0.02 / 15, 0.98 / 45)}
    summary = summarise_screening(scores, positive, flagged, prevalence=0.02, resamples=0)
    assert summary["precision_positive"] == pytest.approx(precision_score(positive, flagged, **at_two_per_cent))
    assert summary["average_precision"] == pytest.approx(average_precision_score(positive, scores, **at_two_per_cent))


def test_a_perfect_ranking_of_few_images_is_not_certain():
    positive = np.arange(20) < 4
    summary = summarise_screening(positive * 1.0, positive, positive, resamples=100)
    assert summary["auroc"] == summary["auroc_high"] == 1
    assert summary["auroc_low"] < 0.8 and summary["average_precision_low"] < 0.5


@pytest.mark.filterwarnings("error")
def test_what_needs_a_positive_image_is_empty_without_one():
    summary = summarise_screening(np.arange(5.0), np.zeros(5, bool), np.arange(5) > 3)
    assert np.isnan([summary["auroc"], summary["sensitivity"], summary["sensitivity_low"]]).all()
    assert summary["specificity"] == 0.8


@pytest.mark.slow
@pytest.mark.parametrize("case", [(30, False), (400, False), (30, True), (400, False, 0.02)])
def test_the_intervals_cover(case):
    assert cut_simulation.interval_coverage(150, *case, resamples=200).min() >= 0.9
