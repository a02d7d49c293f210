"""Digests of what each image's file holds. Those of a large set are remembered, so that it is read only once."""

import hashlib
import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from calib_lightning.base.hashing import digest
from calib_lightning.runtime.cache import cache_folder, read_from_cache, write_to_cache
from calib_lightning.runtime.console import progress

_REMEMBERED_FROM = 200  # Images.
UNSETTLED = 0  # The stamp of a file that is so new that another change might leave its times as they are.


def content_digests(origin: str, rows: np.ndarray, stamps: np.ndarray, read: Callable[[int], bytes]) -> np.ndarray:
    """int64 [N]. A row is `read` unless its stamp, a number that changes when it does, is known for this `origin`."""
    path, known = cache_folder() / "contents" / f"{digest(origin)}.npy", np.zeros((2, 1), np.int64)
    if stored := read_from_cache(path):
        known = np.load(io.BytesIO(stored))
    places = np.searchsorted(known[0], stamps).clip(max=known.shape[1] - 1)
    found, missing = known[1, places], np.flatnonzero((known[0, places] != stamps) | (stamps == UNSETTLED))

    def fill(some: np.ndarray) -> int:
        found[some] = np.frombuffer(
            b"".join(hashlib.sha256(read(row)).digest()[:8] for row in rows[some].tolist()), "<i8"
        )
        return len(some)

    with ThreadPoolExecutor() as threads, progress(None, "Reading files", total=len(missing), unit="file") as bar:
        for done in threads.map(fill, np.array_split(missing, len(missing) // 256 + 1)):
            bar.update(done)
    if len(missing) and len(rows) >= _REMEMBERED_FROM:
        known = np.hstack([known, [stamps[missing], found[missing]]])
        np.save(file := io.BytesIO(), known[:, np.unique(known[0], return_index=True)[1]])
        write_to_cache(path, file.getvalue())
    return found
