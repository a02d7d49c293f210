"""Digests that identify settings, data and weights, and seeds derived from them."""

import hashlib
import json

import numpy as np


def digest(*parts: object) -> str:
    """Return sixteen hex digits that change when any part does. Parts are arrays, bytes or JSON values."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, bytes):
            part = np.frombuffer(part, np.uint8)
        if isinstance(part, np.ndarray):
            state.update(f"{part.dtype}{part.shape}".encode())
            state.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            state.update(json.dumps([part], sort_keys=True).encode())
    return state.hexdigest()[:16]


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Return a 63-bit seed for one purpose.

    It is hashed, since with `seed + epoch` neighbouring runs would share their streams.
    """
    return int(digest(seed, *purpose), 16) >> 1
