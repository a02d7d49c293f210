"""The memory that this process has freed, and still holds."""

import ctypes
import platform


def release_memory() -> None:
    """Hands back what has been freed in small pieces, which a large array could not reuse."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
