"""Dividing a data set into training, validation, holdout and test images. A group of images is never divided."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch

from calib_lightning.base import Resize, UserError, derive_seed, digest, log, quote_names
from calib_lightning.data.catalogue import DataSettings, read_run_data
from calib_lightning.data.duplicates import DuplicateDecisions, Duplicates
from calib_lightning.data.folds import Folds
from calib_lightning.data.framing import (
    PixelRangeSetting,
    choose_pixel_range,
    choose_preprocessing,
    preprocessing_warnings,
)
from calib_lightning.data.images import Images, to_unit
from calib_lightning.data.preprocessing import Preprocessing
from calib_lightning.data.sampling import SplitPool, order_for_testing, stratified_order
from calib_lightning.data.scanning import ImageScan, report_damage, scan_images
from calib_lightning.data.sources import SPLIT_DISPLAY_NAMES, DatasetParts, FileSource, Source, SourceRows, testing_part

_LEAST_HOLDOUT = 0.05  # The smallest share of the training set that `data.holdout=auto` takes.
_MOST_HOLDOUT = 1 / 3  # The largest share that it takes.
_GROUPS_HINT = (
    " There are {:,} groups, and no group is divided. They come from data.group_column, and from copies of an image "
    "unless data.duplicates=keep."
)
# A slice column gives the label away if guessing from it leaves at most this share of the majority class's errors.
_TELLTALE_ERROR_RATIO = 0.25


@dataclass(frozen=True)
class Splits:
    """A run's training, validation, holdout and test images."""

    train: Images
    validation: Images  # For all that is fitted or chosen after training.
    holdout: Images  # Nothing is fitted on it, so that it can back a guarantee.
    test: Images
    classes: list[str]
    parts: DatasetParts  # All the stored images, of which the splits are rows.
    test_rows: np.ndarray  # All the test rows, before `data.limit_test` cuts them short.
    warnings: list[str]
    duplicates: Duplicates | None = None  # The search for copies. None under `data.duplicates=keep`.
    # Under cross-validation, `validation` is every fold's images, for their out-of-fold answers. So is `test`, unless
    # the data has a test part. There is no holdout, and `train` is what some fold's model is trained on.
    folds: Folds | None = None

    @property
    def tests_out_of_fold(self) -> bool:
        return self.folds is not None and self.test.source is self.train.source

    @property
    def untrained(self) -> Images:
        """The validation images that no model is trained on. Under cross-validation, that is only some of them."""
        return self.folds.tuning if self.folds else self.validation

    @property
    def count(self) -> int:
        """The number of images in all the splits."""
        if self.folds:
            return len(self.validation) + (0 if self.tests_out_of_fold else len(self.test))
        return sum(map(len, (self.train, self.validation, self.holdout, self.test)))

    def of_fold(self, fold: int) -> "Splits":
        """Return the splits of one fold's model, whose test images are that fold."""
        folds = self.folds
        assert folds is not None
        test = folds.inside(fold, self.validation)
        train = folds.outside(fold, folds.training)
        validation = folds.outside(fold, folds.tuning)
        return replace(self, train=train, validation=validation, test=test, test_rows=test.rows, folds=None)

    @property
    def training_fingerprint(self) -> str:
        """A digest of the images that identify the run. Where nothing is trained, those are the stored test set."""
        if self.folds:
            return digest(self.train.fingerprint, self.validation.fingerprint, self.classes, self.folds.numbers)
        if len(self.train):
            return digest(self.train.fingerprint, self.validation.fingerprint, self.classes)
        labels = self.test.source.labels
        return digest(self.test.source.fingerprint(np.arange(len(labels))), labels, self.classes)

    @property
    def undivided_fingerprint(self) -> str:
        """A digest of the images for training that does not depend on how many of them the holdout takes."""
        source = self.train.source
        return digest(source.fingerprint(np.arange(len(source.labels))), source.labels, self.validation.fingerprint)

    @cached_property
    def training_content(self) -> str:
        """A digest of the bytes of the files that `training_fingerprint` knows only by name and size."""
        if len(self.train):
            return digest(self.train.contents, self.validation.contents)
        return digest(self.test.source.contents(np.arange(len(self.test.source.labels))))

    @cached_property
    def test_content(self) -> str:
        """A digest of all the test images, whatever `data.limit_test` is."""
        source = self.test.source
        rows = np.sort(self.test_rows)
        return digest(source.fingerprint(rows), source.contents(rows), rows, source.labels[rows])

    @property
    def division(self) -> str:
        """A digest of which stored image is in which split, whatever size a model reads them at."""
        parts = (self.train, self.validation, self.holdout)
        part_digests = (
            digest(part.source.fingerprint(part.rows), part.contents, part.rows, part.labels) for part in parts
        )
        return digest(self.classes, *part_digests)

    @property
    def description(self) -> str:
        """A sentence or two for the user on the images' shape, their classes and the size of each split."""
        parts = vars(self)
        if self.folds:
            test = None if self.tests_out_of_fold else self.test
            parts = {f"for {self.folds.count}-fold cross-validation": self.validation, "test": test}
        sizes = (
            f"{len(part):,} {name}" + ("" if part.groups is None else f" in {part.independent:,} groups")
            for name, part in parts.items()
            if isinstance(part, Images) and len(part)
        )
        shape = "×".join(map(str, self.test.preprocessing.shape))
        bounds = self.test.preprocessing.pixel_range
        depth = f" Values from {bounds[0]:g} to {bounds[1]:g} are read as black to white." if bounds else ""
        classes = f"{len(self.classes):,} classes ({quote_names(self.classes, 4)})"
        return f"Images of {shape} in {classes}: {', '.join(sizes)}.{depth}"

    def table(self) -> pd.DataFrame:
        """Return splits.csv: each stored image by its path, or by its row in its part, with its split and its class."""
        tables = []
        for part, source in self.parts.items():
            rows = range(len(source.labels))
            columns: dict[str, object]
            if isinstance(source, FileSource):
                columns = {"path": [source.name(row) for row in rows]}
            else:
                columns = {"part": part, "row": rows}
            columns["split"] = self.split_names(source)
            columns["label"] = np.array(source.classes, object)[source.labels]
            if source.groups is not None:
                columns["group"] = source.groups
            tables.append(pd.DataFrame(columns))
        return pd.concat(tables)

    @property
    def fitted_on(self) -> list[SourceRows]:
        """The source and rows of each split that has images, but for the test split."""
        fitted = [self.validation] if self.folds else [self.train, self.validation, self.holdout]
        return [(images.source, images.rows) for images in fitted if len(images)]

    def split_names(self, source: Source) -> np.ndarray:
        """Return the split of each of the `source`'s images."""
        names = np.full(len(source.labels), "unused", object)
        for name, images in vars(self).items():
            if isinstance(images, Images) and images.source is source:
                names[images.rows] = name
        if self.folds and source is self.train.source:
            rows = self.validation.rows
            names[rows] = [f"fold {number + 1}" for number in self.folds.numbers[rows]]
        return names

    def channel_statistics(self) -> tuple[list[float], list[float]]:
        """Return the mean and standard deviation of each channel, over a thousand training images."""
        batches = (to_unit(batch.cpu()).double() for batch in self.train.first(1000).batches(100))
        # [3, C]: the number of pixels, Σx and Σx².
        sums = sum(torch.stack([pixels.pow(power).sum((0, 2, 3)) for power in range(3)]) for pixels in batches)
        assert isinstance(sums, torch.Tensor)
        mean, mean_square = sums[1:] / sums[0]
        return mean.tolist(), (mean_square - mean**2).clamp(min=1e-4).sqrt().tolist()


