"""Attacks under `+trainer.deterministic=true`, on models whose backward pass CUDA would refuse."""

import pytest
import torch
from helpers import request
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from calib_lightning.base import PerSampleRNG
from calib_lightning.models import Network, fingerprint_model
from calib_lightning.models.network import resize_pixels


class AsStrictAsCuda(TorchDispatchMode):
    """Refuses the backward pass of a resize with CUDA's words, and counts those that it lets through."""

    allowed = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "upsample" in str(function) and "backward" in str(function):
            if (
                torch.are_deterministic_algorithms_enabled()
                and not torch.is_deterministic_algorithms_warn_only_enabled()
            ):
                raise RuntimeError("upsample_backward_out_cuda does not have a deterministic implementation, but you")
            self.allowed += 1
        return function(*args, **kwargs or {})


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def attacked(network):
    pixels = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    pgd = request().attack.chosen(1)[-1].attack
    return pgd.craft(network.eval(), pixels, torch.tensor([0, 1]), 0.01, PerSampleRNG(0, torch.arange(2))).candidates[0]


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("height", "width", "size"), [(32, 32, 224), (50, 21, 16), (9, 40, 24), (16, 20, 16)])
def test_resizing_by_products_is_torchs_own(deterministic, interpolation, height, width, size):
    pixels, weights = torch.rand(2, 3, height, width, requires_grad=True), torch.randn(2, 3, size, size)
    ours = resize_pixels(pixels, size, interpolation)
    theirs = functional.interpolate(pixels, (size, size), mode=interpolation, antialias=True)
    torch.testing.assert_close(ours, theirs)
    gradients = (torch.autograd.grad(each, pixels, weights) for each in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


def test_our_own_resize_stays_deterministic(deterministic):
    with AsStrictAsCuda() as cuda:
        attacked(Network(nn.Sequential(nn.Flatten(), nn.Linear(768, 2)), [0], [1], size=16))
    assert cuda.allowed == 0


def test_a_models_own_resize_gives_the_attack_and_leaves_torch_strict(deterministic):
    layers = nn.Upsample(16, mode="bilinear"), nn.Flatten(), nn.Linear(768, 2)
    network = Network(nn.Sequential(*layers), [0], [1])
    with AsStrictAsCuda() as cuda:
        found = attacked(network)
    assert cuda.allowed == 10 and torch.equal(found, attacked(network))
    assert torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_torchs_newer_switch_for_tf32_is_left_as_it_was(precision):
    convolutions, seen = torch.backends.cudnn.conv, []
    before, convolutions.fp32_precision = convolutions.fp32_precision, precision
    try:
        fingerprint_model(lambda pixels: seen.append(convolutions.fp32_precision) or pixels, (1, 4, 4), "cpu")
        assert (seen, convolutions.fp32_precision) == (["ieee"], precision)
    finally:
        convolutions.fp32_precision = before
