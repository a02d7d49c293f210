"""A data set as training, validation, holdout and test images. A group of images is never divided."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch

from calib_lightning.base import Resize, UserError, derive_seed, digest, listed, log
from calib_lightning.data.catalogue import DataSettings, read_parts
from calib_lightning.data.duplicates import Decisions, Duplicates
from calib_lightning.data.framing import AskedRange, choose_preprocessing, pixel_range, preprocessing_warnings
from calib_lightning.data.images import Images, to_unit
from calib_lightning.data.sampling import Pool, order_for_testing, stratified_order
from calib_lightning.data.scanning import Scan, report_damage, scan
from calib_lightning.data.sources import SPLITS, DatasetParts, FileSource, Part, Source, testing_part

_LEAST_HOLDOUT, _MOST_HOLDOUT = 0.05, 1 / 3  # Shares of the training set, under `auto`.
_UNDIVIDED = (
    " There are {:,} groups, and no group is divided. They come from data.group_column, and from copies of an image "
    "unless data.duplicates=keep."
)

_TELLTALE = 0.25  # The share of a constant's errors that is left once a slice column is known.


def divide(dataset: DatasetParts, settings: DataSettings) -> list[Part]:
    """The training, validation, holdout and test images."""
    return _for_audit(dataset, settings) if settings.is_audit else _for_training(dataset, settings)


def _for_training(dataset: DatasetParts, settings: DataSettings) -> list[Part]:
    source, test_source, seed = dataset["train"], testing_part(dataset), settings.split_seed
    pool = Pool.of(source, stratified_order(source.labels, derive_seed(seed, "train")), seed)
    units = len(pool)
    if test_source is source:
        pool, test = pool.take_last(max(1, round(settings.test * len(pool))))
    else:
        test = order_for_testing(test_source, seed)
    given = {name: each for name, each in dataset.items() if each is not source and each is not test_source}
    if settings.name == "csv" and test_source is dataset.get("validation"):
        log.warning("the table has no test rows, so its validation rows are tested on: ours come out of its train rows")
    if settings.name != "csv" and "validation" in given:
        del given["validation"]
        log.warning("the data's own validation part is not used: ours comes out of its training part")

    pool, kept = pool.first(settings.limit_train), []
    sizes = {"validation": max(1, round(settings.validation * len(pool))), "holdout": _holdout(settings, len(pool))}
    for name, size in sizes.items():
        pool, rows = pool.take_last(0 if name in given else size)
        kept.append((given[name], order_for_testing(given[name], seed)) if name in given else (source, rows))
    if len(absent := np.setdiff1d(source.labels, source.labels[pool.rows])):
        few = "" if source.groups is None else _UNDIVIDED.format(units)
        raise UserError(
            f"the {len(pool.rows)} images left for training miss some of the {len(source.classes)} classes, such as "
            f"{source.classes[absent[0]]!r}: raise data.limit_train, or lower data.validation and data.holdout.{few}"
        )
    return [(source, pool.rows), *kept, (test_source, test)]


def _holdout(settings: DataSettings, units: int) -> int:
    """Where even the largest share could guarantee nothing, `auto` leaves the images to training."""
    if settings.holdout != "auto":
        return round(settings.holdout * units)
    assert settings.holdout_range is not None
    (fewest, enough), least, most = settings.holdout_range, round(_LEAST_HOLDOUT * units), int(_MOST_HOLDOUT * units)
    return least if most < fewest else max(least, min(enough, most))


def _for_audit(dataset: DatasetParts, settings: DataSettings) -> list[Part]:
    source = testing_part(dataset)
    pool = Pool.of(source, order_for_testing(source, settings.split_seed), settings.split_seed)
    test, validation, holdout = pool.set_aside(settings.calibration or 0, "data")
    return [(source, rows) for rows in (test[:0], validation, holdout, test)]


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
    duplicates: Duplicates | None = None  # Unless they are kept where they fall.

    @property
    def training_fingerprint(self) -> str:
        """Of the images that make a run the run it is. Where nothing is trained, those are the stored test set."""
        if len(self.train):
            return digest(self.train.fingerprint, self.validation.fingerprint, self.classes)
        labels = self.test.source.labels
        return digest(self.test.source.fingerprint(np.arange(len(labels))), labels, self.classes)

    @property
    def undivided_fingerprint(self) -> str:
        """Of the images for training, however many of them the holdout takes."""
        source = self.train.source
        return digest(source.fingerprint(np.arange(len(source.labels))), source.labels, self.validation.fingerprint)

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
        sizes = (
            f"{len(part):,} {name}" + ("" if part.groups is None else f" in {part.independent:,} groups")
            for name, part in vars(self).items()
            if isinstance(part, Images) and len(part)
        )
        shape = "×".join(map(str, self.test.preprocessing.shape))
        bounds = self.test.preprocessing.pixel_range
        depth = f" Values from {bounds[0]:g} to {bounds[1]:g} are read as black to white." if bounds else ""
        classes = f"{len(self.classes):,} classes ({listed(self.classes, 4)})"
        return f"Images of {shape} in {classes}: {', '.join(sizes)}.{depth}"

    def table(self) -> pd.DataFrame:
        """splits.csv: each stored image by its path, or by its row in its part, with its split and its class."""
        tables = []
        for part, source in self.parts.items():
            split = self.split_names(source)
            rows, labels = range(len(split)), np.array(source.classes, object)[source.labels]
            where: dict[str, object] = (
                {"path": [*map(source.name, rows)]} if isinstance(source, FileSource) else {"part": part, "row": rows}
            )
            groups = {} if source.groups is None else {"group": source.groups}
            tables.append(pd.DataFrame(where | {"split": split, "label": labels} | groups))
        return pd.concat(tables)

    @property
    def fitted_on(self) -> list[Part]:
        """All but the test images."""
        return [(each.source, each.rows) for each in (self.train, self.validation, self.holdout) if len(each)]

    def split_names(self, source: Source) -> np.ndarray:
        """Returns the split of each of the `source`'s images."""
        names = np.full(len(source.labels), "unused", object)
        for name, images in vars(self).items():
            if isinstance(images, Images) and images.source is source:
                names[images.rows] = name
        return names

    def channel_statistics(self) -> tuple[list[float], list[float]]:
        """The mean and standard deviation of each channel, over a thousand training images."""
        batches = (to_unit(batch.cpu()).double() for batch in self.train.first(1000).batches(100))
        sums = sum(torch.stack([x.pow(power).sum((0, 2, 3)) for power in range(3)]) for x in batches)
        assert isinstance(sums, torch.Tensor)
        mean, mean_square = sums[1:] / sums[0]
        return mean.tolist(), (mean_square - mean**2).clamp(min=1e-4).sqrt().tolist()


