"""Deep ensembles, and ensembles of the runs of a search."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import SWAGBM, TINY, TRAINING, metadata, results, stored

from calib_lightning.analysis import group_runs
from calib_lightning.methods import select_members
from calib_lightning.runs import RunFolder

QUICK = ["corruption=none", "attack=none", "report.resamples=0"]


@pytest.fixture(scope="module")
def search(calib, tmp_path_factory):
    """Runs that differ in rate, architecture and method. The one at the lowest rate has learnt nothing."""
    folder = tmp_path_factory.mktemp("search")
    for rate in (1e-6, 0.2):
        calib(*TINY, "method=sgd", f"optimizer.lr={rate}", f"out={folder}/digits-sgd-{rate}")
    calib(*SWAGBM, "optimizer.lr=0.2", f"out={folder}/digits-swagbm")
    calib(*TRAINING, *QUICK, "model=mnist_cnn", "method=evidential", "optimizer=adam", f"out={folder}/digits-edl")
    return folder


def members(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())["method"]["runs"]


@pytest.mark.slow
def test_the_best_runs_vote_with_no_training(calib, search, tmp_path):
    calib(
        "task=ensemble",
        f"runs={search}",
        "members=3",
        "out=a",
        "attack.limit=10",
        "corruption=fog",
        "report.resamples=0",
    )
    own = {run: list(metadata(run))[-2] for run in search.glob("digits-*")}
    best = sorted(own, key=lambda run: metadata(run)[own[run]]["validation_nll"])[:3]
    assert [member["run"] for member in members(tmp_path / "a")] == list(map(str, best))
    assert {own[run] for run in best} == {"sgd", "swagbm", "evidential"}

    votes, ensemble = np.exp([stored(run, own[run]).log_probs for run in best]), stored(tmp_path / "a", "ensemble")
    np.testing.assert_allclose(np.exp(ensemble.log_probs), votes.mean(0), atol=1e-5)
    np.testing.assert_allclose(ensemble.extras["per_class.spread"], votes.std(0), atol=1e-5)
    np.testing.assert_allclose(np.exp(stored(tmp_path / "a", "best_member").log_probs), votes[0], atol=1e-5)
    assert not list(tmp_path.glob("a/checkpoints/*.ckpt"))
    assert {"fgsm", "pgd"} <= set(results(tmp_path / "a").query("predictor == 'ensemble'").attack)
    assert best[0].name in (tmp_path / "a/report.html").read_text()

    calib("task=evaluate", "run=a", "corruption=snow", "corruption.severities=1", "report.resamples=0")
    calib("task=explain", "run=a", "explain.steps=1", "report.resamples=0", figures="built")
    assert "snow" in set(results(tmp_path / "a")["shift"]) and list(tmp_path.glob("a/figures/saliency_ensemble.png"))


def test_greedy_selection_prefers_a_complement_to_a_twin():
    likelihoods = list(torch.tensor([[0.9, 0.2], [0.89, 0.2], [0.15, 0.9]]).log())
    assert (select_members(likelihoods, 2, "best"), select_members(likelihoods, 2, "greedy")) == ([0, 1], [0, 2])


def test_what_cannot_be_an_ensemble(calib, refusal, search, tmp_path, capsys):
    sweep = shutil.copytree(search, tmp_path / "sweep")
    assert "holds 4 different finished runs" in refusal("task=ensemble", "runs=[sweep,sweep]", "members=5")
    shutil.rmtree(next(sweep.glob("*swagbm*/checkpoints")))
    calib("task=ensemble", "runs=sweep", "members=2", "selection=greedy", "out=a", *QUICK)
    assert "data.folds" not in Path("a/summary.json").read_text()  # An ensemble of runs would refuse it.
    assert "left out" in capsys.readouterr().err
    calib(*TINY, "task=train", "method=sgd", "data.split_seed=1", "out=other")
    assert "one may have trained on what the other is validated on" in refusal("task=ensemble", "runs=[sweep,other]")

    sweep.rename(tmp_path / "moved")
    calib("task=evaluate", "run=a")  # Its own bundles hold the members.
    shutil.rmtree("a/bundles")
    assert "is gone; if it was moved" in refusal("task=evaluate", "run=a")
    calib("task=ensemble", "runs=moved", "members=2", "selection=greedy", "out=a", *QUICK)
    assert all("moved" in member["run"] for member in members(tmp_path / "a"))


def test_a_deep_ensemble_begins_with_the_baseline_and_can_grow(calib, search, tmp_path):
    command = [*TINY, "method=ensemble", "optimizer.lr=0.2", "out=a"]
    calib(*command, "method.members=2")
    plain = min(search.glob("*-sgd-*"), key=lambda run: metadata(run)["sgd"]["validation_nll"])
    np.testing.assert_array_equal(stored(tmp_path / "a", "sgd").log_probs, stored(plain, "sgd").log_probs)
    assert stored(tmp_path / "a", "ensemble").uncertainties["spread"].mean() > 0.01
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("a/checkpoints/*.ckpt")}
    calib(*command, "method.members=3")
    assert metadata(tmp_path / "a")["ensemble"]["members"] == 3
    assert len(before) == 2 and all(path.stat().st_mtime_ns == time for path, time in before.items())


def test_a_comparison_tells_ensembles_of_one_size_apart(calib, search, tmp_path, capsys):
    pair = f"runs=[{search}/digits-sgd-0.2,{search}/digits-sgd-1e-06]"
    for out, choice in {"a": [pair], "b": [pair, "selection=greedy"]}.items():
        calib("task=ensemble", *choice, "members=2", f"out={out}", *QUICK)
    (group,) = group_runs(RunFolder(tmp_path / name) for name in "ab")
    assert {arm.label for arm in group.arms if arm.predictor == "ensemble"} == {
        "ensemble (method.selection=best)",
        "ensemble (method.selection=greedy)",
    }
    calib("task=ensemble", f"runs={search}", "members=2", "out=c", *QUICK)
    shutil.copytree(tmp_path / "a", tmp_path / "d")
    records = RunFolder(tmp_path / "d").records  # The same recipe and selection, from another search.
    shutil.copytree(tmp_path / "c/records", records.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("about.*"))
    capsys.readouterr()
    group_runs(RunFolder(tmp_path / name) for name in "ad")
    assert f"ensemble of {tmp_path / 'd'} is left out" in capsys.readouterr().err
