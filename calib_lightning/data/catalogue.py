"""The values of `data=`: their settings, and finding their images."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator
from torchvision import datasets

from calib_lightning.base import Encoding, Name, Settings, Share, UserError, UserPath, ZeroOrMore, limits
from calib_lightning.data.classes import as_imagenet, as_the_model_has_them, class_names, has_wordnet_ids, in_order_of
from calib_lightning.data.decoding import PixelRange
from calib_lightning.data.folders import HOW_TO_SORT, FolderLayout, read_folders
from calib_lightning.data.image_table import Columns, ImageTable
from calib_lightning.data.named_sets import download, read_cifar, read_digits, read_idx
from calib_lightning.data.parquet import read_parquet
from calib_lightning.data.sources import DatasetParts
from calib_lightning.tables import read_classes


class Location(Settings):
    """Which images, and where they are."""

    name: Literal[
        "digits", "mnist", "fashion_mnist", "cifar10", "cifar100", "imagenet", "folder", "parquet", "csv", "dataset"
    ]
    given: Any = Field(None, exclude=True, repr=False)  # For "dataset": the parts that came as objects.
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

    @property
    def columns(self) -> Columns:
        slices = tuple(self.slice_columns)
        return Columns(self.image_column, self.label_column, self.split_column, self.group_column, slices)

    def table(self, path: Path) -> ImageTable:
        return ImageTable(
            path, self.columns, self.sheet, self.image_folder, encoding=self.encoding, as_written=self.labels_as_written
        )


class DataSettings(Location):
    image_size: Annotated[int, Field(ge=8)] | None
    limit_train: PositiveInt | None
    limit_test: PositiveInt | None
    validation: Annotated[float, Field(gt=0, lt=1)]
    holdout: Share | Literal["auto"]
    holdout_range: tuple[int, int] | None = None  # Under auto: the fewest that are of use, and enough. It is set once.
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
    pixel_range: PixelRange | Literal["auto", "whole"] | None = None
    page: NonNegativeInt | None = 0
    duplicates: Literal["group", "keep"] = "keep"

    @model_validator(mode="before")
    @classmethod
    def _with_resize(cls, values: Any) -> Any:
        """A model that is tested as it is keeps its own preprocessing. One that trains here sees the whole frame."""
        if isinstance(values, dict) and values.get("resize", "") is None:
            return values | {"resize": "squash" if values.get("calibration") is None else "crop"}
        return values

    @property
    def is_audit(self) -> bool:
        """Whether only test images are read, for a model that is not to be trained."""
        return self.calibration is not None

    def table(self, path: Path) -> ImageTable:
        classes = [] if self.classes is None else read_classes(self.classes, "data.classes")
        return replace(super().table(path), classes=classes, skip_missing=self.skip_damaged)


# A named set's own format, the folder that torchvision keeps it in, and its number of classes.
_NAMED: dict[str, tuple[Callable[[Path], DatasetParts | None], str, int]] = {
    "mnist": (partial(read_idx, classes=list("0123456789")), "MNIST/raw", 10),
    "fashion_mnist": (partial(read_idx, classes=datasets.FashionMNIST.classes), "FashionMNIST/raw", 10),
    "cifar10": (partial(read_cifar, classes=10), "cifar-10-batches-py", 10),
    "cifar100": (partial(read_cifar, classes=100), "cifar-100-python", 100),
}
_LAYOUTS = "class folders (train/<class>/ beside test/ or val/) or Parquet files (train-*.parquet)"


def find_images(location: Location, key: str = "data") -> DatasetParts:
    """Whatever the root holds, or the named set's download. `key` is the group of settings that messages name."""
    name, root = location.name, location.root
    if name == "dataset":
        if location.given is None:
            raise UserError("this run's images were given in Python: go on with it there, by study(..., data=...)")
        return {part: replace(source) for part, source in location.given.items()}  # Copies, which get their groups.
    if name == "digits":
        if root is not None:
            raise UserError(f"digits come with scikit-learn and have no {key}.root; for your own, add {key}=folder")
        return read_digits()
    if root is None:
        if name == "csv":
            raise UserError(f"csv needs {key}.root=: a table with a path and a label for each image")
        if name not in _NAMED:
            reason = " (its licence needs an account at image-net.org or huggingface.co)" if name == "imagenet" else ""
            raise UserError(f"{name} needs {key}.root={reason}: a folder with {_LAYOUTS}")
        root = download(name, key)
    if not root.exists():
        raise UserError(f"{key}.root={root} does not exist")
    if not (dataset := _read_any(location, root, key)):
        own = f"torchvision's {name} files, " if name in _NAMED else ""
        table = f". For a table of files, set {key}=csv" * root.is_file()
        raise UserError(f"found no labelled images in {root}: expected {own}{_LAYOUTS}{table}")
    if (found := len(class_names(dataset))) > limits.CLASSES:
        raise UserError(f"the data in {root} has {found:,} classes, and the limit is {limits.CLASSES:,}")
    if name in _NAMED and found != _NAMED[name][2]:
        raise UserError(f"{name} has {_NAMED[name][2]} classes, but the data in {root} has {found}")
    return dataset


def read_parts(settings: DataSettings, labels: Sequence[str] = ()) -> DatasetParts:
    """The data of a run, with its classes in the order of the model's outputs, which may have `labels`."""
    dataset = find_images(settings)
    names, first = class_names(dataset), next(iter(dataset.values()))
    is_ignored = (settings.group_column and first.groups is None) or (settings.slice_columns and not first.slices)
    if is_ignored or (settings.split_column and settings.name != "csv"):
        raise UserError("data.split_column is for data=csv, and data.group_column and .slice_columns for Parquet too")
    if (
        settings.classes is None
        and not (labels and settings.is_audit)
        and not (names[1:] or names[0].isdecimal() or has_wordnet_ids(dataset))
    ):
        raise UserError(
            f"{settings.root or 'the data'} has one class, {names[0]!r}, and a classifier needs two or more: "
            f"{HOW_TO_SORT}"
        )
    if settings.classes is not None:
        dataset = in_order_of(dataset, read_classes(settings.classes, "data.classes"))
    elif settings.name == "imagenet" or (settings.is_audit and has_wordnet_ids(dataset)):
        dataset = as_imagenet(dataset)
    elif labels:
        dataset = as_the_model_has_them(dataset, list(labels), settings.is_audit)
    if "train" not in dataset and not settings.is_audit:
        raise UserError(
            f"{settings.root or 'the data'} has {' and '.join(dataset)} images but no training set; "
            "task=evaluate tests a model as it is"
        )
    if len(class_names(dataset)) < 2:
        raise UserError(
            f"{settings.root} has one class, and a classifier needs two or more: a folder or label for each"
        )
    return dataset


def _read_any(location: Location, root: Path, key: str) -> DatasetParts | None:
    if location.name == "csv":
        return location.table(root).read()
    if location.name in _NAMED and root.is_dir():
        read, usual_folder, _ = _NAMED[location.name]
        for folder in (root / usual_folder, root / "raw", root):
            if dataset := read(folder):
                return dataset
    if location.name != "folder" and (dataset := read_parquet(root, location.columns, key, location.layout == "plain")):
        return dataset
    layout = FolderLayout(location.layout == "plain", location.train_folder, location.test_folder)
    return read_folders(root, layout) if location.name != "parquet" and root.is_dir() else None
