"""Images that published weights were trained on certify nothing."""

import json
from pathlib import Path

import pytest
import timm
import torch
from helpers import TRAINING, random_images, write_folders

from calib_lightning import load
from calib_lightning.analysis.held_out import PRETRAINED_ON_HOLDOUT

WORDNET_IDS = ["n01440764", "n01443537"]
SETTINGS = [*TRAINING, "data=folder", "data.root=set", "data.holdout=0.3", "model=timm", "model.name=test_resnet"]
SETTINGS += ["data.image_size=32", "method=sgd", "method.calibrators=[]", "trainer.max_epochs=1", "out=run"]


def promises(bundle):
    manifest = load(bundle).manifest
    has_cut = manifest.decision and manifest.decision.confidence
    return bool(has_cut or (manifest.abstention and manifest.abstention.threshold is not None))


@pytest.mark.parametrize("promise", ["abstention.risk=0.9", "decision.sensitivity=0.3"])
@pytest.mark.parametrize(
    ("classes", "weights", "has_seen"),
    [
        (WORDNET_IDS, "model.weights=w.pt", True),
        (WORDNET_IDS, "model.pretrained=false", False),
        (["goldfish", "tench"], "model.weights=w.pt", False),
    ],
)
def test_only_new_images_give_a_promise(calib, capsys, promise, classes, weights, has_seen):
    write_folders(Path("set"), *random_images(120, 2), classes)
    torch.manual_seed(0)
    torch.save(timm.create_model("test_resnet").state_dict(), "w.pt")
    positive = [f"decision.positive={classes[1]}"] if promise.startswith("decision") else []
    calib(*SETTINGS, weights, promise, *positive)
    assert promises("run/bundles/sgd") != has_seen
    assert (PRETRAINED_ON_HOLDOUT in " ".join(capsys.readouterr().out.split())) == has_seen
    if has_seen:
        assert json.loads(Path("run/summary.json").read_text())["advice"] != "ship"
        write_folders(Path("new"), *random_images(80, 2, seed=1), classes)
        calib("task=calibrate", "bundle=run/bundles/sgd", "input=new", "out=certified", promise, *positive)
        assert promises("certified")
