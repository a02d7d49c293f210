"""Listing the image files under a folder, and finding the file that a table's path means."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from PIL import Image

from calib_lightning.base import UserError, holds_our_figures, limits, log, progress
from calib_lightning.data.sources import printable_file_name

# HEIC is here so that a phone's photographs are named as unreadable, and not passed over in silence.
_IMAGE_SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".ppm",
    ".pgm",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".heic",
}
# Images in these formats are left out, with a warning.
_FORMATS_PILLOW_LACKS = {
    ".heif",
    ".jxl",
    ".dcm",
    ".nii",
    ".dng",
    ".cr2",
    ".cr3",
    ".nef",
    ".arw",
    ".exr",
    ".svg",
    ".npy",
}
_OUTPUT_SUBFOLDERS = {"records", "figures", "logs", "bundles", "checkpoints"}  # What calib writes into a run's folder.


def _suffix(path: str) -> str:
    """Return the suffix of the path's file in lower case. A hidden file has none."""
    name = path.rpartition("/")[2]
    if name.startswith(".") or "." not in name:
        return ""
    return name[name.rfind(".") :].lower()


def _is_output_folder(folder: Path) -> bool:
    """Tell whether it is a run's folder, or has the figures of another task. Those images are not data."""
    is_run = (folder / "config.yaml").is_file() and (folder / "records").is_dir()
    return is_run or holds_our_figures(folder)


def subfolders(folder: Path) -> list[Path]:
    """Return the sorted subfolders, but for hidden ones, calib's outputs, Python environments and links back up."""
    with os.scandir(folder) as entries:
        children = sorted(
            Path(entry) for entry in entries if entry.is_dir() and entry.name[0] != "." and entry.name != "__MACOSX"
        )
    if len(children) > limits.CLASSES:
        raise UserError(f"{folder} has {len(children):,} folders, and the limit is {limits.CLASSES:,} classes")
    skipped = _OUTPUT_SUBFOLDERS if children and _is_output_folder(folder) else set()

    def leads_up(link: Path) -> bool:
        return any(parent.resolve().is_relative_to(link.resolve()) for parent in link.parents)

    return [
        child
        for child in children
        if not (child.name in skipped or _is_output_folder(child) or (child / "pyvenv.cfg").exists())
        and not (child.is_symlink() and leads_up(child))
    ]


def _files_in(folder: Path) -> Iterator[str]:
    """Yield the names of the files that are directly in the folder."""
    with os.scandir(folder) as entries:
        yield from (entry.name for entry in entries if not entry.is_dir())


def loose_images(folder: Path) -> list[str]:
    """Return the sorted names of the images that are directly in the folder."""
    return sorted(name for name in _files_in(folder) if _suffix(name) in _IMAGE_SUFFIXES)


def _files_under(folder: Path) -> Iterator[str]:
    """Yield the files at any depth, relative to `folder`.

    A subfolder that links also lead to comes once, under its own name.
    """
    waiting = [(folder, "")]  # A stack. Links go to its bottom, so that real folders are reached first.
    seen = set()
    while waiting:
        parent, prefix = waiting.pop()
        if (real := parent.resolve()) not in seen:
            seen.add(real)
            yield from (prefix + name for name in _files_in(parent))
            for child in subfolders(parent):
                waiting.insert(0 if child.is_symlink() else len(waiting), (child, f"{prefix}{child.name}/"))


def has_images(folder: Path) -> bool:
    """Tell whether the folder has an image at any depth."""
    return any(_suffix(file) in _IMAGE_SUFFIXES for file in _files_under(folder))


def _collect_images(folder: Path, other_suffixes: Counter[str]) -> list[str]:
    """Return the sorted images at any depth, and count the other files in `other_suffixes`."""
    images = []
    for file in _files_under(folder):
        if (suffix := _suffix(file)) in _IMAGE_SUFFIXES:
            images.append(file)
        else:
            other_suffixes[suffix] += 1
    return sorted(images)


def _warn_of_unread_formats(folder: Path, other_suffixes: Counter[str]) -> None:
    """Warn of those skipped files that are pictures, in a format that is not read."""
    if not other_suffixes:
        return
    picture_suffixes = (Image.registered_extensions().keys() - {".pdf"}) | _FORMATS_PILLOW_LACKS
    unread = [f"{count:,} {suffix}" for suffix, count in sorted(other_suffixes.items()) if suffix in picture_suffixes]
    if unread:
        log.warning("%s files in %s are left out: convert them to PNG or JPEG", " and ".join(unread), folder)


def images_under(folder: Path) -> list[str]:
    """Return the folder's images at any depth, relative to it, in an order that no file system changes."""
    other_suffixes: Counter[str] = Counter()
    images = _collect_images(folder, other_suffixes)
    _warn_of_unread_formats(folder, other_suffixes)
    return images


def images_by_class(folder: Path) -> dict[str, list[str]]:
    """Return the images of each class folder, relative to `folder`."""
    by_class: dict[str, list[str]] = {}
    other_suffixes: Counter[str] = Counter()
    for class_folder in progress(subfolders(folder), f"Listing {folder.name}", unit="class"):
        if files := _collect_images(class_folder, other_suffixes):
            # macOS writes "é" as two code points, and the same class must not become two.
            name = unicodedata.normalize("NFC", printable_file_name(class_folder.name))
            by_class.setdefault(name, []).extend(f"{class_folder.name}/{file}" for file in files)
    _warn_of_unread_formats(folder, other_suffixes)
    return by_class


def is_image_name(name: str) -> bool:
    return _suffix(name.strip()) in _IMAGE_SUFFIXES


class FileFinder:
    """A search under `root` for the files that a table's paths mean.

    A path may have Windows' separators or letter case, other code points for its accents, or no suffix. It may be an
    absolute path of another machine.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._entries = cache(self._entries_by_spelling)

    def __call__(self, typed: str) -> tuple[str, bool]:
        """Return the file's true path, relative to the root where it can be, and whether it exists."""
        path = Path(os.path.normpath(os.path.expanduser(typed.replace("\\", "/"))))  # noqa: PTH111
        path = path.relative_to(self._root) if path.is_relative_to(self._root) else path
        if os.path.isfile(self._root / path):  # noqa: PTH113
            return path.as_posix(), True
        if (path.is_absolute() or re.match(r"[A-Za-z]:/", path.as_posix())) and not path.parent.is_dir():
            # It is another machine's, so the longest end of it that is here stands for it.
            ends = (Path(*path.parts[start:]) for start in range(1, len(path.parts)))
            path = next((end for end in ends if (self._root / end).is_file()), path)
        on_disk = Path(path.anchor)  # Each part of the path is spelt as on disk, if only one entry there matches it.
        for part in path.relative_to(path.anchor).parts:
            names = self._entries(self._root / on_disk).get(_normalised(part), [])
            on_disk /= names[0] if len(names) == 1 else part
        return on_disk.as_posix(), os.path.isfile(self._root / on_disk)  # noqa: PTH113

    @staticmethod
    def _entries_by_spelling(folder: Path) -> dict[str, list[str]]:
        """Return the folder's entries by their normalised names. An image is also listed without its suffix."""
        entries = defaultdict(list)
        with suppress(OSError, ValueError):
            for name in os.listdir(folder):  # noqa: PTH208
                entries[_normalised(name)].append(name)
                if is_image_name(name):
                    entries[_normalised(name.rpartition(".")[0])].append(name)
        return entries


def _normalised(name: str) -> str:
    """Return a form of the name that ignores letter case, runs of spaces and how accents are encoded."""
    return unicodedata.normalize("NFKC", " ".join(printable_file_name(name).split())).casefold()
