"""Each corruption's arguments at severities 1 to 5: those of the benchmark's generators for CIFAR and for ImageNet.

A tuple is in the order of the parameters of the corruption's function, after the pixels and the generator.
"""

from typing import Any, Literal

CorruptionConstants = Literal["cifar", "imagenet"]

_LARGEST_SMALL_IMAGE = 84  # The longest short side for CIFAR's constants: the geometric mean of 32 and 224 pixels.


_CIFAR: dict[str, list[Any]] = {
    "gaussian_noise": [0.04, 0.06, 0.08, 0.09, 0.10],
    "shot_noise": [500, 250, 100, 75, 50],
    "impulse_noise": [0.01, 0.02, 0.03, 0.05, 0.07],
    "speckle_noise": [0.06, 0.1, 0.12, 0.16, 0.2],
    "defocus_blur": [(0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)],
    "glass_blur": [(0.05, 1, 1), (0.25, 1, 1), (0.4, 1, 1), (0.25, 1, 2), (0.4, 1, 2)],
    "motion_blur": [(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)],
    "zoom_blur": [(stop, 0.01) for stop in (1.06, 1.11, 1.16, 1.21, 1.26)],
    "gaussian_blur": [0.4, 0.6, 0.7, 0.8, 1],
    "snow": [
        (0.1, 0.2, 1, 0.6, 8, 3, 0.95),
        (0.1, 0.2, 1, 0.5, 10, 4, 0.9),
        (0.15, 0.3, 1.75, 0.55, 10, 4, 0.9),
        (0.25, 0.3, 2.25, 0.6, 12, 6, 0.85),
        (0.3, 0.3, 1.25, 0.65, 14, 12, 0.8),
    ],
    "frost": [(*mix, 0.2) for mix in ((1, 0.2), (1, 0.3), (0.9, 0.4), (0.85, 0.4), (0.75, 0.45))],
    "fog": [(0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)],
    "brightness": [0.05, 0.1, 0.15, 0.2, 0.3],
    "spatter": [
        (False, 0.62, 0.1, 0.7, 0.7, 0.5),
        (False, 0.65, 0.1, 0.8, 0.7, 0.5),
        (False, 0.65, 0.3, 1, 0.69, 0.5),
        (True, 0.65, 0.1, 0.7, 0.69, 0.6),
        (True, 0.65, 0.1, 0.5, 0.68, 0.6),
    ],
    "contrast": [0.75, 0.5, 0.4, 0.3, 0.15],
    "elastic_transform": [(0, 0, 0.08), (0.05, 0.2, 0.07), (0.08, 0.06, 0.06), (0.1, 0.04, 0.05), (0.1, 0.03, 0.03)],
    "pixelate": [0.95, 0.9, 0.85, 0.75, 0.65],
    "jpeg_compression": [80, 65, 58, 50, 40],
    "saturate": [(0.3, 0), (0.1, 0), (1.5, 0), (2, 0.1), (2.5, 0.2)],
}

_IMAGENET: dict[str, list[Any]] = {
    "gaussian_noise": [0.08, 0.12, 0.18, 0.26, 0.38],
    "shot_noise": [60, 25, 12, 5, 3],
    "impulse_noise": [0.03, 0.06, 0.09, 0.17, 0.27],
    "speckle_noise": [0.15, 0.2, 0.35, 0.45, 0.6],
    "defocus_blur": [(3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5)],
    "glass_blur": [(0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)],
    "motion_blur": [(10, 3), (15, 5), (15, 8), (15, 12), (20, 15)],
    "zoom_blur": [(1.11, 0.01), (1.16, 0.01), (1.21, 0.02), (1.26, 0.02), (1.31, 0.03)],
    "gaussian_blur": [1, 2, 3, 4, 6],
    "snow": [
        (0.1, 0.3, 3, 0.5, 10, 4, 0.8),
        (0.2, 0.3, 2, 0.5, 12, 4, 0.7),
        (0.55, 0.3, 4, 0.9, 12, 8, 0.7),
        (0.55, 0.3, 4.5, 0.85, 12, 8, 0.65),
        (0.55, 0.3, 2.5, 0.85, 12, 12, 0.55),
    ],
    "frost": [(*mix, 1) for mix in ((1, 0.4), (0.8, 0.6), (0.7, 0.7), (0.65, 0.7), (0.6, 0.75))],
    "fog": [(1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)],
    "brightness": [0.1, 0.2, 0.3, 0.4, 0.5],
    "spatter": [
        (False, 0.65, 0.3, 4, 0.69, 0.6),
        (False, 0.65, 0.3, 3, 0.68, 0.6),
        (False, 0.65, 0.3, 2, 0.68, 0.5),
        (True, 0.65, 0.3, 1, 0.65, 1.5),
        (True, 0.67, 0.4, 1, 0.65, 1.5),
    ],
    "contrast": [0.4, 0.3, 0.2, 0.1, 0.05],
    # The published images were made with shares of 244 pixels, a slip for 224.
    "elastic_transform": [
        tuple(share * 244 / 224 for share in shares)
        for shares in ((2, 0.7, 0.1), (2, 0.08, 0.2), (0.05, 0.01, 0.02), (0.07, 0.01, 0.02), (0.12, 0.01, 0.02))
    ],
    "pixelate": [0.6, 0.5, 0.4, 0.3, 0.25],
    "jpeg_compression": [25, 18, 15, 10, 7],
    "saturate": [(0.3, 0), (0.1, 0), (2, 0), (5, 0.1), (20, 0.2)],
}


def corruption_constants_for(height: int, width: int) -> CorruptionConstants:
    """Return which benchmark's constants suit images of this size."""
    return "cifar" if min(height, width) <= _LARGEST_SMALL_IMAGE else "imagenet"


def corruption_arguments(constants: CorruptionConstants, name: str, severity: int) -> tuple[Any, ...]:
    """Return the arguments that a corruption's function takes at this severity."""
    table = {"cifar": _CIFAR, "imagenet": _IMAGENET}[constants]
    values = table[name][severity - 1]
    return values if isinstance(values, tuple) else (values,)
