"""Main memory and disk: how much is free, and using little of it."""

import ctypes
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
from tqdm import tqdm

if TYPE_CHECKING:
    import torch


_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_VALUES = 2**19


def is_main_memory(device: "torch.device") -> bool:
    """Tells whether the device is the host's own CPU, whose memory holds everything that is on no other."""
    return str(device) == "cpu"


def free_memory(device: "torch.device") -> int:
    """Bytes that can still be allocated on the device."""
    if device.type == "cuda":
        import torch

        unclaimed, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
        return min(allowed, unclaimed + torch.cuda.memory_reserved(device)) - torch.cuda.memory_allocated(device)
    free = psutil.virtual_memory().available
    return min([free, *(limit - psutil.Process().memory_info().rss for limit in _memory_limits())])


def _memory_limits() -> Iterator[int]:
    """Of this process's control group and of those above it, as a container or Slurm sets them."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, name = (_CGROUPS / "memory", "memory.limit_in_bytes") if controllers else (_CGROUPS, "memory.max")
        for folder in (own := Path(group.lstrip("/")), *own.parents):
            if (path := root / folder / name).exists() and (limit := path.read_text().strip()).isdigit():
                yield int(limit)


def nearest_existing(path: Path) -> Path:
    """Returns the folder whose disk `path` will be on."""
    return next(folder for folder in (path, *path.parents) if folder.exists())


def format_bytes(size: float) -> str:
    return tqdm.format_sizeof(size, suffix="B")


def release_memory() -> None:
    """Hands back what has been freed in small pieces, which a large array could not reuse."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_memory() -> None:
    """Call it before torch is imported."""
    if platform.libc_ver()[0] != "glibc":
        return
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages for large tensors.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # The most that it allows.
    libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def blocks(count: int, width: int) -> Iterator[slice]:
    """Slices of `count` items, each of which has `width` values."""
    step = max(1, _VALUES // max(1, width))
    return (slice(start, start + step) for start in range(0, count, step))
