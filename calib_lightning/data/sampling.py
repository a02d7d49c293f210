"""Seeded, stratified orders of rows."""

import numpy as np

from calib_lightning.base.errors import UserError
from calib_lightning.base.hashing import derive_seed
from calib_lightning.data.sources import Source


def stratified_order(labels: np.ndarray, seed: int) -> np.ndarray:
    """A random order of the rows that starts with one of each class, and whose every prefix is stratified.

    Each class is spread evenly along the order. So a limit is a prefix, and a smaller limit gives a subset.
    """
    generator = np.random.default_rng(seed)
    shuffled = generator.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    sizes = np.bincount(labels)
    label = labels[by_class]
    rank = np.arange(len(labels)) - (sizes.cumsum() - sizes)[label]
    phase = generator.random(len(sizes))[label]
    return by_class[np.argsort(np.where(rank == 0, phase - 1, (rank + phase) / sizes[label]))]


def order_for_testing(source: Source, split_seed: int) -> np.ndarray:
    """Sets with the same labels get the same order, so a limit picks the same images from a corrupted copy."""
    return stratified_order(source.labels, derive_seed(split_seed, "test"))


def set_aside(rows: np.ndarray, share: float, key: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The test, validation and holdout rows. The last two halve the `share` that `<key>.calibration` gives."""
    half = round(share * len(rows) / 2)
    if share and not 0 < 2 * half < len(rows):
        raise UserError(f"{key}.calibration={share:g} of {len(rows)} examples leaves a part with none")
    test, validation, holdout = np.split(rows, [len(rows) - 2 * half, len(rows) - half])
    return test, validation, holdout
