"""Class folders: `train/<class>/…` beside `test/` or `val/`, or `<class>/…` alone."""

import os
import unicodedata
from pathlib import Path

import numpy as np

from calib_lightning.base.errors import UserError
from calib_lightning.data.sources import DatasetParts, FileSource
from calib_lightning.inputs import limits
from calib_lightning.runtime.console import log, progress

PART_NAMES = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
}
# HEIC is here so that a phone's photographs are named as unreadable, and not passed over in silence.
_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm"),
    *(".tif", ".tiff", ".webp", ".avif", ".heic"),
)


def _visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _is_image(name: str) -> bool:
    return _visible(name) and name.lower().endswith(_EXTENSIONS)


def _subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if entry.is_dir() and _visible(entry.name))


def images_under(folder: Path) -> list[str]:
    """Its images at any depth, relative to it, in an order that no file system changes."""
    files = []
    for parent, children, names in os.walk(folder, followlinks=True):
        children[:] = filter(_visible, children)
        prefix = f"{Path(parent).relative_to(folder).as_posix()}/".removeprefix("./")
        files += [prefix + name for name in names if _is_image(name)]
    return sorted(files)


def images_by_class(folder: Path) -> dict[str, list[str]]:
    """Each class's files, relative to `folder`."""
    found: dict[str, list[str]] = {}
    if len(subfolders := _subfolders(folder)) > limits.CLASSES:
        raise UserError(f"{folder} has {len(subfolders):,} folders, and the limit is {limits.CLASSES:,} classes")
    for each in progress(subfolders, f"Listing {folder.name}", unit="class"):
        if files := images_under(each):
            # macOS writes "é" as two code points, and the same class must not become two.
            found.setdefault(unicodedata.normalize("NFC", each.name), []).extend(
                f"{each.name}/{file}" for file in files
            )
    return found


def _loose_images(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if _is_image(path.name))


def read_folders(root: Path) -> DatasetParts | None:
    children = _subfolders(root)
    folders = {PART_NAMES[child.name.lower()]: child for child in children if child.name.lower() in PART_NAMES}
    # A lone "train" beside "bus" and "car" is a class: it holds images, where a part holds class folders.
    listed = {part: files for part, folder in folders.items() if (files := images_by_class(folder))}
    if not listed:
        folders, listed = {"train": root}, {"train": images_by_class(root)}
        # Loose images are one class: too few to train on, but enough to serve as outliers.
        loose = _loose_images(root)
        listed["train"] = listed["train"] or ({root.name: loose} if loose else {})
        if not listed["train"]:
            return None
    elif set(listed) == {"train"} and len(folders) > 1:
        unsorted = next(folder for part, folder in folders.items() if part != "train")
        raise UserError(f"{unsorted} has no class folders with images: sort it like {folders['train']}, or remove it")

    for part, by_class in listed.items():
        if len(by_class) > 1 and (loose := _loose_images(folders[part])):
            log.warning(
                "%d images in %s are in no class folder and are left out, such as %s",
                len(loose),
                folders[part],
                loose[0],
            )

    classes = sorted({name for files in listed.values() for name in files})
    index = {name: label for label, name in enumerate(classes)}
    return {
        part: FileSource(
            np.array([index[name] for name, files in by_class.items() for _ in files]),
            classes,
            folders[part],
            [file for files in by_class.values() for file in files],
        )
        for part, by_class in listed.items()
    }