def make_splits(
    settings: DataSettings,
    device: torch.device,
    resize: Resize | None = None,
    labels: Sequence[str] = (),
    decided: DuplicateDecisions | None = None,
) -> Splits:
    """Find the images that the `settings` name, and split them.

    `resize` is the model's own, and `labels` are the names of its outputs, if it has any. `decided` is what a run has
    stored about copies among its images.
    """
    return split_dataset(read_run_data(settings, labels), settings, device, resize or Resize(), decided)


def split_dataset(
    dataset: DatasetParts,
    settings: DataSettings,
    device: torch.device,
    resize: Resize,
    decided: DuplicateDecisions | None = None,
) -> Splits:
    """Divide a data set into splits, choose their preprocessing, and collect warnings about them.

    Every chosen image is decoded once here, so that all the damaged ones are known before any work.
    """
    duplicates = Duplicates(dict(decided or {})) if settings.duplicates == "group" else None
    parts, duplicate_warnings = _divide_keeping_twins_together(dataset, settings, duplicates)
    test_source, test_rows = parts[-1]
    parts[-1] = test_source, test_rows[: settings.limit_test]
    allows_floats = settings.pixel_range is not None

    def foresee(one_image: ImageScan) -> Preprocessing:
        return choose_preprocessing(settings, [one_image], resize)

    scans = [scan_images(source, rows, allows_floats, settings.page, foresee) for source, rows in parts]
    report_damage([sentence for scanned in scans for sentence in scanned.damaged.values()], settings.skip_damaged)
    preprocessing = choose_preprocessing(settings, scans, resize)
    if settings.shift >= min(preprocessing.height, preprocessing.width) and not settings.is_audit:
        raise UserError(
            f"data.shift={settings.shift} moves a {preprocessing.height}×{preprocessing.width} image out of its frame"
        )

    def readable_images(source: Source, rows: np.ndarray, scanned: ImageScan) -> Images:
        if len(rows) and len(rows) == len(scanned.damaged):
            raise UserError("skipping the damaged images leaves a split with none")
        resident_bytes = settings.resident_gb * 1e9
        return Images(source, scanned.readable(rows), preprocessing, device, resident_bytes, settings.workers)

    train, validation, holdout, test = (
        readable_images(*part, scanned) for part, scanned in zip(parts, scans, strict=True)
    )
    warnings = [
        *duplicate_warnings,
        *preprocessing_warnings(preprocessing, scans[-1] if len(test) else scans[0]),
        *leakage_warnings(test, [train, validation, holdout]),
    ]
    labels = np.concatenate([images.labels for images in (train, validation, holdout, test)])
    for name, images in zip(SPLIT_DISPLAY_NAMES, (train, validation, holdout, test), strict=True):
        warnings += missing_class_warnings(name, images, labels)
    warnings += telltale_slices(train if len(train) else test)
    splits = Splits(train, validation, holdout, test, test.source.classes, dataset, test_rows, warnings, duplicates)
    if not settings.folds:
        return splits
    folds = Folds.of(train, settings.folds, settings.validation, settings.split_seed)
    if not len(test):
        splits = replace(splits, test=train.first(settings.limit_test), test_rows=train.rows)
    return replace(splits, train=folds.training, validation=train, folds=folds)


