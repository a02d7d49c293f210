import numpy as np
import pytest
import torch
from helpers import request
from scipy.fft import dctn
from timm.models.vision_transformer import VisionTransformer
from torch.nn import functional

from calib_lightning.models.convnets import Whitening
from calib_lightning.models.vision_transformer import load_transformers_weights


def build(*overrides, channels=3):
    return request(*overrides).model.network(10, [0.5] * channels, [0.25] * channels)


@pytest.mark.parametrize(
    ("name", "channels", "count"),
    [("vgg16bn", 3, 15_253_578), ("preresnet164", 3, 1_703_258), ("mnist_cnn", 1, 110_986)],
)
def test_published_parameter_counts(name, channels, count):
    assert sum(parameter.numel() for parameter in build(f"model={name}", channels=channels).parameters()) == count


@pytest.mark.parametrize(
    "overrides",
    [
        "model=cnn",
        "model=fast_cnn",
        "model=mnist_cnn",
        "model=vgg16",
        "model=vgg16bn",
        "model=preresnet164 model.depth=8",
        "model=preresnet164 model.depth=47",
        "model=vit model.pretrained=false model.image_size=32",
        "model=timm model.name=resnet10t model.pretrained=false model.image_size=32",
        "model=timm model.name=vit_tiny_patch16_224 model.pretrained=false model.image_size=48 +model.depth=1",
        "model=custom model._target_=torchvision.models.SqueezeNet +model.version='1_1' model.image_size=40"
        " model.mean=[.5,.5,.5] model.std=[.2,.2,.2]",
    ],
)
def test_every_architecture_learns_from_grey_images_that_are_not_square(overrides):
    torch.manual_seed(0)
    network = build(*overrides.split(), channels=1)
    logits = network(torch.rand(4, 1, 28, 20))
    assert logits.shape == (4, 10)
    functional.cross_entropy(logits, torch.arange(4)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())
    assert next(network.parameters()).grad.abs().sum() > 0


@pytest.mark.parametrize("channels", [1, 3])
def test_whitening_gives_the_standardised_cosine_transform_of_each_patch(channels):
    pixels = torch.rand(16, channels, 5, 6, generator=torch.Generator().manual_seed(0))
    patches = pixels.unfold(2, 2, 1).unfold(3, 2, 1).permute(0, 2, 3, 1, 4, 5).double().numpy()
    components = dctn(patches, axes=(3, 4, 5), norm="ortho").reshape(-1, 4 * channels)
    expected = (components - components.mean(0)) / np.sqrt(components.var(0) + 1e-3)
    found = Whitening(channels)(pixels).movedim(1, -1).flatten(0, 2)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_fast_cnn_refuses_images_that_its_stages_would_shrink_to_nothing(refusal):
    assert "cannot take images of shape (1, 8, 8)" in refusal("model=fast_cnn", "data.image_size=8", "out=a")


def transformers_state(width=8, patches=4, classes=5):
    layer = "vit.encoder.layer.0"
    shapes = {
        "vit.embeddings.patch_embeddings.projection": (width, 3, 16, 16),
        **{f"{layer}.attention.attention.{part}": (width, width) for part in ("query", "key", "value")},
        f"{layer}.attention.output.dense": (width, width),
        f"{layer}.intermediate.dense": (4 * width, width),
        f"{layer}.output.dense": (width, 4 * width),
        **dict.fromkeys((f"{layer}.layernorm_before", f"{layer}.layernorm_after", "vit.layernorm"), (width,)),
        "classifier": (classes, width),
    }
    state = {f"{name}.weight": torch.randn(shape) / 2 for name, shape in shapes.items()}
    state |= {f"{name}.bias": torch.randn(shape[0]) for name, shape in shapes.items()}
    state["vit.embeddings.cls_token"] = torch.randn(1, 1, width) * 1e-4  # So small that LayerNorm's eps matters.
    state["vit.embeddings.position_embeddings"] = torch.randn(1, patches + 1, width) * 1e-4
    return state


def vit_by_hand(state, image):
    """The forward pass of the paper, with two heads, straight from the transformers names."""

    def weights(name):
        name = name if name.startswith(("vit", "classifier")) else f"vit.encoder.layer.0.{name}"
        return state[f"{name}.weight"], state[f"{name}.bias"]

    def linear(x, name):
        return functional.linear(x, *weights(name))

    def norm(x, name):
        return functional.layer_norm(x, x.shape[-1:], *weights(name), eps=1e-12)

    patches = functional.conv2d(image, *weights("vit.embeddings.patch_embeddings.projection"), stride=16)
    x = torch.cat([state["vit.embeddings.cls_token"][0], patches.flatten(1).T])
    x = x + state["vit.embeddings.position_embeddings"][0]
    q, k, v = (
        linear(norm(x, "layernorm_before"), f"attention.attention.{part}").view(5, 2, 4).transpose(0, 1)
        for part in ("query", "key", "value")
    )
    x = x + linear(((q @ k.mT / 2).softmax(-1) @ v).transpose(0, 1).flatten(1), "attention.output.dense")
    x = x + linear(functional.gelu(linear(norm(x, "layernorm_after"), "intermediate.dense")), "output.dense")
    return linear(norm(x, "vit.layernorm")[0], "classifier")


def tiny_vit(size=32, classes=5):
    return VisionTransformer(size, 16, num_classes=classes, embed_dim=8, depth=1, num_heads=2)


def test_converted_vit_weights_compute_the_same_function():
    torch.manual_seed(0)
    state, image, model = transformers_state(), torch.randn(3, 32, 32), tiny_vit()
    load_transformers_weights(model, state)
    torch.testing.assert_close(model(image[None])[0], vit_by_hand(state, image), atol=1e-4, rtol=1e-4)


def test_a_vit_for_another_size_and_other_classes():
    model = tiny_vit(size=48, classes=7)
    load_transformers_weights(model, transformers_state())
    assert model(torch.randn(1, 3, 48, 48)).tolist() == [[0] * 7]
    with pytest.raises(ValueError, match="does not hold a ViT"):
        load_transformers_weights(model, transformers_state(width=16))
