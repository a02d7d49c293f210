"""A model as it is: `task=evaluate` with no run, weights files, and `audit`."""

import argparse
import os
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import checkpoint, metadata, random_images, request, results, stored, write_folders
from omegaconf import OmegaConf
from PIL import Image
from safetensors.torch import save_file
from timm.data import ImageNetInfo
from torch import nn
from torch.utils.data import TensorDataset

from calib_lightning import audit
from calib_lightning.data.catalogue import read_run_data
from calib_lightning.models.weights import load_weights
from calib_lightning.runs import HOLDOUT, VALIDATION

QUICK = ["corruption=none", "attack=none", "report.resamples=0"]
WORDNET = ImageNetInfo().label_names()


def net(num_classes=4):
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, num_classes)).eval()


@pytest.mark.parametrize("crop_mode", ["center", "squash"])
def test_some_of_imagenets_classes_with_timms_own_preprocessing(calib, tmp_path, monkeypatch, crop_mode):
    name = "test_resnet.r160_in1k"
    monkeypatch.setattr(timm.models._registry._model_pretrained_cfgs[name], "crop_mode", crop_mode)
    model, labels = timm.create_model(name).eval(), [3, 3, 17, 998]
    save_file(model.state_dict(), "weights.safetensors")
    files = [tmp_path / "val" / WORDNET[label] / f"{index}.JPEG" for index, label in enumerate(labels)]
    for index, file in enumerate(files):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random_images(1, 1, (300 + 37 * index, 375, 3), index)[0][0]).save(file)
    audited = ["task=evaluate", "model=timm", f"model.name={name}", "model.weights=weights.safetensors", *QUICK]
    calib(*audited, "data=imagenet", "data.root=.", "out=run")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(torch.stack([transform(Image.open(file)) for file in files])).log_softmax(1).detach()
    record = stored(tmp_path / "run", "pretrained")
    assert record.labels.tolist() == [labels[row] for row in record.ids] and len(record.ids) == 4
    np.testing.assert_allclose(record.log_probs, expected[record.ids], atol=1e-5)


def test_imagenet_by_number_is_not_sorted_as_text(tmp_path):
    write_folders(tmp_path / "v2", *random_images(3, 3), ["10", "2", "999"])
    assert read_run_data(request("data=imagenet", "data.root=v2").data)["train"].labels.tolist() == [10, 2, 999]
    write_folders(tmp_path / "pets", *random_images(2, 2), ["cat", "dog"])
    with pytest.raises(ValueError, match="'cat' is neither"):
        read_run_data(request("data=imagenet", "data.root=pets").data)


def test_a_users_own_model(calib, refusal, tmp_path):
    model, (pixels, labels) = net(), random_images(40, 3, (3, 8, 8))
    write_folders(tmp_path / "images", pixels, labels, ["a", "c", "d"])
    torch.save(model.state_dict(), "weights.pt")
    Path("classes.txt").write_text("\ufeffd\r\nb\r\na\r\nc\r\n\r\n")
    command = ["data=folder", "data.root=images", "model=custom", "model._target_=test_audit.net", *QUICK]
    assert "give model.mean=" in refusal("task=evaluate", *command)
    command += ["model.mean=[0.5,0.5,0.5]", "model.std=[2,2,2]", "model.weights=weights.pt"]
    assert "data.classes" in refusal("task=evaluate", *command)
    command += ["data.classes=classes.txt"]
    assert "set data.calibration" in refusal("task=evaluate", *command, "method.calibrators=[vector]")
    assert "trains nothing" in refusal("task=evaluate", *command, "method=swag")
    assert "method=swagbm trains" in refusal(*command, "data.calibration=0.5")

    calib("task=evaluate", *command, "data.calibration=0.5", "out=run")
    parts = [stored(tmp_path / "run", "pretrained", *part) for part in ((), (VALIDATION,), (HOLDOUT,))]
    assert sorted(np.concatenate([part.ids for part in parts])) == list(range(40)) and len(parts[0].ids) == 20
    rows = np.argsort(labels, kind="stable")[parts[0].ids]
    expected = model((torch.from_numpy(pixels[rows]) / 255 - 0.5) / 2).log_softmax(1).detach()
    np.testing.assert_allclose(parts[0].log_probs, expected, atol=1e-5)
    assert parts[0].labels.tolist() == [[2, 3, 0][label] for label in labels[rows]]
    calib("task=evaluate", "run=run", "attack=fgsm", "attack.budgets=0.1", "corruption=fog", "report.resamples=0")
    assert len(results(tmp_path / "run")) == 2 * (1 + 5 + 1)

    tuned = [
        "optimizer.lr=1e-6",
        "trainer.max_epochs=4",
        "data.batch_size=4",
        "method.batch_size=2",
        "method.members=2",
    ]
    calib(*command, *tuned, "out=tuned")
    weights = checkpoint(tmp_path / "tuned", "collection")["state_dict"]["network.backbone.3.weight"]
    assert 0 < (weights - model[3].weight).abs().max() < 1e-3 and "swagbm" in metadata(tmp_path / "tuned")