def divide_rows(dataset: DatasetParts, settings: DataSettings) -> list[SourceRows]:
    """Return the source and rows of the training, validation, holdout and test images."""
    if settings.is_audit:
        return _divide_for_audit(dataset, settings)
    return _divide_for_folds(dataset, settings) if settings.folds else _divide_for_training(dataset, settings)


def load_like(
    template: Images, source: Source, rows: np.ndarray, asked: PixelRangeSetting, skip_damaged: bool
) -> tuple[Images, list[str]]:
    """Load images with the template's size and pixel range, and return them with warnings of what that loses.

    If the template has no pixel range, it is chosen as `asked`.
    """
    preprocessing = template.preprocessing
    scanned = scan_images(source, rows, asked is not None, preprocessing.page, lambda _: template.preprocessing)
    report_damage(list(scanned.damaged.values()), skip_damaged and len(scanned.damaged) < len(rows))
    preprocessing = replace(
        preprocessing, pixel_range=preprocessing.pixel_range or choose_pixel_range(asked, [scanned])
    )
    images = replace(template, source=source, rows=scanned.readable(rows), preprocessing=preprocessing)
    return images, list(preprocessing_warnings(preprocessing, scanned))


def leakage_warnings(test: Images, fitted: list[Images]) -> Iterator[str]:
    """Yield warnings of data leakage: test images, or groups of them, that are also among the `fitted` images."""
    harm = "the results flatter the model"
    fitted_contents = np.concatenate([images.contents for images in fitted])
    if len(leaked := np.flatnonzero(np.isin(test.contents, fitted_contents))):
        yield (
            f"{len(leaked):,} of the {len(test):,} test images are also among those for training or calibration, such "
            f"as {test.source.name(test.rows[leaked[0]])}: {harm}"
        )
    fitted_groups = {group for images in fitted if images.groups is not None for group in images.groups}
    if test.groups is not None and (shared := sorted(fitted_groups.intersection(test.groups))):
        yield f"{len(shared):,} of the test groups are also among those for training, such as {shared[0]!r}: {harm}"


def missing_class_warnings(split_name: str, images: Images, labels: np.ndarray) -> Iterator[str]:
    """Yield a warning if a split has images, but none of some class that occurs in `labels`."""
    present = np.unique(labels)
    if len(images) and len(absent := np.setdiff1d(present, images.labels)):
        names = quote_names((images.source.classes[label] for label in absent), 4)
        yield f"the {split_name} split has no image of {len(absent):,} of the {len(present):,} classes: {names}"


def telltale_slices(images: Images) -> Iterator[str]:
    """Yield a warning for each slice column, such as the site, that by itself all but gives the label away."""
    majority_errors = len(images) - np.bincount(images.labels).max()
    for column, values in images.source.slices.items():
        counts = pd.crosstab(values[images.rows], images.labels).to_numpy()
        # One image of each value is taken to be wrong, or a column of many rare values would seem to tell everything.
        errors = len(images) - counts.max(axis=1).sum()
        if errors + len(counts) <= _TELLTALE_ERROR_RATIO * majority_errors:
            yield (
                f"the column {column!r} alone gives the label of {1 - errors / len(images):.0%} of the images, so a "
                "model may learn that and not the classes: test it where the two do not go together"
            )


