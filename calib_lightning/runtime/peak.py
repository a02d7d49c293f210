"""The most memory that a piece of work holds on a device."""

import threading
from typing import Self

import psutil
import torch

_SECONDS_BETWEEN_LOOKS = 0.02


def memory_in_use(device: torch.device) -> int:
    """Returns the bytes that this process holds: what torch has reserved on a GPU, or else its main memory.

    Mapped files are left out where the system tells them apart, since it takes their pages back when it needs them.
    """
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    held = psutil.Process().memory_info()
    return held.rss - getattr(held, "shared", 0)


class PeakMemory:
    """A context, after which `bytes` is the highest `memory_in_use` within it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._has_ended = device, threading.Event()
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
        while not self._has_ended.wait(_SECONDS_BETWEEN_LOOKS):
            self.bytes = max(self.bytes, memory_in_use(self._device))
