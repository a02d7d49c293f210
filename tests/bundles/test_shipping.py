"""What is shipped is what was tested: decisions in a file, int8 files, and model cards."""

import hashlib
import json
import re
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import TINY, TRAINING, write_table
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from scipy.stats import binom
from torch import nn

from calib_lightning import load, save
from calib_lightning.bundles import onnx_files

pytestmark = pytest.mark.slow

DATA = ["data=csv", "data.root=secret_data/labels.csv", "data.limit_train=null", "data.limit_test=null"]
DATA += ["data.group_column=false", "data.shift=0", "data.batch_size=32", "report.resamples=0", "method=sgd"]
PROBE = ["model=timm", "model.name=test_vit", "model.pretrained=false", "+model.depth=1", "model.image_size=16"]
CUT = ["decision.positive=bad", "decision.sensitivity=0.8"]
CLASSES = ["bad", "fair", "good"]
NEW = "input=secret_new/labels.csv"


@pytest.fixture(scope="module")
def prepared(calib, tmp_path_factory):
    """Two tables of images, a CNN with a holdout, and a cross-validated probe with a cut."""
    root = tmp_path_factory.mktemp("shipping")
    with chdir(root), pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(root / "cache"))
        rows = write_table(Path("secret_data"), 450, classes=CLASSES, noise=90)
        rows.assign(camera="secret_" + rows.camera).to_csv("secret_data/labels.csv", index=False)
        write_table(Path("secret_new"), 240, seed=1, classes=CLASSES, noise=90)
        sites = ["+test_sets.secret_site=secret_new/labels.csv", "data.slice_columns=[camera]", "name=secret_name"]
        calib(*TINY, *DATA, *sites, "data.holdout=0.3", "abstention.risk=0.25", "out=cnn")
        calib(*TRAINING, *DATA, *PROBE, *CUT, "model.finetune=head", "data.folds=3", "out=probe")
    return root


@pytest.fixture
def runs(prepared):
    shutil.copytree(prepared, ".", dirs_exist_ok=True)


CNN = "cnn/bundles/secret_name"
FOLDS = "probe/bundles/sgd+temperature"


def new_pixels(bundle):
    rows = pd.read_csv("secret_new/labels.csv")
    return load(bundle).read(*("secret_new/" + rows.path)), rows.label.map(CLASSES.index).to_numpy()


def open_file(name):
    """Return a function from pixels to the file's outputs by name, and its metadata."""
    if name.endswith(".onnx"):
        session = onnxruntime.InferenceSession(name)
        stored = session.get_modelmeta().custom_metadata_map
        run = lambda pixels: session.run(None, {"pixels": pixels.numpy()})  # noqa: E731
    else:
        stored = {"format": ""}
        run = torch.export.load(name, extra_files=stored).module()
    metadata = {key: json.loads(value) for key, value in stored.items()}
    return lambda pixels: dict(zip(metadata["outputs"], map(np.asarray, run(pixels)), strict=True)), metadata


def results_in(card):
    return {result.metric_type: result.metric_value for result in ModelCard.load(card).data.eval_results or []}


@pytest.mark.parametrize(
    ("bundle", "decision", "basis", "out"),
    [
        (CNN, [], None, "model.pt2"),
        (CNN, [*CUT, "decision.prevalence=0.1"], "guaranteed", "model.onnx"),
        (CNN, ["decision.costs={bad:20}"], "costs", "model.onnx"),
        (CNN, ["decision.prevalence={good:0.9}", "abstention.set_coverage=0.7"], "costs", "model.pt2"),
        (FOLDS, [], "cross_validated", "model.onnx"),
        (FOLDS, [], "cross_validated", "model.pt2"),
    ],
)
def test_a_file_gives_the_answers_of_predict(calib, runs, bundle, decision, basis, out):
    if decision:
        calib("task=report", "runs=cnn", "report.resamples=0", *decision)
    calib("task=export", f"bundle={bundle}", "export.outputs=all", "unknown_rate=0.2", f"out={out}")
    calib("task=predict", f"bundle={bundle}", NEW, "unknown_rate=0.2", "out=labels.csv")
    expected = pd.read_csv("labels.csv").fillna({"set": ""})
    run, metadata = open_file(out)
    outputs = run(new_pixels(bundle)[0])

    classes = np.array(metadata["classes"])
    assert outputs["probabilities"] == pytest.approx(expected.filter(like="prob_").to_numpy(), abs=1e-4)
    assert classes[outputs["answer"]].tolist() == expected.label.tolist()
    assert outputs["abstain"].tolist() == expected.abstain.tolist()
    assert outputs["unknown"].tolist() == expected.unknown.tolist() and 0 < outputs["unknown"].mean() < 0.5
    assert ["|".join(classes[row]) for row in outputs["set"]] == expected.set.tolist()
    assert (metadata["decision"] or {}).get("basis") == basis
    if basis in ("guaranteed", "cross_validated"):
        assert (outputs["answer"] != outputs["probabilities"].argmax(1)).any() and not outputs["abstain"].any()
        assert metadata["promises"]["answer"] == {
            "rate": "sensitivity",
            "level": 0.8,
            "confidence": 0.95,
            "basis": basis,
        }
    if bundle == FOLDS:
        assert "guaranteed" not in Path("model.md").read_text() + json.dumps(metadata)
        places = load(bundle).frozen_backbone.network.backbone.pos_embed
        assert Path(out).read_bytes().count(places.numpy().tobytes()) == 1  # The folds share their backbone.


