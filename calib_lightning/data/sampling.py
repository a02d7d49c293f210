"""Seeded, stratified orders of rows, and dividing rows into splits without dividing a group."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from calib_lightning.base import UserError, derive_seed
from calib_lightning.data.sources import Source


def stratified_order(labels: np.ndarray, seed: int) -> np.ndarray:
    """Return a random order of the rows that starts with one of each class, and whose every prefix is stratified.

    Each class is spread evenly along the order. So a limit is a prefix, and a smaller limit gives a subset.
    """
    generator = np.random.default_rng(seed)
    shuffled = generator.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    class_sizes = np.bincount(labels)
    sorted_labels = labels[by_class]
    rank = np.arange(len(labels)) - (class_sizes.cumsum() - class_sizes)[sorted_labels]  # Within the row's class.
    phase = generator.random(len(class_sizes))[sorted_labels]
    # Row r of a class of n lies at (r + phase) / n in [0, 1), but each class's first row lies before 0.
    position = np.where(rank == 0, phase - 1, (rank + phase) / class_sizes[sorted_labels])
    return by_class[np.argsort(position)]


def order_for_testing(source: Source, split_seed: int) -> np.ndarray:
    """Return the source's rows in the stratified order in which they are tested.

    Sets with the same labels get the same order, so a limit picks the same images from a corrupted copy.
    """
    return stratified_order(source.labels, derive_seed(split_seed, "test"))


@dataclass(frozen=True)
class SplitPool:
    """Rows that are yet to be divided into splits. Its length counts units: groups, or else single images."""

    rows: np.ndarray
    units: np.ndarray  # For each row, its unit's place in a stratified order of them.

    @classmethod
    def of(cls, source: Source, rows: np.ndarray, seed: int) -> Self:
        """Make a pool of these `rows` of a source, which are in a stratified order."""
        return cls.of_rows(rows, source.labels, source.groups, seed)

    @classmethod
    def of_rows(cls, rows: np.ndarray, all_labels: np.ndarray, all_groups: np.ndarray | None, seed: int) -> Self:
        """Make a pool of these `rows`, given the labels and groups of the whole set that they index."""
        if all_groups is None:
            return cls(rows, np.arange(len(rows)))
        groups = np.unique(all_groups[rows], return_inverse=True)[1]
        labels = all_labels[rows] % (all_labels.max() + 2)  # A class that the model lacks, −1, comes last.
        # A group stands for its rarest class, since that is the one that a split may come to lack.
        rarest_first = np.argsort(np.bincount(labels)[labels], kind="stable")
        strata = labels[rarest_first[np.unique(groups[rarest_first], return_index=True)[1]]]
        return cls(rows, stratified_order(strata, derive_seed(seed, "groups")).argsort()[groups])

    def __len__(self) -> int:
        return int(self.units.max(initial=-1)) + 1

    def first(self, images: int | None) -> Self:
        """Return a pool of the first `images` rows, or of all of them for None."""
        return type(self)(self.rows[:images], np.unique(self.units[:images], return_inverse=True)[1])

    def take_last(self, units: int) -> tuple[Self, np.ndarray]:
        """Take the last `units`, and return the pool that is left and the rows that are taken."""
        kept = self.units < len(self) - units
        return type(self)(self.rows[kept], self.units[kept]), self.rows[~kept]

    def set_aside(self, share: float, key: str) -> list[np.ndarray]:
        """Return the test, validation and holdout rows. The last two halve the `share` of `<key>.calibration`."""
        half = round(share * len(self) / 2)
        if share and not 0 < 2 * half < len(self):
            unit = "examples" if len(self) == len(self.rows) else "groups"
            raise UserError(f"{key}.calibration={share:g} of {len(self)} {unit} leaves a part with none")
        rest, holdout = self.take_last(half)
        test, validation = rest.take_last(half)
        return [test.rows, validation, holdout]
