"""Models and data that are given as objects: `study`, `save`, and `load` with an instance."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hydra import compose, initialize_config_module
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from calib_lightning import Predictor, Results, UserError, calibrate, evaluate, load, save, study
from calib_lightning.models import weights_digest
from calib_lightning.runs import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Of the temperatures and thresholds of tiny models.

QUICK = ["corruption=none", "attack=none", "report.resamples=0", "report.figures=false", "trainer.max_epochs=4"]
QUICK += ["data.batch_size=16", "data.shift=0", "abstention.risk=0.2", "trainer.accelerator=cpu"]
SWAG = [*QUICK, "method=swag", "method.members=2", "method.predictors=[sgd,swag]"]


class Net(nn.Sequential):
    def __init__(self, width=6, seed=0):
        torch.manual_seed(seed)
        pooled = nn.BatchNorm2d(width), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        super().__init__(nn.Conv2d(3, width, 3), *pooled, nn.Linear(width, 3))


def tinted(count, seed=0):
    generator, labels = torch.Generator().manual_seed(seed), torch.arange(count) % 3
    dataset = TensorDataset(0.7 * torch.rand(count, 3, 12, 12, generator=generator), labels)
    dataset.tensors[0].add_(0.2 * torch.eye(3)[labels][..., None, None])
    dataset.classes = ["red", "green", "blue"]
    return dataset


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    out = tmp_path_factory.mktemp("objects") / "run"
    return study(*SWAG, model=Net(), data=tinted(300), test_sets={"site2": tinted(45, 1)}, out=out)


def test_they_are_trained_tested_and_shipped(results):
    assert results.verdict["advice"] == "ship" and results.verdict["next_command"].startswith("results.bundle()")
    assert results.table.query("shift == 'site2'").n.tolist() == [45] * 4 and results.table.accuracy.min() > 0.9
    assert results.bundle("swag").label(tinted(30, 2)).label.tolist() == ["red", "green", "blue"] * 10
    assert not [path for path in results.folder.rglob("*") if path.is_file() and b"test_objects" in path.read_bytes()]


def test_the_same_call_trains_nothing_and_changes_nothing_of_the_callers(results):
    model, data = Net(), tinted(300)
    checkpoints = {path: path.stat().st_mtime_ns for path in results.folder.glob("checkpoints/*.ckpt")}
    before = weights_digest(model), data.tensors[0].clone(), torch.get_rng_state()
    with initialize_config_module("calib_lightning.conf", version_base="1.3"), torch.no_grad():
        again = study(*SWAG, model=model, data=data, out=results.folder)
        assert compose("config").task == "study"  # The caller's own Hydra is still there.
    assert weights_digest(model) == before[0] and model.training and torch.equal(data.tensors[0], before[1])
    assert torch.equal(torch.get_rng_state(), before[2])
    assert checkpoints and all(path.stat().st_mtime_ns == time for path, time in checkpoints.items())
    pd.testing.assert_frame_equal(again.table, results.table)
    stored = study("task=evaluate", f"run={results.folder}", *QUICK[2:4], model=Net(), data=data)
    pd.testing.assert_frame_equal(stored.table, results.table)


def test_other_objects_are_another_run(results, refusal):
    with pytest.raises(UserError, match="the weights that the model starts from differ"):
        study(*SWAG, model=Net(seed=1), data=tinted(300), out=results.folder)
    with pytest.raises(UserError, match="the training images differ"):
        study(*SWAG, model=Net(), data=tinted(300, 1), out=results.folder)
    assert "given in Python" in refusal("task=evaluate", f"run={results.folder}")


def test_its_bundle_needs_an_instance(results):
    folder, pixels = results.folder / "bundles/swag", torch.rand(3, 3, 12, 12)
    assert torch.equal(load(folder, model=Net(seed=5))(pixels), results.bundle("swag")(pixels))
    with pytest.raises(UserError, match=r"pass model=Net\(\.\.\.\)"):
        Results(results.folder).bundle()
    with pytest.raises(UserError, match="other layers than the Net that was saved"):
        load(folder, model=Net(width=5))


def test_no_guarantee_rests_on_training_images(results):
    with pytest.raises(UserError, match="were trained on"):
        splits = pd.read_csv(results.folder / "splits.csv")
        results.bundle().recalibrate(Subset(tinted(300), splits.row[splits.split == "train"].tolist()))
    with pytest.raises(UserError, match=r"every image of test_sets\.again is a copy"):
        trained_on = Subset(tinted(300), splits.row[splits.split == "train"].tolist())
        study(*SWAG, model=Net(), data=tinted(300), test_sets={"again": trained_on}, out=results.folder)
    assert results.bundle().recalibrate(tinted(120, 3)).abstention.threshold is not None


def test_no_split_divides_a_group_and_given_parts_stay():
    study(*QUICK, "task=train", "method=sgd", "model.widths=[4]", data=tinted(150), groups=np.arange(150) // 5, out="a")
    assert (pd.read_csv("a/splits.csv").groupby("group").split.nunique() == 1).all()
    parts = {"train": tinted(90), "test": tinted(21, 1)}
    assert study(*QUICK, "method=sgd", "model.widths=[4]", data=parts, out="b").table.n.tolist() == [21, 21]


def test_trained_weights_get_the_rates_for_fine_tuning_and_can_be_tested_as_they_are(results):
    trained = results.bundle("sgd").members[0].backbone.requires_grad_()
    tuned = study(*QUICK, "method=sgd", model=trained, data=tinted(90, 4), out="tuned")
    assert [RunFolder(each.folder).read_config()["optimizer"]["lr"] for each in (results, tuned)] == [0.05, 0.001]
    audited = study("task=evaluate", *QUICK[:4], model=trained, data=tinted(60, 5), out="audited")
    assert audited.table.accuracy[0] == evaluate(trained, tinted(60, 5), resamples=0).table.accuracy[0]


@pytest.mark.parametrize("settings", [["+model.finetune=head"], ["+model.finetune=lora"], ["method=laplace"]])
def test_a_module_is_trained_in_part_or_given_a_posterior(settings):
    loader = DataLoader(tinted(120), batch_size=7)
    results = study(*QUICK, "method=sgd", *settings, model=Net(), data=loader, out="run")
    name, rows = results.table.predictor.iloc[-1], pd.read_csv("run/splits.csv").query("split == 'test'")
    labelled = results.bundle(name).label(Subset(loader.dataset, rows.row.tolist()))
    assert (labelled.label == rows.label.to_numpy()).mean() == pytest.approx(results.table.accuracy.iloc[-1])


@pytest.mark.slow
def test_objects_reach_the_workers_of_two_devices():
    model = nn.Sequential(*Net())  # Of classes that a new process can import.
    results = study(*QUICK, "method=sgd", "trainer.devices=2", model=model, data=tinted(300), out="run")
    assert results.table.accuracy.min() > 0.9 and results.bundle().classes == ["red", "green", "blue"]


PREDICTORS = {
    "a module": lambda: Net(),
    "two architectures": lambda: Predictor([Net(), Net(4), Net(seed=1)]),
    "calibrated": lambda: calibrate(Net(), tinted(60), "vector", mean=[0.1, 0.2, 0.3], std=[1, 2, 3]),
    "nested": lambda: Predictor([calibrate(Net(), tinted(60)), Net(4)]),
}


@pytest.mark.parametrize("kind", PREDICTORS)
def test_any_predictor_is_saved(kind):
    predictor, pixels = PREDICTORS[kind](), torch.rand(5, 3, 12, 12)
    bundle = load(save(predictor, "saved", classes="abc", shape=(3, 12, 12)), model=[Net(4, seed=9), Net(seed=9)])
    torch.testing.assert_close(bundle(pixels), predictor.eval()(pixels).log_softmax(1))
    assert not bundle.label(pixels).abstain.any() and bundle.recalibrate(pairs()).reference


def pairs():
    return list(zip(*tinted(60, 1).tensors, strict=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give classes="),
        ({"classes": "ab", "shape": (3, 12, 12)}, "has 3 classes, and classes= has 2"),
        ({"classes": "abc", "shape": (3, 2, 2)}, r"must take pixels \[1, 3, 2, 2\]"),
    ],
)
def test_what_cannot_be_saved(options, message):
    with pytest.raises(UserError, match=message):
        save(Net(), "saved", **options)
    with pytest.raises(UserError, match="holds only the temperature"):
        save(Predictor(Net()).calibrated(nn.LogSoftmax(1)), "saved", classes="abc", shape=(3, 12, 12))
    assert not Path("saved").exists()


def test_evaluate_detects_outliers(results):
    bundle, known = results.bundle("sgd"), tinted(60, 6)
    outliers = 0.8 * torch.rand(40, 3, 12, 12, generator=torch.Generator().manual_seed(0))
    found = evaluate(bundle, known, ood={"grey": outliers, "large": torch.rand(9, 1, 20, 30)}, resamples=0)
    confidence = torch.cat([bundle(known.tensors[0]), bundle(outliers)]).amax(1)
    rows = found.ood.set_index(["shift", "score"])
    expected = roc_auc_score([1] * 60 + [0] * 40, confidence)
    assert rows.auroc["ood_grey", "one_minus_confidence"] == pytest.approx(expected, abs=1e-3)
    assert rows.n_out["ood_large"].tolist() == [9, 9]
    with pytest.raises(UserError, match="only in memory"):
        _ = found.verdict
    found.report("page", formats=[])
    assert found.verdict["predictor"] == "model" and len(pd.read_csv("page/ood.csv")) == 4


@pytest.mark.slow
def test_the_notebook():
    notebook = json.loads((Path(__file__).parents[2] / "examples/dataset_to_onnx.ipynb").read_text())
    names = {"__name__": "notebook"}
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert names["results"].verdict["advice"] == "ship" and "<img" in names["results"]._repr_html_()
    assert names["check"].drift and Path("digits.onnx").exists()
