"""Seeded, stratified splits."""

import os
from dataclasses import dataclass

import numpy as np
import torch

from calib_lightning._console import log
from calib_lightning._errors import UserError
from calib_lightning._hashing import derive_seed, digest
from calib_lightning.data.catalogue import DataSettings, read_stored
from calib_lightning.data.frames import Frame, survey
from calib_lightning.data.images import Images, to_unit
from calib_lightning.data.sources import Source

_SIZE_FOR_ANY_MODEL = 64  # Pixels a side, for photographs given to a model that has no size of its own.


@dataclass(frozen=True)
class Splits:
    train: Images
    validation: Images  # For all that is fitted or chosen after training.
    holdout: Images  # Nothing is fitted on it, so that it can back a guarantee.
    test: Images
    classes: list[str]

    @property
    def training_fingerprint(self) -> str:
        return digest(self.train.fingerprint, self.validation.fingerprint, self.classes)

    @property
    def division(self) -> str:
        """A digest of which stored image is in which split, whatever size a model reads them at."""
        parts = (self.train, self.validation, self.holdout)
        return digest(
            self.classes, *(digest(each.source.fingerprint(each.rows), each.rows, each.labels) for each in parts)
        )

    def channel_statistics(self) -> tuple[list[float], list[float]]:
        """The mean and standard deviation of each channel, over a thousand training images."""
        batches = (to_unit(batch.cpu()).double() for batch in self.train.first(1000).batches(100))
        sums = sum(torch.stack([x.pow(power).sum((0, 2, 3)) for power in range(3)]) for x in batches)
        assert isinstance(sums, torch.Tensor)
        mean, mean_square = sums[1:] / sums[0]
        return mean.tolist(), (mean_square - mean**2).clamp(min=1e-4).sqrt().tolist()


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


def _take_last(rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    cut = max(len(rows) - count, 0)
    return rows[:cut], rows[cut:]


def make_splits(
    settings: DataSettings,
    device: torch.device,
    model_size: int | None = None,
    crop: float = 1.0,
    interpolation: str = "bilinear",
) -> Splits:
    """Read and split the data. The last three arguments are the model's own way of framing a photograph."""
    stored = read_stored(settings)
    source = stored["train"]
    rows = stratified_order(source.labels, derive_seed(settings.split_seed, "train"))
    test_source = stored.get("test") or stored.get("validation") or source
    if test_source is source:
        rows, test_rows = _take_last(rows, max(1, round(settings.test * len(rows))))
    else:
        test_rows = order_for_testing(test_source, settings.split_seed)
    if len(stored) == 3:
        log.warning("the data's own validation part is not used: ours comes out of its training part")

    rows = rows[: settings.limit_train]
    rest, validation = _take_last(rows, max(1, round(settings.validation * len(rows))))
    train, holdout = _take_last(rest, round(settings.holdout * len(rows)))
    present = np.unique(source.labels[train])
    if len(present) < len(np.unique(source.labels)):
        raise UserError(
            f"the {len(train)} images left for training miss some of the {len(source.classes)} classes: "
            "raise data.limit_train, or lower data.validation and data.holdout"
        )
    if unseen := [source.classes[label] for label in np.setdiff1d(test_source.labels, present)]:
        log.warning("%d classes have test images but no training image, such as '%s'", len(unseen), unseen[0])

    frame = _choose_frame(settings, source, rows, model_size, crop, interpolation)
    if settings.shift >= min(frame.height, frame.width):
        raise UserError(f"data.shift={settings.shift} moves a {frame.height}×{frame.width} image out of its frame")
    workers = min(8, (os.cpu_count() or 1) - 1) if settings.workers is None else settings.workers

    def images(source: Source, rows: np.ndarray) -> Images:
        return Images(source, rows, frame, device, settings.resident_gb * 1e9, workers)

    test = images(test_source, test_rows[: settings.limit_test])
    return Splits(images(source, train), images(source, validation), images(source, holdout), test, source.classes)


def _choose_frame(
    settings: DataSettings, source: Source, rows: np.ndarray, model_size: int | None, crop: float, interpolation: str
) -> Frame:
    """Images of one modest size keep it. Others take the model's."""
    channels, size = (3, None) if settings.name == "imagenet" else survey(source, rows.tolist())
    side = settings.image_size or model_size or _SIZE_FOR_ANY_MODEL
    if size is not None and settings.image_size is None and max(size) <= max(side, _SIZE_FOR_ANY_MODEL):
        return Frame(channels, *size)
    return Frame(channels, side, side, crop, interpolation)
