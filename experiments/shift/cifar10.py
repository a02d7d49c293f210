"""Monitoring, adaptation and unknown classes, for three seeds of `+experiment=cnn_cifar10_sgd`.

    python experiments/shift/cifar10.py CIFAR10 CIFAR100 OUT [validation]

It goes on from where it was stopped, and writes results/shift_cifar10.csv and results/unknown_cifar10.csv. With
`validation` it uses the validation images and the four extra corruptions, as every choice must, and writes into OUT.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import (
    INFERENCE,
    RESULTS,
    SEEDS,
    Row,
    detected,
    judged,
    measured,
    probabilities,
    publish,
    resumed,
    study,
    summary,
)

from calib_lightning import load
from calib_lightning.base import copy_model
from calib_lightning.bundles import ServedPredictor
from calib_lightning.corruptions import COMMON_CORRUPTIONS, EXTRA_CORRUPTIONS, SEVERITIES, corrupt
from calib_lightning.data import DataLocation, Images, find_images, testing_part, to_unit
from calib_lightning.monitoring import Sample, assess_shift
from calib_lightning.posteriors import refresh_batchnorm

COSTLY = 0.05  # Of accuracy.


@dataclass
class Batches:
    """Random batches of one seed's images. Their class shares vary by chance, as real ones would."""

    bundle: ServedPredictor
    images: Images
    conditions: list[tuple[str, int]]
    seed: int

    def draw(self, size: int, classes: int, *key: int) -> np.ndarray:
        generator, labels = np.random.default_rng([self.seed, size, classes, *key]), self.images.labels
        return generator.permutation(np.flatnonzero(np.isin(labels, generator.permutation(10)[:classes])))[:size]

    def pixels(self, rows: np.ndarray, condition: tuple[str, int] | None = None) -> torch.Tensor:
        assert self.images.resident is not None
        pixels = self.images.resident[rows]
        return corrupt(pixels, *condition, self.seed, ids=torch.from_numpy(rows)) if condition else pixels

    def row(self, kind: str, rows: np.ndarray, pixels: torch.Tensor) -> Row:
        assert self.bundle.reference is not None
        sample, labels = Sample.of(self.bundle, [pixels], INFERENCE), self.images.labels[rows]
        rival = copy_model(self.bundle.calibrated(self.bundle.readout.calibrator))
        refresh_batchnorm(rival, [to_unit(pixels)])
        found = judged(assess_shift(self.bundle, self.bundle.reference, sample, INFERENCE), sample, labels)
        return {"kind": kind} | found | measured("batchnorm_", probabilities(rival, pixels), labels)

    def corrupted(self) -> Iterator[Row]:
        """A condition is costly if it takes 5 points off the accuracy on its 1,000 images."""
        for index, condition in enumerate(self.conditions):
            rows, name = self.draw(1000, 10, index), {"shift": condition[0], "severity": condition[1]}
            yield (whole := self.row("corrupted", rows, pixels := self.pixels(rows, condition)) | name)
            clean = measured("", probabilities(self.bundle, self.pixels(rows)), self.images.labels[rows])
            is_costly = clean["accuracy"] - whole["accuracy"] >= COSTLY
            yield self.row("costly corruption" if is_costly else "mild corruption", rows[:200], pixels[:200])
            if condition[1] == 3:
                rows = self.draw(1000, 2, index)
                yield self.row("two classes, corrupted", rows, self.pixels(rows, condition))

    def clean(self) -> Iterator[Row]:
        kinds = {"clean": 10, "one class": 1, "two classes": 2, "three classes": 3}
        plans = [(kind, *each) for kind in list(kinds)[:3] for each in ((50, 200), (1000, 10))]
        for kind, size, count in [*plans, ("three classes", 1000, 10), ("clean", 200, 300)]:
            for rows in (self.draw(size, kinds[kind], index, 1) for index in range(count)):
                yield self.row(kind, rows, self.pixels(rows))

    def mixed(self) -> Iterator[Row]:
        """Each image has a corruption and a severity of its own."""
        every = np.arange(len(self.images))
        parts = np.array_split(np.random.default_rng(self.seed).permutation(every), len(self.conditions))
        pixels = self.pixels(every)
        for rows, condition in zip(parts, self.conditions, strict=True):
            pixels[rows] = self.pixels(rows, condition)
        for size, count in ((50, 200), (1000, 10)):
            for rows in (self.draw(size, 10, index, 2) for index in range(count)):
                yield self.row("mixed corruptions", rows, pixels[rows])


def main(cifar10: Path, cifar100: Path, out: Path, part: str = "test") -> None:
    shifts, unknown = [], []
    others = find_images(DataLocation(name="cifar100", root=cifar100), "ood")
    outliers = testing_part(others) if part == "test" else others["train"]
    for seed in SEEDS:
        splits = study(
            run := out / f"cifar10_{seed}", "+experiment=cnn_cifar10_sgd", f"data.root={cifar10}", f"seed={seed}"
        )
        bundle, images = load(run / "bundles/sgd+temperature"), getattr(splits, part)
        batches = Batches(
            bundle, images, list(product(COMMON_CORRUPTIONS if part == "test" else EXTRA_CORRUPTIONS, SEVERITIES)), seed
        )
        for rows in (batches.corrupted, batches.clean, batches.mixed):
            shifts.append(resumed(out / f"{part}_{rows.__name__}_{seed}.csv", rows).assign(seed=seed))
        strange = replace(images, source=outliers, rows=np.arange(len(outliers.labels)))
        rows = partial(detected, bundle, images, strange)
        unknown.append(resumed(out / f"{part}_unknown_{seed}.csv", rows).assign(seed=seed))
    every, folder = pd.concat(shifts, ignore_index=True), RESULTS if part == "test" else out
    means = summary(every.drop(columns=["shift", "severity"]), ["kind", "n", "seed"])
    publish("shift_cifar10", means, folder)
    publish("shift_cifar10_corruptions", summary(every.drop(columns=["severity", "seed"]), ["shift"]), folder)
    publish("unknown_cifar10", pd.concat(unknown), folder)
    print(
        means.groupby(["kind", "n"]).mean().round(3).to_string(),
        pd.concat(unknown).groupby("score").mean().round(3),
        sep="\n",
    )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:4]), *sys.argv[4:])
