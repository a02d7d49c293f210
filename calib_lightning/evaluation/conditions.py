"""Test images under each condition."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor

from calib_lightning.data.images import Images
from calib_lightning.evaluation.predict import chunk_size
from calib_lightning.store.records import CLEAN, Condition


@dataclass(frozen=True)
class Trial:
    """A condition, and the way to make its images. None is made until they are asked for."""

    condition: Condition
    inputs: str  # A digest of all that decides the pixels.
    images: Images  # The examples' ids and labels.
    chunks: Callable[[], Iterable[Tensor]]


def clean(test: Images) -> Trial:
    return Trial(CLEAN, test.fingerprint, test, lambda: test.batches(chunk_size(test)))
