"""`task=report runs=SWEEP`, mostly on records that the tests write themselves."""

import html
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SWAGBM, TINY, info, results, stored
from scipy import stats
from scipy.special import log_softmax

from calib_lightning import load
from calib_lightning.metrics import (
    Outcomes,
    image_metric_terms,
    paired_difference,
    resample_headline_metrics,
    summarise_outcomes,
)
from calib_lightning.metrics.paired import bootstrap_image_weights
from calib_lightning.report import Cell, Table
from calib_lightning.report.table_formats import as_csv, as_latex, as_markdown
from calib_lightning.runs import (
    CLEAN,
    IMAGES_KEY,
    VALIDATION,
    Condition,
    Failure,
    Record,
    ReportSubject,
    RunFolder,
    SweepFolder,
)


def answers(right):
    """Log-probabilities for images whose label is 0."""
    return np.log(np.where(np.asarray(right)[:, None], [0.8, 0.2], [0.3, 0.7])).astype(np.float32)


def write_run(path, seed, predictors, conditions=(CLEAN,), recipe=None, test_images="test", training_images="train"):
    """`predictors` gives each name's accuracy on 100 images, under every condition."""
    run = RunFolder(path)
    run.write_config({"seed": seed, "data": {"name": "toy"}, IMAGES_KEY: training_images})
    run.records.describe(ReportSubject("", "", ["a", "b"], "", (1, 8, 8), recipe or {}))
    infos = [info(name, str(seed), passes=1, training_seconds=10) for name in predictors]
    for each in infos:
        outputs = np.arange(100), np.zeros(100, int), answers(np.arange(100) < round(100 * predictors[each.name]))
        for condition in conditions:
            run.records.save(each, Record(condition, test_images, *outputs, {}, {"norm": "linf"}))
    run.records.register(infos)
    run.report.touch()
    run.results.touch()


def rows(folder, suite="clean images"):
    table = pd.read_csv(folder / "comparison.csv")
    return table[table["suite"].fillna("").str.startswith(suite)].set_index("predictor")


def page(folder):
    return (folder / "report.html").read_text(encoding="utf-8")


def fog(*severities):
    return [Condition("fog", severity, source="generated", constants="cifar") for severity in severities]


def test_three_seeds_and_a_failed_one(calib, tmp_path):
    for seed, accuracy in enumerate((0.90, 0.92, 0.94)):
        write_run(tmp_path / f"sweep/{seed}", seed, {"sgd": accuracy})
    RunFolder(tmp_path / "sweep/3").write_config({"seed": 3, IMAGES_KEY: "0"})
    SweepFolder(tmp_path / "sweep").note_failure(Failure(["seed=3"], "the loss turned <b>NaN", "", "x"))
    calib("task=report", "runs=sweep")
    assert rows(tmp_path / "sweep").loc["sgd", ["accuracy", "accuracy_std", "seeds"]].tolist() == [0.92, 0.02, 3]
    assert "failed: seed=3: the loss turned &lt;b&gt;NaN" in page(tmp_path / "sweep")
    assert "3 is left out" in page(tmp_path / "sweep")
    assert "0.9200 ± 0.0200" in (tmp_path / "sweep/tables/clean.md").read_text(encoding="utf-8")
    assert pd.read_csv(tmp_path / "sweep/tables/clean.csv").loc[0, "Accuracy std"] == 0.02


def test_the_summary_tells_a_lead_from_noise(calib, tmp_path):
    for seed, luck in enumerate((-0.01, 0, 0.01)):
        write_run(tmp_path / f"sweep/{seed}", seed, {"sgd": 0.5 + luck, "swag": 0.9, "swagbm": 0.9 + luck + 0.01})
    calib("task=report", "runs=sweep")
    text, gain = page(tmp_path / "sweep"), 0.41 * np.log(0.8 / 0.3)
    assert f"On clean images, swagbm has the lowest NLL, 0.311: {gain:.3f} below sgd (95% interval" in text
    assert "Within noise of it: swag." in text and "which is within noise" not in text
    assert "swagbm takes 1 forward pass an image and 10 s of training, 1.0× its baseline" in text
    found = rows(tmp_path / "sweep").loc["swagbm"]
    # Every seed gains on 41 of the 100 images, and nearly the same ones.
    assert found.accuracy_difference_high - 0.41 == pytest.approx(1.96 * np.sqrt(0.41 * 0.59 / 100), rel=0.1)


