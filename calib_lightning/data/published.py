"""The published corrupted sets: CIFAR-10-C's and CIFAR-100-C's arrays, and ImageNet-C's folders."""

from pathlib import Path, PurePosixPath

import numpy as np

from calib_lightning.base import UserError, error_in_one_line
from calib_lightning.corruptions import SEVERITIES
from calib_lightning.data.listing import images_by_class
from calib_lightning.data.sources import ArraySource, FileSource, Source


def read_published_corruption(root: Path, name: str, severity: int, classes: list[str]) -> Source:
    """Read one corruption at one severity, with the labels that were published beside it."""
    if not root.is_dir():
        raise UserError(f"corruption.root={root} is not a folder")
    if any(root.glob("*.npy")):
        return _from_arrays(root, name, severity, classes)
    # Each of ImageNet-C's archives may have been unpacked into a folder of its own, such as blur/.
    folder = next((path for path in (root / name, *sorted(root.glob(f"*/{name}"))) if path.is_dir()), None)
    if folder is None:
        raise UserError(f"{root} has neither {name}.npy nor a folder {name}/")
    return _from_folder(folder / str(severity), classes)


def has_same_image_order(published: Source, clean: Source) -> bool:
    """Tell whether each row is a copy of the clean set's same row, as far as the labels and any file names show."""
    if isinstance(published, FileSource) and isinstance(clean, FileSource):
        published_stems = [PurePosixPath(file).stem for file in published.files]
        clean_stems = [PurePosixPath(file).stem for file in clean.files]
        if published_stems != clean_stems and set(published_stems) & set(clean_stems):
            return False
    return np.array_equal(published.labels, clean.labels)


def _memory_mapped(path: Path) -> np.ndarray:
    if not path.is_file():
        raise UserError(f"{path} is missing")
    try:
        return np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{path} is cut short or damaged: {error_in_one_line(error)}") from error


def _from_arrays(root: Path, name: str, severity: int, classes: list[str]) -> Source:
    """Read one severity from CIFAR-C's arrays.

    An array holds the test set five times over, by rising severity. The labels come once, or five times too.
    """
    path = root / f"{name}.npy"
    labels = _memory_mapped(root / "labels.npy").astype(np.int64).ravel()
    pixels = _memory_mapped(path)
    if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[3] not in (1, 3):
        raise UserError(f"{path} must hold uint8 images [N, H, W, 3], not {pixels.dtype} {list(pixels.shape)}")
    count = len(labels) // len(SEVERITIES)
    if not (count and np.array_equal(labels, np.tile(labels[:count], len(SEVERITIES)))):
        count = len(labels)
    if len(pixels) != len(SEVERITIES) * count:
        raise UserError(f"{path} has {len(pixels)} rows, but 5 severities of {count} images make {5 * count}")
    # With many images, every class occurs: this tells CIFAR-10-C from CIFAR-100-C, whose files have the same names.
    class_count = labels.max() + 1
    if labels.min() < 0 or class_count > len(classes) or (class_count < len(classes) and count >= 20 * len(classes)):
        raise UserError(f"{root / 'labels.npy'} has {class_count} classes, but the run's data has {len(classes)}")
    return ArraySource(labels[:count], classes, pixels[(severity - 1) * count : severity * count].transpose(0, 3, 1, 2))


def _from_folder(folder: Path, classes: list[str]) -> Source:
    """Read one severity of ImageNet-C, which is a folder of class folders."""
    if not folder.is_dir() or not (by_class := images_by_class(folder)):
        raise UserError(f"{folder} is missing or has no class folders with images")
    # ImageNet from the Hub names its classes in words, in the order of the folders' WordNet ids.
    match_by_order = len(by_class) == len(classes) == 1000 and not by_class.keys() & set(classes)
    names = sorted(by_class) if match_by_order else classes
    if unknown := sorted(by_class.keys() - set(names)):
        raise UserError(f"{folder / unknown[0]} is not a class of the run's data, whose first is '{classes[0]}'")
    labels = np.repeat([names.index(name) for name in by_class], [len(files) for files in by_class.values()])
    return FileSource(labels, classes, folder, [file for files in by_class.values() for file in files])
