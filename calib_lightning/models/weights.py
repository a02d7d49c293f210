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

from calib_lightning.base import UserError, error_in_one_line, load_tensors
from calib_lightning.models.network import last_linear

# What torch.compile, FSDP and activation checkpointing put into the names of tensors.
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_State = dict[str, Tensor]


class _Ignored:
    """A stand-in for the objects that a checkpoint holds beside its tensors, such as a config or a path."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def load_weights(
    model: nn.Module, path: Path, prefix: str | None, for_classes: Callable[[int], nn.Module] | None = None
) -> None:
    """Load the file `path` strictly, except that a head for another number of classes stays as it is, untrained.

    Args:
        model: The module to load into.
        path: A weights file, or a folder of safetensors shards.
        prefix: What the file puts before the model's own names. None finds it.
        for_classes: Builds the same architecture for another number of classes, which shows what its head is.
    """
    saved = dict(_named_tensors(_read_checkpoint(path)))
    current = model.state_dict(keep_vars=True)
    wrappers = _WRAPPERS | {"module"}  # That is DataParallel's, unless leaving it out confuses two names.
    if any(len({_unwrapped(name, wrappers) for name in names}) < len(names) for names in (saved, current)):
        wrappers = _WRAPPERS
    saved = {_unwrapped(name, wrappers): tensor for name, tensor in saved.items()}
    full_names = {_unwrapped(name, wrappers): name for name, value in current.items() if isinstance(value, Tensor)}
    # A tied weight may be stored under any one of its names.
    aliases: dict[int, list[str]] = {}
    for name, full_name in full_names.items():
        if not name.endswith("num_batches_tracked"):
            aliases.setdefault(id(current[full_name]), []).append(name)

    if prefix is None:
        prefix = _find_prefix(path, list(saved), list(aliases.values()))
    else:
        prefix = _unwrapped(prefix + ".", wrappers)
    prefix = f"{prefix.rstrip('.')}.".lstrip(".")  # It now ends in one dot, or is empty.
    state = {name.removeprefix(prefix): tensor for name, tensor in saved.items() if name.startswith(prefix)}
    for tied_names in aliases.values():
        stored_names = [name for name in tied_names if name in state]
        if len(tied_names) > 1 and stored_names:
            state = dict.fromkeys(tied_names, state[stored_names[-1]]) | state
    # What lies outside the model's own modules, such as a loss's weights, is left out.
    modules = {name.partition(".")[0] for name in full_names}
    state = {full_names.get(name, name): tensor for name, tensor in state.items() if name.partition(".")[0] in modules}
    not_tensors = current.keys() - full_names.values()
    unchanged = [*_head_for_other_classes(model, state, for_classes), *not_tensors]
    try:
        state |= {name: current[name] for name in unchanged}
        if state.keys() == current.keys():
            load_tensors(model, state)
        else:  # Its modules may know an older layout.
            model.load_state_dict(state)
    except (RuntimeError, ValueError) as error:
        raise UserError(f"model.weights={path} does not fit the model: {error_in_one_line(error):.400}") from error


def _unwrapped(name: str, wrappers: Iterable[str]) -> str:
    """Return a dotted name without those of its parts that are `wrappers`."""
    return ".".join(part for part in name.split(".") if part not in wrappers)


def _head_for_other_classes(
    model: nn.Module, state: _State, for_classes: Callable[[int], nn.Module] | None
) -> list[str]:
    """Return the names of the tensors that differ in shape from the model's, if the number of classes explains all."""
    current = model.state_dict()
    mismatched = [name for name in state if name in current and state[name].shape != current[name].shape]
    if not mismatched or any(state[name].ndim != current[name].ndim for name in mismatched):
        return []
    head_prefix = f"{last_linear(model)}.".lstrip(".")
    if all(name.startswith(head_prefix) and state[name].shape[1:] == current[name].shape[1:] for name in mismatched):
        return mismatched
    # Guess the saved number of classes from a side that differs, and see whether a model for that many fits.
    sides = zip(state[mismatched[-1]].shape, current[mismatched[-1]].shape, strict=True)
    saved_classes = next(saved_side for saved_side, current_side in sides if saved_side != current_side)
    with torch.random.fork_rng(devices=[]), suppress(UserError):
        rebuilt = for_classes(saved_classes).state_dict() if for_classes else current
        if all(name in rebuilt and rebuilt[name].shape == state[name].shape for name in mismatched):
            return mismatched
    return []


def _read_checkpoint(path: Path) -> object:
    """Read a weights file, or a folder of safetensors shards.

    A file's format is told by its first bytes, since either goes by many suffixes.
    """
    try:
        if shards := sorted(path.glob("*.safetensors")):
            return {name: tensor for shard in shards for name, tensor in load_file(shard).items()}
        if not path.is_file():
            raise UserError(f"model.weights={path} is not a file")
        with path.open("rb") as file:
            if file.read(9).endswith(b"{"):  # Safetensors starts with a length of 8 bytes, and then JSON.
                return load_file(path)
            ignored = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
            return _unpickle(path, ignored)
    except UserError:
        raise
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, ValueError, LookupError, EOFError, OSError) as error:
        raise UserError(_unreadable_message(path)) from error


def _unpickle(path: Path, ignored: list[str]) -> object:
    """Load a torch file without running its code, with a stand-in for each of the `ignored` classes.

    torch lists no classes for its older format, but names each as it meets it. The load is then tried again.
    """
    try:
        with torch.serialization.safe_globals([(_Ignored, name) for name in ignored]), path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        unsupported = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
        if not unsupported or unsupported[1] in ignored:
            raise
        return _unpickle(path, [*ignored, unsupported[1]])


def _unreadable_message(path: Path) -> str:
    return (
        f"model.weights={path} is damaged, or holds objects that only running its code could rebuild: "
        "save the weights alone, with torch.save(model.state_dict(), …) and its default pickle_protocol"
    )


def _named_tensors(content: object, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield every tensor in nested dicts, lists and tuples, with its dotted name."""
    if isinstance(content, Tensor):
        yield name, content
    elif isinstance(content, Mapping | list | tuple):
        entries = content.items() if isinstance(content, Mapping) else enumerate(content)
        for key, value in entries:
            yield from _named_tensors(value, f"{name}.{key}" if name else str(key))


def _find_prefix(path: Path, saved_names: list[str], needed: list[list[str]]) -> str:
    """Return what a checkpoint puts before the model's own names, such as `state_dict.model.`.

    `needed` has a list for each of the model's tensors, with every name that it goes by.
    """
    if not saved_names:
        raise UserError(_unreadable_message(path))
    first_aliases = needed[0] if needed else []
    candidates = list(
        dict.fromkeys(
            name.removesuffix(alias)
            for name in saved_names
            for alias in first_aliases
            if f".{name}".endswith(f".{alias}")
        )
    )
    available = set(saved_names)

    def holds_whole_model(prefix: str) -> bool:
        return all(any(prefix + alias in available for alias in aliases) for aliases in needed)

    complete = [prefix for prefix in candidates if holds_whole_model(prefix)]
    if len(complete) > 1:
        raise UserError(
            f"model.weights={path} holds the model {len(complete)} times: set model.weights_prefix to one of {complete}"
        )
    if not candidates:
        missing = first_aliases[0] if first_aliases else ""
        raise UserError(f"model.weights={path} does not fit the model: it has {saved_names[0]}, and no {missing}")
    return (complete or candidates)[0]