def test_with_no_finite_nll_the_summary_goes_by_accuracy(calib, tmp_path):
    write_run(tmp_path / "sweep/0", 0, {"sgd": 0.5, "swag": 0.9})
    records = RunFolder(tmp_path / "sweep/0").records
    for predictor in records.predictors():
        record = records.load(predictor, CLEAN)
        records.save(predictor, replace(record, labels=np.where(record.ids == 99, -1, record.labels)))
    calib("task=report", "runs=sweep")
    assert "swag has the highest accuracy, 0.900" in page(tmp_path / "sweep")


def test_rounding_is_no_difference():
    scores = np.full((3, 20), 0.3)
    assert not paired_difference([scores + 1e-16] * 2, [scores] * 2).mean.any()


def test_corrupted_copies_of_an_image_are_not_more_images(calib, tmp_path):
    write_run(tmp_path / "sweep/0", 0, {"sgd": 0.5, "swag": 0.6}, [CLEAN, *fog(1, 2, 3, 4, 5)])
    calib("task=report", "runs=sweep")
    clean, corrupted = (rows(tmp_path / "sweep", suite).loc["swag"] for suite in ("clean", "corrupted"))
    assert 0 < corrupted.accuracy_difference_low == pytest.approx(clean.accuracy_difference_low)


def test_other_data_and_other_settings_are_never_averaged(calib, tmp_path):
    hostile = "<i>$x_1|%"
    write_run(tmp_path / "sweep/a", 0, {"sgd": 0.1}, recipe={"model.name": hostile})
    write_run(tmp_path / "sweep/b", 1, {"sgd": 0.2}, recipe={"model.name": "plain"})
    write_run(tmp_path / "sweep/c", 2, {"sgd": 0.3}, recipe={"model.name": "plain"}, training_images="other")
    write_run(tmp_path / "sweep/d", 3, {"sgd": 0.4}, recipe={"model.name": "plain"}, test_images="other")
    calib("task=report", "runs=sweep")
    found = rows(tmp_path / "sweep")
    assert sorted(found.accuracy) == [0.1, 0.2, 0.3, 0.4] and found.index.is_unique and found["data"].nunique() == 2
    assert html.escape(hostile) in page(tmp_path / "sweep") and hostile not in page(tmp_path / "sweep")


def test_a_run_that_was_cut_short_does_not_change_what_a_mean_is_over(calib, tmp_path):
    for seed in range(3):
        write_run(tmp_path / f"sweep/{seed}", seed, {"sgd": 0.5}, [CLEAN, *fog(1, 3, 5)])
    write_run(tmp_path / "sweep/3", 3, {"sgd": 0.9}, [CLEAN, *fog(1)])
    calib("task=report", "runs=sweep")
    assert rows(tmp_path / "sweep", "corrupted").loc["sgd", ["accuracy", "seeds"]].tolist() == [0.5, 3]
    assert rows(tmp_path / "sweep").loc["sgd", "seeds"] == 4
    assert "leave out runs that lack some of its conditions" in page(tmp_path / "sweep")


def test_a_comparison_replaces_nobody_elses_files(calib, refusal, tmp_path):
    for name in "ab":
        write_run(tmp_path / name, ord(name), {"sgd": 0.5})
    (tmp_path / "report.html").write_text("mine")
    assert "report.html: calib did not write it" in refusal("task=report", "runs=.")
    assert "is not part of a comparison" in refusal("task=report", "runs=[a,b]", "out=a")
    calib("task=report", "runs=[a,b,a]")
    (folder,) = tmp_path.glob("outputs/comparison-*")
    assert rows(folder).loc["sgd", "seeds"] == 2 and 'href="../../a/report.html"' in page(folder)


