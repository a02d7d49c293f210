"""Nothing that a user has is lost, and every command that we suggest works."""

import csv
import json
import os
import shlex
import shutil
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, results, write_table
from torch import nn
from torch.utils.data import TensorDataset

from calib_lightning import evaluate
from calib_lightning.base import OutputFolder

SGD = [*TINY, "method=sgd", "trainer.max_epochs=2", "report.resamples=0"]
PINNED = Path(__file__).parents[1] / "pinned/format2"


@pytest.fixture(scope="module")
def home(calib, tmp_path_factory):
    home = tmp_path_factory.mktemp("outputs")
    write_table(home / "own", 150)
    write_table(home / "new", 36, seed=1)
    calib(*SGD, "data=csv", f"data.root={home}/own/labels.csv", f"out={home}/run")
    return home


@pytest.fixture
def given(home):
    """A bundle, and images of the test's own."""
    shutil.copytree(home / "new/images", "images")
    return f"bundle={home}/run/bundles/sgd", "input=images"


def test_predictions_are_replaced_only_while_nobody_has_changed_them(calib, refusal, given):
    for _ in range(2):
        calib("task=predict", *given, "out=labels")
    pd.read_csv(path := Path("labels/predictions.csv")).assign(reviewed="yes").to_csv(path, index=False)
    assert "has been changed" in refusal("task=predict", *given, "out=labels") and "reviewed" in path.read_text()


def test_a_reviewed_table_of_a_run_stays(calib, home, capsys):
    run = Path(shutil.copytree(home / "run", "run"))
    (run / "mistakes.csv").write_text(reviewed := (run / "mistakes.csv").read_text() + "checked\n")
    calib("task=report", "runs=run", "report.resamples=0")
    assert (run / "mistakes.csv").read_text() == reviewed and "has been changed" in capsys.readouterr().err


def test_the_tables_of_an_earlier_release_are_kept_before_they_are_replaced(calib):
    run = Path(shutil.copytree(PINNED / "runs/folder", "run"))
    (run / "mistakes.csv").write_text(reviewed := (run / "mistakes.csv").read_text() + "checked\n")
    calib("task=report", "runs=run", "report.resamples=0")
    assert (run / "records/earlier_tables/mistakes.csv").read_text() == reviewed != (run / "mistakes.csv").read_text()


def test_an_index_that_names_files_elsewhere_removes_none(tmp_path):
    OutputFolder(tmp_path).write("thesis.txt", b"mine")
    (digests,) = json.loads((tmp_path / ".calib_files.json").read_text())["files"].values()
    (tmp_path / "sent/figures").mkdir(parents=True)
    index = {"format": 1, "files": {"figures/../../thesis.txt": digests}}
    (tmp_path / "sent/.calib_files.json").write_text(json.dumps(index))
    OutputFolder(tmp_path / "sent").remove_stale("figures", [])
    assert (tmp_path / "thesis.txt").exists()


def test_two_writers_take_turns(tmp_path):
    folder, order = OutputFolder(tmp_path), []

    def second():
        with folder.locked():
            order.append(folder.is_ours("a.csv"))

    with folder.locked(), folder.writing("a.csv") as partial:
        (thread := threading.Thread(target=second)).start()
        thread.join(0.2)
        partial.write_text("first")
    thread.join()
    assert order == [True]


def test_the_monitors_figures_are_no_images(calib, given):
    calib("task=monitor", *given, "out=images/watch", "report.formats=png", figures=True)
    calib("task=predict", *given, "out=labels")
    assert any(Path("images/watch/figures").glob("*.png")) and len(pd.read_csv("labels/predictions.csv")) == 36


@pytest.mark.parametrize("task", ["predict", "monitor"])
def test_each_job_of_a_sweep_has_a_folder(calib, given, task):
    shutil.copytree("images", "more/images")
    calib("-m", f"task={task}", given[0], "input=images,more/images", "out=sweep")
    assert len([*Path("sweep").glob("images-*/predictions.csv"), *Path("sweep").glob("images-*/monitor.json")]) == 2


@pytest.mark.parametrize("name", ["a\r=1+1.png", os.fsdecode(b"caf\xe9.png")])
def test_an_odd_file_name_is_one_row_that_can_be_found_again(calib, given, name):
    shutil.copy("images/0000.png", Path("images", name))
    calib("task=predict", *given, "out=labels")
    calib("task=monitor", *given, "out=watch")
    calib("task=predict", given[0], "input=watch/to_label.csv", "out=again")
    for table in ("labels/predictions.csv", "again/predictions.csv"):
        with Path(table).open(newline="", encoding="utf-8") as file:
            assert len(list(csv.DictReader(file))) == 37