def test_an_int8_file_promises_only_what_its_own_outputs_certify(calib, runs, monkeypatch):
    def damaging(model):
        """Quantise so badly that the bundle's own cut is of no use."""
        quantise(model)
        for tensor in model.graph.initializer:
            if tensor.name.endswith(".scale"):
                tensor.CopyFrom(onnx.numpy_helper.from_array(0.9 * onnx.numpy_helper.to_array(tensor), tensor.name))

    quantise = onnx_files.quantise_weights
    monkeypatch.setattr(onnx_files, "_FEWEST_QUANTISED_WEIGHTS", 100)
    monkeypatch.setattr(onnx_files, "quantise_weights", damaging)
    calib("task=report", "runs=cnn", "report.resamples=0", *CUT, "decision.prevalence=0.1")
    both = pd.concat(pd.read_csv(f"{name}/labels.csv").assign(root=name) for name in ("secret_new", "secret_data"))
    both = both.assign(path=both.root + "/" + both.path)[["path", "label"]].head(300)
    both.to_csv("both.csv", index=False)
    calib("task=export", f"bundle={CNN}", "export.quantize=int8", "input=both.csv", "out=small.onnx")
    run, metadata = open_file("small.onnx")
    bundle = load(CNN)
    pixels = bundle.read(*both.path)
    outputs = run(pixels)
    card = Path("small.md").read_text()

    assert [*outputs] == ["probabilities", "uncertainty", "abstain", "answer"] and metadata["quantized"] == "int8"
    assert metadata["promises"]["answer"]["basis"] == metadata["decision"]["basis"] == "guaranteed"
    assert 240 <= int(re.search(r"On (\d+) images", card)[1]) < 290  # The bundle's training images are left out.
    # The cut lies just under one of the file's own scores for a positive image, and under none of the bundle's.
    cut = metadata["decision"]["cut"]
    is_bad = (both.label == "bad").to_numpy()
    for probabilities, is_certified in ((outputs["probabilities"], True), (bundle(pixels).exp().numpy(), False)):
        bad = probabilities[is_bad, 0].astype(float)
        margins = np.log(bad / (1 - bad)) - np.log(cut / (1 - cut))
        assert (np.abs(margins - 1e-4).min() < 1e-5) == is_certified
    positives = int(re.findall(r"\| bad \| (\d+) \|", card)[-1])
    missed = max(k for k in range(positives) if binom.cdf(k, positives, 0.2) <= 0.05)
    assert results_in("small.md")["sensitivity"] == pytest.approx(1 - missed / positives, abs=1e-4)
    assert "Ready to ship" not in card and "Where it does worst" not in card
    alone = np.concatenate([run(image[None])["probabilities"] for image in pixels[:20]])
    assert alone == pytest.approx(outputs["probabilities"][:20], abs=1e-5)


@pytest.mark.parametrize("labelled", [False, True])
def test_an_int8_file_without_enough_labels_keeps_the_cut_and_no_promise(calib, runs, labelled):
    calib("task=report", "runs=cnn", "report.resamples=0", *CUT)
    few = pd.read_csv("secret_new/labels.csv").head(18)
    few[["path", "label"] if labelled else ["path"]].to_csv("secret_new/few.csv", index=False)
    words = ["export.quantize=int8", "export.outputs=all", "input=secret_new/few.csv"]
    calib("task=export", f"bundle={CNN}", *words, "out=small.onnx")
    run, metadata = open_file("small.onnx")
    bundle = load(CNN)
    card = Path("small.md").read_text()

    assert metadata["promises"] == {} and metadata["guarantee"] is None and metadata["decision"]["basis"] == "none"
    assert metadata["decision"]["cut"] == bundle.decision.cut(3)
    assert "It carries no promise" in card and "it does not promise that" in card and "Ready to ship" not in card
    assert bool(results_in("small.md")) == labelled != ("These are the float32 model's" in card)
    pixels = new_pixels(CNN)[0][:18]
    changed = (run(pixels)["answer"] != bundle.answers(bundle.predict(pixels)).numpy()).sum()
    assert f"changes {changed} of the bundle's answers" in card


