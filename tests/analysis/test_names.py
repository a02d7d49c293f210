"""`name=`, `report.baseline=`, splits.csv, scores of logits, and the look of a paper's figures."""

import shutil
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
import spies
import torch
from helpers import SWAGBM, TINY, TRAINING, info, random_images, results, stored, write_folders
from matplotlib.figure import Figure
from test_comparison import fog, page, rows, write_run

from calib_lightning import load
from calib_lightning.report import Cell, Table, print_table
from calib_lightning.report.style import Styles
from calib_lightning.report.table_formats import as_latex
from calib_lightning.runs import CLEAN, HOLDOUT, VALIDATION, PredictorInfo, RunFolder

LONG = "a_very_long_name_" * 12


@pytest.fixture(scope="module")
def original(calib, tmp_path_factory):
    folder = tmp_path_factory.mktemp("named") / "run"
    calib(*SWAGBM, "method.predictors=[sgd,swagbm]", "data.holdout=0.3", "report.resamples=0", f"out={folder}")
    return folder


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def test_a_name_changes_everywhere_and_computes_nothing(calib, run):
    before, table = {path: path.stat().st_mtime_ns for path in run.glob("records/*/*.safetensors")}, results(run)
    for name in ("first", "Ours (ρ=0.05, v2)"):
        calib("task=evaluate", f"run={run}", f"name={name}", "report.resamples=0")
    shown = ["sgd", "sgd+temperature", name, f"{name}+temperature"]
    assert results(run).predictor.tolist() == shown and results(run).nll.equals(table.nll)
    assert {path.name for path in run.glob("bundles/[!_]*")} == set(shown) and load(run / "bundles" / name).abstention
    assert before == {path: path.stat().st_mtime_ns for path in run.glob("records/*/*.safetensors")}
    own = RunFolder(run).records.variants()[-1]
    assert (own.name, own.method, own.calibrator, own.is_baseline) == (shown[-1], "swagbm", "temperature", False)
    calib("task=explain", f"run={run}", "explain.predictor=sgd", "explain.steps=1", "report.resamples=0")
    assert results(run).predictor.tolist() == shown


def test_scores_of_logits_are_added_to_a_run_and_can_back_its_threshold(calib, run):
    calib(
        "task=evaluate",
        f"run={run}",
        "uncertainty_scores=[max_logit]",
        "abstention.score=energy",
        "abstention.risk=0.9",
    )
    assert {"energy", "max_logit"} < set(pd.read_csv(run / "selective.csv").score)
    assert set(pd.read_csv(run / "abstention.csv").score) == {"energy"}
    assert (stored(run, "sgd").uncertainties["energy"] < stored(run, "sgd").uncertainties["max_logit"]).all()
    predictor, pixels = load(run / "bundles/sgd+temperature"), torch.rand(3, 1, 32, 32)
    prediction = predictor.predict(pixels)
    torch.testing.assert_close(prediction.uncertainties["energy"], -predictor.members[0](pixels).logsumexp(1))
    assert predictor.abstains(prediction).shape == (3,)
    calib(
        "task=evaluate",
        f"run={run}",
        "uncertainty_scores=[]",
        "abstention.score=entropy",
        "attack=fgsm",
        "attack.budgets=0.1",
    )
    assert "energy" not in set(pd.read_csv(run / "selective.csv").query("attack == 'fgsm'").score)


def test_weights_from_an_outside_loop_are_pooled_and_paired(calib, run, tmp_path):
    same = [*TRAINING, *spies.MODEL, "data.holdout=0.3", "method=pretrained", "method.calibrators=[]", "name=outside"]
    for seed in (1, 2):
        torch.manual_seed(seed)
        torch.save(spies.smooth(10, 1).state_dict(), f"{seed}.pt")
        calib(*same, f"model.weights={seed}.pt", "model.mean=[0]", "model.std=[1]", f"out=outside{seed}")
    calib("task=report", "runs=.", "report.resamples=20")
    found, own = rows(tmp_path).loc["outside"], [results(tmp_path / f"outside{seed}").nll[0] for seed in (1, 2)]
    assert (found.seeds, found.baseline, found.paired_seeds) == (2, "sgd", 1) and ".pt" not in page(tmp_path)
    assert (found.nll, found.nll_difference) == pytest.approx((np.mean(own), own[0] - results(run).nll[0]), abs=1e-5)


def rename(folder, name):
    records = RunFolder(folder).records
    records.register([records.predictors()[-1].named(name)])


