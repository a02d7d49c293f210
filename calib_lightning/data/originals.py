"""Recognising an image by what it was before any model resized or cropped it."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image
from torch.utils.data import DataLoader, SequentialSampler, Subset, default_collate

from calib_lightning.base import digest
from calib_lightning.data.decoding import open_checked_image
from calib_lightning.data.sources import ArraySource, FileSource, Source

_SMALL_SIDE = 64  # Up to so many pixels a side, images are often kept both as files and as arrays.
# The transforms of torchvision that only frame an image, or change its type.
_FRAMING = {
    *("Resize", "CenterCrop", "Grayscale", "RGB"),
    *("ToTensor", "PILToTensor", "ToImage", "ToDtype", "ConvertImageDtype", "ToPureTensor"),
}


class _UncachedFiles(FileSource):
    """Files whose digests stay out of the cache, since `evaluate` writes nothing unasked."""

    def contents(self, rows: np.ndarray) -> np.ndarray:
        return np.frombuffer(b"".join(hashlib.sha256(self._bytes(row)).digest()[:8] for row in rows), "<i8")


def original_digests(source: Source, rows: np.ndarray) -> np.ndarray:
    """Return a digest of each stored image, int64 [N]: of its pixels if it is small or an array, else of its bytes."""
    source = source.originals or source
    if isinstance(source, ArraySource):
        return np.array([_pixel_digest(source.pixels[row]) for row in rows], np.int64)
    digests = source.contents(rows).copy()
    for place, row in enumerate(rows):
        with open_checked_image(source, row, page=0) as image:
            is_small = max(image.size) <= _SMALL_SIDE and image.mode in ("L", "RGB")
            if is_small and not getattr(image, "is_animated", False) and _is_upright(image):
                digests[place] = _pixel_digest(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1))
    return digests


def files_behind(data: object) -> FileSource | None:
    """Return the file of each item of an ImageFolder, or of a subset or a loader of one, if it only frames them.

    Any other transform may make other images of them, and any other data set does not say where its images are from.
    """
    if type(data) is DataLoader:
        keeps_order = type(data.sampler) is SequentialSampler and data.batch_size and data.collate_fn is default_collate
        return files_behind(data.dataset) if keeps_order else None
    if type(data) is Subset:
        files = files_behind(data.dataset)
        return files and files_at(files, np.asarray(data.indices))
    if _torchvision_name(type(data)) != "ImageFolder":
        return None
    attributes = vars(data)
    if _torchvision_name(attributes["loader"]) != "default_loader" or not _only_frames(attributes["transform"]):
        return None
    paths = [str(Path(path).absolute()) for path, _ in attributes["samples"]]
    return _UncachedFiles(np.zeros(len(paths), np.int64), [], Path(), paths)


def files_at(files: FileSource, rows: np.ndarray) -> FileSource:
    """Return a source of only these `rows`, in their order."""
    return replace(files, labels=files.labels[rows], files=[files.files[row] for row in rows])


def _pixel_digest(pixels: np.ndarray) -> int:
    return int(digest(pixels), 16) >> 1


def _is_upright(image: Image.Image) -> bool:
    return image.getexif().get(ExifTags.Base.Orientation, 1) == 1


def _only_frames(transform: object) -> bool:
    """Tell whether a transform does no more than frame an image. To resize it twice would be to blur it."""
    is_composed = _torchvision_name(type(transform)) == "Compose"
    steps = getattr(transform, "transforms", ()) if is_composed else [transform]
    names = [_torchvision_name(type(step)) for step in steps if step is not None]
    return set(names) <= _FRAMING and names.count("Resize") <= 1


def _torchvision_name(definition: object) -> str:
    """Return the name of a class or a function of torchvision's own, or "" for anybody else's."""
    is_torchvisions = getattr(definition, "__module__", "").startswith("torchvision.")
    return getattr(definition, "__name__", "") if is_torchvisions else ""
