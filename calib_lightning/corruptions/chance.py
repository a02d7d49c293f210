"""Random numbers that belong to an image, not to a batch.

A generator hands out numbers in sequence, so what an image gets depends on what came before it. Here each number is a
hash of the seed, the image's id and the number's place. It is the same in any batch, in any process and on any device.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from calib_lightning._hashing import derive_seed


def _mix(words: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, in place on int32. The masks make torch's signed shifts unsigned."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        words ^= (words >> shift).bitwise_and_((1 << 32 - shift) - 1)
        words *= factor - 2**32
    return words.bitwise_xor_((words >> 16).bitwise_and_(0xFFFF))


@lru_cache(maxsize=32)
def _places(count: int, device: torch.device) -> Tensor:
    return _mix(torch.arange(1, count + 1, dtype=torch.int32, device=device))


class Chance:
    """Each call gives new numbers [N, *shape]: a row for each of the ids."""

    def __init__(self, seed: int, ids: Tensor) -> None:
        self.ids = ids
        self._seed, self._mixed_ids, self._calls = seed, _mix(ids.to(torch.int32, copy=True)), 0

    def bits(self, count: int, *shape: int) -> Tensor:
        """int32, uniform on [0, 2^count)."""
        self._calls += 1
        keys = _mix(self._mixed_ids ^ (derive_seed(self._seed, self._calls) % 2**31))
        words = _mix(keys[:, None] ^ _places(math.prod(shape), keys.device))
        return words.bitwise_and_((1 << count) - 1).view((len(keys), *shape))

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        step = (high - low) / 2**23
        return self.bits(23, *shape).float().add_(0.5).mul_(step).add_(low)

    def normal(self, std: float, *shape: int) -> Tensor:
        return self.uniform(-1, 1, *shape).erfinv_().mul_(math.sqrt(2) * std)

    def integers(self, below: int | Tensor, *shape: int) -> Tensor:
        """int64, uniform on [0, below)."""
        return (self.bits(30, *shape).long() * below) >> 30
