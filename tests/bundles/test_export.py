"""A bundle as one file."""

import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import SWAGBM, TINY, TRAINING, random_images, to_pil, write_table
from PIL import Image
from torch import nn

from calib_lightning import load
from calib_lightning.bundles import exporting, onnx_files

pytestmark = pytest.mark.slow

QUICK = ["trainer.max_epochs=2", "report.resamples=0"]
TIMM = [*TRAINING, "model=timm", "model.name=test_vit", "model.pretrained=false", "+model.depth=1", "optimizer=adam"]
ALL = ["export.outputs=all", "unknown_rate=0.3"]
TWO = ["method.members=2", "method.start=0"]
KINDS = {
    "sgd+vector": [*TINY, "method=sgd", "method.calibrators=[vector]", "abstention.score=entropy"],
    "swagbm+temperature": [*SWAGBM, *TWO, "abstention.score=mutual_information"],
    "ensemble": [*TINY, "method=ensemble", "method.members=2", "abstention.score=spread"],
    "laplace": [*TINY, "method=laplace", "method.members=2", "method.prior_precision=10", "abstention.score=energy"],
    "mc_dropout+flip": [*TINY, "method=mc_dropout", "method.members=2", "tta=flip", "abstention.score=novelty"],
    "binary_evidential": [*TINY, "method=binary_evidential", "abstention.score=vacuity"],
    "swag": [*TIMM, "method=swag", *TWO, "model.finetune=head", "model.image_size=48"],  # It enlarges its input.
    "swag_diag": [
        *TIMM,
        "method=swag_diag",
        *TWO,
        "model.finetune=lora",
        "model.image_size=16",
        "abstention.score=max_logit_pnorm",
    ],
}


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_bundle(calib, name):
    calib(*KINDS[name], *QUICK, "out=run")
    bundle, pixels = load(f"run/bundles/{name}"), torch.from_numpy(random_images(7, 1, (1, 32, 32))[0]) / 255
    pixels *= torch.linspace(0.1, 1, 7).view(-1, 1, 1, 1)
    expected = bundle.predict(pixels)
    scores = expected.uncertainties[bundle.score]
    threshold = scores.sort().values[3:5].mean().item()
    for out in ("model.onnx", "model.pt2"):
        calib("task=export", f"bundle=run/bundles/{name}", f"threshold={threshold}", *ALL, f"out={out}")

    session, extra = onnxruntime.InferenceSession("model.onnx"), {"classes": ""}
    program = torch.export.load("model.pt2", extra_files=extra).module()
    names = [output.name for output in session.get_outputs()]
    assert names == ["probabilities", "uncertainty", "abstain", "answer", "unknown", "set"]
    labels = bundle.label(pixels, unknown_rate=0.3)
    assert (
        json.loads(extra["classes"])
        == json.loads(session.get_modelmeta().custom_metadata_map["classes"])
        == bundle.classes
    )
    for count in (1, 7):
        for found in (session.run(None, {"pixels": pixels[:count].numpy()}), program(pixels[:count])):
            assert np.asarray(found[0]) == pytest.approx(expected.log_probs.exp()[:count].numpy(), abs=1e-4)
            assert np.asarray(found[1]) == pytest.approx(scores[:count].numpy(), abs=1e-4, rel=1e-4)
            assert found[2].tolist() == (scores[:count] > threshold).tolist()
            assert [bundle.classes[answer] for answer in found[3]] == labels.label[:count].tolist()
            assert found[4].tolist() == labels.unknown[:count].tolist()
            in_sets = ["|".join(np.array(bundle.classes)[np.asarray(row)]) for row in found[5]]
            assert in_sets == labels.set[:count].astype("string").fillna("|".join(bundle.classes)).tolist()
    assert Path(torch.__file__).parent.as_posix().encode() not in Path("model.onnx").read_bytes()


@pytest.mark.parametrize("resize", ["crop", "squash"])
def test_the_manuals_snippet_gives_the_labels_of_predict(calib, capsys, monkeypatch, resize):
    write_table(Path("data"), 240, noise=90)
    own = ["data=csv", "data.root=data/labels.csv", "data.image_size=12", f"data.resize={resize}", "data.shift=0"]
    calib(*TINY, *QUICK, *own, "method=sgd", "data.holdout=0.4", "abstention.risk=0.2", "out=run")
    Path("new").mkdir()
    for row, shape in enumerate([(12, 12), (17, 40), (33, 14), (9, 9), (25, 26)] * 6):
        to_pil(random_images(1, 1, (3, 2, 3), row)[0][0]).resize(shape).save(f"new/{row:02}.png")
    to_pil(random_images(1, 1, (3, 20, 30))[0][0]).resize((203, 131), Image.Resampling.NEAREST).save("new/large.jpg")
    calib("task=export", "bundle=run/bundles/sgd", "threshold=0.4", "out=model.onnx")
    calib("task=predict", "bundle=run/bundles/sgd", "threshold=0.4", "input=new", "out=labels.csv")
    expected = pd.read_csv("labels.csv")

    (snippet,) = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/shipping.md").read_text(), re.DOTALL
    )
    Path("snippet.py").write_text(snippet)
    monkeypatch.setattr(sys, "argv", ["snippet.py", *expected.path])
    capsys.readouterr()
    last = runpy.run_path("snippet.py")["probabilities"]
    assert capsys.readouterr().out.splitlines() == [f"{r.path}\t{r.label}\t{r.abstain}" for r in expected.itertuples()]
    assert last.max() == pytest.approx(expected.confidence.iloc[-1], abs=1e-5)
    assert len(snippet.splitlines()) <= 16 and expected.label.nunique() == 3 and expected.abstain.nunique() == 2


class Branching(nn.Linear):
    def __init__(self, num_classes):
        super().__init__(32, num_classes)

    def forward(self, pixels):
        return super().forward(pixels[:, 0, 16]) * (1 if pixels.isfinite().all() else 0)


def test_what_cannot_be_held_is_refused_and_leaves_no_file(calib, refusal, monkeypatch):
    calib(*TRAINING, *QUICK, "method=sgd", "model=custom", "model._target_=test_export.Branching", "out=own")
    assert "cannot be traced" in refusal("task=export", "bundle=own/bundles/sgd", "trust_code=true", "out=files/a.pt2")
    calib(*TINY, *QUICK, "method=sgd", "out=run")
    command = ["task=export", "bundle=run/bundles/sgd"]
    assert "a bundle keeps its own" in refusal(*command, "threshold=0.1", "out=files/folder")
    with monkeypatch.context() as patch:
        patch.setattr(onnx_files, "ONNX_BYTES", 100)
        assert "holds 2 GB" in refusal(*command, "out=files/a.onnx")
    monkeypatch.setattr(exporting, "_save_pt2", lambda scorer, rules, _: lambda pixels: rules(*scorer(pixels * 0.9)))
    assert "differ from the bundle's" in refusal(*command, "out=files/a.pt2")
    for words, remedy in {
        "export.quantize=int8 out=files/a.onnx": "give input=",
        "export.quantize=int8 input=. out=files/a.pt2": "ends in .onnx",
        "export.quantize=int4 input=. out=files/a.onnx": "int8",
        "input=. out=files/a.onnx": "only under export.quantize",
        "export.outputs=all out=files/folder": "a bundle has them all",
        "unknown_rate=0.1 out=files/a.onnx": "add export.outputs=all",
    }.items():
        assert remedy in refusal(*command, *words.split())
    assert not [*Path("files").iterdir()]
    Path("mine.onnx").write_text("mine")
    assert "exists" in refusal(*command, "out=mine.onnx")
