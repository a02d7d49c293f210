"""The image files under a folder."""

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
from calib_lightning.data.sources import printable

# HEIC is here so that a phone's photographs are named as unreadable, and not passed over in silence.
_EXTENSIONS = {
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
_PILLOW_LACKS = {".heif", ".jxl", ".dcm", ".nii", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".exr", ".svg", ".npy"}
_IN_A_RUN = {"records", "figures", "logs", "bundles", "checkpoints"}


def _suffix(name: str) -> str:
    return name[name.rfind(".") :].lower() if name.rfind(".") > 0 and name[0] != "." else ""


def _is_ours(folder: Path) -> bool:
    """Whether it is a run's folder, or has the figures of another task. Those are no data."""
    is_run = (folder / "config.yaml").is_file() and (folder / "records").is_dir()
    return is_run or holds_our_figures(folder)


def subfolders(folder: Path) -> list[Path]:
    """But for hidden ones, our own outputs, Python environments, and links that lead back up."""
    with os.scandir(folder) as entries:
        found = sorted(
            Path(each) for each in entries if each.is_dir() and each.name[0] != "." and each.name != "__MACOSX"
        )
    if len(found) > limits.CLASSES:
        raise UserError(f"{folder} has {len(found):,} folders, and the limit is {limits.CLASSES:,} classes")
    skipped = _IN_A_RUN if found and _is_ours(folder) else set()

    def leads_up(link: Path) -> bool:
        return any(each.resolve().is_relative_to(link.resolve()) for each in link.parents)

    return [
        each
        for each in found
        if not (each.name in skipped or _is_ours(each) or (each / "pyvenv.cfg").exists())
        and not (each.is_symlink() and leads_up(each))
    ]


def _files_in(folder: Path) -> Iterator[str]:
    with os.scandir(folder) as entries:
        yield from (each.name for each in entries if not each.is_dir())


def loose_images(folder: Path) -> list[str]:
    """Those directly in it."""
    return sorted(name for name in _files_in(folder) if _suffix(name) in _EXTENSIONS)


def _files_under(folder: Path) -> Iterator[str]:
    """A folder that links also lead to comes once, under its own name."""
    waiting, seen = [(folder, "")], set()
    while waiting:
        parent, prefix = waiting.pop()
        if (real := parent.resolve()) not in seen:
            seen.add(real)
            yield from (prefix + name for name in _files_in(parent))
            for child in subfolders(parent):
                waiting.insert(0 if child.is_symlink() else len(waiting), (child, f"{prefix}{child.name}/"))


def has_images(folder: Path) -> bool:
    return any(_suffix(file.rpartition("/")[2]) in _EXTENSIONS for file in _files_under(folder))


def _images_under(folder: Path, others: Counter[str]) -> list[str]:
    """It counts the suffixes of the `others`."""
    images = []
    for file in _files_under(folder):
        if (suffix := _suffix(file.rpartition("/")[2])) in _EXTENSIONS:
            images.append(file)
        else:
            others[suffix] += 1
    return sorted(images)


def _name_unread(folder: Path, others: Counter[str]) -> None:
    pictures = (Image.registered_extensions().keys() - {".pdf"} | _PILLOW_LACKS) if others else set()
    if unread := [f"{count:,} {suffix}" for suffix, count in sorted(others.items()) if suffix in pictures]:
        log.warning("%s files in %s are left out: convert them to PNG or JPEG", " and ".join(unread), folder)


def images_under(folder: Path) -> list[str]:
    """Its images at any depth, relative to it, in an order that no file system changes."""
    others: Counter[str] = Counter()
    images = _images_under(folder, others)
    _name_unread(folder, others)
    return images


def images_by_class(folder: Path) -> dict[str, list[str]]:
    """Each class's files, relative to `folder`."""
    found: dict[str, list[str]] = {}
    others: Counter[str] = Counter()
    for each in progress(subfolders(folder), f"Listing {folder.name}", unit="class"):
        if files := _images_under(each, others):
            # macOS writes "é" as two code points, and the same class must not become two.
            found.setdefault(unicodedata.normalize("NFC", printable(each.name)), []).extend(
                f"{each.name}/{file}" for file in files
            )
    _name_unread(folder, others)
    return found


def is_image_name(name: str) -> bool:
    return _suffix(name.strip().rpartition("/")[2]) in _EXTENSIONS


class FileFinder:
    """From a path as a table has it to that of its file, relative to `root` where it can be, and whether it exists.

    It may have Windows' separators or letter case, other code points for its accents, or no suffix. It may be an
    absolute path of another machine.
    """

    def __init__(self, root: Path) -> None:
        self._root, self._entries = root, cache(self._list)

    def __call__(self, typed: str) -> tuple[str, bool]:
        path = Path(os.path.normpath(os.path.expanduser(typed.replace("\\", "/"))))  # noqa: PTH111
        path = path.relative_to(self._root) if path.is_relative_to(self._root) else path
        if os.path.isfile(self._root / path):  # noqa: PTH113
            return path.as_posix(), True
        if (path.is_absolute() or re.match(r"[A-Za-z]:/", path.as_posix())) and not path.parent.is_dir():
            # It is another machine's, so the longest end of it that is here stands for it.
            ends = (Path(*path.parts[start:]) for start in range(1, len(path.parts)))
            path = next((end for end in ends if (self._root / end).is_file()), path)
        found = Path(path.anchor)
        for part in path.relative_to(path.anchor).parts:
            names = self._entries(self._root / found).get(_plain(part), [])
            found /= names[0] if len(names) == 1 else part
        return found.as_posix(), os.path.isfile(self._root / found)  # noqa: PTH113

    @staticmethod
    def _list(folder: Path) -> dict[str, list[str]]:
        entries = defaultdict(list)
        with suppress(OSError, ValueError):
            for name in os.listdir(folder):  # noqa: PTH208
                for spelling in (name, name.rpartition(".")[0]) if is_image_name(name) else (name,):
                    entries[_plain(spelling)].append(name)
        return entries


def _plain(name: str) -> str:
    return unicodedata.normalize("NFKC", " ".join(printable(name).split())).casefold()
