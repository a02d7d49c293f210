"""Several batches into one `out=`, the labels that are filled in meanwhile, and `task=explain` on one's own images."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import CLASSES, stored, write_table
from PIL import Image

from calib_lightning import load
from calib_lightning.runs import RunFolder

STUDY = ["data=csv", "data.group_column=false", "data.batch_size=16", "data.validation=0.3", "model.widths=[6]"]
STUDY += ["trainer.max_epochs=2", "method=sgd", "corruption=none", "attack=none", "report.resamples=0"]


@pytest.fixture(scope="module")
def run(calib, tmp_path_factory):
    root = tmp_path_factory.mktemp("watched")
    write_table(root / "own", 400)
    calib(*STUDY, f"data.root={root / 'own/labels.csv'}", f"out={root / 'run'}")
    return root / "run"


@pytest.fixture
def monitor(calib, run):
    def watch(images, *settings, bundle="sgd", figures=False):
        given = f"bundle={run / 'bundles' / bundle}", f"input={images}"
        calib("task=monitor", *given, "out=watch", *settings, figures=figures)
        return json.loads(Path("watch/monitor.json").read_text())

    return watch


def batch(name, seed, count=60):
    """Write a batch, and return the true labels by file name."""
    shutil.rmtree(name, ignore_errors=True)
    rows = write_table(Path(name), count, seed=seed)
    return dict(zip(rows.path.map(lambda path: Path(path).name), rows.label, strict=True))


def filled(truth, count, table="watch/to_label.csv"):
    rows = pd.read_csv(table)
    return rows.assign(label=rows.path.map(lambda path: truth[Path(path).name]).where(rows.index < count))


def accuracy(run, rows):
    rows = rows.dropna()
    return (load(run / "bundles/sgd").label(list(rows.path)).label == rows.label.to_numpy()).mean()


def history():
    return pd.read_csv("watch/history.csv")


def test_batches_add_up_once_each_and_a_shift_raises_the_alarm(monitor):
    for seed in (1, 2, 3):
        batch(f"day{seed}", seed)
    for path in Path("day3/images").iterdir():
        Image.fromarray(np.array(Image.open(path)) // 2).save(path)
    assert monitor("day1")["stream"]["batches"] == 1
    second = monitor("day2")
    assert not second["stream"]["alarm"] and "No stream alarm" in second["sentences"][-1]
    before = Path("watch/history.csv").read_text()
    assert monitor("day1")["stream"] == second["stream"] | {"number": 1}
    assert Path("watch/history.csv").read_text() == before
    third = monitor("day3", figures="built")
    assert third["stream"]["alarm_batch"] == 3 and "Stream alarm since batch 3" in third["sentences"][-1]
    assert list(history().stream_alarm) == [False, False, True] and "Over time" in Path("watch/report.html").read_text()
    assert monitor(shutil.copytree("day2", "renamed"))["stream"]["batches"] == 3


def test_a_growing_folder_and_returning_patients_count_once(monitor):
    batch("all/first", 1)
    monitor("all")
    batch("all/second", 2, count=7)
    assert "It adds 7 images" in monitor("all")["sentences"][-1]
    Path("all/second/images/0000.png").unlink()
    monitor("all")
    for seed, first_patient in ((3, 0), (4, 45)):  # No patient is twice in one table.
        paths = [f"images/{name}" for name in batch("visit", seed)]
        pd.DataFrame({"path": paths, "Patient ID": np.arange(60) + first_patient}).to_csv("visit/new.csv", index=False)
        monitor("visit/new.csv")
    assert list(history().counted) == [60, 7, 0, 60, 45]


def test_another_bundle_has_a_history_of_its_own(monitor, capsys):
    for seed in (1, 2):
        batch(f"day{seed}", seed)
        monitor(f"day{seed}")
    assert "another bundle" not in capsys.readouterr().err
    assert monitor("day2", bundle="sgd+temperature")["stream"]["batches"] == 1
    assert "another bundle" in capsys.readouterr().err
    assert monitor("day2")["stream"]["batches"] == 2


def test_labels_stay_with_their_batch_though_the_file_names_are_used_again(monitor, run):
    truth = batch("today", 1)
    monitor("today")
    first = filled(truth, 40)
    expected = accuracy(run, first)
    batch("today", 2)
    monitor("today")
    first.to_csv("watch/to_label.csv", index=False)  # It was labelled elsewhere, and comes back late.
    content = Path("watch/to_label.csv").read_bytes()
    assert monitor("today")["labelled"] is None
    assert history().labelled_accuracy[0] == pytest.approx(expected) and history().labels[0] == 40

    second = filled(truth, 60, "watch/to_label_2.csv")
    second.to_csv("watch/to_label_2.csv", index=False, sep=";", encoding="utf-16")
    labelled = monitor("today", "seed=1", figures="built")["labelled"]
    assert labelled["low"] == labelled["high"] == pytest.approx(accuracy(run, second))
    assert Path("watch/to_label.csv").read_bytes() == content and not Path("watch/to_label_3.csv").exists()
    Path("watch/to_label.csv").unlink()
    monitor("today")
    assert list(history().labels) == [40, 60]


def test_slips_in_labelling_are_named_and_stop_nothing(monitor, capsys):
    truth = batch("new", 1)
    monitor("new")
    rows = filled(truth, 30)

    def with_table(table):
        table.to_csv("watch/to_label.csv", index=False)
        findings = monitor("new")
        return findings["labelled"], " ".join([*findings["sentences"], *capsys.readouterr().err.split()])

    labelled, said = with_table(rows.drop(columns="batch"))
    assert labelled is None and "no one column 'batch'" in said
    labelled, said = with_table(rows.assign(label=rows.label.map(dict.fromkeys(CLASSES, 7))))
    assert labelled is None and "are not counted: the model has no class '7'" in said
    whole, said = with_table(rows.assign(label=rows.label.str.upper()).sort_values("path"))
    assert whole["labels"] == 30 and whole["low"] < whole["accuracy"] <= whole["high"] and "skipped" not in said
    labelled, said = with_table(rows.drop(index=[3, 4]))
    assert labelled["labels"] == 28 and "you skipped (2)" in said
    labelled, said = with_table(rows.assign(label=rows.label.mask(rows.index < 10, "zebra")))
    assert labelled["accuracy"] < whole["accuracy"] and "10 of its labels count as errors" in said
    labelled, said = with_table(rows.assign(path=rows.path.mask(rows.index == 29, "other.png")))
    assert labelled["labels"] == 29 and "were not listed" in said


def test_a_folder_from_before_the_history_goes_on(monitor, refusal, run):
    batch("new", 1)
    Path("watch").mkdir()
    Path("watch/monitor.json").write_text('{\n "made_by": "task=monitor",\n "format": 1\n}\n')
    Path("watch/report.html").write_text("<!doctype html>")
    Path("watch/to_label.csv").write_text(labels := f"path,label\nold.png,{CLASSES[0]}\n")
    assert monitor("new")["stream"]["batches"] == 1
    assert Path("watch/to_label.csv").read_text() == labels and len(pd.read_csv("watch/to_label_2.csv")) == 60
    Path("watch/history.json").write_text("{")
    assert "history.json" in refusal("task=monitor", f"bundle={run}/bundles/sgd", "input=new", "out=watch")


def explain(calib, *settings, figures=False):
    calib("task=explain", "run=run", "explain.steps=1", "report.resamples=0", *settings, figures=figures)
    records = RunFolder(Path("run")).records
    arrays = records.saliency(next(info for info in records.predictors() if info.name == "sgd"))
    return arrays | {"names": [name.tobytes().rstrip(b"\0").decode() for name in arrays["names"]]}


def test_explain_takes_the_worst_mistakes(calib, run):
    shutil.copytree(run, "run")
    record = stored(Path("run"), "sgd")
    confidence = np.exp(record.log_probs.max(axis=1))
    wrong = sorted(confidence[~record.correct], reverse=True)
    arrays = explain(calib, f"explain.images={len(wrong) + 2}")
    assert wrong and list(arrays["predicted"][0] == arrays["labels"]) == [False] * len(wrong) + [True] * 2
    np.testing.assert_allclose(arrays["confidence"][0], wrong + sorted(confidence[record.correct])[:2], atol=1e-4)


@pytest.mark.slow
def test_explain_takes_a_file_a_folder_or_a_table(calib, refusal, run, capsys):
    shutil.copytree(run, "run")
    truth = batch("new", 1, count=9)
    one = explain(calib, "input=new/images/0004.png", figures="built")
    assert one["names"] == ["0004.png"] and list(one["labels"]) == [-1]
    assert one["confidence"][1] < one["confidence"][0] or one["predicted"][1] != one["predicted"][0]
    table = explain(calib, "input=new/labels.csv")
    classes = load(run / "bundles/sgd").classes
    assert [classes[label] for label in table["labels"]] == [truth[name] for name in table["names"]]
    pd.read_csv("new/labels.csv")[["path"]].to_csv("new/paths.csv", index=False)
    assert list(explain(calib, "input=new/paths.csv")["labels"]) == [-1] * 6
    Path("new/images").rename(f"new/{classes[1]}")
    assert list(explain(calib, "input=new", "report.images=false")["labels"]) == [1] * 6
    assert "leaves them out" in capsys.readouterr().err and not list(Path("run/figures").glob("saliency*"))
    assert "does not exist" in refusal("task=explain", "run=run", "input=nowhere")
    assert "is for task=predict" in refusal("task=evaluate", "run=run", "input=new")
