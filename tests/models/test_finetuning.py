"""`model=transformers`, and `model.finetune=head` and `lora`, on tiny models with random weights."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from helpers import (
    CLASSES,
    TRAINING,
    checkpoint,
    in_a_new_process,
    job_in,
    random_images,
    request,
    results,
    stored,
    to_pil,
    write_folders,
    write_table,
)
from PIL import Image
from torch import nn

from calib_lightning import Predictor, evaluate, load
from calib_lightning.bundles import save_bundles
from calib_lightning.data import to_unit
from calib_lightning.evaluation import ExplainSettings, compute_saliency
from calib_lightning.models import FrozenBackbone
from calib_lightning.testing import check_predictor

TOKENS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
LABELS = {"id2label": {0: "sea lion, Otaria", 1: "yak", 2: "Cat", 3: "dog"}}
CROPPED = {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}}
MODELS = {
    "dinov2": ("Dinov2Model", TOKENS, "Bit", CROPPED),
    "vit": ("ViTForImageClassification", TOKENS | LABELS | {"intermediate_size": 16}, "ViT", {"size": 16}),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"} | LABELS,
        "ConvNext",
        {"size": {"shortest_edge": 32}},
    ),
    "bgr": ("ViTForImageClassification", TOKENS | LABELS | {"intermediate_size": 16}, "MobileViT", CROPPED),
    "headless": ("CLIPVisionModel", TOKENS | {"intermediate_size": 16}, "CLIP", CROPPED),
}
METHODS = {
    "swagbm": ["method=swagbm", "method.members=3", "method.batch_size=2"],
    "ensemble": ["method=ensemble", "method.members=2"],
    "laplace": ["method=laplace", "method.members=2", "method.layers=all", "method.prior_precision=100"],
    "mc_dropout": ["method=mc_dropout", "method.members=2"],
    "evidential": ["method=evidential"],
    "binary_evidential": ["method=binary_evidential", "method.separate=true"],
    "custom": ["method=custom", "method._target_=examples.sam.SAM"],
    "own members": ["method=custom", "method._target_=examples.batch_ensemble.BatchEnsemble", "+method.size=2"],
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    write_table(folder, 90)
    for name, (kind, config, processor, sizes) in MODELS.items():
        torch.manual_seed(0)
        kind = getattr(transformers, kind)
        kind(kind.config_class(**config, initializer_range=0.3)).save_pretrained(folder / name)
        getattr(transformers, f"{processor}ImageProcessor")(**sizes).save_pretrained(folder / name)
    return folder


@pytest.fixture
def study(home):
    own = ["data=csv", f"data.root={home}/labels.csv", "optimizer=adam", "report.resamples=0"]
    return lambda name, mode: [
        *TRAINING,
        *own,
        "model=transformers",
        f"model.name={home}/{name}",
        f"model.finetune={mode}",
    ]


@pytest.fixture
def passes(monkeypatch):
    """The images that go through a frozen backbone. Those of a file are 8-bit, and those that test a model are not."""
    seen, forward = [], FrozenBackbone.forward
    monkeypatch.setattr(
        FrozenBackbone, "forward", lambda self, pixels: seen.extend(pixels.detach()) or forward(self, pixels)
    )
    return seen


def photographs(images):
    return sum(torch.allclose(255 * each, (255 * each).round(), atol=1e-3) for each in images)


@pytest.mark.parametrize("name", ["vit", "resnet", "bgr"])
def test_a_classifier_keeps_its_own_preprocessing_and_labels(calib, home, name):
    small, labels = random_images(6, 3, (3, 5, 7))
    images = [to_pil(each).resize((105, 75), Image.Resampling.BICUBIC) for each in small]
    write_folders(Path("photos"), [np.moveaxis(each, -1, 0) for each in map(np.asarray, images)], labels, CLASSES)
    given = "model=transformers", f"model.name={home}/{name}", "data=folder", "data.root=photos"
    calib("task=evaluate", *given, "corruption=none", "attack=none", "out=run")

    model = transformers.AutoModelForImageClassification.from_pretrained(home / name)
    inputs = transformers.AutoImageProcessor.from_pretrained(home / name)(images, return_tensors="pt")
    expected, record = model(**inputs).logits.log_softmax(1).detach(), stored(Path("run"), "pretrained")
    rows = np.array([0, 3, 1, 4, 2, 5])[record.ids]
    assert record.labels.tolist() == np.array([2, 3, 0])[labels[rows]].tolist()
    assert record.log_probs == pytest.approx(expected[rows].numpy(), abs=0.01)
    assert (expected[rows] - expected[np.roll(rows, 1)]).abs().max() > 0.1


@pytest.mark.parametrize("setting", ["speed.compile=true", "speed.fused_attention=false"])
def test_speed_settings_train_the_same_weights(calib, study, monkeypatch, setting):
    monkeypatch.setattr(torch, "compile", lambda forward: forward)
    training = *study("dinov2", "lora"), "task=train", "method=sgd", "trainer.max_epochs=1"
    calib(*training, "out=plain")
    calib(*training, setting, "out=fast")
    torch.testing.assert_close(*(checkpoint(Path(run), "baseline")["state_dict"] for run in ("plain", "fast")))


def test_what_cannot_be_done_is_refused(refusal, home, study):
    write_folders(Path("photos"), *random_images(4, 2), ["cat", "dgo"])
    audit = "task=evaluate", "model=transformers", "data=folder", "data.root=photos"
    assert "did you mean dog" in refusal(*audit, f"model.name={home}/vit")
    assert "needs weights for every layer" in refusal(*audit, f"model.name={home}/dinov2")
    assert "could not read its config.json" in refusal(*audit, "model.name=nobody/nothing")
    assert "did you mean drop_path_rate" in refusal(*study("dinov2", "all"), "+model.drop_path=0.1")
    for option in ("augmix=true", "prime=1", "mixup_alpha=0.2", "pgd_budget=0.01"):
        assert "changes the pixels" in refusal(*study("dinov2", "head"), f"training.{option}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mode", "method"),
    [
        *(("dinov2", mode, method) for mode in ("head", "lora") for method in METHODS),
        *((name, mode, "swagbm") for name in ("resnet", "headless") for mode in ("head", "lora", "all")),
        *(("vit", "all", method) for method in ("laplace", "mc_dropout", "binary_evidential")),
    ],
)
def test_every_method_works_and_ships(study, passes, name, mode, method):
    chosen, job = job_in(Path("run"), *study(name, mode), *METHODS[method], "method.calibrators=[]")
    chosen.check(job)
    chosen.train(job)
    entry, pixels = chosen.entries(job, chosen.own(job))[0], to_unit(next(job.splits.test.batches(4)))
    save_bundles(job.run.bundles, [(entry.info, entry.predictor)], job.splits.test.preprocessing, CLASSES)
    loaded = load(job.run.bundles / entry.info.name, trust_code=method == "own members")
    check_predictor(loaded, pixels)
    assert torch.allclose(loaded(pixels), entry.predictor(pixels), atol=1e-5) and loaded(pixels).std(0).min() > 0
    if mode == "head":
        passes.clear()
        loaded(pixels.clone().requires_grad_()).sum().backward()
        assert len(passes) == 4 and entry.info.passes == 1
    if method in ("swagbm", "binary_evidential") and name != "resnet":
        settings = ExplainSettings(predictor=None, images=2, layer=None, budget=0.01, steps=1)
        assert compute_saliency(entry.predictor, pixels, torch.arange(4) % 3, settings)["mean"].max() > 0


@pytest.mark.slow
def test_each_image_goes_through_the_backbone_once(calib, home, study, passes):
    write_table(Path("two"), 12, seed=1)
    own = [*study("dinov2", "head"), "+test_sets.two=two/labels.csv", "optimizer.lr=0.03"]
    calib(*own, *METHODS["swagbm"], "out=runs/first")
    assert photographs(passes) == 102 and results(Path("runs/first")).accuracy.min() > 0.6
    assert set(checkpoint(Path("runs/first"), "baseline")["state_dict"]) == {
        f"network.{name}" for name in ("mean", "std", "backbone.head.weight", "backbone.head.bias")
    }
    passes.clear()
    calib(*own, *METHODS["laplace"], "seed=1", "data.split_seed=0", "out=runs/second")
    calib("task=ensemble", "runs=runs", "members=2", "corruption=none", "attack=none", "out=both")
    assert photographs(passes) == 0
    calib("task=evaluate", "run=runs/first", "corruption=fog", "corruption.severities=1")
    assert photographs(passes) == 18  # For ten predictors.

    shutil.rmtree("cache")
    bundles = [load(f"runs/{each}") for each in ("first/bundles/swagbm", "second/bundles/laplace")]
    record, paths = stored(Path("both"), "ensemble"), sorted(home.glob("images/*"))
    pixels = bundles[0].read(*(paths[row] for row in record.ids))
    passes.clear()
    table = evaluate({"both": Predictor(bundles)}, list(zip(pixels, record.labels, strict=True)), resamples=0).table
    assert table.nll[0] == pytest.approx(results(Path("both")).set_index("predictor").nll["ensemble"], abs=1e-4)
    assert not Path("cache").exists()


@pytest.mark.slow
def test_two_ranks_share_the_features_and_train_the_same_head(calib, study):
    own = [*study("dinov2", "head"), *METHODS["swagbm"], "data.group_column=patient", "data.slice_columns=camera"]
    assert in_a_new_process(*own, "trainer.devices=2", "out=two") == 0
    calib(*own, "out=one")
    assert results(Path("two")).nll.tolist() == pytest.approx(results(Path("one")).nll.tolist(), abs=1e-3)
    assert pd.read_csv("two/timings.csv").images.sum() < 100 and Path("two/slices.csv").exists()


@pytest.mark.slow
def test_features_are_not_reused_for_other_images_weights_or_code(calib, refusal, home, study, passes, monkeypatch):
    shutil.copytree(home, "own")
    own = [*study("dinov2", "head"), "method=sgd", "data.root=own/labels.csv", "model.name=own/dinov2"]
    calib(*own, "out=first")
    Image.new("RGB", (16, 16), "red").save("own/images/0000.png")
    passes.clear()
    calib(*own, "out=second")
    assert photographs(passes) == 1
    with monkeypatch.context() as patch:
        patch.setattr(nn.LayerNorm, "forward", lambda _, tokens: tokens)
        calib(*own, "out=third")
        assert photographs(passes) == 91 and "has changed" in refusal("task=evaluate", "run=second")
    transformers.Dinov2Model(transformers.Dinov2Config(**TOKENS)).save_pretrained("own/dinov2")
    assert "the weights that the model starts from differ" in refusal(*own, "out=second")
    assert "frozen backbone has changed" in refusal("task=evaluate", "run=second")


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        "model=timm model.name=test_vit model.pretrained=false model.image_size=32",
        "model=timm model.name=test_resnet model.pretrained=false model.image_size=32 +model.zero_init_last=false",
        "model=timm model.name=eva02_tiny_patch14_224 model.pretrained=false model.image_size=28 +model.depth=1",
        "model=custom model._target_=test_finetuning.Attending",
    ],
)
def test_lora_moves_nothing_but_its_updates_and_the_head(calib, model):
    own = [*TRAINING, *model.split(), "model.finetune=lora", "model.lora_rank=2", "optimizer=adam", *METHODS["swagbm"]]
    calib(*own, "report.resamples=0", "out=run")
    job, plain = (job_in(Path("run"), *own, *other)[1] for other in ([], ["model.finetune=all"]))
    assert torch.allclose(job.network(job.example_inputs()), plain.network(job.example_inputs()), atol=1e-6)
    before, after = job.network.state_dict(), checkpoint(Path("run"), "collection")["state_dict"]
    moved = {
        name.removeprefix("backbone.") for name in before if not torch.equal(before[name], after[f"network.{name}"])
    }
    head = {f"{job.network.head()}.{each}" for each in ("weight", "bias")}
    assert head < moved and all("lora_" in name for name in moved - head)
    bundle = load("run/bundles/swagbm", trust_code=True)
    assert set(bundle.members.draws.posterior.layout) == moved
    assert torch.allclose(
        bundle(job.example_inputs()), bundle(job.example_inputs().requires_grad_()), atol=1e-5
    )  # No shortcut skips them.


class Attending(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.block, self.head = nn.TransformerEncoderLayer(32, 2, 8, batch_first=True), nn.Linear(32, num_classes)

    def forward(self, pixels):
        return self.head(self.block(pixels[:, 0]).mean(1))


def with_a_setting_of_that_name(num_classes, finetune):
    return nn.Sequential(nn.Flatten(), nn.Linear(32 * 32, num_classes, bias=finetune == "head"))


def test_a_constructor_keeps_its_own_argument_named_finetune():
    own = [*TRAINING, "model=custom", "model._target_=test_finetuning.with_a_setting_of_that_name"]
    for value in ("head", "true"):
        network = job_in(Path("run"), *own, f"+model.finetune={value}")[1].network
        assert network.frozen_backbone is None and (network.backbone[1].bias is not None) == (value == "head")
    assert not any("finetune" in key or "lora" in key for key in request(*own).training_settings())
