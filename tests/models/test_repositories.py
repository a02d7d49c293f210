"""A model's own preprocessing and labels, as its repository gives them."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from helpers import request
from PIL import Image

from calib_lightning.base import UserError
from calib_lightning.data import Preprocessing
from calib_lightning.models import Network, add_lora
from calib_lightning.models.hugging_face import _preprocessing

NAMES = ["zebra", "ant", "moth"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ViT", {}),
        ("Bit", {}),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("Levit", {}),
        ("Perceiver", {}),
        ("EfficientNet", {"resample": 0}),
    ],
)
def test_our_pixels_are_the_processors_or_a_warning_says_that_they_are_not(name, options, caplog):
    processor = getattr(transformers, f"{name}ImageProcessor")(**options)
    coarse = np.random.default_rng(1).integers(256, size=(20, 30, 3), dtype=np.uint8)
    image, own = Image.fromarray(coarse).resize((600, 400), Image.Resampling.BICUBIC), _preprocessing(processor)
    ours = Preprocessing(3, own["size"], own["size"], own["crop"], own["interpolation"], own["squash"]).fit(image)
    theirs = processor(image, return_tensors="pt")["pixel_values"][0].permute(1, 2, 0)
    theirs = 255 * (theirs * torch.tensor(own["std"]) + torch.tensor(own["mean"])).permute(2, 0, 1)
    is_same = (ours - theirs).abs().mean() < 0.5
    assert is_same == (name != "EfficientNet") == ("own processor" not in caplog.text)


def test_vit_and_timm_take_the_repositorys_statistics_and_labels(tmp_path):
    transformers.ViTConfig(id2label=dict(enumerate(NAMES))).save_pretrained("vit")
    transformers.ViTImageProcessor(image_mean=[0.485, 0.456, 0.406], image_std=[0.2] * 3).save_pretrained("vit")
    vit = request("model=vit", f"model.weights={tmp_path}/vit").model
    assert vit.input_spec().mean == pytest.approx([0.485, 0.456, 0.406], abs=1e-4) and vit.class_names() == NAMES
    config = {"architecture": "test_resnet", "num_classes": 3, "label_names": NAMES, "pretrained_cfg": {}}
    Path("config.json").write_text(json.dumps(config | {"pretrained_cfg": {"input_size": [3, 32, 32]}}))
    assert request("model=timm", f"model.name='local-dir:{tmp_path}'").model.class_names() == NAMES


def test_an_adapter_is_named_as_one(tmp_path):
    Path("adapter_config.json").write_text("{}")
    with pytest.raises(UserError, match=r"adapter.*merge"):
        request("model=transformers", f"model.name={tmp_path}").model.input_spec()


def test_lora_passes_over_convolutions_that_peft_cannot_copy():
    network = Network(timm.create_model("tf_efficientnet_b0", num_classes=4), [0.5] * 3, [0.5] * 3)
    pixels = torch.rand(1, 3, 32, 32)
    before = network.eval()(pixels)
    add_lora(network, 2, pixels)
    assert any("lora_B" in name for name, _ in network.named_parameters()) and network(pixels).allclose(before)
