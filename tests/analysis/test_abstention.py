"""Thresholds in a whole study."""

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import TINY, results, stored
from scipy import stats

from calib_lightning.runs import HOLDOUT, VALIDATION, Condition

STUDY = [*TINY, "data.limit_train=800", "data.holdout=0.25", "data.limit_test=200", "method=mc_dropout"]
STUDY += ["method.members=3", "abstention.risk=0.2"]
FOG = Condition("fog", 5, source="generated", constants="cifar")


@pytest.fixture(scope="module")
def original(calib, tmp_path_factory):
    folder = tmp_path_factory.mktemp("abstention") / "run"
    shifts = "corruption=fog", "corruption.severities=[1,5]", "attack=quick", "attack.limit=20"
    calib(*STUDY, *shifts, f"out={folder}", figures="built")
    return folder


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def table(run, name):
    return pd.read_csv(run / f"{name}.csv")


def test_the_promise_stands_beside_what_each_condition_made_of_it(run):
    rows = table(run, "abstention")
    keys = ["predictor", "shift", "severity", "attack", "epsilon"]
    assert rows[keys].equals(results(run)[keys]) and (rows.promised_risk == 0.2).all()
    row, fog = rows.query("predictor == 'sgd' and severity == 5").iloc[0], stored(run, "sgd", FOG)
    accepted = fog.uncertainties["one_minus_confidence"] <= np.float32(row.threshold)
    assert (row.coverage, row.risk) == pytest.approx((accepted.mean(), 1 - fog.correct[accepted].mean()))
    sets = np.exp(fog.log_probs) >= row.set_threshold
    assert (row.set_size, row.set_coverage) == pytest.approx((sets.sum(1).mean(), sets[range(200), fog.labels].mean()))
    page = (run / "report.html").read_text()
    assert all(text in page for text in ("Promised and observed risk", "fog (cifar constants)", "PGD-10, white-box"))
    assert {"abstention", "selective", "risk_coverage", "class_uncertainty"} <= {p.stem for p in run.glob("figures/*")}


def test_the_threshold_is_certified_on_images_that_nothing_else_saw(run):
    threshold = table(run, "abstention").query("predictor == 'sgd'").threshold.iloc[0]
    holdout, validation = stored(run, "sgd", HOLDOUT), stored(run, "sgd", VALIDATION)
    assert len(holdout.ids) == 200 and not set(holdout.ids) & {*validation.ids, *stored(run, "sgd").ids}
    wrong = ~holdout.correct[holdout.uncertainties["one_minus_confidence"] <= np.float32(threshold)]
    assert stats.binomtest(wrong.sum(), len(wrong), 0.2, alternative="less").pvalue <= 0.05


def test_the_selective_threshold_is_chosen_on_validation(run):
    row = table(run, "selective").query("predictor == 'mc_dropout' and severity == 5 and score == 'spread'").iloc[0]

    def selective_accuracy(record, threshold):
        return np.mean((record.uncertainties["spread"] <= np.float32(threshold)) == record.correct)

    validation = stored(run, "mc_dropout", VALIDATION)
    best = max(selective_accuracy(validation, threshold) for threshold in (-1, *validation.uncertainties["spread"]))
    assert selective_accuracy(validation, row.threshold) == best
    assert row.selective_accuracy == pytest.approx(selective_accuracy(stored(run, "mc_dropout", FOG), row.threshold))


def test_another_promise_needs_only_a_report(calib, run, capsys):
    shutil.rmtree(run / "checkpoints")
    calib("task=report", f"runs={run}", "abstention.score=spread", "report.resamples=0")
    rows = table(run, "abstention").groupby("predictor").first()
    assert (rows.score["sgd"], rows.score["mc_dropout"], rows.promised_risk["sgd"]) == (
        "one_minus_confidence",
        "spread",
        0.2,
    )
    assert "sgd, sgd+temperature: it has no spread" in capsys.readouterr().err

    calib("task=report", f"runs={run}", "abstention.risk=0.01", "abstention.set_coverage=0.99", "report.resamples=0")
    rows, printed = table(run, "abstention"), capsys.readouterr().err
    assert rows[["threshold", "risk", "set_size"]].isna().all(axis=None) and rows.holdout_needed.min() > 299
    assert "a risk of 0.01 needs about" in printed and "need at least 299 holdout images, and there are 200" in printed


def test_with_no_holdout_nothing_is_promised(calib, tmp_path):
    calib(*TINY, "method=sgd", "data.holdout=0", "out=a")
    assert (tmp_path / "a/selective.csv").exists() and not (tmp_path / "a/abstention.csv").exists()
