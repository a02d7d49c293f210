"""A few numbers that tell one function from another, and that rounding on another machine hardly moves."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from calib_lightning.base import PerSampleRNG, seeded

_COLUMNS = 13  # A prime, so that no usual layout puts like values into one.
_TOLERANCE = 3e-4  # Of the largest number. CPUs and GPUs differ by some 1e-5 in float32.


def fixed_images(shape: Sequence[int], device: torch.device) -> Tensor:
    """[3, C, H, W] in [0, 1], the same everywhere: noise, and a dark and a bright one of smooth patches."""
    rng = PerSampleRNG(0, torch.arange(3))
    noise, patches = rng.uniform(0, 1, *shape), rng.uniform(0, 1, shape[0], 4, 4)
    smooth = functional.interpolate(patches, tuple(shape[1:]), mode="bilinear")
    return torch.stack([noise[0], smooth[1] ** 2, smooth[2] ** 0.5]).to(device)


def _folded(values: Tensor) -> Tensor:
    """[·, L] → [·, 13], by adding up every 13th."""
    values = functional.pad(values, (0, -values.shape[-1] % _COLUMNS))
    return values.unflatten(-1, (-1, _COLUMNS)).sum(-2, dtype=torch.float64)


@torch.no_grad()
def behaviour(model: nn.Module, shape: Sequence[int], device: torch.device) -> list[float]:
    """From its float32 answers to fixed images."""
    with seeded(0), without_tf32():
        return behaviour_in(model(fixed_images(shape, device)))


def behaviour_in(answers: Tensor) -> list[float]:
    return _folded(answers.flatten(1).cpu().nan_to_num(0, 0, 0)).flatten().tolist()


@contextmanager
def without_tf32() -> Iterator[None]:
    """It uses torch's newer switch, since reading the older one raises once a user has set that."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = before


def summary_of(tensors: Iterable[Tensor]) -> list[float]:
    """Each tensor counts alike, however large it is. One whose values are all alike does not count."""
    total = torch.zeros(_COLUMNS + 1, dtype=torch.float64)
    for tensor in tensors:
        values = tensor.detach().cpu().flatten().float().nan_to_num(0, 0, 0)
        if (norm := torch.linalg.vector_norm(values, dtype=torch.float64)) > 0 and values.min() < values.max():
            total += torch.cat([_folded(values) / norm, norm.log()[None].sin()])
    return total.tolist()


def agree(first: Sequence[float], second: Sequence[float]) -> bool:
    return len(first) == len(second) and np.allclose(first, second, 0, _TOLERANCE * np.abs(first).max() + 1e-6)
