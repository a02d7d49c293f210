"""A user's weights file: safetensors, a state dict or a Lightning checkpoint. Nothing in it is ever run."""

import pickle
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from calib_lightning.base import UserError, load_tensors, one_line
from calib_lightning.models.network import last_linear

_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_State = dict[str, Tensor]


class _Ignored:
    """Stands in for the objects that a checkpoint holds beside its tensors, such as a config or a path."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def load_weights(
    model: nn.Module, path: Path, prefix: str | None, for_classes: Callable[[int], nn.Module] | None = None
) -> None:
    """Strictly, except that a head for another number of classes stays as it is, untrained.

    `for_classes` makes the same architecture with another number of them, which shows what its head is.
    """
    found, own = dict(_tensors(_read(path))), model.state_dict(keep_vars=True)
    wrappers = _WRAPPERS | {"module"}  # That is DataParallel's, unless leaving it out confuses two names.
    if any(len({_without(wrappers, name) for name in names}) < len(names) for names in (found, own)):
        wrappers = _WRAPPERS
    found = {_without(wrappers, name): tensor for name, tensor in found.items()}
    names = {_without(wrappers, name): name for name, each in own.items() if isinstance(each, Tensor)}
    # A tied weight may be stored under any one of its names.
    aliases: dict[int, list[str]] = {}
    for plain in (each for each in names if not each.endswith("num_batches_tracked")):
        aliases.setdefault(id(own[names[plain]]), []).append(plain)

    start = _prefix(path, list(found), list(aliases.values())) if prefix is None else _without(wrappers, prefix + ".")
    start = f"{start.rstrip('.')}.".lstrip(".")
    state = {name.removeprefix(start): tensor for name, tensor in found.items() if name.startswith(start)}
    for tied in aliases.values():
        state = {name: state[other] for other in tied if other in state for name in tied} | state if tied[1:] else state
    # What lies outside the model's own modules, such as a loss's weights, is none of its business.
    modules = {name.partition(".")[0] for name in names}
    state = {names.get(name, name): tensor for name, tensor in state.items() if name.partition(".")[0] in modules}
    kept = [*_new_head(model, state, for_classes), *own.keys() - names.values()]
    try:
        state |= {name: own[name] for name in kept}
        if state.keys() == own.keys():
            load_tensors(model, state)
        else:  # Its modules may know an older layout.
            model.load_state_dict(state)
    except (RuntimeError, ValueError) as error:
        raise UserError(f"model.weights={path} does not fit the model: {one_line(error):.400}") from error


def _without(wrappers: Iterable[str], name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in wrappers)


def _new_head(model: nn.Module, state: _State, for_classes: Callable[[int], nn.Module] | None) -> list[str]:
    """The names of the tensors that differ in shape, if the number of classes explains them all."""
    own = model.state_dict()
    odd = [name for name in state if name in own and state[name].shape != own[name].shape]
    if not odd or any(state[name].ndim != own[name].ndim for name in odd):
        return []
    head = f"{last_linear(model)}.".lstrip(".")
    if all(name.startswith(head) and state[name].shape[1:] == own[name].shape[1:] for name in odd):
        return odd
    classes = next(
        theirs for theirs, ours in zip(state[odd[-1]].shape, own[odd[-1]].shape, strict=True) if theirs != ours
    )
    with torch.random.fork_rng(devices=[]), suppress(UserError):
        other = for_classes(classes).state_dict() if for_classes else own
        return odd if all(name in other and other[name].shape == state[name].shape for name in odd) else []
    return []


def _read(path: Path) -> object:
    """By its first bytes, since either format goes by many suffixes. A folder's safetensors files are shards."""
    try:
        if shards := sorted(path.glob("*.safetensors")):
            return {name: tensor for shard in shards for name, tensor in load_file(shard).items()}
        if not path.is_file():
            raise UserError(f"model.weights={path} is not a file")
        with path.open("rb") as file:
            if file.read(9).endswith(b"{"):
                return load_file(path)
            others = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
            return _unpickle(path, others)
    except UserError:
        raise
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, ValueError, LookupError, EOFError, OSError) as error:
        raise UserError(_unreadable(path)) from error


def _unpickle(path: Path, others: list[str]) -> object:
    """`others` are classes to ignore. torch lists none for its older format, but names each as it meets it."""
    try:
        with torch.serialization.safe_globals([(_Ignored, name) for name in others]), path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if not (met := re.search(r"Unsupported global: GLOBAL (\S+)", str(error))) or met[1] in others:
            raise
        return _unpickle(path, [*others, met[1]])


def _unreadable(path: Path) -> str:
    return (
        f"model.weights={path} is damaged, or holds objects that only running its code could rebuild: "
        "save the weights alone, with torch.save(model.state_dict(), …) and its default pickle_protocol"
    )


def _tensors(content: object, name: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor):
        yield name, content
    elif isinstance(content, Mapping | list | tuple):
        for key, value in content.items() if isinstance(content, Mapping) else enumerate(content):
            yield from _tensors(value, f"{name}.{key}" if name else str(key))


def _prefix(path: Path, found: list[str], needed: list[list[str]]) -> str:
    """What checkpoints put before the model's own names, such as `state_dict.model.`. Each needed one has aliases."""
    if not found:
        raise UserError(_unreadable(path))
    names, first = set(found), needed[0] if needed else []
    starts = dict.fromkeys(name.removesuffix(own) for name in found for own in first if f".{name}".endswith(f".{own}"))
    whole = [start for start in starts if all(any(start + name in names for name in tied) for tied in needed)]
    if len(whole) > 1:
        raise UserError(
            f"model.weights={path} holds the model {len(whole)} times: set model.weights_prefix to one of {whole}"
        )
    if not starts:
        raise UserError(f"model.weights={path} does not fit the model: it has {found[0]}, and no {' '.join(first[:1])}")
    return next(iter(whole or starts))
