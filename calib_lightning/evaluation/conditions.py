"""The images of one condition."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from calib_lightning.base import digest, in_fitting_batches
from calib_lightning.data import Images, Splits
from calib_lightning.evaluation.inference import chunk_size
from calib_lightning.runs import CLEAN, HOLDOUT, VALIDATION, Attributes, Condition

_VALIDATION_IMAGES = 10_000  # They only propose thresholds, for which more would add little.


@dataclass(frozen=True)
class EvaluationSet:
    """A condition, and the way to make its images. It holds none of them, so there can be any number of them."""

    condition: Condition
    inputs: str  # A digest of all that decides the pixels.
    size: int
    load: Callable[[], Images]
    change: Callable[[Tensor, Tensor], Tensor] | None = None  # The shift, from pixels and their ids.
    notes: dict[str, str] = field(default_factory=dict)
    # For images from outside `data=`: a digest of what their files hold, which `inputs` may not show.
    content: str | None = None
    attributes: Attributes | None = None

    @classmethod
    def plain(cls, condition: Condition, images: Images) -> Self:
        return cls(condition, images.fingerprint, len(images), lambda: images)

    @classmethod
    def of_files(cls, condition: Condition, images: Images, load: Callable[[], Images]) -> Self:
        """`load` gives these `images` anew."""
        content = digest(images.contents) if len(images.contents) else None
        return cls(condition, images.fingerprint, len(images), load, content=content)

    def chunks(self, images: Images) -> Iterator[Tensor]:
        """[N, C, H, W], as bytes or floats. A chunk's size depends on their shape and device, not on a batch size."""
        size = chunk_size(images)
        chunks, ids = images.batches(size), torch.from_numpy(images.rows).split(size)
        return chunks if self.change is None else map(self._shifted, chunks, ids)

    def _shifted(self, pixels: Tensor, ids: Tensor) -> Tensor:
        """An image's noise belongs to its id, so a chunk that has to be shifted in parts comes out the same."""
        change = self.change
        assert change is not None
        parts = list(in_fitting_batches(lambda rows: change(pixels[rows], ids[rows]), len(ids), len(ids)))
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def clean_sets(splits: Splits) -> list[EvaluationSet]:
    """The test images as they are, then those that abstention is fitted on."""
    parts = {CLEAN: splits.test, VALIDATION: splits.validation.first(_VALIDATION_IMAGES), HOLDOUT: splits.holdout}
    # Of every test image, since a predictor's records may be from another `data.limit_test`.
    described = parts | {CLEAN: replace(splits.test, rows=splits.test_rows)}
    return [
        replace(EvaluationSet.plain(condition, images), attributes=attributes_of(described[condition]))
        for condition, images in parts.items()
        if len(images)
    ]


def attributes_of(images: Images) -> Attributes | None:
    """None if they have neither groups nor slices."""
    if images.groups is None and not images.source.slices:
        return None
    groups = None if images.groups is None else np.unique(images.groups, return_inverse=True)[1].tolist()
    slices = {name: values[images.rows].tolist() for name, values in images.source.slices.items()}
    return Attributes(images.rows.tolist(), groups, slices)