def make_splits(
    settings: DataSettings,
    device: torch.device,
    resize: Resize | None = None,
    labels: Sequence[str] = (),
    decided: Decisions | None = None,
) -> Splits:
    """`labels` are the names of the model's outputs, if it has any. `decided` is what a run has stored of its twins."""
    return split(read_parts(settings, labels), settings, device, resize or Resize(), decided)


def split(
    dataset: DatasetParts,
    settings: DataSettings,
    device: torch.device,
    resize: Resize,
    decided: Decisions | None = None,
) -> Splits:
    """Every chosen image is decoded once here, so that all the damaged ones are known before any work."""
    duplicates = Duplicates(dict(decided or {})) if settings.duplicates == "group" else None
    parts, left_out = _divided(dataset, settings, duplicates)
    (test_source, test_rows), floats = parts[-1], settings.pixel_range is not None
    parts[-1] = test_source, test_rows[: settings.limit_test]
    scans = [scan(*part, floats, settings.page) for part in parts]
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
    warnings = [
        *left_out,
        *preprocessing_warnings(preprocessing, scans[-1]),
        *repeats(test, [train, validation, holdout]),
    ]
    labels = np.concatenate([each.labels for each in (train, validation, holdout, test)])
    for name, each in zip(SPLITS, (train, validation, holdout, test), strict=True):
        warnings += lacking(name, each, labels)
    warnings += telltale_slices(train if len(train) else test)
    return Splits(train, validation, holdout, test, test.source.classes, dataset, test_rows, warnings, duplicates)