def test_a_quick_look_replaces_no_larger_result(calib, capsys):
    tests = "attack=fgsm", "attack.budgets=0.01", "corruption=fog", "corruption.severities=1"
    calib(*SGD, *tests, "out=run")
    before = results(Path("run"))
    calib(
        "task=evaluate", "run=run", "attack.limit=5", "corruption.limit=5", "data.limit_test=10", "report.resamples=0"
    )
    pd.testing.assert_frame_equal(results(Path("run")), before)
    assert "of more images, so they stay" in capsys.readouterr().err
    calib("task=evaluate", "run=run", "attack.limit=null", "corruption.limit=null", "data.limit_test=70")
    assert set(results(Path("run")).n) == {70}


def test_a_report_from_python_keeps_the_other_models(no_figures):
    torch.manual_seed(0)
    data = TensorDataset(torch.rand(30, 1, 4, 4), torch.arange(30) % 2)
    for name in ("first", "second"):
        evaluate({name: nn.Sequential(nn.Flatten(), nn.Linear(16, 2))}, data, resamples=0, out="report")
    assert set(pd.read_csv("report/results.csv").predictor) == {"first", "second"}


@pytest.mark.slow
def test_an_ensemble_outlives_its_members_checkpoints(calib):
    for seed in (0, 1):
        calib(*SGD, f"seed={seed}", f"out=search/{seed}")
    calib("task=ensemble", "runs=search", "members=2", "corruption=none", "attack=none", "out=both")
    shutil.copytree("both", "before")
    tests = "task=evaluate", "corruption=fog", "corruption.severities=1", "report.resamples=0"
    calib(*tests, "run=before")
    shutil.rmtree("search/0/checkpoints")
    shutil.rmtree("search/1")
    calib(*tests, "run=both")
    np.testing.assert_allclose(results(Path("both")).nll, results(Path("before")).nll, atol=1e-5)


def suggested(text):
    """The words of the last command in it."""
    return shlex.split(text.rpartition("calib ")[2].splitlines()[0])


def next_command(run):
    return suggested(json.loads(Path(run, "summary.json").read_text())["next_command"])


def test_a_lost_student_is_trained_again_by_the_command_that_is_named(calib, home, capsys):
    shutil.copytree(home / "run", "run")
    calib("task=distill", "run=run", "distill.epochs=1")
    (checkpoint,) = Path("run/checkpoints").glob("student*.ckpt")
    checkpoint.unlink()
    capsys.readouterr()
    calib("task=study", "run=run")
    calib(*suggested(next(line for line in capsys.readouterr().err.splitlines() if "task=distill" in line)))
    assert checkpoint.exists()


@pytest.mark.slow
def test_the_verdicts_commands_lead_from_a_risk_to_a_site_and_to_a_file(calib):
    """The site's table has other headers than the study's, and lies apart from the images."""

    def follow(task):
        words = next_command("run")
        assert words[0] == task
        calib(*words)

    own, site = write_table(Path("images/own"), 600, noise=30), write_table(Path("images/site"), 240, seed=1, noise=30)
    own.assign(path="own/" + own.path).rename(columns={"label": "diagnosis"}).to_csv("own.csv", index=False)
    site.assign(path="site/" + site.path, label=np.roll(site.label, 3)).to_csv("site.csv", index=False)
    data = "data=csv", "data.root=own.csv", "data.image_folder=images", "data.label_column=diagnosis"
    sizes = "data.limit_train=null", "data.limit_test=null", "data.holdout=0.25", "abstention.risk=0.01"
    calib(*SGD, *data, *sizes, "trainer.max_epochs=4", "out=run")
    follow("task=evaluate")
    follow("task=export")
    calib("task=evaluate", "run=run", "+test_sets.site2=site.csv")
    follow("task=calibrate")
    assert Path("model.onnx").exists() and Path("for_site2/bundle.json").exists()


@pytest.mark.parametrize("has_every_class", [False, True])
def test_scored_predictions_are_offered_only_what_can_be_fitted(calib, capsys, has_every_class):
    generator = np.random.default_rng(0)
    confidence, labels = generator.uniform(0.8, 1, 400), generator.integers(0, 2, 400)
    answers = np.where(generator.random(400) < confidence, labels, 1 - labels)
    columns = {"predicted": answers, "confidence": confidence}
    if has_every_class:
        columns = {"prob_0": np.abs(answers - confidence), "prob_1": 1 - np.abs(answers - confidence)}
    pd.DataFrame({"actual": labels, **columns}).to_csv("p.csv", index=False)
    calib("task=score", "file=p.csv", "report.resamples=0", "out=first")
    assert ("To fit a calibrator" in capsys.readouterr().out) == has_every_class
    calib(*next_command("first"), "out=second")
    assert len(results(Path("second"))) == 1 + has_every_class and Path("second/abstention.csv").exists()
