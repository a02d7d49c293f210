"""Keeping a process from handing its memory back to the system between one batch and the next.

Every fresh page costs a fault, which is dear on a virtual machine. These change the whole process, so only the command
line makes them.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_memory() -> None:
    """Call it before torch is imported."""
    if platform.libc_ver()[0] != "glibc":
        return
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages for large tensors.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # The most that it allows.
    libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
