"""A user's torch Dataset, as arrays."""

import math
from collections.abc import Sized

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from calib_lightning.base.errors import UserError
from calib_lightning.data.preprocessing import Preprocessing
from calib_lightning.runtime.console import progress
from calib_lightning.runtime.resources import format_bytes, free_memory


def read_dataset(dataset: Dataset, limit: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Pixels uint8 [N, C, H, W] and labels [N], of all the items or of a seeded sample of `limit`."""
    if not isinstance(dataset, Sized) or not hasattr(dataset, "__getitem__"):
        raise UserError(f"the data set must have a length and an index, and a {type(dataset).__name__} has not")
    if not len(dataset) or (limit is not None and limit < 1):
        raise UserError(f"there is nothing to test: the data set has {len(dataset)} items, and limit is {limit}")
    rows = np.sort(np.random.default_rng(0).permutation(len(dataset))[:limit]).tolist()
    shape = _item(dataset, rows[0])[0].shape
    if (needed := len(rows) * math.prod(shape)) > free_memory(torch.device("cpu")) / 3:  # They are copied twice.
        raise UserError(f"{len(rows):,} images take {format_bytes(needed)}, too much for this memory: set limit=")
    pixels, labels = torch.empty(len(rows), *shape, dtype=torch.uint8), np.empty(len(rows), np.int64)
    for place, row in enumerate(progress(rows, "Reading images", unit="image")):
        image, labels[place] = _item(dataset, row)
        if image.shape != shape:
            raise UserError(f"item {row} has the shape {list(image.shape)}, and the first {list(shape)}: resize them")
        pixels[place] = image
    return pixels.numpy(), labels


def _item(dataset: Dataset, row: int) -> tuple[Tensor, int]:
    if not isinstance(item := dataset[row], tuple | list) or len(item) != 2 or np.ndim(item[1]) > 0:
        raise UserError(f"item {row} of the data set must be a pair of an image and a class's number")
    image, label = item
    if isinstance(image, Image.Image):
        image = Preprocessing(1 if image.mode == "L" else 3, image.height, image.width).fit(image)
    image = torch.as_tensor(image)
    if image.ndim != 3 or len(image) not in (1, 3):
        raise UserError(f"item {row} has the shape {list(image.shape)}, not [1 or 3, H, W]")
    if image.dtype == torch.uint8:
        return image, int(label)
    if not -1e-4 <= image.min() <= image.max() <= 1 + 1e-4:
        raise UserError(
            f"item {row} has values from {image.min():.3g} to {image.max():.3g}, not in [0, 1]: "
            "take Normalize out of the data set, and pass its mean= and std="
        )
    return (255 * image).round().byte(), int(label)
