"""A stored result is reused only for the same function and the same images."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import random_images, results, to_pil, write_parquet
from torch import nn
from torch.utils.data import TensorDataset

from calib_lightning import audit
from calib_lightning.data import FileSource, sources
from calib_lightning.data import sources as contents
from calib_lightning.metrics import ece
from calib_lightning.models import fingerprint_model, fingerprints_agree
from calib_lightning.models.convnets import preresnet

QUICK = ["corruption=none", "attack=none", "report.resamples=0", "method.calibrators=[]", "trainer.precision=32-true"]
SGD = [*QUICK, "method=sgd", "trainer.max_epochs=1", "data.batch_size=8"]
DIGITS = ["data.limit_train=60", "data.limit_test=30"]
NET = ["model=custom", "model._target_=edited.Net"]
LOADED = ["model.weights=w.pt", "model.mean=[0.3]", "model.std=[0.3]"]
SOURCE = """
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes=10):
        super().__init__()
        self.drop, self.head = nn.Dropout(0.1), nn.Linear(1024, num_classes)

    def forward(self, x):
        return self.head(self.drop(x.flatten(1)))
"""


@pytest.fixture
def edit(monkeypatch):
    """Writes the model's module with one change, and returns its class."""
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edit(old="", new=""):
        Path("edited.py").write_text(SOURCE.replace(old, new))
        sys.modules.pop("edited", None)
        return __import__("edited").Net

    yield edit
    sys.modules.pop("edited", None)


class Tempered(nn.Sequential):
    T = 1.0

    def forward(self, pixels):
        return super().forward(pixels) / self.T


@pytest.mark.parametrize("as_released", [False, True])
def test_an_audit_sees_a_plain_attribute(no_figures, as_released):
    torch.manual_seed(0)
    model, pixels = Tempered(nn.Flatten(), nn.Linear(64, 3)), torch.randint(256, (40, 1, 8, 8)) / 255
    labels = model(pixels).argmax(1)
    for model.T in (1.0, 0.01, 1.0):
        table = audit(model, TensorDataset(pixels, labels), "run", corruption="none", attack="none")
        assert table.ece.tolist() == pytest.approx([ece(model(pixels).softmax(1), labels)], abs=1e-5)
        if as_released and len(list(Path("run/records").glob("pretrained-*"))) == 1:
            Path("run/records/identity.json").unlink()
    assert len(list(Path("run/records").glob("pretrained-*"))) == 2


def test_behaviour_outlasts_rounding_and_no_real_change():
    torch.manual_seed(0)
    model, where = Tempered(preresnet(100, 3, 56)).eval(), ((3, 32, 32), torch.device("cpu"))
    before = fingerprint_model(model, *where)
    exact = model.double()
    assert fingerprints_agree(before, fingerprint_model(lambda pixels: exact(pixels.double()), *where))
    exact.T = 1.002
    assert not fingerprints_agree(before, fingerprint_model(exact.float(), *where))


def test_an_edited_model_gets_new_results(calib, edit):
    torch.save(edit()().state_dict(), "w.pt")
    command = ["task=evaluate", *NET, *LOADED, *QUICK, "data.limit_test=30"]
    calib(*command, "out=run")
    before = results(Path("run"))
    edit("return self", "return -self")
    calib(*command, "out=run")
    calib(*command, "out=fresh")
    assert results(Path("run")).equals(results(Path("fresh"))) and not results(Path("run")).equals(before)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["train", "study"])
def test_a_trained_run_refuses_an_edited_model(calib, refusal, edit, task):
    edit()
    calib(*NET, *SGD, *DIGITS, f"task={task}", "out=run")
    if task == "study":  # As the first release left it.
        Path("run/records/identity.json").unlink()
    edit("return self", "return 3 * self")
    assert "code has changed since" in refusal("task=evaluate", "run=run")
    edit("self.head", "self.fc")
    assert "fc.weight" in refusal("task=evaluate", "run=run")
    edit()
    calib("task=evaluate", "run=run")


def test_an_edit_that_shows_only_in_training_gets_a_warning(calib, edit, capsys):
    for change, warns in (
        (("", ""), False),
        (("    def forward", "    # A note.\n    def forward"), False),
        (("0.1", "0.5"), True),
    ):
        edit(*change)
        calib(*NET, *SGD, *DIGITS, "out=run")
        assert ("edited.Net has been edited" in capsys.readouterr().err) == warns
    assert "has been edited" in Path("run/report.html").read_text()


def test_other_initial_weights_are_another_run(calib, refusal, edit):
    state, command = edit()().state_dict(), [*NET, *LOADED, *SGD, *DIGITS, "task=train"]
    torch.save(state, "w.pt")
    calib(*command, "out=run"), calib(*command)
    torch.save({"state_dict": state, "epoch": 3}, "w.pt")
    calib(*command, "out=run")
    torch.save(state | {"head.bias": state["head.bias"] + 0.001}, "w.pt")
    assert "the weights that the model starts from differ" in refusal(*command, "out=run")
    calib(*command), calib(*command)
    assert len(list(Path("outputs").iterdir())) == 2


