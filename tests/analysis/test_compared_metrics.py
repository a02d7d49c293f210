"""Any metric in a comparison, the user's own too, and the rates of false findings."""

import importlib
from functools import partial

import numpy as np
import pytest
from helpers import info
from scipy import stats
from scipy.special import log_softmax
from sklearn.metrics import average_precision_score, roc_auc_score
from test_comparison import page, rows, write_run

from calib_lightning.analysis import measure_custom_metrics, results_table
from calib_lightning.analysis.compared_metrics import COMPARED_METRICS, measure_built_in
from calib_lightning.analysis.same_images import ImageWeights
from calib_lightning.analysis.worst_case import attack_columns
from calib_lightning.metrics import (
    HEADLINE_METRICS,
    SCREENING_METRICS,
    Outcomes,
    holm,
    paired_difference,
    resample_detection,
    summarise_outcomes,
)
from calib_lightning.runs import CLEAN, ImageAttributes, Record, RunFolder


def random_record(seed, rows=slice(None)):
    generator = np.random.default_rng(seed)
    before, after = log_softmax(2 * generator.normal(size=(2, 80, 3)), axis=2)[:, rows]
    scores, clean_scores, distances = generator.random((3, 80))[:, rows]
    extras = {"clean_log_probs": before, "clean_entropy": clean_scores, "smallest_distance": distances}
    labels = generator.integers(3, size=80)[rows]
    return Record(CLEAN, "images", np.arange(80)[rows], labels, after, {"entropy": scores}, {}, extras)


def accuracy(probs, labels):
    return (probs.argmax(1) == labels).mean()


def test_each_metric_under_weights_is_that_of_repeated_rows():
    names = [
        name for name in [*COMPARED_METRICS, "auroc_entropy"] if name not in (*HEADLINE_METRICS, *SCREENING_METRICS)
    ]
    weights = ImageWeights(2).of(np.arange(80), None)
    values = measure_built_in(names, None, random_record(0), weights)
    for column, counts in enumerate(weights.T.astype(int)):
        repeated = random_record(0, np.arange(80).repeat(counts))
        expected = summarise_outcomes(Outcomes.from_logits(repeated.log_probs, repeated.labels), 0)
        expected |= attack_columns(repeated)
        np.testing.assert_allclose([values[name][column] for name in names], [expected[name] for name in names], 1e-4)


def test_detection_under_weights_is_scikit_learns():
    scores = np.random.default_rng(0).normal(size=90).round(1) + (np.arange(90) >= 50)
    weights = ImageWeights(3).of(np.arange(90), None)
    values = resample_detection(scores[:50], scores[50:], weights[:50], weights[50:])
    for metric, oracle in {"auroc": roc_auc_score, "aupr": average_precision_score}.items():
        expected = [oracle(np.arange(90) < 50, -scores, sample_weight=column) for column in weights.T]
        np.testing.assert_allclose(values[metric], expected)


def test_an_image_has_its_weights_in_any_company_and_a_group_shares_them():
    every = ImageWeights(50).of(np.arange(40), None)
    np.testing.assert_array_equal(ImageWeights(20).of(np.arange(40)[:9:-1], None), every[:9:-1, :21])
    np.testing.assert_array_equal(ImageWeights(50).of(np.arange(40), np.arange(40) % 20), np.tile(every[:20], (2, 1)))


def measure_run(path, metrics, resamples=50):
    records = RunFolder(path).records
    measure_custom_metrics(records, [records.load(entry, CLEAN) for entry in records.predictors()], metrics, resamples)


