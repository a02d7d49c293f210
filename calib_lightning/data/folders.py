"""Class folders: `train/<class>/…` beside `test/` or `val/`, or `<class>/…` alone.

What the folders' names prove is used. Where they could be parts or classes, the user is asked.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calib_lightning.base import UserError, format_override, log, quote_names
from calib_lightning.data.listing import has_images, images_by_class, loose_images, subfolders
from calib_lightning.data.sources import DatasetParts, FileSource
from calib_lightning.tables import fold_class_name

# The part that a folder of each name holds.
PART_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
}
# The words that name a part even within a longer name, such as seg_train.
PART_WORDS = PART_NAMES | dict.fromkeys(("eval", "evaluation", "dev"), "validation")
# The remedy that ends a message about images with no class folders.
HOW_TO_SORT_IMAGES = (
    "move each image into a folder that is named for its class. For ImageNet's validation images, Kaggle's "
    "LOC_val_solution.csv has those names, or torchvision.datasets.ImageNet(root, 'val') sorts the original archives"
)
_PartFolders = dict[str, Path]


@dataclass(frozen=True)
class FolderLayout:
    """The settings that say how a root is laid out."""

    is_plain: bool = True  # Whether only the exact names of parts count, and nothing is asked.
    train: str | None = None  # `data.train_folder`
    test: str | None = None  # `data.test_folder`


def read_folders(root: Path, layout: FolderLayout) -> DatasetParts | None:
    """Return the parts under `root`, labelled by their class folders, or None if it has no images."""
    folders = _part_folders(root, layout)
    if not folders:
        return None
    by_part = {part: images_by_class(folder) for part, folder in folders.items()}
    if list(by_part.values()) == [{}]:  # Loose images are one class: too few to train on, but enough as outliers.
        by_part = {part: {folder.name: loose_images(folder)} for part, folder in folders.items()}
    for part, by_class in by_part.items():
        if not by_class:
            raise UserError(f"{folders[part]} has no class folders with images: {HOW_TO_SORT_IMAGES}")
        if len(by_class) > 1 and (loose := loose_images(folders[part])):
            log.warning(
                "%d images in %s are in no class folder and are left out, such as %s",
                len(loose),
                folders[part],
                loose[0],
            )

    training_first = sorted(by_part, key=lambda part: part != "train")
    spelling = _class_spellings([list(by_part[part]) for part in training_first])
    part_classes = [{spelling[name] for name in by_class} for by_class in by_part.values()]
    if not layout.is_plain and not set.intersection(*part_classes) and len(part_classes) == 2:
        first, second = folders.values()
        raise UserError(
            f"{first} has the classes {quote_names(sorted(part_classes[0]), 3)}, and {second} none of them: "
            f"{HOW_TO_SORT_IMAGES}"
        )
    label_of = {name: label for label, name in enumerate(sorted(set(spelling.values())))}
    return {
        part: FileSource(
            np.array([label_of[spelling[name]] for name, files in by_class.items() for _ in files]),
            list(label_of),
            folders[part],
            [file for files in by_class.values() for file in files],
        )
        for part, by_class in by_part.items()
    }


def _class_spellings(names_by_part: list[list[str]]) -> dict[str, str]:
    """Map each class folder's name to its class.

    `Cat` in one part and `cat` in another are one class, spelt as in the first. Side by side, they are two.
    """
    if any(len({fold_class_name(name) for name in names}) < len(names) for names in names_by_part):
        return {name: name for names in names_by_part for name in names}
    first_spelling: dict[str, str] = {}
    return {name: first_spelling.setdefault(fold_class_name(name), name) for names in names_by_part for name in names}


def _part_folders(root: Path, layout: FolderLayout) -> _PartFolders:
    """Return each part's folder of class folders. The result is empty if there are no images."""
    chosen = {part: root / name for part, name in (("train", layout.train), ("test", layout.test)) if name is not None}
    for part, folder in chosen.items():
        if not folder.is_dir() or not has_images(folder):
            raise UserError(f"data.{part}_folder: {folder} is not a folder with images")
    if "train" in chosen:
        return chosen
    children = _subfolders_with_images(root)
    if (
        not layout.is_plain
        and not chosen
        and _is_wrapper(root, children)
        and children[0].name.lower() not in PART_NAMES
    ):
        return _part_folders(children[0], layout)

    parts = _named_parts([child for child in children if child not in chosen.values()], layout) | chosen
    if not parts:
        if not layout.is_plain:
            _refuse_doubtful_classes(root, children)
        return {"train": root} if children or loose_images(root) else {}
    unused = [child for child in children if child not in parts.values()]
    unsorted_parts = [child for child in unused if child.name.lower() in PART_NAMES]
    if set(parts) == {"train"} and unsorted_parts:
        raise UserError(f"{unsorted_parts[0]} has no class folders with images: remove it, or {HOW_TO_SORT_IMAGES}")
    for child in unused:
        log.warning("%s is not used: %s would test on it", child, format_override("data.test_folder", child.name))
    return parts if layout.is_plain else _unwrapped(parts)