def write(folder, seed, count=24):
    """Bitmaps of one shape all have one size."""
    for row, (image, label) in enumerate(zip(*random_images(count, 2, (1, 32, 32), seed), strict=True)):
        Path(folder, "ab"[label]).mkdir(parents=True, exist_ok=True)
        to_pil(image).save(Path(folder, "ab"[label], f"{row}.bmp"))


FOLDERS = [*SGD, "data=folder", "model.widths=[2]", "data.root=A"]


def test_images_of_the_same_names_and_sizes_are_told_apart(calib, refusal):
    write("A/train", 0), write("A/test", 1), write("odd", 5)
    command = [*FOLDERS, "ood=folder", "ood.folder.root=odd"]
    calib(*command, "out=sweep/old")
    write("A/test", 2), write("odd", 6)
    calib(*command, "out=sweep/new")
    calib("task=report", "runs=sweep", "report.resamples=0")
    assert pd.read_csv("sweep/comparison.csv").data.nunique() == 2
    for _ in range(2):
        calib(*command, "out=sweep/old")
        ours, theirs = (results(Path("sweep", each)).drop(columns="inputs") for each in ("old", "new"))
        assert ours.equals(theirs)
    write("A/train", 3)
    assert "the training images differ" in refusal(*command, "out=sweep/old")


def test_parquet_rows_of_the_same_size_are_told_apart(calib, refusal):
    labels, command = (
        np.arange(20) % 2,
        [*SGD, "data=parquet", "data.root=a.parquet", "model.widths=[2]", "task=train", "out=run"],
    )
    write_parquet(Path("a.parquet"), random_images(20, 2, (1, 8, 8), 0)[0], labels)
    calib(*command)
    size = Path("a.parquet").stat().st_size
    write_parquet(Path("a.parquet"), random_images(20, 2, (1, 8, 8), 1)[0], labels)
    assert abs(Path("a.parquet").stat().st_size - size) < 100 and "the training images differ" in refusal(*command)


@pytest.mark.slow
@pytest.mark.parametrize("as_released", [False, True])
def test_one_table_holds_one_test_set_and_the_others_come_back(calib, refusal, as_released):
    write("A/train", 0), write("A/test", 1), write("B/train", 0), write("B/test", 2, 10)
    calib(*FOLDERS, "method=swa", "trainer.max_epochs=4", "corruption=fog", "corruption.severities=1", "out=run")
    before, stored = (
        results(Path("run")),
        {path: path.stat().st_mtime_ns for path in Path("run/records").rglob("*.safetensors")},
    )
    if as_released:
        Path("run/records/identity.json").unlink()
    calib("task=evaluate", "run=run", "data.root=B", "corruption=none", "method.predictors=swa", "report.resamples=0")
    assert results(Path("run"))[["predictor", "shift", "n"]].values.tolist() == [["swa", "clean", 10]]
    calib("task=evaluate", "run=run", "data.root=A", "report.resamples=0")
    assert results(Path("run")).equals(before) and stored == {path: path.stat().st_mtime_ns for path in stored}

    assert "data.test_folder=" in refusal("task=evaluate", "run=run", "data.root=B/test")
    calib("task=evaluate", "run=run", f"data.test_folder={Path('B/test').absolute()}", "report.resamples=0")
    assert results(Path("run")).n.tolist() == [10]


def test_a_run_of_the_first_release_takes_on_the_content_of_its_images(calib, refusal):
    write("A", 0)
    calib(*FOLDERS, "out=run")
    Path("run/records/identity.json").unlink()
    stored = {path: path.stat().st_mtime_ns for path in Path("run").rglob("*.safetensors")}
    shutil.move("A", "moved")
    calib("run=run", "data.root=moved")
    assert stored == {path: path.stat().st_mtime_ns for path in Path("run").rglob("*.safetensors")}
    write("moved", 1)
    assert "the training images differ" in refusal("run=run")


def test_a_file_is_read_again_only_if_it_has_changed(monkeypatch):
    monkeypatch.setattr(contents, "_REMEMBERED_FROM", 1)
    monkeypatch.setattr(sources, "_SETTLING_NS", -(10**9))
    files, read, original = [f"{name}.png" for name in "abc"], [], FileSource._bytes
    monkeypatch.setattr(FileSource, "_bytes", lambda self, row: read.append(row) or original(self, row))

    def digests():
        return FileSource(np.zeros(3), [], Path(), files).contents(np.arange(3))

    for file in files:
        Path(file).write_text(file)
    first = digests()
    assert (digests() == first).all() and read == [0, 1, 2]
    Path("b.png").write_text("other")
    os.utime("b.png", ns=(0, 0))
    assert (digests() == first).tolist() == [True, False, True] and read[3:] == [1]
