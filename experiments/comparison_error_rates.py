"""How often a comparison finds a difference between methods that are equally good, by simulation.

python experiments/comparison_error_rates.py [TRIALS]

Each method and seed gets the same logits plus noise of its own, and a temperature of its own for luck in training. The
weights, metrics, intervals and corrections are those of `task=report`.
"""

import sys
from collections import defaultdict

import numpy as np
from scipy.special import log_softmax

from calib_lightning.analysis import Arm, ArmScores, best_arms
from calib_lightning.analysis.compared_metrics import measure_built_in
from calib_lightning.analysis.same_images import ImageWeights
from calib_lightning.metrics import (
    HEADLINE_METRICS,
    SIGNIFICANCE_LEVEL,
    holm,
    image_metric_terms,
    paired_difference,
    resample_detection,
    resample_headline_metrics,
)
from calib_lightning.runs import CLEAN, PredictorInfo, Record

IMAGES = 300
CLASSES = 4
METHODS = 5
RESAMPLES = 200
METRICS = [*HEADLINE_METRICS, "brier", "auroc"]
CASES = [(1, None), (3, None), (1, 10), (3, 10)]  # Seeds, and groups of images.


def simulate(generator: np.random.Generator, seeds: int, group_count: int | None) -> list[list[np.ndarray]]:
    """Return each method's and seed's scores [metrics, 1 + B] on a fresh test set."""
    groups = np.arange(IMAGES) % group_count if group_count else None
    units = np.arange(IMAGES) if groups is None else groups
    labels = generator.integers(CLASSES, size=IMAGES)
    is_label = np.eye(CLASSES)[labels]
    shared = 2 * is_label + generator.normal(size=(IMAGES, CLASSES))
    outliers = generator.normal(size=(IMAGES, CLASSES))
    image_weights = ImageWeights(RESAMPLES)
    weights = image_weights.of(generator.integers(2**62, size=IMAGES), groups)
    outlier_weights = image_weights.of(generator.integers(2**62, size=IMAGES), None)

    def scores(skill: np.ndarray) -> np.ndarray:
        """Score one seed of a method that has this `skill` [N] on each image."""
        # With one seed, an interval makes no claim about luck in training.
        luck = np.exp(0.05 * generator.normal()) if seeds > 1 else 1
        log_probs, outlier_log_probs = (
            log_softmax(luck * (logits + 0.3 * generator.normal(size=logits.shape)), axis=1)
            for logits in (shared + skill[:, None] * is_label, outliers)
        )
        record = Record(CLEAN, "", np.arange(IMAGES), labels, log_probs, {}, {})
        (headline,) = resample_headline_metrics([image_metric_terms(log_probs, labels)], weights)
        brier = measure_built_in(["brier"], None, record, weights)["brier"]  # type: ignore[arg-type]
        detection = resample_detection(-log_probs.max(1), -outlier_log_probs.max(1), weights, outlier_weights)
        return np.vstack([headline, brier, detection["auroc"]])

    skills = 0.7 * generator.normal(size=(METHODS, IMAGES))[:, units]
    return [[scores(skill) for _ in range(seeds)] for skill in skills]


def error_rates(trials: int, seeds: int, group_count: int | None) -> dict[str, float]:
    """Return the share of trials with each kind of false finding."""
    generator = np.random.default_rng(0)
    errors = defaultdict(list)
    for _ in range(trials):
        methods = simulate(generator, seeds, group_count)
        baseline, *others = methods
        p_values = np.stack([paired_difference(method, baseline, group_count).p_values for method in others])
        for metric, p_value in zip(METRICS, p_values[0], strict=True):
            errors[metric].append(p_value < SIGNIFICANCE_LEVEL)
        errors["any star"].append(p_values.min() < SIGNIFICANCE_LEVEL)
        errors["any star, Holm"].append(holm(p_values.ravel()).min() < SIGNIFICANCE_LEVEL)
        arms = ArmScores(
            {Arm(PredictorInfo("", ""), {}, {}): dict(enumerate(method)) for method in methods}, group_count
        )
        errors["not all bold"].append(len(best_arms(arms, METRICS.index("nll"), "lower", "none")) < METHODS)
        errors["not all bold, Holm"].append(len(best_arms(arms, METRICS.index("nll"), "lower", "holm")) < METHODS)
    return {name: float(np.mean(outcomes)) for name, outcomes in errors.items()}


if __name__ == "__main__":
    for seeds, group_count in CASES:
        rates = error_rates(int(sys.argv[1]) if sys.argv[1:] else 500, seeds, group_count)
        print(f"{seeds} seeds, {group_count or 'no'} groups:", {name: round(rate, 3) for name, rate in rates.items()})