def test_a_users_metric_gets_the_interval_that_the_same_built_in_one_does(calib, refusal, tmp_path):
    for seed in (0, 1):
        for name, level in {"sgd": 0.5, "swag": 0.7}.items():
            write_run(tmp_path / f"{name}{seed}", seed, {name: level + 0.01 * seed})
            measure_run(tmp_path / f"{name}{seed}", {"mine": accuracy})
    calib("task=report", "runs=.", "report.resamples=30", "+report.better.mine=higher")
    row = rows(tmp_path).loc["swag"]
    np.testing.assert_allclose(*(row.filter(regex=f"^{name}").tolist() for name in ("mine", "accuracy")), rtol=1e-5)
    assert (tmp_path / "tables/clean.md").read_text(encoding="utf-8").count("**0.7050**") == 2

    calib("task=report", "runs=.", "report.resamples=30", "report.metrics=[brier,mine]")
    assert "nll" not in rows(tmp_path) and "swag has the lowest Brier" in page(tmp_path)
    assert rows(tmp_path).brier_difference["swag"] == pytest.approx(0.2 * (0.08 - 0.98))
    assert "briar is not one of accuracy, nll" in refusal("task=report", "runs=.", "report.metrics=briar")

    groups = ImageAttributes(list(range(100)), [row // 2 for row in range(100)])
    RunFolder(tmp_path / "sgd0").records.describe_images({CLEAN: groups})
    calib("task=report", "runs=.", "report.resamples=30")
    assert np.isnan(rows(tmp_path).mine_difference_low["swag"]) and "in mine have no interval" in page(tmp_path)


def test_a_users_metric_is_measured_again_only_for_other_outputs_or_code(tmp_path, monkeypatch):
    source = "calls = []\ndef metric(probs, labels, k):\n    calls.append(k)\n    return {} * probs[:, k].mean()\n"
    (tmp_path / "counted_metric.py").write_text(source.format(1))
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("counted_metric")
    records = RunFolder(tmp_path / "run").records
    stored = {name: random_record(seed) for seed, name in enumerate(["sgd", "swag"])}
    for name, record in stored.items():
        records.save(info(name), record)
    records.register([info(name) for name in stored])

    def is_measured(name, k, resamples=5):
        module.calls.clear()
        measure_custom_metrics(records, [stored[name]], {"mine": partial(module.metric, k=k)}, resamples)
        return bool(module.calls)

    assert is_measured("sgd", 0) and not is_measured("sgd", 0)
    first, missing = results_table(records, 0, {}).mine
    assert np.isnan(missing)
    assert is_measured("swag", 0) and is_measured("swag", 1) and is_measured("swag", 1, resamples=6)
    assert results_table(records, 0, {}).mine[0] == first and not is_measured("sgd", 0)
    (tmp_path / "counted_metric.py").write_text(source.format(10))
    importlib.reload(module)
    assert is_measured("sgd", 0) and results_table(records, 0, {}).mine[0] == pytest.approx(10 * first)


def test_a_p_value_is_students_or_the_normals_where_only_one_noise_counts():
    ours = [0.71, 0.74, 0.70, 0.76]
    theirs = [0.70, 0.70, 0.71, 0.72]
    by_seed = paired_difference(*([np.full((1, 50), value) for value in values] for values in (ours, theirs)))
    assert by_seed.p_values[0] == pytest.approx(stats.ttest_rel(ours, theirs).pvalue)
    by_image = paired_difference([np.array([[3.0, 2, 3, 4]])], [np.zeros((1, 4))])
    assert by_image.p_values[0] == pytest.approx(2 * stats.norm.sf(3))


def test_holms_correction_steps_down():
    np.testing.assert_allclose(holm(np.array([0.04, np.nan, 0.01, 0.03, 0.9])), [0.09, np.nan, 0.04, 0.09, 0.9])
    np.testing.assert_allclose(holm(np.array([0.2, 0.01]), tests=10), [1, 0.1])


@pytest.mark.parametrize("group_count", [100, 12])
def test_equal_methods_differ_one_time_in_twenty_and_under_holm_so_does_any_of_them(group_count):
    generator = np.random.default_rng(0)
    groups = np.arange(100) % group_count
    weights = ImageWeights(400).of(np.arange(100), groups)
    trials = 500
    p_values = []
    for _ in range(trials):
        means = generator.normal(size=(8, 100))[:, groups] @ weights / weights.sum(0)
        p_values.append(paired_difference([means], [np.zeros_like(means)], group_count).p_values)
    is_starred = np.array(p_values) < 0.05
    assert 0.03 < is_starred.mean() < 0.07 and is_starred.any(axis=1).mean() > 0.2
    assert np.mean([holm(row).min() < 0.05 for row in p_values]) < 0.05 + 3 * np.sqrt(0.05 * 0.95 / trials)
