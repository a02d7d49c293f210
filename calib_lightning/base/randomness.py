"""Random numbers: those that belong to one image or member, and the global generators."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from calib_lightning.base.hashing import derive_seed


def _fold_bits(words: Tensor, shift: int) -> Tensor:
    """The mask makes torch's signed shift unsigned."""
    return words.bitwise_xor_((words >> shift).bitwise_and_((1 << 32 - shift) - 1))


def _scramble(words: Tensor) -> Tensor:
    return _fold_bits(words.mul_(0x85EBCA6B - 2**32), 13).mul_(0xC2B2AE35 - 2**32)


def _mix(words: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, in place on int32."""
    return _fold_bits(_scramble(_fold_bits(words, 16)), 16)


@lru_cache(maxsize=32)
def _places(count: int, device: torch.device) -> Tensor:
    return _fold_bits(_mix(torch.arange(1, count + 1, dtype=torch.int32, device=device)), 16)


def standard_normal(keys: Tensor, start: int, count: int) -> Tensor:
    """[M, count]: the numbers from place `start` on, of one endless sequence for each of the random int32 `keys`."""
    places = _mix(torch.arange(start, start + count, dtype=torch.int32, device=keys.device))
    # Only the middle of `_mix`: both inputs are mixed already, and its last step changes no high bit.
    words = _scramble(keys[:, None] ^ places).bitwise_right_shift_(9)  # 23 bits, which float32 holds exactly.
    return words.float().add_(0.5).mul_(2.0**-22).erfinv_().mul_(math.sqrt(2))


class PerSampleRNG:
    """Each call gives new numbers [N, *shape]: a row for each of the ids."""

    def __init__(self, seed: int, ids: Tensor) -> None:
        self.ids = ids
        self._seed, self._mixed_ids, self._calls = seed, _mix(ids.to(torch.int32, copy=True)), 0

    def bits(self, count: int, *shape: int) -> Tensor:
        """int32, uniform on [0, 2^count)."""
        self._calls += 1
        keys = _mix(self._mixed_ids ^ (derive_seed(self._seed, self._calls) % 2**31))
        # This is `_mix(keys ^ places)`. Its first step distributes over xor, so each side has taken it already.
        words = _fold_bits(_scramble(_fold_bits(keys, 16)[:, None] ^ _places(math.prod(shape), keys.device)), 16)
        return words.bitwise_and_((1 << count) - 1).view((len(keys), *shape))

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        step = (high - low) / 2**23
        return self.bits(23, *shape).float().add_(0.5).mul_(step).add_(low)

    def normal(self, std: float, *shape: int) -> Tensor:
        return self.uniform(-1, 1, *shape).erfinv_().mul_(math.sqrt(2) * std)

    def integers(self, below: int | Tensor, *shape: int) -> Tensor:
        """int64, uniform on [0, below)."""
        return (self.bits(30, *shape).long() * below) >> 30


def seed_globally(seed: int) -> None:
    """Seeds torch, NumPy and Python."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds them for a block, and then puts them back as they were."""
    numpys, pythons = np.random.get_state(), random.getstate()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus):
            (torch.manual_seed if gpus else torch.default_generator.manual_seed)(seed)
            np.random.seed(seed % 2**32)
            random.seed(seed)
            yield
    finally:
        np.random.set_state(numpys)
        random.setstate(pythons)
