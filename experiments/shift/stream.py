"""The stream's alarm beside the alarm of each batch, and the interval that labels give.

    python experiments/shift/stream.py BUNDLE IMAGES OUT PART

IMAGES are class folders that the bundle has not seen. They stand for the population: every trial draws its own
reference and its own batches from them, with replacement. PART is `rate`, `recurring`, `power` or `labels`, and each
writes results/stream_PART.csv. It goes on from what it has left in OUT.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from common import INFERENCE, Row, publish, resumed

from calib_lightning import load
from calib_lightning.corruptions import corrupt
from calib_lightning.data import to_bytes
from calib_lightning.metrics import Z_95, clopper_pearson, pick_one_per_group
from calib_lightning.monitoring import Batch, History, Sample, Tally, observe_outputs
from calib_lightning.monitoring.drift import Histograms
from calib_lightning.monitoring.labels import accuracy_interval
from calib_lightning.monitoring.stream import run_stream_test

RATE = 0.05
BATCH = 200
CLEAN_BATCHES = 20
SHIFTED_BATCHES = 50
REFERENCE_SIZES = 300, 2500
SHIFTS = [*(("blurred", share) for share in (0.05, 0.1, 0.2)), ("first_class", 0.1)]
# From a batch's index, the file or the patient that each of its images shows.
RECURRING: dict[str, Callable[[int, np.random.Generator], np.ndarray]] = {
    "new patients, 4 images each": lambda index, _: np.repeat(np.arange(50 * index, 50 * index + 50), 4),
    "300 patients who return": lambda _, generator: generator.integers(300, size=BATCH),
    "a growing folder": lambda index, _: np.arange(40 * (index + 1)),
    "a fifth are the same 40 files": lambda index, _: np.r_[:40, 40 + 160 * index : 200 + 160 * index],
}


@dataclass
class Population:
    """What the bundle makes of N images, and in rows N to 2N of the same ones with blur."""

    scalars: np.ndarray  # [2N, S]
    answers: np.ndarray
    confidence: np.ndarray
    labels: np.ndarray

    @classmethod
    def observe(cls, bundle_folder: Path, images: Path, stored: Path) -> Self:
        if not stored.exists():
            bundle = load(bundle_folder)
            assert bundle.reference is not None
            paths = sorted(images.glob("*/*"))
            clean = to_bytes(bundle.read(*paths))
            blurred = corrupt(clean, "defocus_blur", 3, 0)
            sample = Sample.of(bundle, [*clean.split(500), *blurred.split(500)], INFERENCE)
            observed = observe_outputs(bundle.calibrated(torch.nn.Identity()), sample.inputs, INFERENCE)
            probs = bundle.reference.probabilities(observed.log_probs)
            scalars = np.stack(list(bundle.reference.scalars(sample, observed).values()), 1)
            labels = np.tile([bundle.classes.index(path.parent.name) for path in paths], 2)
            np.savez(stored, scalars=scalars, answers=probs.argmax(1), confidence=probs.max(1), labels=labels)
        return cls(**np.load(stored))

    def draw(self, generator: np.random.Generator, size: int, blurred: float = 0, first_class: float = 0) -> np.ndarray:
        """Draw rows, of which these shares are blurred, or are replaced by images of the first class."""
        count = len(self.labels) // 2
        rows = generator.integers(count, size=size)
        of_first_class = generator.choice(np.flatnonzero(self.labels[:count] == 0), size)
        rows = np.where(generator.random(size) < first_class, of_first_class, rows)
        return np.where(generator.random(size) < blurred, rows + count, rows)

    def reference(self, generator: np.random.Generator, size: int) -> Histograms:
        rows = self.draw(generator, size)
        return Histograms.of(self.scalars[rows], self.labels[rows], self.answers[rows], self.labels.max() + 1)

    def tested(self, rows: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        return {str(number): values for number, values in enumerate(self.scalars[rows].T)}, self.answers[rows]

    def tally(self, reference: Histograms, rows: np.ndarray) -> Tally:
        return Tally.of(reference, *self.tested(rows))

    def has_drift(self, reference: Histograms, rows: np.ndarray) -> bool:
        return reference.test(*self.tested(rows), reference.sizes / reference.sizes.sum(), RATE).found


def has_alarm(reference: Histograms, tallies: list[Tally | None]) -> bool:
    return run_stream_test(reference, tallies, RATE).alarm_index is not None


def rate(population: Population, generator: np.random.Generator, size: int) -> Iterator[Row]:
    """Clean streams. The endless one is the population's own shares at 10⁹ images, which finds any bound that fails."""
    everyone = np.arange(len(population.labels) // 2)
    alarms = []
    for _ in range(100):
        reference = population.reference(generator, size)
        stream = population.draw(generator, 300 * BATCH).reshape(-1, BATCH)
        alarms.append(has_alarm(reference, [population.tally(reference, rows) for rows in stream]))
    yield {"reference": size, "stream": "300 batches", "trials": len(alarms), "alarms": np.mean(alarms)}
    alarms = []
    for _ in range(1000):
        reference = population.reference(generator, size)
        whole = population.tally(reference, everyone)
        times = 10**9 // whole.images
        below = {name: [times * count for count in counts] for name, counts in whole.below.items()}
        endless = Tally(times * whole.images, below, [times * count for count in whole.predicted])
        alarms.append(has_alarm(reference, [endless]))
    yield {"reference": size, "stream": "endless", "trials": len(alarms), "alarms": np.mean(alarms)}


def recurring(population: Population, generator: np.random.Generator, name: str) -> Iterator[Row]:
    """Clean streams of 30 batches whose units recur. A patient's images are all alike, which is the worst case."""
    alarms = []
    for _ in range(100):
        reference = population.reference(generator, 2500)
        row_of_unit = population.draw(generator, 10_000)
        history = History()
        unaware: list[Tally | None] = []
        for index in range(30):
            units = RECURRING[name](index, generator)
            images = SimpleNamespace(contents=units, groups=None)
            if "patients" in name:
                images = SimpleNamespace(contents=generator.integers(2**62, size=len(units)), groups=units.tolist())
            is_new, first_seen = history.find_new(str(index), images)  # type: ignore[arg-type]
            new = units[is_new]
            tally = population.tally(reference, row_of_unit[new[pick_one_per_group(new, index)]])
            history.batches[str(index)] = Batch("", first_seen=first_seen, tally=tally)
            unaware.append(population.tally(reference, row_of_unit[units]))
        tallies = [batch.tally for batch in history.batches.values()]
        alarms.append((has_alarm(reference, tallies), has_alarm(reference, unaware)))
    ours, if_all_counted = np.mean(alarms, axis=0)
    yield {"stream": name, "trials": len(alarms), "alarms": ours, "if_all_counted": if_all_counted}


def power(population: Population, generator: np.random.Generator, size: int, shift: tuple[str, float]) -> Iterator[Row]:
    """A shift that begins after 20 clean batches, and lasts for 50."""
    kind, share = shift
    delays, drifts = [], []
    for _ in range(40):
        reference = population.reference(generator, size)
        clean = population.draw(generator, CLEAN_BATCHES * BATCH).reshape(-1, BATCH)
        shifted = population.draw(generator, SHIFTED_BATCHES * BATCH, **{kind: share}).reshape(-1, BATCH)
        tallies = [population.tally(reference, rows) for rows in (*clean, *shifted)]
        index = run_stream_test(reference, tallies, RATE).alarm_index
        delays.append(np.inf if index is None or index < CLEAN_BATCHES else index + 1 - CLEAN_BATCHES)
        drifts += [population.has_drift(reference, rows) for rows in shifted[:2]]
    row = {"reference": size, "shift": kind, "share": share, "batches_with_drift": np.mean(drifts)}
    yield row | {"stream_alarms": np.isfinite(delays).mean(), "median_delay": np.median(delays)}


def prediction_powered(right: np.ndarray, confidence: np.ndarray, labelled: int) -> tuple[float, float]:
    """Prediction-powered inference: regression on the confidence, with the correction for a finite batch."""
    sample_right, sample_confidence = right[:labelled], confidence[:labelled]
    slope = np.cov(sample_right, sample_confidence)[0, 1] / sample_confidence.var(ddof=1)
    residuals = sample_right - slope * sample_confidence
    middle = residuals.mean() + slope * confidence.mean()
    reach = Z_95 * residuals.std(ddof=1) * np.sqrt(1 / labelled - 1 / len(right))
    return middle - reach, middle + reach


def labels(population: Population, generator: np.random.Generator, pool: str, labelled: int) -> Iterator[Row]:
    """Batches of 1,000 images. A batch of the most confident fifth stands for a model that is seldom wrong."""
    count = len(population.labels) // 2
    pools = {"all": np.arange(count), "most confident": np.argsort(-population.confidence[:count])[: count // 5]}
    ours = [accuracy_interval(right, labelled, 1000) for right in range(labelled + 1)]
    trials = []
    for _ in range(4000):
        rows = generator.choice(pools[pool], 1000)
        right = (population.answers[rows] == population.labels[rows]).astype(float)
        intervals = {
            "ours": ours[int(right[:labelled].sum())],
            "clopper_pearson": clopper_pearson(right[:labelled].sum(), labelled),
            "prediction_powered": prediction_powered(right, population.confidence[rows], labelled),
        }
        trial = {"accuracy": right.mean()}
        for name, (low, high) in intervals.items():
            trial |= {f"{name}_covers": float(low <= right.mean() <= high), f"{name}_width": float(high - low)}
        trials.append(trial)
    yield {"images": pool, "labels": labelled} | pd.DataFrame(trials).mean().to_dict()


def main() -> None:
    bundle, images, out, part = sys.argv[1:]
    Path(out).mkdir(parents=True, exist_ok=True)
    population = Population.observe(Path(bundle), Path(images), Path(out, "population.npz"))
    parts: dict[str, tuple[Callable[..., Iterator[Row]], list[Any]]] = {
        "rate": (rate, [REFERENCE_SIZES]),
        "recurring": (recurring, [RECURRING]),
        "power": (power, [REFERENCE_SIZES, SHIFTS]),
        "labels": (labels, [("all", "most confident"), (30, 100, 612)]),
    }
    simulate, choices = parts[part]
    table = pd.concat(
        resumed(Path(out, f"{part}_{seed}.csv"), partial(simulate, population, np.random.default_rng(seed), *case))
        for seed, case in enumerate(product(*choices))
    )
    print(table.to_string())
    publish(f"stream_{part}", table)


if __name__ == "__main__":
    main()
