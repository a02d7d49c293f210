"""Fingerprints: a few numbers that tell one model from another, and that rounding on another machine hardly moves."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from calib_lightning.base import PerSampleRNG, seeded

_COLUMNS = 13  # The sums in a fingerprint of one row. A prime, so that no usual layout puts like values into one.
_TOLERANCE = 3e-4  # A share of a fingerprint's largest number. CPUs and GPUs differ by some 1e-5 in float32.


def fingerprint_images(shape: Sequence[int], device: torch.device) -> Tensor:
    """Return three images [3, C, H, W] in [0, 1] that are the same everywhere: noise, and dark and bright patches."""
    rng = PerSampleRNG(0, torch.arange(3))
    noise = rng.uniform(0, 1, *shape)
    patches = rng.uniform(0, 1, shape[0], 4, 4)
    smooth = functional.interpolate(patches, tuple(shape[1:]), mode="bilinear")
    return torch.stack([noise[0], smooth[1] ** 2, smooth[2] ** 0.5]).to(device)


@torch.no_grad()
def fingerprint_model(model: nn.Module, shape: Sequence[int], device: torch.device) -> list[float]:
    """Return a fingerprint of the model's float32 outputs for fixed images of this `shape`, [C, H, W]."""
    with seeded(0), without_tf32():
        return fingerprint_outputs(model(fingerprint_images(shape, device)))


def fingerprint_outputs(answers: Tensor) -> list[float]:
    """Return a fingerprint of a model's outputs [N, …]: 13 sums for each image. Values that are not finite count 0."""
    return _column_sums(answers.flatten(1).cpu().nan_to_num(0, 0, 0)).flatten().tolist()


def fingerprint_tensors(tensors: Iterable[Tensor]) -> list[float]:
    """Return a fingerprint of the tensors' values.

    Each tensor counts alike, however large it is. One whose values are all equal does not count.
    """
    total = torch.zeros(_COLUMNS + 1, dtype=torch.float64)
    for tensor in tensors:
        values = tensor.detach().cpu().flatten().float().nan_to_num(0, 0, 0)
        norm = torch.linalg.vector_norm(values, dtype=torch.float64)
        if norm > 0 and values.min() < values.max():
            total += torch.cat([_column_sums(values) / norm, norm.log()[None].sin()])  # The sine bounds the scale.
    return total.tolist()


def fingerprints_agree(first: Sequence[float], second: Sequence[float]) -> bool:
    """Return whether two fingerprints differ by no more than rounding explains."""
    if len(first) != len(second):
        return False
    return np.allclose(first, second, rtol=0, atol=_TOLERANCE * np.abs(first).max() + 1e-6)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Run cuDNN's convolutions in full float32 within the block."""
    # This is torch's newer switch. Reading the older one raises once a user has set this one.
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous_precision = convolutions.fp32_precision
    convolutions.fp32_precision = "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = previous_precision


def _column_sums(values: Tensor) -> Tensor:
    """Reduce values […, L] to […, 13], by adding up every 13th."""
    values = functional.pad(values, (0, -values.shape[-1] % _COLUMNS))
    return values.unflatten(-1, (-1, _COLUMNS)).sum(-2, dtype=torch.float64)
