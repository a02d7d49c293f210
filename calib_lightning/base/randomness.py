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


def standard_normal(keys: Tensor, start: int, count: int) -> Tensor:
    """Return standard normal numbers [M, count], with a row for each of the random int32 `keys` [M].

    Each key has one endless sequence, and its row holds the numbers from place `start` on. They are made by inverting
    the normal distribution function: z = √2 · erf⁻¹(u), for u uniform on (−1, 1).
    """
    places = _mix(torch.arange(start, start + count, dtype=torch.int32, device=keys.device))
    # Only the middle of `_mix`: both inputs are mixed already, and its last step changes no high bit.
    words = _scramble(keys[:, None] ^ places).bitwise_right_shift_(9)  # 23 bits, which float32 holds exactly.
    return words.float().add_(0.5).mul_(2.0**-22).erfinv_().mul_(math.sqrt(2))


class PerSampleRNG:
    """A generator whose numbers for an image depend on the seed, its id and the calls so far, not on its batch.

    Each call gives new numbers [N, *shape], with a row for each of the `ids` [N].
    """

    def __init__(self, seed: int, ids: Tensor) -> None:
        self.ids = ids
        self._seed = seed
        self._mixed_ids = _mix(ids.to(torch.int32, copy=True))
        self._calls = 0

    def bits(self, count: int, *shape: int) -> Tensor:
        """Draw int32 numbers of `count` random bits, which are uniform on [0, 2^count)."""
        self._calls += 1
        keys = _mix(self._mixed_ids ^ (derive_seed(self._seed, self._calls) % 2**31))
        # This is `_mix(keys ^ places)`. Its first step distributes over xor, so each side has taken it already.
        folded = _fold_bits(keys, 16)[:, None] ^ _hashed_places(math.prod(shape), keys.device)
        words = _fold_bits(_scramble(folded), 16)
        return words.bitwise_and_((1 << count) - 1).view((len(keys), *shape))

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        """Draw float32 numbers that are uniform between `low` and `high`, at the midpoints of 2²³ equal steps."""
        step = (high - low) / 2**23
        return self.bits(23, *shape).float().add_(0.5).mul_(step).add_(low)

    def normal(self, std: float, *shape: int) -> Tensor:
        """Draw normal numbers with mean 0, as std · √2 · erf⁻¹(u) for u uniform on (−1, 1)."""
        return self.uniform(-1, 1, *shape).erfinv_().mul_(math.sqrt(2) * std)

    def integers(self, below: int | Tensor, *shape: int) -> Tensor:
        """Draw int64 numbers that are uniform on [0, below)."""
        return (self.bits(30, *shape).long() * below) >> 30


def seed_globally(seed: int) -> None:
    """Seed the global generators of torch, NumPy and Python."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python for a block, and then put them back as they were."""
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus):
            if gpus:
                torch.manual_seed(seed)
            else:  # `manual_seed` would also seed a GPU that starts later, and that could not be undone.
                torch.default_generator.manual_seed(seed)
            np.random.seed(seed % 2**32)
            random.seed(seed)
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def _mix(words: Tensor) -> Tensor:
    """Hash int32 `words` in place, with MurmurHash3's 32-bit finaliser.

    h ^= h >> 16;  h *= 0x85EBCA6B;  h ^= h >> 13;  h *= 0xC2B2AE35;  h ^= h >> 16
    """
    return _fold_bits(_scramble(_fold_bits(words, 16)), 16)


def _scramble(words: Tensor) -> Tensor:
    """Apply the three middle steps of `_mix` in place. Less 2³², its constants fit int32 with the same bits."""
    return _fold_bits(words.mul_(0x85EBCA6B - 2**32), 13).mul_(0xC2B2AE35 - 2**32)


def _fold_bits(words: Tensor, shift: int) -> Tensor:
    """Apply `words ^= words >> shift`, in place on int32. The mask makes torch's signed shift unsigned."""
    return words.bitwise_xor_((words >> shift).bitwise_and_((1 << (32 - shift)) - 1))


@lru_cache(maxsize=32)
def _hashed_places(count: int, device: torch.device) -> Tensor:
    """Return the hashes of 1 to `count`, each already taken through the first step of a further `_mix`."""
    return _fold_bits(_mix(torch.arange(1, count + 1, dtype=torch.int32, device=device)), 16)
