"""A device's memory: batches that fit it, and the most that a piece of work holds."""

import re
import threading
from collections.abc import Callable, Iterator
from typing import Self, TypeVar

import psutil
import torch

from calib_lightning.base.errors import UserError
from calib_lightning.base.memory import free_memory

_T = TypeVar("_T")
_SHARE_OF_FREE_MEMORY = 0.5  # The most that one batch may take.
# Only CUDA's allocator has a class of error for it. The CPU's, Apple's and CUDA's libraries say it in words.
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC(ATION)?_FAILED")
_POLL_SECONDS = 0.02  # How often `PeakMemory` reads main memory.


def fit_batch_size(wanted: int, bytes_per_image: float, device: torch.device) -> int:
    """Return the `wanted` batch size, halved until it fits. Halving keeps it steady while the free memory wavers."""
    room = _SHARE_OF_FREE_MEMORY * free_memory(device)
    size = wanted
    while size > 1 and size * bytes_per_image > room:
        size = (size + 1) // 2
    return size


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))


def halve_batch_after(size: int, error: RuntimeError) -> int:
    """Return the batch size to try after `error`. Any error but a lack of memory is raised again."""
    if not is_out_of_memory(error):
        raise error
    if size == 1:
        raise UserError(
            "the device ran out of memory on a single image: free some, and the same command goes on"
        ) from error
    return (size + 1) // 2


def in_fitting_batches(work: Callable[[slice], _T], count: int, size: int) -> Iterator[_T]:
    """Yield the result of `work` on each slice of `count` images, `size` at a time.

    After a slice runs out of memory, it and all later ones are done at half its size.
    """
    start = 0
    while start < count:
        stop = min(count, start + size)
        try:
            result = work(slice(start, stop))
        except RuntimeError as error:
            size = halve_batch_after(stop - start, error)
        else:
            yield result
            start = stop


def memory_in_use(device: torch.device) -> int:
    """Return the bytes that this process holds: what torch has reserved on a GPU, or else its main memory.

    Mapped files are left out where the system tells them apart, since it takes their pages back when it needs them.
    """
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    usage = psutil.Process().memory_info()
    return usage.rss - getattr(usage, "shared", 0)


class PeakMemory:
    """A context manager that leaves the highest `memory_in_use` of its block in `bytes`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._has_ended = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self.bytes = 0

    def __enter__(self) -> Self:
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self._device)
        else:  # The system keeps only one peak, for the life of the process.
            self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._device.type == "cuda":
            self.bytes = torch.cuda.max_memory_reserved(self._device)
        else:
            self._has_ended.set()
            self._watcher.join()

    def _watch(self) -> None:
        self.bytes = memory_in_use(self._device)
        while not self._has_ended.wait(_POLL_SECONDS):
            self.bytes = max(self.bytes, memory_in_use(self._device))