class Layers(nn.Module):
    """A convolution, a linear layer that runs twice, and another."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 128, 8)
        self.twice = nn.Linear(128, 128)
        self.last = nn.Linear(128, 40)
        self.convolution.weight.data[::2] *= 30  # One scale for all the channels would lose the others.

    def forward(self, pixels):
        tokens = self.convolution(pixels).flatten(2).transpose(1, 2).tanh()
        return self.last(self.twice(self.twice(tokens)).mean(1))


def test_int8_weights_take_a_third_of_the_space_and_are_right_to_half_a_step():
    torch.manual_seed(0)
    pixels = torch.rand(2, 3, 9, 9)
    program = torch.export.export(Layers().eval(), (pixels,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    model = onnx_files.convert(program, ["pixels"], ["logits"])
    exact = model.SerializeToString()
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    onnx_files.quantise_weights(model)
    onnx.checker.check_model(model)
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}

    scales = {name.removesuffix(".scale"): scale for name, scale in stored.items() if name.endswith(".scale")}
    assert sorted(scale.size for scale in scales.values()) == [40, 128, 128] and model.ByteSize() < len(exact) / 3
    for name, scale in scales.items():
        assert (np.abs(stored[f"{name}.int8"] * scale - weights[name]) <= 0.501 * scale).all()
    logits = onnx_files.open_session(model.SerializeToString())(pixels)[0]
    assert logits.numpy() == pytest.approx(onnx_files.open_session(exact)(pixels)[0].numpy(), abs=0.02)


def test_a_card_has_the_runs_figures_and_no_private_name(calib, runs):
    calib("task=report", "runs=cnn", *CUT)
    calib("task=export", f"bundle={CNN}", "out=secret_folder")
    card = Path("secret_folder/README.md").read_text()
    row = pd.read_csv("cnn/results.csv").query("predictor == 'secret_name'").iloc[0]

    results = results_in("secret_folder/README.md")
    for name in ("accuracy", "nll", "ece", "auroc", "sensitivity", "specificity"):
        assert results[name] == pytest.approx(row[name], abs=1e-4)
    assert f"{row.auroc_low:.3f} to {row.auroc_high:.3f}" in card
    assert "of the positive images: **guaranteed**" in card
    assert "the worst of 2 slices" in card and "one further test set" in card
    assert not re.search("secret|camera,? (old|new)|labels.csv|png|p0-", card) and str(Path.cwd()) not in card
    assert "secret" not in json.dumps(json.loads(Path("secret_folder/bundle.json").read_text())["evidence"])

    shutil.rmtree("cnn")
    load("secret_folder").export("again")
    assert Path("again/README.md").read_text() == card


def test_a_card_follows_its_bundle(calib, runs):
    def card_of(bundle, out):
        calib("task=export", f"bundle={bundle}", f"out={out}")
        return Path(out, "README.md").read_text()

    assert "Ready to ship" in (first := card_of(CNN, "first")) and "At most 25% of the answers" in first
    earlier = load(CNN)
    calib("task=report", "runs=cnn", "report.resamples=0", "decision.positive=bad", "decision.sensitivity=0.999")
    second = card_of(CNN, "second")
    assert "Not ready to ship yet" in second and "it does not promise that" in second and "At most" not in second
    stale = (earlier.export("earlier") / "README.md").read_text()
    assert "No run has judged" in stale and "At most 25% of the answers" in stale

    calib("task=calibrate", "bundle=second", NEW, "data.group_column=false", "decision.sensitivity=0.7", "out=again")
    third = Path("again/README.md").read_text()
    assert "at least 70% of the positive" in third and "from 180 images that were held out" in third
    assert "Before it was changed, its run said: Not ready" in third and "Where it does worst" not in third
    assert card_of("again", "copy") == third

    shutil.rmtree("cnn/records")
    assert "no record of a test" in card_of(CNN, "alone") and not results_in("alone/README.md")


def test_a_files_card_is_of_that_file_and_an_edited_one_stays(runs):
    bundle = load(CNN)
    bundle.export("model.pt2", threshold=0.01)
    card = Path("model.md").read_text()
    assert hashlib.sha256(Path("model.pt2").read_bytes()).hexdigest() in card
    assert "It carries no promise" in card and "Ready to ship" not in card and "risk" not in results_in("model.md")

    Path("model.pt2").unlink()
    bundle.export("model.pt2")
    assert "risk" in results_in("model.md") and open_file("model.pt2")[1]["guarantee"]["risk"] == 0.25
    snippet = {"pixels": new_pixels(CNN)[0]}
    exec(re.search(r"```python\n(.*?)```", Path("model.md").read_text(), re.DOTALL)[1], snippet)
    assert snippet["abstain"].shape == (240,)

    Path("model.pt2").unlink()
    Path("model.md").write_text(edited := card + "My notes.")
    bundle.export("model.pt2")
    assert Path("model.md").read_text() == edited


def test_class_names_stay_text():
    names = ["<img src=x>", "a|b\n---\n# c", "[d](http://e.example) *f* _g_ `h` \\", "i_j &amp; $k$"]
    folder = save(nn.Sequential(nn.Flatten(), nn.Linear(4, 4)), "saved", classes=names, shape=(1, 2, 2))
    bundle = load(folder, model=nn.Sequential(nn.Flatten(), nn.Linear(4, 4)))
    card = ModelCard.load(bundle.export("shipped") / "README.md")

    assert card.data.pipeline_tag == "image-classification" and card.data.eval_results is None
    assert "It carries no promise" in card.text and "model=instance" in card.text
    title = MarkdownIt().parse(card.text)[1]
    assert [(part.type, part.content) for part in title.children] == [
        ("text", f"Image classifier for {', '.join(map(repr, names))}")
    ]
