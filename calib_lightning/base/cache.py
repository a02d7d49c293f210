"""The user's cache folder, which holds downloads and whatever else is slow to make again.

All but the downloads only save time. So a file that is not whole is passed over, and no failure here stops a job.
"""

import hashlib
import os
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from calib_lightning.base.errors import UserError

# The subfolders whose files can be made again, with what they hold.
DERIVED_CACHE_FOLDERS = {
    "features": "frozen backbones' features",
    "parquet": "unpacked Parquet files",
    "scans": "checks of images",
    "contents": "digests of files",
    "twins": "copies among images",
}
_DEFAULT_BOUND_GB = 10
_IN_USE_SECONDS = 24 * 3600  # A file that was used this recently is never removed.
_CHECKSUM_BYTES = 32  # The SHA-256 that each file begins with.


def cache_folder() -> Path:
    return platformdirs.user_cache_path("calib_lightning")


def cache_bound() -> float:
    """Return the most bytes to keep in the `DERIVED_CACHE_FOLDERS` subfolders together."""
    try:
        return 1e9 * float(os.environ.get("CALIB_CACHE_GB", _DEFAULT_BOUND_GB))
    except ValueError as error:
        raise UserError("CALIB_CACHE_GB must be a number of gigabytes, such as 10") from error


def stat_files_in(subfolder: Path) -> dict[Path, os.stat_result]:
    """Return the `stat` of each file in the subfolder, at any depth."""
    stats = {}
    for path in subfolder.rglob("*"):
        with suppress(OSError):  # Another job has removed it.
            if path.is_file():
                stats[path] = path.stat()
    return stats


def read_from_cache(path: Path) -> bytes | None:
    """Return the content that `write_to_cache` stored, or None if the file is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if hashlib.sha256(content).digest() != checksum:
        return None
    mark_used(path)
    return content


def write_to_cache(path: Path, content: bytes) -> None:
    """Write a file with its checksum, whole or not at all, while other jobs may do the same."""
    trim_cache(cache_folder())
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            partial = Path(scratch, "partial")
            partial.write_bytes(hashlib.sha256(content).digest() + content)
            partial.replace(path)


def mark_used(path: Path) -> None:
    """Set the file's time of change to now, so that `trim_cache` removes it last."""
    with suppress(OSError):
        os.utime(path)


@cache
def trim_cache(folder: Path) -> None:
    """Remove the least recently used files until the rest are within `cache_bound`, once in a process.

    Those of the last day stay, since a running job would only make them again.
    """
    files = {path: stat for name in DERIVED_CACHE_FOLDERS for path, stat in stat_files_in(folder / name).items()}
    excess = sum(stat.st_size for stat in files.values()) - cache_bound()
    for path, stat in sorted(files.items(), key=lambda item: item[1].st_mtime):
        if excess <= 0 or stat.st_mtime > time.time() - _IN_USE_SECONDS:
            break
        with suppress(OSError):
            path.unlink()
            excess -= stat.st_size
