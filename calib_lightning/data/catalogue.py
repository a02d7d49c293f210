"""The values of `data=`: their settings, and finding their images."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torchvision import datasets

from calib_lightning._errors import UserError
from calib_lightning._settings import Settings, Share, UserPath
from calib_lightning.data.arrays import read_cifar, read_digits, read_idx
from calib_lightning.data.download import download
from calib_lightning.data.folders import read_folders
from calib_lightning.data.parquet import read_parquet
from calib_lightning.data.sources import Stored


class DataSettings(Settings):
    name: Literal["digits", "mnist", "fashion_mnist", "cifar10", "cifar100", "imagenet", "folder", "parquet"]
    root: UserPath | None
    image_column: str | None
    label_column: str | None
    image_size: Annotated[int, Field(ge=8)] | None
    limit_train: PositiveInt | None
    limit_test: PositiveInt | None
    validation: Annotated[float, Field(gt=0, lt=1)]
    holdout: Share
    test: Annotated[float, Field(gt=0, lt=1)]
    split_seed: NonNegativeInt
    batch_size: Annotated[int, Field(ge=2)]
    eval_batch_size: PositiveInt
    flip: bool
    shift: NonNegativeInt
    min_crop_area: Annotated[float, Field(gt=0, le=1)] | None
    resident_gb: NonNegativeFloat
    workers: NonNegativeInt | None


# A named set's own format, the folder that torchvision keeps it in, and its number of classes.
_NAMED: dict[str, tuple[Callable[[Path], Stored | None], str, int]] = {
    "mnist": (partial(read_idx, classes=list("0123456789")), "MNIST/raw", 10),
    "fashion_mnist": (partial(read_idx, classes=datasets.FashionMNIST.classes), "FashionMNIST/raw", 10),
    "cifar10": (partial(read_cifar, classes=10), "cifar-10-batches-py", 10),
    "cifar100": (partial(read_cifar, classes=100), "cifar-100-python", 100),
}
_LAYOUTS = "class folders (train/<class>/ beside test/ or val/) or Parquet files (train-*.parquet)"


def read_stored(settings: DataSettings) -> Stored:
    """Whatever `data.root` holds, or the named set's download."""
    name, root = settings.name, settings.root
    if name == "digits":
        if root is not None:
            raise UserError("data=digits comes with scikit-learn and has no data.root; for your own, add data=folder")
        return read_digits()
    if root is None:
        if name not in _NAMED:
            reason = " (its licence needs an account at image-net.org or huggingface.co)" if name == "imagenet" else ""
            raise UserError(f"data={name} needs data.root={reason}: a folder with {_LAYOUTS}")
        root = download(name)
    if not root.exists():
        raise UserError(f"data.root={root} does not exist")

    stored = _read_any(settings, root)
    if not stored:
        own = f"torchvision's {name} files, " if name in _NAMED else ""
        raise UserError(f"found no labelled images in {root}: expected {own}{_LAYOUTS}")
    if "train" not in stored:
        raise UserError(f"{root} has {' and '.join(stored)} images but no training set")
    classes = stored["train"].classes
    if name in _NAMED and len(classes) != _NAMED[name][2]:
        raise UserError(f"{name} has {_NAMED[name][2]} classes, but the data in {root} has {len(classes)}")
    if len(classes) < 2:
        raise UserError(f"a classifier needs two classes or more, but {root} has only '{classes[0]}'")
    return stored


def _read_any(settings: DataSettings, root: Path) -> Stored | None:
    if settings.name in _NAMED and root.is_dir():
        read, usual_folder, _ = _NAMED[settings.name]
        for folder in (root / usual_folder, root / "raw", root):
            if stored := read(folder):
                return stored
    if settings.name != "folder" and (stored := read_parquet(root, settings.image_column, settings.label_column)):
        return stored
    return read_folders(root) if settings.name != "parquet" and root.is_dir() else None