@pytest.mark.slow
def test_real_runs_compare_as_their_own_results_say(calib, tmp_path):
    tests = [
        "corruption=fog",
        "corruption.severities=[1,5]",
        "attack=quick",
        "attack.limit=20",
        "method.calibrators=[]",
    ]
    for seed in (0, 1):
        calib(*SWAGBM, *tests, "method.predictors=[sgd,swagbm]", f"seed={seed}", f"out=sweep/swagbm{seed}")
    first = pd.concat(results(tmp_path / f"sweep/swagbm{seed}") for seed in (0, 1))
    calib("task=evaluate", "run=sweep/swagbm0", "method.scale=0.1")
    for method in ("sgd", "mc_dropout"):
        calib(*TINY, *tests, f"method={method}", f"out=sweep/{method}")
    calib("task=report", "runs=sweep", "report.resamples=20", figures="built")

    label = "swagbm (method.scale=None)"
    seeds = {"sgd": 2, "sgd (method.dropout=0.2)": 1, "swagbm (method.scale=0.1)": 1, label: 2, "mc_dropout": 1}
    assert rows(tmp_path / "sweep")["seeds"].to_dict() == seeds
    for suite, chosen in {
        "clean": "threat == 'none' and severity == 0",
        "corr": "severity > 0",
        "images": "threat == 'worst'",
    }.items():
        means = first.query(chosen).groupby("predictor")[["accuracy", "nll", "ece"]].mean()
        found = rows(tmp_path / "sweep", suite).loc[label]
        np.testing.assert_allclose(found[means.columns].tolist(), means.loc["swagbm"], atol=1e-5)
        assert found.nll_difference == pytest.approx(means.nll["swagbm"] - means.nll["sgd"], abs=1e-5)
    assert len(list(tmp_path.glob("sweep/figures/*.pdf"))) == 5

    timings = pd.read_csv(tmp_path / "sweep/sgd/timings.csv").set_index("stage")
    assert list(timings.index) == ["train baseline", "fit", "reference", "clean", "corruptions", "attacks"]
    validation = len(stored(tmp_path / "sweep/sgd", "sgd", VALIDATION).ids)
    assert timings.images["train baseline"] == 4 * (9 * 16 + validation) and timings.images["corruptions"] == 2 * 60
    weights = load(tmp_path / "sweep/sgd/bundles/sgd").parameters()
    np.testing.assert_allclose(
        timings.parameters_per_second / timings.images_per_second, sum(map(torch.numel, weights))
    )


def test_resampled_metrics_are_those_of_repeated_rows():
    generator = np.random.default_rng(0)
    log_probs, labels = log_softmax(3 * generator.normal(size=(200, 5)), axis=1), generator.integers(5, size=200)
    counts = generator.integers(4, size=200)
    (found,) = resample_headline_metrics(
        [image_metric_terms(log_probs, labels)], np.stack([np.ones(200), counts], 1).astype(np.float32)
    )
    for column, chosen in zip(found.T, (np.arange(200), np.arange(200).repeat(counts)), strict=True):
        expected = summarise_outcomes(Outcomes.from_logits(log_probs[chosen], labels[chosen]), 0)
        np.testing.assert_allclose(column, [expected[name] for name in ("accuracy", "nll", "ece")], rtol=1e-5)


def test_with_no_noise_from_images_the_interval_is_students():
    ours, theirs = [0.71, 0.74, 0.70, 0.76], [0.70, 0.70, 0.71, 0.72]
    found = paired_difference(*([np.full((1, 50), value) for value in values] for values in (ours, theirs)))
    expected = stats.ttest_rel(ours, theirs).confidence_interval()
    np.testing.assert_allclose([found.mean - found.margin, found.mean + found.margin], np.array(expected)[:, None])


@pytest.mark.parametrize(("seeds", "by_seed", "by_image"), [(3, 0.2, 0.1), (3, 0, 1), (5, 0.07, 1), (2, 0.2, 1)])
def test_the_interval_covers_a_true_difference_of_zero(seeds, by_seed, by_image):
    generator, weights, trials = np.random.default_rng(0), bootstrap_image_weights(200, 200), 1000

    def covers():
        gaps = by_seed * generator.normal(size=(seeds, 1)) + by_image * generator.normal(size=200)
        gaps += 0.1 * generator.normal(size=gaps.shape)
        means = (gaps @ weights / weights.sum(0))[:, None]
        return paired_difference(means, np.zeros_like(means)).within_noise[0]

    assert 0.95 - 3 * np.sqrt(0.95 * 0.05 / trials) <= np.mean([covers() for _ in range(trials)]) <= 0.995


def test_exports_keep_text_as_text():
    cell = Cell("+0.1000", "± 0.0200", {"std": 0.02})
    table = Table("L∞", "95%", ["Predictor", "NLL"], {"swag_diag (name=a|b_&$<x>)": [cell]})
    assert r"| swag_diag (name=a\|b\_\&\$\<x\>) | +0.1000 ± 0.0200 |" in as_markdown(table)
    latex = as_latex(table)
    assert latex.isascii() and r"95\%" in latex and r"swag\_diag" in latex and r"\_\&\$" in latex
    assert as_csv(table).splitlines() == ["Predictor,NLL,NLL std", "swag_diag (name=a|b_&$<x>),0.1000,0.0200"]
