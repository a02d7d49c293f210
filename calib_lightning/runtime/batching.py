"""Batches that fit a device: sized from its free memory, and halved if that runs out all the same."""

import re
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from calib_lightning.base.errors import UserError
from calib_lightning.runtime.resources import free_memory

_T = TypeVar("_T")
_SHARE_OF_FREE_MEMORY = 0.5
# Only CUDA's allocator has a class of error for it. The CPU's, Apple's and CUDA's libraries say it in words.
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC(ATION)?_FAILED")


def fitting_batch(wanted: int, bytes_per_image: float, device: torch.device) -> int:
    """Returns `wanted`, halved until it fits. Halving keeps the size steady while the free memory wavers."""
    room, size = _SHARE_OF_FREE_MEMORY * free_memory(device), wanted
    while size > 1 and size * bytes_per_image > room:
        size = (size + 1) // 2
    return size


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))


def halved(size: int, error: RuntimeError) -> int:
    """Returns the batch size to try after `error`. Any error but a lack of memory is raised again."""
    if not is_out_of_memory(error):
        raise error
    if size == 1:
        raise UserError(
            "the device ran out of memory on a single image: free some, and the same command goes on"
        ) from error
    return (size + 1) // 2


def in_fitting_batches(work: Callable[[slice], _T], count: int, size: int) -> Iterator[_T]:
    """Yields the `work` on each slice of `count` images. A slice that runs out of memory is done again in halves."""
    start = 0
    while start < count:
        stop = min(count, start + size)
        try:
            result = work(slice(start, stop))
        except RuntimeError as error:
            size = halved(stop - start, error)
        else:
            yield result
            start = stop
