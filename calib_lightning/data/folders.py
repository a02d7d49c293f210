"""Class folders: `train/<class>/…` beside `test/` or `val/`, or `<class>/…` alone.

What the folders' names prove is used. Where they could be parts or classes, the user is asked.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calib_lightning.base import UserError, as_typed, listed, log
from calib_lightning.data.listing import has_images, images_by_class, loose_images, subfolders
from calib_lightning.data.sources import DatasetParts, FileSource
from calib_lightning.tables import folded

PART_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
}
PART_WORDS = PART_NAMES | dict.fromkeys(("eval", "evaluation", "dev"), "validation")  # Within a longer name too.
HOW_TO_SORT = (
    "move each image into a folder that is named for its class. For ImageNet's validation images, Kaggle's "
    "LOC_val_solution.csv has those names, or torchvision.datasets.ImageNet(root, 'val') sorts the original archives"
)
_Parts = dict[str, Path]


@dataclass(frozen=True)
class FolderLayout:
    """The settings that say how a root is laid out."""

    is_plain: bool = True  # Whether only the exact names of parts count, and nothing is asked.
    train: str | None = None
    test: str | None = None


def read_folders(root: Path, layout: FolderLayout) -> DatasetParts | None:
    folders = _parts(root, layout)
    if not folders:
        return None
    by_part = {part: images_by_class(folder) for part, folder in folders.items()}
    if list(by_part.values()) == [{}]:  # Loose images are one class: too few to train on, but enough as outliers.
        by_part = {part: {folder.name: loose_images(folder)} for part, folder in folders.items()}
    for part, by_class in by_part.items():
        if not by_class:
            raise UserError(f"{folders[part]} has no class folders with images: {HOW_TO_SORT}")
        if len(by_class) > 1 and (loose := loose_images(folders[part])):
            log.warning(
                "%d images in %s are in no class folder and are left out, such as %s",
                len(loose),
                folders[part],
                loose[0],
            )

    spelling = _spellings([list(by_part[part]) for part in sorted(by_part, key=lambda part: part != "train")])
    own = [{spelling[name] for name in by_class} for by_class in by_part.values()]
    if not layout.is_plain and not set.intersection(*own) and len(own) == 2:
        first, second = folders.values()
        raise UserError(
            f"{first} has the classes {listed(sorted(own[0]), 3)}, and {second} none of them: {HOW_TO_SORT}"
        )
    index = {name: label for label, name in enumerate(sorted(set(spelling.values())))}
    return {
        part: FileSource(
            np.array([index[spelling[name]] for name, files in by_class.items() for _ in files]),
            list(index),
            folders[part],
            [file for files in by_class.values() for file in files],
        )
        for part, by_class in by_part.items()
    }


def _spellings(parts: list[list[str]]) -> dict[str, str]:
    """`Cat` in one part and `cat` in another are one class, spelt as in the first. Side by side, they are two."""
    if any(len(set(map(folded, names))) < len(names) for names in parts):
        return {name: name for names in parts for name in names}
    first: dict[str, str] = {}
    return {name: first.setdefault(folded(name), name) for names in parts for name in names}


def _parts(root: Path, layout: FolderLayout) -> _Parts:
    """Each part's folder of class folders. Empty if there are no images."""
    chosen = {part: root / name for part, name in (("train", layout.train), ("test", layout.test)) if name is not None}
    for part, folder in chosen.items():
        if not folder.is_dir() or not has_images(folder):
            raise UserError(f"data.{part}_folder: {folder} is not a folder with images")
    if "train" in chosen:
        return chosen
    children = _with_images(root)
    if (
        not layout.is_plain
        and not chosen
        and _is_wrapper(root, children)
        and children[0].name.lower() not in PART_NAMES
    ):
        return _parts(children[0], layout)

    parts = _named_parts([each for each in children if each not in chosen.values()], layout) | chosen
    if not parts:
        if not layout.is_plain:
            _require_classes(root, children)
        return {"train": root} if children or loose_images(root) else {}
    if set(parts) == {"train"} and (
        flat := [c for c in children if c.name.lower() in PART_NAMES and c not in parts.values()]
    ):
        raise UserError(f"{flat[0]} has no class folders with images: remove it, or {HOW_TO_SORT}")
    for unused in (each for each in children if each not in parts.values()):
        log.warning("%s is not used: %s would test on it", unused, as_typed("data.test_folder", unused.name))
    return parts if layout.is_plain else _unwrapped(parts)


