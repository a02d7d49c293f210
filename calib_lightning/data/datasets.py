"""Reading images that come as Python objects, such as a torch Dataset or DataLoader, into arrays."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, SequentialSampler, Subset

from calib_lightning.base import UserError, format_bytes, free_memory, progress, quote_names
from calib_lightning.data.decoding import SIXTEEN_BITS, PixelValues, has_over_eight_bits
from calib_lightning.data.images import to_bytes, to_unit
from calib_lightning.data.originals import files_at, files_behind
from calib_lightning.data.preprocessing import Preprocessing
from calib_lightning.data.sources import DatasetParts, FileSource, GivenSource

TorchData = Dataset | DataLoader  # Its items are pairs of an image and a label.
ImagesInMemory = TorchData | Tensor | np.ndarray | Image.Image | Sequence[Image.Image | Tensor | np.ndarray]
_PART_NAMES = ("train", "validation", "holdout", "test")
_ITEM_FORM = "a pair of an image and a class's number"  # For messages.


def read_dataset(data: TorchData, limit: int | None, rounded: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels [N, C, H, W] and labels [N] of all the items, or of `limit` of them.

    A limit takes a seeded sample, or a loader's first items. The pixels are uint8 if that loses nothing or they are to
    be `rounded`, and otherwise float32.
    """
    if limit is not None and limit < 1:
        raise UserError(f"there is nothing to test: limit is {limit}")
    count, items = _numbered_items(data, limit)
    images: list[Tensor] = []
    labels: list[int] = []
    deep_values: PixelValues | None = None  # Of the images with more than 8 bits.
    free_bytes = free_memory(torch.device("cpu")) / 3  # The images are copied twice.
    for row, item in progress(items, "Reading images", unit="image", total=count):
        image, label = _checked_item(item, row)
        if isinstance(item[0], Image.Image) and has_over_eight_bits(item[0]):
            deep_values = PixelValues.of(item[0]) | deep_values
        if images and image.shape != images[0].shape:
            shapes = f"{list(image.shape)}, and the first {list(images[0].shape)}"
            raise UserError(f"item {row} has the shape {shapes}: resize them")
        if image.is_floating_point() and (rounded or (to_unit(to_bytes(image)) - image).abs().max() < 1e-7):
            image = to_bytes(image)
        total = max(count or 0, len(images))
        size = total * math.prod(image.shape) * image.itemsize
        if size > free_bytes:
            raise UserError(f"{total:,} images take {format_bytes(size)}, too much for this memory: set limit=")
        images.append(image)
        labels.append(label)
    if not images:
        raise UserError("there is nothing to test: the data set has no items")
    if deep_values and deep_values.usual_range() != SIXTEEN_BITS:
        raise UserError(
            f"the images have values from {deep_values.low:g} to {deep_values.high:g}, not 16 bits: "
            "give tensors in [0, 1]"
        )
    has_floats = any(image.is_floating_point() for image in images)
    pixels = torch.stack([to_unit(image) for image in images] if has_floats else images)
    return pixels.numpy(), np.array(labels, np.int64)


def read_labelled_source(data: TorchData, groups: ArrayLike | None = None, classes: Sequence[str] = ()) -> GivenSource:
    """Read a data set into memory, with 8 bits. If it has no names for its labels, they number these `classes`."""
    pixels, labels = read_dataset(data, None, rounded=True)
    names = declared_class_names(data) or list(classes) or [str(label) for label in range(labels.max() + 1)]
    if len(invalid_labels := labels[(labels < 0) | (labels >= len(names))]):
        raise UserError(f"the data set has the label {invalid_labels[0]}, and there are {len(names)} classes")
    item_groups = None if groups is None else groups_of_read_items(data, groups, len(labels))
    return GivenSource(labels, names, pixels, groups=item_groups, originals=original_files(data, len(labels)))


def original_files(data: object, read_count: int) -> FileSource | None:
    """Return the files of the items that `read_dataset` read, if they are known and were only framed."""
    if (files := files_behind(data)) is None:
        return None
    is_sampled = not isinstance(data, DataLoader)
    return files_at(files, _sampled_rows(len(files.files), read_count) if is_sampled else np.arange(read_count))


def read_dataset_parts(data: TorchData | Mapping[str, TorchData], groups: ArrayLike | None = None) -> DatasetParts:
    """Read a data set that is to be divided, or one for each of its parts, such as `train` and `test`."""
    if not isinstance(data, Mapping):
        return {"train": read_labelled_source(data, groups)}
    if not data or not set(data) <= set(_PART_NAMES):
        raise UserError(f"the parts of the data can be {', '.join(_PART_NAMES)}, not {quote_names(data) or 'none'}")
    if groups is not None:
        raise UserError("groups= is for one data set, which is then split with each group kept whole")
    parts = {part: read_labelled_source(data[part]) for part in _PART_NAMES if part in data}
    classes = max((source.classes for source in parts.values()), key=len)
    if any(source.classes != classes[: len(source.classes)] for source in parts.values()):
        raise UserError("the parts of the data differ in their classes: give each the same list as its `classes`")
    return {part: replace(source, classes=classes) for part, source in parts.items()}


