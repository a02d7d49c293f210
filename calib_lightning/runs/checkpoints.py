"""Files of tensors and plain values, which load with `weights_only=True`."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from calib_lightning.base import UserError, check_format, newest_format_of, replacing_atomically


def save_checkpoint(content: dict[str, Any], path: Path) -> None:
    """Write a checkpoint whole or not at all. Refuse content that `weights_only=True` could not load."""
    with replacing_atomically(path) as partial:
        with partial.open("wb") as file:
            torch.save({**content, "format": newest_format_of("checkpoint")}, file)
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(partial):
            raise UserError(f"a checkpoint may hold only tensors and plain values, and this would hold {unsafe[0]}")


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Return a checkpoint's content. Its tensors are mapped, not read, so opening even a large file is quick."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, OSError, pickle.UnpicklingError) as error:
        raise UserError(f"{path} is damaged: restore it, or delete it to have it computed again") from error
    check_format(content.get("format"), path, "checkpoint")
    return content


def load_or_compute_checkpoint(path: Path, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return the content of the checkpoint at `path`, which is computed and saved first if it is not there."""
    if not path.exists():
        save_checkpoint(compute(), path)
    return load_checkpoint(path)
