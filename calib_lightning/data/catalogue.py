"""The settings of `data=`, and finding the labelled images that they name."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from calib_lightning.base import TARGET, Encoding, Name, Settings, Share, UserError, UserPath, ZeroOrMore, limits
from calib_lightning.data.classes import (
    class_names_of_parts,
    has_wordnet_ids,
    renumber_as_imagenet,
    renumber_as_listed,
    renumber_as_model,
)
from calib_lightning.data.decoding import PixelRange
from calib_lightning.data.folders import HOW_TO_SORT_IMAGES, FolderLayout, read_folders
from calib_lightning.data.image_table import ImageColumns, ImageTable
from calib_lightning.data.named_sets import download_named_set, read_cifar, read_digits, read_idx
from calib_lightning.data.parquet import read_parquet
from calib_lightning.data.sources import DatasetParts
from calib_lightning.tables import read_classes


class _NamedSet(NamedTuple):
    """A public data set that `data=` knows by name."""

    read: Callable[[Path], DatasetParts | None]  # Reads the set's own format from a folder.
    torchvision_folder: str  # Where torchvision keeps it under a root.
    class_count: int


_FASHION_CLASSES = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
]
_NAMED_SETS = {
    "mnist": _NamedSet(partial(read_idx, classes=list("0123456789")), "MNIST/raw", 10),
    "fashion_mnist": _NamedSet(partial(read_idx, classes=_FASHION_CLASSES), "FashionMNIST/raw", 10),
    "cifar10": _NamedSet(partial(read_cifar, classes=10), "cifar-10-batches-py", 10),
    "cifar100": _NamedSet(partial(read_cifar, classes=100), "cifar-100-python", 100),
}
_KNOWN_LAYOUTS = "class folders (train/<class>/ beside test/ or val/) or Parquet files (train-*.parquet)"


class DataLocation(Settings):
    """The settings that say which images to read, and where they are."""

    name: Literal[
        "digits",
        "mnist",
        "fashion_mnist",
        "cifar10",
        "cifar100",
        "imagenet",
        "folder",
        "parquet",
        "csv",
        "dataset",
        "custom",
    ]
    given: Any = Field(default=None, exclude=True, repr=False)  # Its parts, if they are at hand already.
    loader: dict[str, Any] | None = None  # For "custom": its `_target_` and arguments.
    root: UserPath | None = None
    image_column: Name | None = None
    label_column: Name | None = None
    split_column: Literal[False] | Name | None = None
    group_column: Literal[False] | Name | None = False
    slice_columns: ZeroOrMore[Name] = Field(default_factory=list)
    sheet: Name | None = None
    image_folder: UserPath | None = None
    encoding: Encoding | None = None
    labels_as_written: bool = True
    layout: Literal["auto", "plain"] = "plain"
    train_folder: Name | None = None
    test_folder: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _gather_loader(cls, values: Any) -> Any:
        """Under `data=custom`, move `_target_` and every key that is no setting of ours into `loader`."""
        if not isinstance(values, dict) or values.get("name") != "custom":
            return values
        settings = {key: value for key, value in values.items() if key in cls.model_fields}
        loader = (values.get("loader") or {}) | {key: values[key] for key in values if key not in settings}
        if TARGET not in loader:
            raise ValueError(f"custom needs a {TARGET}")
        return settings | {"loader": loader}

    @property
    def columns(self) -> ImageColumns:
        """The settings that name a table's columns."""
        slices = tuple(self.slice_columns)
        return ImageColumns(self.image_column, self.label_column, self.split_column, self.group_column, slices)

    def table(self, path: Path) -> ImageTable:
        """Return a reader for the table of images at `path`."""
        return ImageTable(
            path, self.columns, self.sheet, self.image_folder, encoding=self.encoding, as_written=self.labels_as_written
        )