def _with_images(folder: Path) -> list[Path]:
    return list(filter(has_images, subfolders(folder)))


def _classes_in(folder: Path) -> set[str]:
    return {each.name.casefold() for each in _with_images(folder)}


def _is_wrapper(folder: Path, children: list[Path]) -> bool:
    """Whether all its images are in the folders of one folder, as after unpacking an archive."""
    return len(children) == 1 and not loose_images(folder) and not _is_class(children[0])


def _is_class(folder: Path) -> bool:
    return bool(loose_images(folder)) and len(_with_images(folder)) < 2


def _inside(folder: Path) -> Path:
    return _inside(children[0]) if _is_wrapper(folder, children := _with_images(folder)) else folder


def _unwrapped(parts: _Parts) -> _Parts:
    """From `train/train/<class>`. A test part's only folder may be a class instead."""
    classes = _classes_in(_inside(parts["train"])) if "train" in parts else set()
    return {part: each if _classes_in(each) & classes else _inside(each) for part, each in parts.items()}


def _named_parts(children: list[Path], layout: FolderLayout) -> _Parts:
    """A lone `train` beside `bus` and `car` is a class: it holds images, where a part holds class folders."""
    named = [(PART_NAMES[each.name.lower()], each) for each in children if each.name.lower() in PART_NAMES]
    named = [(part, each) for part, each in named if _with_images(each)]
    if not layout.is_plain and "train" not in dict(named):
        # Longer names, such as seg_train and seg_test, count if their folders hold the same classes.
        worded = [(part, each) for each in children if (part := _part_word(each)) and _with_images(each)]
        if len(dict(worded)) > 1 and set.intersection(*(_classes_in(_inside(each)) for _, each in worded)):
            named += [(part, each) for part, each in worded if part not in dict(named)]
    for part, folder in named if not layout.is_plain else ():
        if (other := dict(named)[part]) != folder and not layout.test:
            setting = "data.train_folder" if part == "train" else "data.test_folder"
            raise UserError(
                f"{folder} and {other} could each be the {part} part: choose, as in {as_typed(setting, other.name)}"
            )
    return dict(named)


def _part_word(folder: Path) -> str | None:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", folder.name)
    parts = {PART_WORDS.get(re.sub(r"(set|data)$", "", word.lower())) for word in words} - {None}
    return parts.pop() if len(parts) == 1 else None


def _require_classes(root: Path, children: list[Path]) -> None:
    """Asks if the root's folders may be no classes at all."""
    if len(children) > 1 and all(map(_part_word, children)) and not any(map(_with_images, children)):
        raise UserError(
            f"the folders {listed(each.name for each in children)} in {root} have no class folders: {HOW_TO_SORT}. "
            "If they are the classes themselves, set data.layout=plain"
        )
    nested = [each for each in children[:20] if not loose_images(each)]
    if len(nested) > 1 and len(shared := set.intersection(*(_classes_in(_inside(each)) for each in nested))) > 1:
        first, second = (each.name for each in nested[:2])
        parts = f"{as_typed('data.train_folder', first)} {as_typed('data.test_folder', second)}"
        raise UserError(
            f"{first} and {second} in {root} both hold the folders {listed(sorted(shared), 3)}. If those are the "
            f"classes, say which part is which, as in {parts}. If {first} and {second} are, set data.layout=plain"
        )