def read_unlabelled_source(
    images: ImagesInMemory, preprocessing: Preprocessing, limit: int | None = None
) -> GivenSource:
    """Read PIL images, pixels [N, C, H, W] or a data set, whose labels are ignored.

    Floats keep their precision if they have the shape of the `preprocessing` already.
    """
    if isinstance(images, Image.Image):
        images = [images]
    if isinstance(images, Tensor | np.ndarray | Sequence):
        pairs: Any = [(preprocessing.fit(image) if isinstance(image, Image.Image) else image, 0) for image in images]
        images = pairs
    pixels, _ = read_dataset(cast(TorchData, images), limit)
    if pixels.shape[1:] != preprocessing.shape:
        pixels = to_bytes(torch.from_numpy(pixels)).numpy()
    return GivenSource(np.zeros(len(pixels), np.int64), [], pixels, originals=original_files(images, len(pixels)))


def declared_class_names(data: TorchData) -> list[str]:
    """Return the data set's `classes`, as torchvision's sets have them. Without them, return an empty list.

    The list is empty too if a `target_transform` may have renumbered the labels.
    """
    inner: object = data
    while isinstance(inner, DataLoader | Subset):
        inner = inner.dataset
    names = getattr(inner, "classes", None)
    is_renumbered = getattr(inner, "target_transform", None) is not None
    return [str(name) for name in names] if isinstance(names, list | tuple) and not is_renumbered else []


def groups_of_read_items(data: TorchData, groups: ArrayLike, read_count: int) -> np.ndarray:
    """Return the groups of the `read_count` items that `read_dataset` took. `groups` has one for every item."""
    names = np.asarray(groups).astype(str)
    dataset = data.dataset if isinstance(data, DataLoader) else data
    is_shuffled = isinstance(data, DataLoader) and not isinstance(data.sampler, SequentialSampler)
    if is_shuffled or not isinstance(dataset, Sized):
        raise UserError(
            "groups are matched to the items by their order: give a Dataset, or a loader that keeps its order"
        )
    if names.shape != (len(dataset),):
        raise UserError(f"groups must have one name for each of the {len(dataset):,} items, not {list(names.shape)}")
    if isinstance(data, DataLoader | IterableDataset):
        return names[:read_count]
    return names[_sampled_rows(len(names), read_count)]


def _numbered_items(data: TorchData, limit: int | None) -> tuple[int | None, Iterator[tuple[int, Any]]]:
    """Return how many items will be read, if that is known, and an iterator of (row, item)."""
    if isinstance(data, DataLoader | IterableDataset):
        is_batched = isinstance(data, DataLoader) and data.batch_sampler is not None
        return None, islice(enumerate(_unbatched(data) if is_batched else data), limit)
    if not isinstance(data, Sized) or not hasattr(data, "__getitem__") or isinstance(data, str | dict):
        raise UserError(f"the data must be a Dataset or a DataLoader, not a {type(data).__name__}")
    rows = _sampled_rows(len(data), limit).tolist()
    return len(rows), ((row, data[row]) for row in rows)


def _sampled_rows(count: int, limit: int | None) -> np.ndarray:
    """Return `limit` of `count` rows in rising order. The sample is the same every time."""
    return np.sort(np.random.default_rng(0).permutation(count)[:limit])


def _unbatched(loader: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield the (image, label) pairs of a loader's batches one at a time."""
    for batch in loader:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise UserError(f"each item of the loader's data set must be {_ITEM_FORM}")
        yield from zip(*batch, strict=True)


def _checked_item(item: Any, row: int) -> tuple[Tensor, int]:
    """Return an item's pixels [1 or 3, H, W], as uint8 or as float32 in [0, 1], and its label."""
    if not isinstance(item, tuple | list) or len(item) != 2 or np.ndim(item[1]) > 0 or isinstance(item[1], str):
        raise UserError(f"item {row} of the data set must be {_ITEM_FORM}")
    image, label = item
    if label != int(label):
        raise UserError(f"item {row} has the label {float(label):g}, which is no class's number")
    if isinstance(image, Image.Image):
        if image.mode == "F":
            raise UserError(f"item {row} is an image of floats, whose range is unknown: give tensors in [0, 1]")
        image = Preprocessing(1 if image.mode == "L" else 3, image.height, image.width).fit(image)
    image = torch.as_tensor(image).detach().cpu()
    if image.ndim != 3 or len(image) not in (1, 3):
        raise UserError(f"item {row} has the shape {list(image.shape)}, not [1 or 3, H, W]")
    if image.dtype == torch.uint8:
        return image.clone(), int(label)  # A view would keep its whole batch in a worker's shared memory.
    if not -1e-4 <= image.min() <= image.max() <= 1 + 1e-4:
        raise UserError(
            f"item {row} has values from {image.min():.3g} to {image.max():.3g}, not in [0, 1]: "
            "take Normalize out of the data set, and pass its mean= and std= or let the model normalise"
        )
    return image.float().clamp(0, 1), int(label)
