"""Bundles and `task=predict`. tests/methods/test_contract.py takes every predictor through a bundle."""

import json
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, request, stored
from PIL import Image
from safetensors.torch import load_file

from calib_lightning import load
from calib_lightning.data import make_splits, to_unit
from calib_lightning.predictors import members
from calib_lightning.runs import HOLDOUT

CLASSES = ["=1+1", "café $x^$", "<b>"]
STUDY = ["data=folder", "data.image_size=16", "data.shift=1", "data.batch_size=8", "data.holdout=0.3"]
STUDY += ["model.widths=[6]", "trainer.max_epochs=4", "method.members=3", "method.batch_size=2"]
STUDY += ["corruption=none", "attack=none", "report.resamples=0", "abstention.risk=0.3", "abstention.set_coverage=0.7"]


@pytest.fixture(scope="module")
def run(calib, tmp_path_factory):
    """A study of photographs of mixed sizes, whose training images and checkpoints are then deleted."""
    root, generator = tmp_path_factory.mktemp("shipped"), np.random.default_rng(0)
    for part, count in (("train", 40), ("test", 5)):
        for label, name in enumerate(CLASSES):
            (root / part / name).mkdir(parents=True)
            for index in range(count):
                pixels = generator.integers(150, size=(20 + index, 30, 3)) + 100 * np.eye(3)[label] * (index % 4 > 0)
                Image.fromarray(pixels.astype(np.uint8)).save(root / part / name / f"{index} é.JPG")
    calib(*STUDY, f"data.root={root}", f"out={root / 'run'}")
    shutil.rmtree(root / "train")
    shutil.rmtree(root / "run/checkpoints")
    return root / "run"