def _divide_keeping_twins_together(
    dataset: DatasetParts, settings: DataSettings, duplicates: Duplicates | None
) -> tuple[list[SourceRows], list[str]]:
    """Return the splits' rows, and a warning for each split that has lost some to their copies in another."""
    if duplicates is None:
        return divide_rows(dataset, settings), []
    sources = [testing_part(dataset)] if settings.is_audit else list(dataset.values())
    for source in sources:
        duplicates.group(source)
    divided = divide_rows(dataset, settings)
    separated = duplicates.separated(divided)
    warnings = [
        f"{len(before) - len(after):,} of the {len(before):,} {name} images are left out, since another split has a "
        "copy or a near copy of each, or an image of its group"
        for name, (_, before), (_, after) in zip(SPLIT_DISPLAY_NAMES, divided, separated, strict=True)
        if len(after) < len(before)
    ]
    return separated, warnings


def _divide_for_training(dataset: DatasetParts, settings: DataSettings) -> list[SourceRows]:
    """Return the four splits, taking from the training part whichever the data does not bring itself."""
    source = dataset["train"]
    test_source = testing_part(dataset)
    seed = settings.split_seed
    pool = SplitPool.of(source, stratified_order(source.labels, derive_seed(seed, "train")), seed)
    units = len(pool)
    if test_source is source:
        pool, test_rows = pool.take_last(max(1, round(settings.test * len(pool))))
    else:
        test_rows = order_for_testing(test_source, seed)
    supplied = {name: part for name, part in dataset.items() if part is not source and part is not test_source}
    if settings.name == "csv" and test_source is dataset.get("validation"):
        log.warning("the table has no test rows, so its validation rows are tested on: ours come out of its train rows")
    if settings.name not in ("csv", "dataset", "custom") and "validation" in supplied:
        del supplied["validation"]
        log.warning("the data's own validation part is not used: ours comes out of its training part")

    pool = pool.first(settings.limit_train)
    sizes = {
        "validation": max(1, round(settings.validation * len(pool))),
        "holdout": _holdout_size(settings, len(pool)),
    }
    validation_and_holdout = []
    for name, size in sizes.items():
        if name in supplied:
            validation_and_holdout.append((supplied[name], order_for_testing(supplied[name], seed)))
        else:
            pool, rows = pool.take_last(size)
            validation_and_holdout.append((source, rows))
    if len(absent := np.setdiff1d(source.labels, source.labels[pool.rows])):
        hint = "" if source.groups is None else _GROUPS_HINT.format(units)
        raise UserError(
            f"the {len(pool.rows)} images left for training miss some of the {len(source.classes)} classes, such as "
            f"{source.classes[absent[0]]!r}: raise data.limit_train, or lower data.validation and data.holdout.{hint}"
        )
    return [(source, pool.rows), *validation_and_holdout, (test_source, test_rows)]


def _divide_for_folds(dataset: DatasetParts, settings: DataSettings) -> list[SourceRows]:
    """Return the whole training part, which `Folds` divides further, two empty splits, and the test part if any."""
    source = dataset["train"]
    test_source = testing_part(dataset)
    rows = stratified_order(source.labels, derive_seed(settings.split_seed, "train"))[: settings.limit_train]
    test_rows = rows[:0] if test_source is source else order_for_testing(test_source, settings.split_seed)
    for name, part in dataset.items():
        if part is not source and part is not test_source:
            log.warning(
                "the data's %s part is not used: data.folds divides its training part, so add them to that", name
            )
    return [(source, rows), (source, rows[:0]), (source, rows[:0]), (test_source, test_rows)]


def _holdout_size(settings: DataSettings, units: int) -> int:
    """Return how many of the `units`, which are groups or images, go to the holdout.

    Where even the largest share could guarantee nothing, `auto` takes the smallest, and leaves the rest to training.
    """
    if settings.holdout != "auto":
        return round(settings.holdout * units)
    assert settings.holdout_range is not None
    fewest_useful, enough = settings.holdout_range
    smallest = round(_LEAST_HOLDOUT * units)
    largest = int(_MOST_HOLDOUT * units)
    if largest < fewest_useful:
        return smallest
    return max(smallest, min(enough, largest))


def _divide_for_audit(dataset: DatasetParts, settings: DataSettings) -> list[SourceRows]:
    """Return the four splits, all from the test part, and with no training images."""
    source = testing_part(dataset)
    pool = SplitPool.of(source, order_for_testing(source, settings.split_seed), settings.split_seed)
    test, validation, holdout = pool.set_aside(settings.calibration or 0, "data")
    return [(source, rows) for rows in (test[:0], validation, holdout, test)]
