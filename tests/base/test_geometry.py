"""Our resize and crop give torchvision's pixels, on which stored runs and published weights rest."""

from itertools import product

import numpy as np
import pytest
from PIL import Image
from torchvision.transforms import InterpolationMode, functional

from calib_lightning.base import resize_and_crop, sides_before_crop


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "lanczos"])
def test_every_pixel_is_torchvisions(interpolation):
    generator = np.random.default_rng(0)
    for sides, crop, squash, _ in product([(16, 16), (15, 22)], [1, 0.875, 0.9, 1.15], [False, True], range(12)):
        image = Image.fromarray(generator.integers(256, size=(*generator.integers(5, 70, 2), 3), dtype=np.uint8))
        resized = sides_before_crop(sides, crop)
        expected = functional.resize(image, resized if squash else max(resized), InterpolationMode(interpolation))
        actual = resize_and_crop(image, sides, crop, interpolation, squash)
        np.testing.assert_array_equal(actual, functional.center_crop(expected, sides))
