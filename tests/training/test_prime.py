"""PRIME's three changes against their definitions, and the share of images that it reaches."""

import math

import numpy as np
import pytest
import torch
from scipy import ndimage

from calib_lightning.training import augmentation
from calib_lightning.training.augmentation import (
    apply_random_colour_curves,
    apply_random_filter,
    apply_random_warp,
    draw_displacement_fields,
    prime,
)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(40, 3, 16, 16), (40, 1, 9, 20), (40, 3, 1, 5), (3, 3, 120, 130)])
def test_images_change_and_keep_their_shape_and_range(shape):
    pixels = torch.rand(shape)
    before, changed = pixels.clone(), prime(pixels, 1)
    assert changed.shape == shape and 0 <= changed.min() < changed.max() <= 1
    assert (changed - pixels).abs().mean() > 0.02
    assert torch.equal(pixels, before)


@pytest.mark.parametrize("share", [0.0, 0.3, 1.0])
def test_it_reaches_its_share_of_the_images(share):
    pixels = torch.rand(2000, 1, 8, 8)
    assert (prime(pixels, share) != pixels).flatten(1).any(1).float().mean() == pytest.approx(share, abs=0.03)


def test_it_is_the_same_under_mixed_precision():
    pixels = torch.rand(16, 3, 8, 8)
    with torch.random.fork_rng(), torch.autocast("cpu", torch.bfloat16):
        mixed = prime(pixels, 1)
    assert torch.equal(mixed, prime(pixels, 1))


def test_an_images_channels_share_one_filter_of_the_published_variance():
    """A faint dot shows the kernel's positive half. Its deviation is uniform up to 4, so its variance is 16 / 3."""
    pixels = torch.zeros(4000, 3, 5, 5)
    pixels[..., 2, 2] = 1e-3
    responses = apply_random_filter(pixels) / 1e-3
    assert torch.equal(responses[:, 0], responses[:, 2])
    assert not responses[..., [0, 4], :].any() and not responses[..., [0, 4]].any()
    assert 2 * responses[:, 0, [1, 3], 1:4].square().mean() == pytest.approx(16 / 3, rel=0.06)


def test_a_colour_curve_keeps_black_and_white_and_ignores_position():
    levels = torch.tensor([0, 0.3, 1, 0.3]).expand(200, 3, 1, 4)
    black, grey, white, same_grey = apply_random_colour_curves(levels).unbind(-1)
    assert black.max() < 1e-4 and white.min() > 1 - 1e-4
    assert torch.equal(grey, same_grey) and not torch.equal(grey[:, 0], grey[:, 1])


def test_a_colour_curves_variance_is_that_of_its_series(monkeypatch):
    monkeypatch.setattr(augmentation, "_CURVE_VARIANCE", 1e-4)  # So that nothing is clipped.
    level = 100 / 255
    terms = np.sin(np.pi * np.arange(1, 101) * level) ** 2
    changes = apply_random_colour_curves(torch.full((5000, 3, 1, 1), level)) - level
    assert changes.var() == pytest.approx(1e-4 / 2 * terms.cumsum().mean(), rel=0.06)


def test_the_displacement_at_the_centre_has_the_variance_of_its_series():
    side, cutoff = 33, 4
    field = draw_displacement_fields(torch.full((5000,), cutoff), side, side)
    weakest, strongest = 1 / (math.pi * side**2), 4 / (math.pi**3 * cutoff**2)
    odd = [(i, j) for i in (1, 3) for j in (1, 3)]  # Even frequencies vanish at the centre.
    expected = (weakest + strongest) / 2 / math.log(cutoff) * sum(1 / (i * i + j * j) for i, j in odd)
    assert field[:, 16, 16].var() == pytest.approx(expected, rel=0.06)
    assert field[:, [0, -1]].abs().max() < 1e-6 and field[:, :, [0, -1]].abs().max() < 1e-6


def test_a_warp_is_scipys_interpolation_along_the_field(monkeypatch):
    pixels, field = torch.rand(1, 1, 9, 14), draw_displacement_fields(torch.tensor([3]), 9, 14)
    monkeypatch.setattr(augmentation, "draw_displacement_fields", lambda *_: field)
    sources = np.indices((9, 14)) + np.stack([field[0, ..., 1] * 8, field[0, ..., 0] * 13])
    expected = ndimage.map_coordinates(pixels[0, 0].numpy(), sources, order=1, mode="nearest")
    np.testing.assert_allclose(apply_random_warp(pixels)[0, 0], expected, atol=1e-5)
