"""`data.folds`: stratified cross-validation that divides no group, in which every image gets one out-of-fold answer."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from calib_lightning.base import UserError
from calib_lightning.data.images import Images
from calib_lightning.data.sampling import SplitPool


@dataclass(frozen=True)
class Folds:
    """The folds of a run's labelled images.

    Each fold's model is trained and tuned on the other folds. Within those, the same images always serve for tuning,
    so no model is trained on them, and they can show what the folds' mean makes of new images.
    """

    count: int
    numbers: np.ndarray  # For each row of the source, its fold, or −1 if it is not used.
    training: Images
    tuning: Images

    @classmethod
    def of(cls, images: Images, count: int, tuning_share: float, seed: int) -> Self:
        """Divide images that come in a stratified order. Refuse them if some fold's model would lack a class."""
        source = images.source
        pool = SplitPool.of(source, images.rows, seed)
        training_pool, tuning_rows = pool.take_last(max(2, round(tuning_share * len(pool))))
        if len(training_pool) < count:
            unit = "images" if source.groups is None else "groups"
            raise UserError(f"data.folds={count} needs {count + 2} {unit} or more, and there are {len(pool)}")
        numbers = np.full(len(source.labels), -1)
        # Any stretch of a stratified order is stratified. The tuning images count down, to even out the rounding.
        numbers[training_pool.rows] = training_pool.units * count // len(training_pool)
        tuning_units = pool.units[pool.units >= len(training_pool)] - len(training_pool)
        numbers[tuning_rows] = count - 1 - tuning_units * count // (len(pool) - len(training_pool))
        folds = cls(count, numbers, replace(images, rows=training_pool.rows), replace(images, rows=tuning_rows))
        for fold in range(count):
            if len(absent := np.setdiff1d(images.labels, folds.outside(fold, folds.training).labels)):
                unit = "images" if source.groups is None else "groups"
                raise UserError(
                    f"the class {source.classes[absent[0]]!r} has too few {unit} for data.folds={count}: one fold's "
                    "model would never see it. Label more of it, merge it with another class, or leave it out"
                )
        return folds

    def inside(self, fold: int, images: Images) -> Images:
        """Return those of the images that are in this fold."""
        return replace(images, rows=images.rows[self.numbers[images.rows] == fold])

    def outside(self, fold: int, images: Images) -> Images:
        return replace(images, rows=images.rows[self.numbers[images.rows] != fold])
