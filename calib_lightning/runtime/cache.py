"""The user's cache folder, which holds downloads and whatever else is slow to make again."""

import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return platformdirs.user_cache_path("calib_lightning")


def write_to_cache(path: Path, content: bytes) -> None:
    """Writes a file whole or not at all, while other jobs may do the same. It only saves time, so it may fail."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            (partial := Path(scratch, "partial")).write_bytes(content)
            partial.replace(path)