def _subfolders_with_images(folder: Path) -> list[Path]:
    return [child for child in subfolders(folder) if has_images(child)]


def _classes_in(folder: Path) -> set[str]:
    """Return the case-folded names of the subfolders that have images."""
    return {child.name.casefold() for child in _subfolders_with_images(folder)}


def _is_wrapper(folder: Path, children: list[Path]) -> bool:
    """Tell whether the folder only wraps one other that is no class, as after unpacking an archive."""
    return len(children) == 1 and not loose_images(folder) and not _is_class(children[0])


def _is_class(folder: Path) -> bool:
    """Tell whether the folder looks like one class: it has images of its own, and at most one subfolder of them."""
    return bool(loose_images(folder)) and len(_subfolders_with_images(folder)) < 2


def _below_wrappers(folder: Path) -> Path:
    """Descend through folders that only wrap another, and return the first that does not."""
    children = _subfolders_with_images(folder)
    return _below_wrappers(children[0]) if _is_wrapper(folder, children) else folder


def _unwrapped(parts: _PartFolders) -> _PartFolders:
    """Return each part's folder below its wrappers, as in `train/train/<class>`.

    A part's only subfolder is no wrapper if it is one of the training classes.
    """
    classes = _classes_in(_below_wrappers(parts["train"])) if "train" in parts else set()
    return {
        part: folder if _classes_in(folder) & classes else _below_wrappers(folder) for part, folder in parts.items()
    }


def _named_parts(children: list[Path], layout: FolderLayout) -> _PartFolders:
    """Return the folders whose names say that they are parts, and refuse two that could be the same part.

    A lone `train` beside `bus` and `car` is a class: it holds images, where a part holds class folders.
    """
    named = [
        (PART_NAMES[folder.name.lower()], folder)
        for folder in children
        if folder.name.lower() in PART_NAMES and _subfolders_with_images(folder)
    ]
    if layout.is_plain:
        return dict(named)
    if "train" not in dict(named):
        # Longer names, such as seg_train and seg_test, count if their folders hold the same classes.
        worded = [
            (part, folder) for folder in children if (part := _part_word(folder)) and _subfolders_with_images(folder)
        ]
        if len(dict(worded)) > 1 and _shared_classes([folder for _, folder in worded]):
            named += [(part, folder) for part, folder in worded if part not in dict(named)]
    parts = dict(named)
    for part, folder in named:
        other = parts[part]
        if other != folder and not layout.test:
            setting = "data.train_folder" if part == "train" else "data.test_folder"
            raise UserError(
                f"{folder} and {other} could each be the {part} part: choose, as in "
                f"{format_override(setting, other.name)}"
            )
    return parts


def _shared_classes(folders: list[Path]) -> set[str]:
    """Return the names of the class folders that all these folders hold."""
    return set.intersection(*(_classes_in(_below_wrappers(folder)) for folder in folders))


def _part_word(folder: Path) -> str | None:
    """Return the one part that a word of the folder's name stands for, as in `seg_train` or `TestSet`, or None."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", folder.name)
    parts = {PART_WORDS.get(re.sub(r"(set|data)$", "", word.lower())) for word in words} - {None}
    return parts.pop() if len(parts) == 1 else None


def _refuse_doubtful_classes(root: Path, children: list[Path]) -> None:
    """Refuse, and ask the user, if the root's folders look more like parts than like classes."""
    if len(children) > 1 and all(map(_part_word, children)) and not any(map(_subfolders_with_images, children)):
        raise UserError(
            f"the folders {quote_names(child.name for child in children)} in {root} have no class folders: "
            f"{HOW_TO_SORT_IMAGES}. If they are the classes themselves, set data.layout=plain"
        )
    nested = [child for child in children[:20] if not loose_images(child)]
    if len(nested) > 1 and len(shared := _shared_classes(nested)) > 1:
        first, second = (child.name for child in nested[:2])
        settings = f"{format_override('data.train_folder', first)} {format_override('data.test_folder', second)}"
        raise UserError(
            f"{first} and {second} in {root} both hold the folders {quote_names(sorted(shared), 3)}. If those are the "
            f"classes, say which part is which, as in {settings}. If {first} and {second} are, set data.layout=plain"
        )
