"""How much memory there is, and where downloads are kept."""

import ctypes
import platform
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs
import psutil
from tqdm import tqdm

if TYPE_CHECKING:  # The launcher needs this module, and is quicker to start without torch.
    import torch

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def free_memory(device: "torch.device") -> int:
    """Bytes that can still be allocated on the device."""
    if device.type == "cuda":
        import torch

        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        return min(free, int(limit) - psutil.Process().memory_info().rss)
    return free


def release_memory() -> None:
    """Hands back what has been freed in small pieces, which a large array could not reuse."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def format_bytes(size: float) -> str:
    return tqdm.format_sizeof(size, suffix="B")


def cache_folder() -> Path:
    return platformdirs.user_cache_path("calib_lightning")
