"""Evaluation sets: a condition with the means to make its images, and the sets of the clean splits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from calib_lightning.base import digest, in_fitting_batches
from calib_lightning.data import Images, Splits
from calib_lightning.evaluation.inference import chunk_size
from calib_lightning.runs import CLEAN, HOLDOUT, VALIDATION, Condition, ImageAttributes

_VALIDATION_IMAGES = 10_000  # The most that are recorded. They only propose thresholds, so more would add little.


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
    attributes: ImageAttributes | None = None
    recipe: str | None = None  # A digest of all that decides `change` but for the condition and the images, if known.

    @classmethod
    def plain(cls, condition: Condition, images: Images) -> Self:
        """Return the set of these images as they are, with no shift."""
        return cls(condition, images.fingerprint, len(images), lambda: images)

    @classmethod
    def of_files(cls, condition: Condition, images: Images, load: Callable[[], Images]) -> Self:
        """Return the set of `images` from outside `data=`, with a digest of their files. `load` gives them anew."""
        content = digest(images.contents) if len(images.contents) else None
        return cls(condition, images.fingerprint, len(images), load, content=content)

    def chunks(self, images: Images) -> Iterator[Tensor]:
        """Yield the images under the set's shift, in chunks [N, C, H, W] of bytes or floats.

        A chunk's size depends on the images' shape and device, and not on a batch size.
        """
        size = chunk_size(images)
        chunks = images.batches(size)
        ids = torch.from_numpy(images.rows).split(size)
        return chunks if self.change is None else map(self._shifted, chunks, ids)

    def _shifted(self, pixels: Tensor, ids: Tensor) -> Tensor:
        """Shift a chunk, in parts if memory runs out. An image's noise belongs to its id, so the result is the same."""
        change = self.change
        assert change is not None
        parts = list(in_fitting_batches(lambda rows: change(pixels[rows], ids[rows]), len(ids), len(ids)))
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def clean_sets(splits: Splits) -> list[EvaluationSet]:
    """Return the test images as they are, then the validation and holdout splits that abstention is fitted on."""
    parts = {CLEAN: splits.test, VALIDATION: splits.validation.first(_VALIDATION_IMAGES), HOLDOUT: splits.holdout}
    # Attributes are kept for every test image, since a predictor's records may be from another `data.limit_test`.
    described = parts | {CLEAN: replace(splits.test, rows=splits.test_rows)}
    return [
        replace(EvaluationSet.plain(condition, images), attributes=image_attributes(described[condition]))
        for condition, images in parts.items()
        if len(images)
    ]


def image_attributes(images: Images) -> ImageAttributes | None:
    """Return the images' groups and slices, or None if they have neither."""
    if images.groups is None and not images.source.slices:
        return None
    groups = None if (numbers := images.group_numbers) is None else numbers.tolist()
    slices = {name: values[images.rows].tolist() for name, values in images.source.slices.items()}
    return ImageAttributes(images.rows.tolist(), groups, slices)
