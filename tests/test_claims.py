"""The analysis in experiments/claims/, its commands, and its committed verdicts."""

import importlib
import itertools
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, random_images, request, results, write_parquet
from scipy import stats

from calib_lightning.data.catalogue import Location, find_images
from calib_lightning.posteriors.gaussian import LowRankGaussian
from calib_lightning.tasks.command_line import quote_paths

ROOT = Path(__file__).parents[1]
VERDICTS = sorted(path for kind in ("effects", "goals") for path in ROOT.glob(f"experiments/results/*_{kind}.csv"))


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments/claims")
    return importlib.import_module


@pytest.mark.parametrize(
    ("low", "high", "if_lower", "if_higher"),
    [
        (-2, -1, "holds", "does not hold"),
        (1, 2, "does not hold", "holds"),
        (-1, 2, "cannot tell", "cannot tell"),
        (0, 0, "cannot tell", "cannot tell"),
        (np.nan, np.nan, "cannot tell", "cannot tell"),
    ],
)
def test_a_verdict_needs_the_whole_interval_on_one_side(script, low, high, if_lower, if_higher):
    verdict = script("evidence").verdict
    assert (verdict(low, high, "lower"), verdict(low, high, "higher")) == (if_lower, if_higher)


def test_an_interval_over_seeds_is_students(script):
    effects = [0.3, 0.1, 0.25]
    expected = stats.ttest_1samp(effects, 0).confidence_interval()
    alone = script("evidence").over_seeds(effects, "higher")
    with_still_images = script("evidence").over_images_and_seeds([np.full(5, each) for each in effects], "higher")
    for found in (alone, with_still_images):
        assert (found["low"], found["high"]) == pytest.approx(expected)


def test_the_rank_correlation_is_scipys_with_ties(script):
    first, second = np.random.default_rng(0).integers(5, size=(2, 6, 40))
    expected = [stats.spearmanr(*pair).statistic for pair in zip(first.T, second.T, strict=True)]
    np.testing.assert_allclose(script("cifar10").rank_correlation(first, second), expected, atol=1e-12)


def test_a_layers_spread_is_that_of_its_dense_covariance(script):
    torch.manual_seed(0)
    std, rows = torch.rand(17), torch.randn(5, 17)
    posterior = LowRankGaussian({"a": [5], "b": [3, 4]}, 9, torch.zeros(17), std, rows)
    dense = (rows.T @ rows / 4)[5:, 5:]
    expected = {"variance": std[5:].square().mean(), "covariance": dense[~torch.eye(12).bool()].square().mean().sqrt()}
    assert script("cifar10").spread_of(posterior, "b") == pytest.approx({k: v.item() for k, v in expected.items()})


def test_the_gain_from_deferring_is_selective_minus_plain_accuracy(script):
    generator = np.random.default_rng(0)
    scores, correct = generator.random(50), generator.random(50) < 0.6
    expected = np.mean((correct & (scores <= 0.7)) | (~correct & (scores > 0.7))) - correct.mean()
    assert script("mnist").selective_gain(correct, scores > 0.7)[0] == pytest.approx(expected)


def test_the_ece_of_a_calibrated_model_is_its_mean_over_every_outcome(script):
    confidence = np.array([0.31, 0.32, 0.55, 0.9, 0.91, 0.92, 0.93, 1.0])
    bins, expected = np.ceil(confidence * 15).astype(int), 0
    for correct in itertools.product([0, 1], repeat=len(confidence)):
        chance = np.where(correct, confidence, 1 - confidence).prod()
        expected += chance * np.abs(np.bincount(bins, confidence - correct)).sum() / len(confidence)
    assert script("robust").calibrated_ece(confidence) == pytest.approx(expected)


def test_the_search_judges_on_other_training_images_than_it_trains_on(script, tmp_path, monkeypatch):
    pixels, labels = random_images(40, 10)
    write_parquet(tmp_path / "cifar/train.parquet", pixels[:30], labels[:30])
    write_parquet(tmp_path / "cifar/test.parquet", pixels[30:], labels[30:])
    monkeypatch.setattr(script("search_images"), "SIZES", {"train": 20, "test": 10})
    script("search_images").main(tmp_path / "out", tmp_path / "cifar")
    parts = find_images(Location(name="parquet", root=tmp_path / "out"))
    found = [(part.open(row).tobytes(), label) for part in parts.values() for row, label in enumerate(part.labels)]
    expected = zip((image.transpose(1, 2, 0).tobytes() for image in pixels[:30]), labels[:30], strict=True)
    assert len(parts["test"].labels) == 10 and sorted(found) == sorted(expected)


def test_an_effect_is_the_mean_difference_of_the_runs_own_results(calib, script, tmp_path):
    for seed in (0, 1):
        calib(*TINY, "method=swa", "corruption=fog", "corruption.severities=[2,4]", f"seed={seed}", f"out=runs/{seed}")
    evidence = script("evidence")
    found = evidence.Study([tmp_path / "runs"], lambda arm: arm.predictor).compare(
        "swa", "sgd", evidence.ON_CORRUPTED, "nll"
    )
    rows = pd.concat(results(tmp_path / "runs" / seed) for seed in "01").query("severity > 0")
    means = rows.groupby("predictor")["nll"].mean()
    assert found["effect"] == pytest.approx(means["swa"] - means["sgd"], abs=1e-5)
    assert found["seeds"] == 2 and found["claimed"] == "lower"


def test_every_step_of_the_studies_composes():
    command = ["make", "-n", "-f", "experiments/claims/Makefile", "all", "SEEDS=0", "OUT=nowhere"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    steps = [shlex.split(step) for step in re.findall(r"-m calib_lightning (.*?) >>", printed.replace("\\\n", ""))]
    assert len(steps) > 20
    for step in steps:
        # A step on a trained run takes its method from there.
        known = ["method=swagbm"] * any(each.startswith("run=") for each in step)
        # A sweep is composed with the first of each list of values.
        first = [each.partition(",")[0] for each in step if each != "-m"] if "-m" in step else step
        request(*known, *map(quote_paths, first))


@pytest.mark.parametrize("path", VERDICTS, ids=lambda path: path.stem)
def test_committed_verdicts_follow_from_their_intervals(script, path):
    table = pd.read_csv(path)
    assert (table["seeds"] == 3).all()  # As docs/results.md says.
    assert list(table["verdict"]) == list(
        map(script("evidence").verdict, table["low"], table["high"], table["claimed"])
    )


def test_every_verdict_in_the_manual_is_a_row_of_a_committed_table(script):
    table = pd.concat(map(pd.read_csv, VERDICTS), ignore_index=True)
    rows = np.column_stack([table["measured"].fillna(table["effect"]), script("evidence").margins(table)])
    marks = table["verdict"].map({"holds": "✓", "does not hold": "✗", "cannot tell": "?"})
    page = (ROOT / "docs/results.md").read_text(encoding="utf-8").replace("−", "-")
    quoted = re.findall(r"(-?[\d.]+)(%?)\s±\s([\d.]+)%?\s([✓✗?])", page)
    assert len(quoted) > 100
    for figure, percent, margin, mark in quoted:
        scale, last_digit = 100 if percent else 1, 10.0 ** -len(figure.partition(".")[2])
        is_close = np.abs(rows * scale - [float(figure), float(margin)]).max(axis=1) < 0.6 * last_digit
        assert (is_close & (marks == mark)).any(), f"{figure}{percent} ± {margin} {mark}"
