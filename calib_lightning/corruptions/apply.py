"""`corrupt`, which checks its input and runs a corruption over it a block at a time.

Each corruption is a function of float32 pixels [N, C, H, W] in [0, 255], a random generator for each image, and its
constants at one severity. It may overwrite the pixels.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import get_args

import torch
from torch import Tensor

from calib_lightning.base import PerSampleRNG, UserError, derive_seed
from calib_lightning.corruptions import blur, digital, noise, weather
from calib_lightning.corruptions.constants import CorruptionConstants, corruption_arguments, corruption_constants_for
from calib_lightning.corruptions.filters import floor_to_levels
from calib_lightning.corruptions.frost import frost
from calib_lightning.corruptions.names import ALL_CORRUPTIONS, SEVERITIES
from calib_lightning.corruptions.spatter import spatter

# Each corruption's function has its name, in its family's module or in one of its own.
_CORRUPTIONS: dict[str, Callable[..., Tensor]] = {
    name: getattr(family, name)
    for family in (noise, blur, weather, digital)
    for name in ALL_CORRUPTIONS
    if hasattr(family, name)
}
_CORRUPTIONS.update(frost=frost, spatter=spatter)
_SMALLEST_SIDE = 8  # Pixels.
_LARGEST_SIDE = 4096  # Pixels.
_CPU_BLOCK = 2**20  # Values in a block on a CPU: few enough to stay in its cache.
_GPU_BLOCK = 2**25  # Values in a block on a GPU: enough to keep it busy.


@torch.no_grad()
def corrupt(
    images: Tensor,
    name: str,
    severity: int,
    seed: int = 0,
    *,
    constants: CorruptionConstants | None = None,
    frost_photographs: str | Path | None = None,
    ids: Sequence[int] | Tensor | None = None,
) -> Tensor:
    """Apply one of the corruptions of Hendrycks and Dietterich 2019 to a batch of images.

    To corrupt a set in several batches, give `ids`. Without them, every batch gets the same noise.

    Args:
        images: uint8 [N, 1 or 3, H, W], on any device.
        name: One of the benchmark's names, such as "gaussian_noise".
        severity: From 1 to 5.
        seed: With an image's id, it decides all that is random about that image.
        constants: "cifar" or "imagenet". By default "cifar" up to a short side of 84 pixels.
        frost_photographs: A folder of photographs for frost, in place of the drawn texture.
        ids: A number for each image, by default its place in the batch.

    Returns:
        A corrupted copy of `images`, with their shape, type and device.

    Example:
        ```python
        images = torch.randint(256, (16, 3, 32, 32), dtype=torch.uint8)
        foggy = corrupt(images, "fog", severity=3)
        second_half = corrupt(images[8:], "fog", severity=3, ids=range(8, 16))  # The same fog as above.
        ```
    """
    _check_arguments(images, name, severity, constants)
    ids = torch.arange(len(images)) if ids is None else torch.as_tensor(ids)
    if ids.shape != (len(images),):
        raise UserError(f"{len(images)} images need as many ids; got shape {tuple(ids.shape)}")
    corruption = _CORRUPTIONS[name]
    if name == "frost" and frost_photographs is not None:
        corruption = partial(corruption, photographs=Path(frost_photographs).absolute())
    severity_constants = corruption_arguments(
        constants or corruption_constants_for(*images.shape[2:]), name, int(severity)
    )
    seed = derive_seed(int(seed), name, int(severity))
    ids = ids.to(images.device)

    corrupted = torch.empty(images.shape, dtype=torch.uint8, device=images.device)
    block_size = max(1, (_CPU_BLOCK if images.is_cpu else _GPU_BLOCK) // math.prod(images.shape[1:]))
    with torch.autocast(images.device.type, enabled=False):
        for start in range(0, len(images), block_size):
            rows = slice(start, start + block_size)
            pixels = images[rows].to(torch.float32, memory_format=torch.contiguous_format)
            corrupted[rows] = floor_to_levels(corruption(pixels, PerSampleRNG(seed, ids[rows]), *severity_constants))
    return corrupted


def require_corruptible_size(height: int, width: int) -> None:
    """Refuse a size of image that is too small or too large to corrupt."""
    if not _SMALLEST_SIDE <= min(height, width) <= max(height, width) <= _LARGEST_SIDE:
        raise UserError(f"corruptions need sides of {_SMALLEST_SIDE} to {_LARGEST_SIDE} pixels; got {height}×{width}")


def _check_arguments(images: Tensor, name: str, severity: int, constants: str | None) -> None:
    if name not in ALL_CORRUPTIONS:
        raise UserError(f"there is no corruption '{name}'; the names are {', '.join(ALL_CORRUPTIONS)}")
    if severity not in SEVERITIES:
        raise UserError(f"severity must be 1, 2, 3, 4 or 5; got {severity!r}")
    if constants not in (None, *get_args(CorruptionConstants)):
        raise UserError(f"constants must be 'cifar' or 'imagenet'; got {constants!r}")
    if not isinstance(images, Tensor) or images.dtype != torch.uint8:
        actual_type = images.dtype if isinstance(images, Tensor) else type(images).__name__
        raise UserError(f"images must be a torch.uint8 tensor with values from 0 to 255; got {actual_type}")
    if images.ndim != 4 or images.shape[1] not in (1, 3):
        raise UserError(f"images must have the shape [N, 1 or 3, H, W]; got {list(images.shape)}")
    require_corruptible_size(*images.shape[2:])
