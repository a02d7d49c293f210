"""Dividing a data set into training, validation, holdout and test images."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch

from calib_lightning.base.errors import UserError, listed
from calib_lightning.base.hashing import derive_seed, digest
from calib_lightning.data.catalogue import DataSettings, read_parts
from calib_lightning.data.framing import choose_preprocessing, losses
from calib_lightning.data.images import Images, to_unit
from calib_lightning.data.sampling import order_for_testing, set_aside, stratified_order
from calib_lightning.data.scan import Scan, report_damage, scan
from calib_lightning.data.sources import DatasetParts, FileSource, Source, testing_part
from calib_lightning.inputs.resize import Resize
from calib_lightning.runtime.console import log

_Part = tuple[Source, np.ndarray]  # A split's rows. Lists of them are in the order of the fields of Splits.


@dataclass(frozen=True)
class Splits:
    train: Images
    validation: Images  # For all that is fitted or chosen after training.
    holdout: Images  # Nothing is fitted on it, so that it can back a guarantee.
    test: Images
    classes: list[str]
    parts: DatasetParts  # All the stored images, of which the splits are rows.
    test_rows: np.ndarray  # Before `data.limit_test`.
    warnings: list[str]

    @property
    def training_fingerprint(self) -> str:
        """Of the images that make a run the run it is. Where nothing is trained, those are the stored test set."""
        if len(self.train):
            return digest(self.train.fingerprint, self.validation.fingerprint, self.classes)
        labels = self.test.source.labels
        return digest(self.test.source.fingerprint(np.arange(len(labels))), labels, self.classes)

    @cached_property
    def training_content(self) -> str:
        """Of what the files hold that `training_fingerprint` knows by name and size."""
        if len(self.train):
            return digest(self.train.contents, self.validation.contents)
        return digest(self.test.source.contents(np.arange(len(self.test.source.labels))))

    @cached_property
    def test_content(self) -> str:
        """Of all the test images, whatever `data.limit_test` is."""
        source, rows = self.test.source, np.sort(self.test_rows)
        return digest(source.fingerprint(rows), source.contents(rows), rows, source.labels[rows])

    @property
    def division(self) -> str:
        """A digest of which stored image is in which split, whatever size a model reads them at."""
        parts = (self.train, self.validation, self.holdout)
        each_part = (
            digest(each.source.fingerprint(each.rows), each.contents, each.rows, each.labels) for each in parts
        )
        return digest(self.classes, *each_part)

    @property
    def description(self) -> str:
        sizes = (f"{len(part):,} {name}" for name, part in vars(self).items() if isinstance(part, Images) and len(part))
        shape = "×".join(map(str, self.test.preprocessing.shape))
        bounds = self.test.preprocessing.pixel_range
        depth = f" Values from {bounds[0]:g} to {bounds[1]:g} are read as black to white." if bounds else ""
        classes = f"{len(self.classes):,} classes ({listed(self.classes, 4)})"
        return f"Images of {shape} in {classes}: {', '.join(sizes)}.{depth}"

    def table(self) -> pd.DataFrame:
        """splits.csv: each stored image by its path, or by its row in its part, with its split and its class."""
        tables = []
        for part, source in self.parts.items():
            split = np.full(len(source.labels), "unused", object)
            for name, images in vars(self).items():
                if isinstance(images, Images) and images.source is source:
                    split[images.rows] = name
            rows, labels = range(len(split)), np.array(source.classes, object)[source.labels]
            where: dict[str, object] = (
                {"path": [*map(source.name, rows)]} if isinstance(source, FileSource) else {"part": part, "row": rows}
            )
            tables.append(pd.DataFrame(where | {"split": split, "label": labels}))
        return pd.concat(tables)

    def channel_statistics(self) -> tuple[list[float], list[float]]:
        """The mean and standard deviation of each channel, over a thousand training images."""
        batches = (to_unit(batch.cpu()).double() for batch in self.train.first(1000).batches(100))
        sums = sum(torch.stack([x.pow(power).sum((0, 2, 3)) for power in range(3)]) for x in batches)
        assert isinstance(sums, torch.Tensor)
        mean, mean_square = sums[1:] / sums[0]
        return mean.tolist(), (mean_square - mean**2).clamp(min=1e-4).sqrt().tolist()


def _take_last(rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    cut = max(len(rows) - count, 0)
    return rows[:cut], rows[cut:]


def make_splits(settings: DataSettings, device: torch.device, resize: Resize | None = None) -> Splits:
    return split(read_parts(settings), settings, device, resize or Resize())


def split(dataset: DatasetParts, settings: DataSettings, device: torch.device, resize: Resize) -> Splits:
    """Every chosen image is decoded once here, so that all the damaged ones are known before any work."""
    parts = _for_audit(dataset, settings) if settings.is_audit else _for_training(dataset, settings)
    (test_source, test_rows), floats = parts[-1], settings.pixel_range is not None
    parts[-1] = test_source, test_rows[: settings.limit_test]
    scans = [scan(*part, floats) for part in parts]
    report_damage([sentence for each in scans for sentence in each.damaged.values()], settings.skip_damaged)
    preprocessing = choose_preprocessing(settings, scans, resize)
    if settings.shift >= min(preprocessing.height, preprocessing.width) and not settings.is_audit:
        raise UserError(
            f"data.shift={settings.shift} moves a {preprocessing.height}×{preprocessing.width} image out of its frame"
        )

    def images(source: Source, rows: np.ndarray, found: Scan) -> Images:
        if len(rows) and len(rows) == len(found.damaged):
            raise UserError("skipping the damaged images leaves a split with none")
        return Images(source, found.readable(rows), preprocessing, device, settings.resident_gb * 1e9, settings.workers)

    train, validation, holdout, test = (images(*part, found) for part, found in zip(parts, scans, strict=True))
    warnings = [*losses(preprocessing, scans[-1]), *_repeats(test, [train, validation, holdout])]
    return Splits(train, validation, holdout, test, test.source.classes, dataset, test_rows, warnings)


def _repeats(test: Images, others: list[Images]) -> Iterator[str]:
    if len(again := np.flatnonzero(np.isin(test.contents, np.concatenate([each.contents for each in others])))):
        yield (
            f"{len(again):,} of the {len(test):,} test images are also among those for training or calibration, such "
            f"as {test.source.name(test.rows[again[0]])}: the results flatter the model"
        )


def _for_training(dataset: DatasetParts, settings: DataSettings) -> list[_Part]:
    source = dataset["train"]
    rows = stratified_order(source.labels, derive_seed(settings.split_seed, "train"))
    test_source = testing_part(dataset)
    if test_source is source:
        rows, test = _take_last(rows, max(1, round(settings.test * len(rows))))
    else:
        test = order_for_testing(test_source, settings.split_seed)
    if len(dataset) == 3:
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
    return [(source, train), (source, validation), (source, holdout), (test_source, test)]


def _for_audit(dataset: DatasetParts, settings: DataSettings) -> list[_Part]:
    source = testing_part(dataset)
    test, validation, holdout = set_aside(
        order_for_testing(source, settings.split_seed), settings.calibration or 0, "data"
    )
    return [(source, rows) for rows in (test[:0], validation, holdout, test)]