@pytest.mark.slow
def test_a_new_process_gives_the_studys_probabilities(run):
    code = """if True:
        import sys, pathlib, numpy, calib_lightning
        run = pathlib.Path(sys.argv[1])
        for bundle in run.glob("bundles/[a-z]*"):
            predictor = calib_lightning.load(bundle)
            numpy.save(bundle.name, predictor(predictor.read(*sorted(run.parent.glob("test/*/*")))))
        assert not {"hydra", "pytorch_lightning"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", code, run], check=True)
    for name in pd.read_csv(run / "results.csv").predictor:
        record = stored(run, name)
        np.testing.assert_allclose(np.exp(np.load(f"{name}.npy")[record.ids]), np.exp(record.log_probs), atol=1e-6)


def test_no_tensor_is_stored_twice(run):
    tensors = [tensor for path in run.glob("bundles/*/*.safetensors") for tensor in load_file(path).values()]
    copies = Counter(tensor.numpy().tobytes() for tensor in tensors if tensor.numel() > 10)
    assert len(copies) > 5 and set(copies.values()) == {1}


def test_predict_labels_and_abstains_as_the_study_did(calib, run, tmp_path):
    calib("task=export", f"bundle={run / 'bundles/swagbm+temperature'}", "out=alone")
    calib("task=predict", "bundle=alone", f"input={run.parent / 'test'}", "out=labels")
    table, record = pd.read_csv("labels/predictions.csv"), stored(run, "swagbm+temperature")
    assert list(table) == [
        "path",
        "label",
        "confidence",
        "uncertainty",
        "abstain",
        "unknown",
        "set",
        *(f"prob_{each}" for each in sorted(CLASSES)),
    ]
    np.testing.assert_allclose(table.filter(like="prob_").iloc[record.ids], np.exp(record.log_probs), atol=1e-6)
    table, texts = table.iloc[record.ids], ["<b>", "'=1+1", "café $x^$"]
    assert table.label.tolist() == [texts[label] for label in record.log_probs.argmax(1)] and "'=1+1" in set(
        table.label
    )
    np.testing.assert_allclose(table.confidence, np.exp(record.log_probs.max(1)), atol=1e-6)

    promised = pd.read_csv(run / "abstention.csv").set_index("predictor").loc["swagbm+temperature"]
    assert 0 < table.abstain.mean() == pytest.approx(1 - promised.coverage)
    predictor = load("alone")
    prediction = predictor.predict(predictor.read(*map(Image.open, table.path)))
    assert predictor.abstains(prediction).tolist() == table.abstain.tolist()
    assert predictor.sets(prediction).sum(1).float().mean().item() == pytest.approx(promised.set_size)

    calib("task=predict", "bundle=alone", f"input={table.path.iloc[0]}", "threshold=0", "out=one.csv")
    assert pd.read_csv("one.csv").abstain.tolist() == [True]


def test_a_new_promise_reaches_the_bundles(calib, run, tmp_path):
    shutil.copytree(run, "copy")
    calib("task=report", "runs=copy", "abstention.risk=0.001", "report.resamples=0")
    predictor = load("copy/bundles/sgd")
    assert len(stored(run, "sgd", HOLDOUT).ids) == 36 and predictor.abstention.risk == 0.001
    with pytest.raises(ValueError, match="no threshold"):
        predictor.abstains(predictor.predict(torch.zeros(1, 3, 16, 16)))
    with pytest.raises(ValueError, match=r"in \[0, 1\]"):
        predictor(torch.randn(1, 3, 16, 16))


def test_damaged_images_are_all_named_and_nothing_is_overwritten(calib, refusal, run, tmp_path, capsys):
    shutil.copytree(run.parent / "test/<b>", "new")
    (tmp_path / "new/empty.png").touch()
    (tmp_path / "new/half.jpg").write_bytes((tmp_path / "new/0 é.JPG").read_bytes()[:-60])
    command = ["task=predict", f"bundle={run / 'bundles/sgd'}", "input=new", "out=."]
    assert "and 1 more above. data.skip_damaged=true" in refusal(*command)
    calib(*command, "data.skip_damaged=true")
    printed = capsys.readouterr().err
    assert "empty.png" in printed and "half.jpg" in printed and len(pd.read_csv("predictions.csv")) == 5
    (tmp_path / "predictions.csv").write_text("my,own\n")
    assert "changed since calib wrote it" in refusal(*command, "data.skip_damaged=true")
    assert "is not empty" in refusal("task=export", command[1], "out=new")
    assert "bundles/swagbm" in refusal("task=predict", f"bundle={run}", "input=new")


def edited(change):
    def edit(folder):
        manifest = json.loads((folder / "bundle.json").read_text())
        change(manifest)
        (folder / "bundle.json").write_text(json.dumps(manifest))

    return edit


def rewritten(pattern, change):
    return lambda folder: [path.write_bytes(change(path.read_bytes())) for path in folder.glob(pattern)]


def network(manifest):
    return manifest["predictor"]["members"]["network"]


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (rewritten("*.safetensors", lambda data: data[:-10]), "safetensors is cut short or damaged"),
        (rewritten("*.safetensors", lambda data: data[:-10] + b"0123456789"), "safetensors is cut short or damaged"),
        (rewritten("*.json", lambda data: data[:-10]), "bundle.json is cut short or damaged"),
        (lambda folder: next(folder.glob("*.safetensors")).unlink(), "lacks its weights .*task=export"),
        (edited(lambda manifest: manifest.update(format=99, more=1)), "has format 99.*upgrade"),
        (edited(lambda manifest: manifest.update(files=["../other.safetensors"])), "damaged"),
        (edited(lambda manifest: network(manifest)["model"].update(widths=[6, 6])), "do not fit together"),
    ],
)
def test_a_harmed_bundle_gets_a_clear_error(calib, run, tmp_path, harm, message):
    calib("task=export", f"bundle={run / 'bundles/swag'}", "out=alone")
    harm(tmp_path / "alone")
    with pytest.raises(ValueError, match=message):
        load("alone")


def test_code_is_run_only_if_trusted_and_a_change_to_it_is_noticed(calib, tmp_path, monkeypatch):
    source = "import pathlib\nfrom torch.nn import *\npathlib.Path('imported').touch()\n"
    source += "def make(): return Sequential(Flatten(), Linear(1024, 20), ReLU(), Linear(20, 10))\n"
    (tmp_path / "my_net.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    calib(*TINY[:-2], "report.resamples=0", "model=custom", "model._target_=my_net.make", "method=adam", "out=run")
    del sys.modules["my_net"]
    (tmp_path / "imported").unlink()
    with pytest.raises(ValueError, match=r"my_net.make: if you trust it"):
        load("run/bundles/adam")
    assert not (tmp_path / "imported").exists()
    (tmp_path / "my_net.py").write_text(source.replace("ReLU", "Sigmoid"))
    with pytest.warns(UserWarning, match="has changed"):
        load("run/bundles/adam", trust_code=True)


def test_ensembles_of_runs_and_of_members_on_disk_stand_alone(calib, tmp_path, monkeypatch):
    monkeypatch.setattr(members, "MEMBERS_MEMORY_SHARE", -1)
    quick = [*TINY, "report.resamples=0", "method.calibrators=[]", "method.members=2"]
    calib(*quick, "method=ensemble", "out=sweep/a")
    calib(*quick, "method=swag", "model.widths=[5]", "bundles=false", "out=sweep/b")
    assert not (tmp_path / "sweep/b/bundles").exists()
    calib("task=ensemble", "runs=sweep", "members=2", *TINY[1:2], *TINY[4:6], "report.resamples=0", "out=both")
    shutil.rmtree("sweep")
    pixels = to_unit(next(make_splits(request(*TINY).data, torch.device("cpu")).test.batches(60)))
    np.testing.assert_allclose(
        load("both/bundles/ensemble")(pixels), stored(tmp_path / "both", "ensemble").log_probs, atol=1e-5
    )


def test_weights_that_no_bundle_needs_are_removed(calib, tmp_path):
    study = [*TINY, "method=laplace", "method.members=2", "method.calibrators=[]", "report.resamples=0", "out=run"]
    files = []
    for precision in (10, 100):
        calib(*study, f"method.prior_precision={precision}")
        files.append(set(tmp_path.glob("run/bundles/_shared/*")))
    named = "".join(path.read_text() for path in tmp_path.glob("run/bundles/*/*.json"))
    assert files[0] - files[1] and all(path.name in named for path in files[1])
    assert load("run/bundles/laplace").reference is not None
    assert len(load("run/bundles/laplace").members) == 2