class DataSettings(DataLocation):
    """The `data.*` settings: where the images are, and how they are split, resized, augmented and loaded."""

    image_size: Annotated[int, Field(ge=8)] | None
    limit_train: PositiveInt | None
    limit_test: PositiveInt | None
    validation: Annotated[float, Field(gt=0, lt=1)]
    holdout: Share | Literal["auto"]
    # Under holdout=auto: the smallest holdout that is of use, and a size that is enough. It is set once.
    holdout_range: tuple[int, int] | None = None
    test: Annotated[float, Field(gt=0, lt=1)]
    split_seed: NonNegativeInt
    batch_size: Annotated[int, Field(ge=2)]
    eval_batch_size: PositiveInt | None
    flip: bool
    shift: NonNegativeInt
    min_crop_area: Annotated[float, Field(gt=0, le=1)] | None
    resident_gb: NonNegativeFloat
    workers: NonNegativeInt | None
    classes: list[Name] | UserPath | None = None
    calibration: Share | None = None
    skip_damaged: bool = False
    resize: Literal["crop", "squash"] = "crop"
    reduce_jpeg: bool = False
    pixel_range: PixelRange | Literal["auto", "whole"] | None = None
    page: NonNegativeInt | None = 0
    duplicates: Literal["group", "keep"] = "keep"
    folds: Annotated[int, Field(ge=2)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_preprocessing(cls, values: Any) -> Any:
        """Choose `resize` and `reduce_jpeg` where they are null.

        A model that is tested as it is keeps its own preprocessing. One that trains here sees the whole frame.
        """
        if not isinstance(values, dict):
            return values
        trains = values.get("calibration") is None
        chosen = {"resize": "squash" if trains else "crop", "reduce_jpeg": trains}
        return values | {key: value for key, value in chosen.items() if values.get(key, "") is None}

    @property
    def is_audit(self) -> bool:
        """Whether only test images are read, for a model that is not to be trained."""
        return self.calibration is not None

    def table(self, path: Path) -> ImageTable:
        """Return a reader for the table at `path` that also follows `data.classes` and `data.skip_damaged`."""
        classes = [] if self.classes is None else read_classes(self.classes, "data.classes")
        return replace(super().table(path), classes=classes, skip_missing=self.skip_damaged)


def find_images(location: DataLocation, key: str = "data") -> DatasetParts:
    """Return the labelled images at the location's root. A named set that has no root is downloaded.

    `key` is the group of settings that messages name.
    """
    name, root = location.name, location.root
    if location.given is not None:
        return {part: replace(source) for part, source in location.given.items()}  # Copies, which get their groups.
    if name == "dataset":
        raise UserError("this run's images were given in Python: go on with it there, by study(..., data=...)")
    if location.loader:
        from calib_lightning.data.custom import read_custom_data  # It needs torch, and settings do not.

        return read_custom_data(location.loader, root, key)
    if name == "digits":
        if root is not None:
            raise UserError(f"digits come with scikit-learn and have no {key}.root; for your own, add {key}=folder")
        return read_digits()
    if root is None:
        if name == "csv":
            raise UserError(f"csv needs {key}.root=: a table with a path and a label for each image")
        if name not in _NAMED_SETS:
            reason = " (its licence needs an account at image-net.org or huggingface.co)" if name == "imagenet" else ""
            raise UserError(f"{name} needs {key}.root={reason}: a folder with {_KNOWN_LAYOUTS}")
        root = download_named_set(name, key)
    if not root.exists():
        raise UserError(f"{key}.root={root} does not exist")
    if not (dataset := _read_any_format(location, root, key)):
        native_format = f"torchvision's {name} files, " if name in _NAMED_SETS else ""
        table_hint = f". For a table of files, set {key}=csv" if root.is_file() else ""
        raise UserError(f"found no labelled images in {root}: expected {native_format}{_KNOWN_LAYOUTS}{table_hint}")
    if (class_count := len(class_names_of_parts(dataset))) > limits.CLASSES:
        raise UserError(f"the data in {root} has {class_count:,} classes, and the limit is {limits.CLASSES:,}")
    if name in _NAMED_SETS and class_count != _NAMED_SETS[name].class_count:
        raise UserError(f"{name} has {_NAMED_SETS[name].class_count} classes, but the data in {root} has {class_count}")
    return dataset


def read_run_data(settings: DataSettings, labels: Sequence[str] = ()) -> DatasetParts:
    """Return the data of a run, with its classes in the order of the model's outputs.

    `labels` are the names of those outputs, if the model has any.
    """
    dataset = find_images(settings)
    _refuse_ignored_columns(settings, dataset)
    names = class_names_of_parts(dataset)
    # A single class will do if it can be placed among others: by a list of them, by its number or by its WordNet id.
    has_class_list = settings.classes is not None or (labels and settings.is_audit)
    if not (has_class_list or len(names) > 1 or names[0].isdecimal() or has_wordnet_ids(dataset)):
        raise UserError(
            f"{settings.root or 'the data'} has one class, {names[0]!r}, and a classifier needs two or more: "
            f"{HOW_TO_SORT_IMAGES}"
        )
    if settings.classes is not None:
        dataset = renumber_as_listed(dataset, read_classes(settings.classes, "data.classes"))
    elif settings.name == "imagenet" or (settings.is_audit and has_wordnet_ids(dataset)):
        dataset = renumber_as_imagenet(dataset)
    elif labels:
        dataset = renumber_as_model(dataset, list(labels), settings.is_audit)
    if "train" not in dataset and not settings.is_audit:
        raise UserError(
            f"{settings.root or 'the data'} has {' and '.join(dataset)} images but no training set; "
            "task=evaluate tests a model as it is"
        )
    if len(class_names_of_parts(dataset)) < 2:
        raise UserError(
            f"{settings.root} has one class, and a classifier needs two or more: a folder or label for each"
        )
    return dataset


def _refuse_ignored_columns(settings: DataSettings, dataset: DatasetParts) -> None:
    """Refuse settings for columns that the data's format does not have."""
    any_part = next(iter(dataset.values()))
    ignores_groups = settings.group_column and any_part.groups is None
    ignores_slices = settings.slice_columns and not any_part.slices
    ignores_splits = settings.split_column and settings.name != "csv"
    if ignores_groups or ignores_slices or ignores_splits:
        raise UserError("data.split_column is for data=csv, and data.group_column and .slice_columns for Parquet too")


def _read_any_format(location: DataLocation, root: Path, key: str) -> DatasetParts | None:
    """Read `root` in the first format that fits: a table, a named set's own files, Parquet, or class folders."""
    if location.name == "csv":
        return location.table(root).read()
    if location.name in _NAMED_SETS and root.is_dir():
        named_set = _NAMED_SETS[location.name]
        for folder in (root / named_set.torchvision_folder, root / "raw", root):
            if dataset := named_set.read(folder):
                return dataset
    is_plain = location.layout == "plain"
    if location.name != "folder" and (dataset := read_parquet(root, location.columns, key, is_plain)):
        return dataset
    if location.name != "parquet" and root.is_dir():
        return read_folders(root, FolderLayout(is_plain, location.train_folder, location.test_folder))
    return None
