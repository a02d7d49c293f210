"""A user's weights file: safetensors, a state dict or a Lightning checkpoint. Nothing in it is ever run."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from calib_lightning.base.errors import UserError, one_line
from calib_lightning.models.network import last_linear


class _Ignored:
    """Stands in for the objects that a checkpoint holds beside its tensors, such as a config or a path."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def load_weights(model: nn.Module, path: Path, prefix: str | None) -> None:
    """Strictly, except that a last linear layer for another number of classes stays as it is, untrained."""
    found, own = dict(_tensors(_read(path))), model.state_dict()
    needed = [name for name in own if not name.endswith("num_batches_tracked")]
    prefix = _prefix(path, list(found), needed) if prefix is None else f"{prefix.rstrip('.')}.".lstrip(".")
    state = {name.removeprefix(prefix): tensor for name, tensor in found.items() if name.startswith(prefix)}
    head = f"{last_linear(model)}.".lstrip(".")
    theirs, ours = (each.get(f"{head}weight") for each in (state, own))
    if theirs is not None and ours is not None and theirs.shape[1:] == ours.shape[1:] and len(theirs) != len(ours):
        state |= {name: tensor for name, tensor in own.items() if name.startswith(head)}
    # What lies outside the model's own modules, such as a loss's weights, is none of its business.
    modules = {name.partition(".")[0] for name in own}
    try:
        model.load_state_dict({name: tensor for name, tensor in state.items() if name.partition(".")[0] in modules})
    except RuntimeError as error:
        raise UserError(f"model.weights={path} does not fit the model: {one_line(error):.400}") from error


def _read(path: Path) -> object:
    if not path.is_file():
        raise UserError(f"model.weights={path} is not a file")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        others = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        with torch.serialization.safe_globals([(_Ignored, name) for name in others]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, ValueError, LookupError, EOFError, OSError) as error:
        raise UserError(_unreadable(path)) from error


def _unreadable(path: Path) -> str:
    return (
        f"model.weights={path} is damaged, or holds objects that only running its code could rebuild: "
        "save the weights alone, with torch.save(model.state_dict(), …)"
    )


def _tensors(content: object, name: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor):
        yield name, content
    elif isinstance(content, Mapping):
        for key, value in content.items():
            yield from _tensors(value, f"{name}.{key}" if name else str(key))


def _prefix(path: Path, found: list[str], needed: list[str]) -> str:
    """What checkpoints and wrappers put before the model's own names, such as `state_dict.model.`."""
    if not found:
        raise UserError(_unreadable(path))
    names = set(found)
    starts = [name.removesuffix(needed[0]) for name in found if f".{name}".endswith(f".{needed[0]}")]
    whole = [start for start in starts if all(start + name in names for name in needed)]
    if len(whole) > 1:
        raise UserError(
            f"model.weights={path} holds the model {len(whole)} times: set model.weights_prefix to one of {whole}"
        )
    if not starts:
        raise UserError(f"model.weights={path} does not fit the model: it has {found[0]}, and no {needed[0]}")
    return (whole or starts)[0]