def _divided(
    dataset: DatasetParts, settings: DataSettings, duplicates: Duplicates | None
) -> tuple[list[Part], list[str]]:
    """Returns the splits' rows, and a warning for each split that has lost some to their copies."""
    if duplicates is None:
        return divide(dataset, settings), []
    for source in [testing_part(dataset)] if settings.is_audit else dataset.values():
        duplicates.group(source)
    parts = duplicates.separated(divided := divide(dataset, settings))
    return parts, [
        f"{len(before) - len(after):,} of the {len(before):,} {name} images are left out, since another split has a "
        "copy or a near copy of each, or an image of its group"
        for name, (_, before), (_, after) in zip(SPLITS, divided, parts, strict=True)
        if len(after) < len(before)
    ]


def load_like(
    model: Images, source: Source, rows: np.ndarray, asked: AskedRange, skip_damaged: bool
) -> tuple[Images, list[str]]:
    """Other images, checked and brought to the shape of the `model` ones, with warnings of what that loses."""
    own = model.preprocessing
    found = scan(source, rows, asked is not None, own.page)
    report_damage(list(found.damaged.values()), skip_damaged and len(found.damaged) < len(rows))
    preprocessing = replace(own, pixel_range=own.pixel_range or pixel_range(asked, [found]))
    images = replace(model, source=source, rows=found.readable(rows), preprocessing=preprocessing)
    return images, list(preprocessing_warnings(preprocessing, found))


def repeats(test: Images, others: list[Images]) -> Iterator[str]:
    """Warnings of test images, and groups of them, that a model has been fitted on."""
    flatter = "the results flatter the model"
    if len(again := np.flatnonzero(np.isin(test.contents, np.concatenate([each.contents for each in others])))):
        yield (
            f"{len(again):,} of the {len(test):,} test images are also among those for training or calibration, such "
            f"as {test.source.name(test.rows[again[0]])}: {flatter}"
        )
    known = {group for each in others if each.groups is not None for group in each.groups}
    if test.groups is not None and (shared := sorted(known.intersection(test.groups))):
        yield f"{len(shared):,} of the test groups are also among those for training, such as {shared[0]!r}: {flatter}"


def lacking(split: str, images: Images, labels: np.ndarray) -> Iterator[str]:
    """A warning, if a split that has any images has none of some classes among these `labels`."""
    present = np.unique(labels)
    if len(images) and len(absent := np.setdiff1d(present, images.labels)):
        names = listed((images.source.classes[label] for label in absent), 4)
        yield f"the {split} split has no image of {len(absent):,} of the {len(present):,} classes: {names}"


def telltale_slices(images: Images) -> Iterator[str]:
    """Warnings of slice columns, such as the site, from which alone the label can all but be told."""
    constant_errors = len(images) - np.bincount(images.labels).max()
    for column, values in images.source.slices.items():
        counts = pd.crosstab(values[images.rows], images.labels).to_numpy()
        # One image of each value is taken to be wrong, or a column of many rare values would seem to tell everything.
        errors = len(images) - counts.max(axis=1).sum()
        if errors + len(counts) <= _TELLTALE * constant_errors:
            yield (
                f"the column {column!r} alone gives the label of {1 - errors / len(images):.0%} of the images, so a "
                "model may learn that and not the classes: test it where the two do not go together"
            )
