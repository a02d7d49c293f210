"""Files of tensors and plain values, which load with `weights_only=True`."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from calib_lightning.base import UserError, check_format, format_of, replacing


def save_checkpoint(content: dict[str, Any], path: Path) -> None:
    with replacing(path) as partial:
        with partial.open("wb") as file:
            torch.save({**content, "format": format_of("checkpoint")}, file)
        if objects := torch.serialization.get_unsafe_globals_in_checkpoint(partial):
            raise UserError(f"a checkpoint may hold only tensors and plain values, and this would hold {objects[0]}")


def load_checkpoint(path: Path) -> dict[str, Any]:
    """The tensors are mapped, not read, so opening even a large file is quick."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, OSError, pickle.UnpicklingError) as error:
        raise UserError(f"{path} is damaged: restore it, or delete it to have it computed again") from error
    check_format(content.get("format"), path, "checkpoint")
    return content


def cached(path: Path, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The content of `path`, which is computed first if the file is not there."""
    if not path.exists():
        save_checkpoint(compute(), path)
    return load_checkpoint(path)
