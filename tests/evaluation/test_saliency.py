import pytest
import torch
import torchvision
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.nn import functional

from calib_lightning.evaluation.gradcam import find_gradcam_layer, grad_cam
from calib_lightning.models import Network
from calib_lightning.models.convnets import preresnet, small_cnn, vgg16
from calib_lightning.predictors import SoftmaxMean


def network(backbone):
    return Network(backbone, [0.0] * 3, [1.0] * 3).eval().requires_grad_(False)


@pytest.fixture
def pixels():
    torch.manual_seed(0)
    return torch.rand(3, 3, 32, 32)


def test_after_global_pooling_it_is_the_class_activation_map(pixels):
    """Zhou et al.'s map: the features weighted by the class's row of the linear layer."""
    member, classes = network(small_cnn(5, 3, [16])), torch.tensor([0, 3, 4])
    member.backbone.head.weight.abs_()
    expected = torch.einsum("nchw,nc->nhw", member.backbone.features(pixels), member.backbone.head.weight[classes])
    expected = functional.interpolate(expected[:, None], 32, mode="bilinear")[:, 0]
    ours = grad_cam(member, SoftmaxMean(), find_gradcam_layer(member, pixels, None), pixels, classes)
    torch.testing.assert_close(ours, expected / expected.amax((1, 2), keepdim=True))


@pytest.mark.parametrize(
    ("make", "layer"),
    [
        (lambda: vgg16(5, 3, False, 0.5), "features.29"),  # The last map larger than one pixel.
        (lambda: preresnet(5, 3, 8), "activation"),
        (lambda: torchvision.models.resnet18(), "layer3"),
    ],
)
def test_the_layer_of_a_cnn(pixels, make, layer):
    assert find_gradcam_layer(network(make()), pixels, None) == layer


def test_a_vits_map_is_where_its_evidence_is(pixels):
    """A ViT built by hand to answer by how bright the patches are, shown one bright patch."""
    vit = network(VisionTransformer(32, 8, num_classes=2, embed_dim=4, depth=1, num_heads=1, final_norm=False))
    block = vit.backbone.blocks[0]
    for name, parameter in vit.named_parameters():
        parameter.fill_("norm1.weight" in name)
    vit.backbone.patch_embed.proj.weight[0] = 1
    block.attn.qkv.weight[8:] = block.attn.proj.weight[:] = torch.eye(4)
    vit.backbone.head.weight[1, 0] = 1
    image, classes = torch.zeros(1, 3, 32, 32), torch.tensor([1])
    image[..., 8:16, 24:] = 1
    heat = grad_cam(vit, SoftmaxMean(), find_gradcam_layer(vit, image, None), image, classes)[0]
    assert heat[8:16, 24:].max() == 1 and heat[24:].max() == heat[:, :16].max() == 0
    with pytest.raises(ValueError, match=r"explain.layer=blocks.0 has no gradient at the patches"):
        grad_cam(vit, SoftmaxMean(), "blocks.0", image, classes)


def test_a_model_with_no_map_names_the_setting(pixels):
    flat = network(nn.Sequential(nn.Flatten(), nn.Linear(3072, 2)))
    with pytest.raises(ValueError, match=r"name one with explain\.layer="):
        find_gradcam_layer(flat, pixels, None)
    with pytest.raises(ValueError, match=r"explain\.layer=1 gives the shape \[2\]"):
        grad_cam(flat, SoftmaxMean(), "1", pixels, torch.zeros(3, dtype=int))