def test_a_name_pools_only_what_was_trained_alike(calib, refusal, tmp_path):
    write_run(tmp_path / "sgd", 0, {"sgd": 0.5})
    for folder, (seed, rate, accuracy) in {"a": (5, 1, 0.6), "b": (6, 1, 0.8), "c": (7, 2, 0.9)}.items():
        write_run(tmp_path / folder, seed, {"sgd": accuracy}, recipe={"optimizer.lr": rate})
        rename(tmp_path / folder, "mine")
    calib("task=report", "runs=.", "report.resamples=20")
    assert rows(tmp_path).seeds.to_dict() == {"sgd": 1, "mine (optimizer.lr=1)": 2, "mine (optimizer.lr=2)": 1}
    assert rows(tmp_path).baseline.dropna().tolist() == ["sgd", "sgd"]
    calib("task=report", "runs=.", "report.baseline=mine (optimizer.lr=2)", "report.resamples=20")
    assert rows(tmp_path).accuracy_difference.dropna().tolist() == pytest.approx([-0.4, -0.3])
    assert "could be any of: mine (optimizer.lr=1); mine" in refusal("task=report", "runs=.", "report.baseline=mine")
    assert "is not one of: sgd; mine" in refusal("task=report", "runs=.", "report.baseline=adam")
    assert "task=evaluate run=… name=…" in refusal("task=report", "runs=a", "name=other")


def test_splits_name_every_image_once_and_spare_a_users_file(calib, original, tmp_path):
    digits = pd.read_csv(original / "splits.csv")
    assert digits.row.tolist() == list(range(1797))
    for split, condition in {"test": CLEAN, "validation": VALIDATION, "holdout": HOLDOUT}.items():
        assert set(digits.row[digits.split == split]) == set(stored(original, "sgd", condition).ids)

    for seed, part in enumerate(("train", "test")):
        write_folders(tmp_path / part, *random_images(40, 2, (1, 8, 8), seed))
    command = [*TINY, "task=train", "method=sgd", "trainer.max_epochs=1", "data=folder", "data.root=.", "out=.run"]
    calib(*command, "data.limit_test=30")
    table = pd.read_csv(".run/splits.csv")
    assert sorted(table.path) == sorted(map(str, tmp_path.glob("t*/*/*.png")))
    assert table.split.value_counts().to_dict() == {
        "train": 34,
        "test": 30,
        "unused": 10,
        "validation": 4,
        "holdout": 2,
    }
    (tmp_path / ".run/splits.csv").write_text("path,split\nmine,train\n")
    calib(*command)
    assert "mine" in (tmp_path / ".run/splits.csv").read_text()


def test_any_name_gets_a_colour_of_its_own_and_none_is_parsed():
    names = ["sam", "swag_5+vector", "sgd (mine)", "other"]
    styles = Styles({"swag": info("swag")} | {name: PredictorInfo(name, "") for name in names})
    assert len(set(map(styles.colour, ["swag", *names]))) == 5
    assert styles.by_calibrator(names) == {"As trained": names}


def test_a_comparison_shares_its_axes_follows_a_style_and_has_room_for_long_names(calib, tmp_path, monkeypatch):
    write_run(tmp_path / "sweep/a", 0, {"sgd": 0.5}, [CLEAN, *fog(1, 3)])
    write_run(tmp_path / "sweep/b", 0, {"swag": 0.6}, [CLEAN, *fog(1, 3)], recipe={"optimizer.lr": 1})
    rename(tmp_path / "sweep/b", LONG)
    (tmp_path / "paper.mplstyle").write_text(
        "axes.prop_cycle: cycler('color', ['123456', '654321'])\nsvg.fonttype: none"
    )
    drawn, save = [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda figure, *args, **kw: drawn.append(figure) or save(figure, *args, **kw)
    )
    with matplotlib.rc_context({"font.size": 11}):
        calib("task=report", "runs=sweep", "report.formats=svg", "report.style=paper.mplstyle", figures=True)
    assert {path.suffix for path in tmp_path.glob("sweep/figures/[!.]*")} == {".svg"}
    svg = ElementTree.parse(next(tmp_path.glob("sweep/figures/*curves.svg")))
    assert any(node.text == "Severity" and "11px" in node.get("style") for node in svg.iter())
    assert [[line.get_color() for line in axes.lines] for axes in drawn[-1].axes] == [["#123456", "#654321"]] * 3
    assert all(axes.get_position().width > 0.13 for figure in drawn for axes in figure.axes)


def test_long_names_leave_room_for_the_numbers_in_tables(capsys):
    table = Table("Title", "", ["Predictor", "Baseline", "NLL"], {LONG: [Cell(LONG, is_name=True), Cell("0.1234")]})
    print_table(table)
    printed = capsys.readouterr().out
    assert "0.1234" in printed and max(map(len, printed.splitlines())) <= 100
    assert r"{p{0.4\linewidth}p{0.4\linewidth}r}" in as_latex(table) and r"\allowbreak" in as_latex(table)
