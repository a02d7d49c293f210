"""Class folders: `train/<class>/…` beside `test/` or `val/`, or `<class>/…` alone."""

import os
import unicodedata
from pathlib import Path

import numpy as np

from calib_lightning._console import progress
from calib_lightning._errors import UserError
from calib_lightning.data.sources import FileSource, Stored

PART_NAMES = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
}
_EXTENSIONS = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")


def _visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _is_image(name: str) -> bool:
    return _visible(name) and name.lower().endswith(_EXTENSIONS)


def _subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if entry.is_dir() and _visible(entry.name))


def images_by_class(folder: Path) -> dict[str, list[str]]:
    """Each class's files, relative to `folder`, in an order that no file system changes."""
    found = {}
    for class_folder in progress(_subfolders(folder), f"Listing {folder.name}", unit="class"):
        files = []
        for parent, children, names in os.walk(class_folder, followlinks=True):
            children[:] = filter(_visible, children)
            prefix = Path(parent).relative_to(folder).as_posix()
            files += [f"{prefix}/{name}" for name in names if _is_image(name)]
        if files:
            # macOS writes "é" as two code points, and the same class must not become two.
            found[unicodedata.normalize("NFC", class_folder.name)] = sorted(files)
    return found


def read_folders(root: Path) -> Stored | None:
    children = _subfolders(root)
    folders = {PART_NAMES[child.name.lower()]: child for child in children if child.name.lower() in PART_NAMES}
    # A lone "train" beside "bus" and "car" is a class: it holds images, where a part holds class folders.
    listed = {part: files for part, folder in folders.items() if (files := images_by_class(folder))}
    if not listed:
        folders, listed = {"train": root}, {"train": images_by_class(root)}
        # Loose images are one class: too few to train on, but enough to serve as outliers.
        loose = sorted(path.name for path in root.iterdir() if _is_image(path.name))
        listed["train"] = listed["train"] or ({root.name: loose} if loose else {})
        if not listed["train"]:
            return None
    elif set(listed) == {"train"} and len(folders) > 1:
        unsorted = next(folder for part, folder in folders.items() if part != "train")
        raise UserError(f"{unsorted} has no class folders with images: sort it like {folders['train']}, or remove it")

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