def with_softmax(num_classes):
    return net(num_classes).append(nn.Softmax(1))


def test_neither_a_size_nor_a_softmax_is_guessed_around(refusal, tmp_path):
    write_folders(tmp_path / "images", *random_images(4, 2, (3, 8, 8)))
    command = ["task=evaluate", "data=folder", "data.root=images", "model=custom", "model.mean=[0]", "model.std=[1]"]
    command += ["model._target_=test_audit.with_softmax"]
    assert "returns probabilities" in refusal(*command)
    write_folders(tmp_path / "images", *random_images(1, 1, (3, 9, 9)))
    assert "give model.image_size=" in refusal(*command)


def prefixed(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


class Trap:
    def __init__(self, function):
        self.function = function

    def __reduce__(self):
        return self.function, ("ran",)


def leave_a_mark(name):
    Path(name).touch()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model.state_dict(),
        lambda model: {"epoch": 3, "model_state_dict": prefixed("module._orig_mod.", model)},
        lambda model: {
            "state_dict": prefixed("net.", model) | {"loss.weight": torch.ones(4)},
            "hyper_parameters": {"config": OmegaConf.create({"a": [1]}), "args": argparse.Namespace(root=Path("x"))},
            "callbacks": {"best": np.float64(0.5), "code": Trap(leave_a_mark)},
        },
    ],
)
def test_weights_files(tmp_path, wrap):
    theirs, ours = net(), net()
    torch.save(wrap(theirs), "weights.ckpt")
    load_weights(ours, tmp_path / "weights.ckpt", None)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert not Path("ran").exists()


def test_weights_that_cannot_be_taken(tmp_path):
    path, average = tmp_path / "weights.pt", net()
    for content, message in [
        (net(), "save the weights alone"),
        ({"code": Trap(os.mkdir)}, "save the weights alone"),
        (nn.Linear(2, 2).state_dict(), "does not fit .* no 0.weight"),
        (net()[:2].state_dict(), "does not fit .*Missing .*3.weight"),
        ({"model": net().state_dict(), "ema": average.state_dict()}, "2 times: set model.weights_prefix"),
    ]:
        torch.save(content, path)
        with pytest.raises(ValueError, match=message):
            load_weights(net(), path, None)
    assert not Path("ran").exists()
    load_weights(other_classes := net(7), path, "ema")
    assert torch.equal(other_classes[0].weight, average[0].weight)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match="is damaged"):
        load_weights(net(), path, None)


def test_the_function_leaves_the_model_alone_and_agrees_with_it(no_figures):
    model, (pixels, labels) = net().train(), map(torch.from_numpy, random_images(30, 4, (3, 8, 8)))
    table = audit(
        model,
        TensorDataset(pixels / 255, labels),
        "out",
        mean=[0.4],
        std=[0.3],
        corruption="fog",
        attack="fgsm",
        budgets=[0.1],
    )
    assert model.training and model[0].weight.requires_grad and not model[1].running_mean.any()
    expected = nn.functional.cross_entropy(model.eval()((pixels / 255 - 0.4) / 0.3), labels).item()
    assert len(table) == 7 and table.nll[0] == pytest.approx(expected) and table.nll[6] > expected

    images = [
        (Image.fromarray(image.permute(1, 2, 0).numpy()), int(label))
        for image, label in zip(pixels, labels, strict=True)
    ]
    table = audit(model, images, "other", corruption="none", attack="none", calibration=0.4, limit=20)
    assert table.predictor.tolist() == ["pretrained", "pretrained+temperature"] and table.n.tolist() == [12, 12]
    with pytest.raises(ValueError, match="other data"):
        audit(model, images[:10], "out")


@pytest.mark.parametrize(
    ("model", "items", "options", "message"),
    [
        (net(), [(torch.full((3, 8, 8), -2.0), 0)], {}, "from -2 to -2.*Normalize"),
        (net(), [(torch.zeros(3, 8, 8), 4)], {}, "label 4, and the model 4 classes"),
        (net(), [(torch.zeros(3, 8, 8), 0), (torch.zeros(3, 8, 9), 0)], {}, "item 1 .* resize"),
        (net(), [(torch.zeros(8, 8, 3), 0)], {}, r"not \[1 or 3, H, W\]"),
        (net(), [{"image": 0, "label": 0}], {}, "must be a pair"),
        (net(), [], {}, "nothing to test"),
        (net(), [], {"corruption": "smog"}, "not one of .*fog"),
        (with_softmax(4), [(torch.zeros(3, 8, 8), 0)], {}, "returns probabilities"),
    ],
)
def test_what_the_function_refuses(model, items, options, message):
    with pytest.raises(ValueError, match=message):
        audit(model, items, "out", **options)
    assert not Path("out").exists()
