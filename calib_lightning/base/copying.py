"""Copying models and their tensors, which for some models takes more than the usual call."""

import copy
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch import nn

_M = TypeVar("_M", bound="nn.Module")
_UNCOPYABLE = (RuntimeError, TypeError, pickle.PicklingError)
_TORCHS_OWN = ("_modules", "_parameters", "_buffers")


def copy_model(model: _M, replaced: dict[int, Any] | None = None) -> _M:
    """A deep copy, with objects `replaced` by their id.

    It shares any attribute that cannot be copied, such as a lock, or the weight that `weight_norm` computes anew.
    """
    try:
        return copy.deepcopy(model, dict(replaced or {}))
    except _UNCOPYABLE:
        layers = {id(each): each for each in model.modules()}
        values = (value for each in layers.values() for name, value in vars(each).items() if name not in _TORCHS_OWN)
        shared = {id(value): value for value in values if not _can_copy(value, dict(layers))}
        return copy.deepcopy(model, shared | (replaced or {}))


def load_tensors(model: "nn.Module", state: Mapping[str, Any], strict: bool = True) -> None:
    """`load_state_dict` for tensors in the model's present layout. Some modules refuse a dict that names no version."""
    versioned = OrderedDict(state)
    versioned._metadata = getattr(model.state_dict(), "_metadata", None)  # type: ignore[attr-defined]
    model.load_state_dict(versioned, strict)


def _can_copy(value: object, known: dict[int, Any]) -> bool:
    try:
        copy.deepcopy(value, known)
    except _UNCOPYABLE:
        return False
    return True
