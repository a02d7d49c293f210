"""Main memory and disk: how much is free, and using little of it."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
from tqdm import tqdm

if TYPE_CHECKING:
    import torch


_OWN_CGROUPS = Path("/proc/self/cgroup")  # Lists the control groups that this process is in.
_CGROUPS = Path("/sys/fs/cgroup")  # Has a folder for each control group.

# Parameters of glibc's `mallopt`, as malloc.h numbers them.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_VALUES = 2**19  # In one of the `block_slices`.

_frozen_modules: set[str] = set()  # Those whose objects `lasting_imports` has hidden from the garbage collector.


def is_main_memory(device: "torch.device") -> bool:
    """Tell whether the device is the host's own CPU, whose memory holds everything that is on no other."""
    return str(device) == "cpu"


def free_memory(device: "torch.device") -> int:
    """Return the bytes that this process can still allocate on the device."""
    if device.type == "cuda":
        import torch

        unclaimed, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
        return min(allowed, unclaimed + torch.cuda.memory_reserved(device)) - torch.cuda.memory_allocated(device)
    free = psutil.virtual_memory().available
    return min([free, *(limit - psutil.Process().memory_info().rss for limit in _memory_limits())])


def nearest_existing_path(path: Path) -> Path:
    """Return `path` or its nearest parent that exists, which is on the disk that `path` will be on."""
    return next(folder for folder in (path, *path.parents) if folder.exists())


def format_bytes(size: float) -> str:
    """Return a size for people to read, such as "1.50GB"."""
    return tqdm.format_sizeof(size, suffix="B")


def release_memory() -> None:
    """Hand back to the system what has been freed in small pieces, which a large array could not reuse."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def lasting_imports(owns_process: bool = False) -> Iterator[None]:
    """Hide the million objects of the block's imports from the garbage collector, which would walk them many times.

    A user's program is not ours to tune. So this does nothing until some block has said that it `owns_process`.
    """
    if not gc.isenabled() or not (owns_process or _frozen_modules):
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if sys.modules.keys() - _frozen_modules:
            _frozen_modules.update(sys.modules)
            gc.freeze()
        gc.enable()


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for the next batch, and not ask the system anew for each tensor.

    Call it before torch is imported.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages for large tensors.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # The most that it allows.
    libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def block_slices(count: int, width: int) -> Iterator[slice]:
    """Cut `count` items of `width` values each into slices that are small enough to work on at once."""
    step = max(1, _VALUES // max(1, width))
    return (slice(start, start + step) for start in range(0, count, step))


def _memory_limits() -> Iterator[int]:
    """Yield the limits in bytes of this process's control group and those above it, as a container or Slurm sets."""
    if not _OWN_CGROUPS.exists():
        return
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # Version 2 of control groups.
            root, name = _CGROUPS, "memory.max"
        elif "memory" in controllers.split(","):
            root, name = _CGROUPS / "memory", "memory.limit_in_bytes"
        else:
            continue
        group_folder = Path(group.lstrip("/"))
        for folder in (group_folder, *group_folder.parents):
            path = root / folder / name
            if path.exists() and (limit := path.read_text().strip()).isdigit():
                yield int(limit)
