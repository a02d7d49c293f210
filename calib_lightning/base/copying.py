"""Copying models, some of which `copy.deepcopy` cannot."""

import copy
import pickle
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


def _can_copy(value: object, known: dict[int, Any]) -> bool:
    try:
        copy.deepcopy(value, known)
    except _UNCOPYABLE:
        return False
    return True
