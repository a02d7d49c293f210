"""Copying models and their tensors, which for some models takes more than the usual call."""

import copy
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch import nn

_M = TypeVar("_M", bound="nn.Module")
_COPY_ERRORS = (RuntimeError, TypeError, pickle.PicklingError)
_TORCH_REGISTRIES = ("_modules", "_parameters", "_buffers")  # A module's attributes that a copy must never share.


def copy_model(model: _M, replaced: dict[int, Any] | None = None) -> _M:
    """Return a deep copy of the model. `replaced` maps an object's `id` to what takes its place in the copy.

    The copy shares any attribute that cannot be copied, such as a lock, or the weight that `weight_norm` computes anew.
    """
    try:
        return copy.deepcopy(model, dict(replaced or {}))
    except _COPY_ERRORS:
        layers = {id(layer): layer for layer in model.modules()}
        attributes = (
            value for layer in layers.values() for name, value in vars(layer).items() if name not in _TORCH_REGISTRIES
        )
        shared = {id(value): value for value in attributes if not _can_copy(value, dict(layers))}
        return copy.deepcopy(model, shared | (replaced or {}))


def load_tensors(model: "nn.Module", state: Mapping[str, Any], strict: bool = True) -> None:
    """Load a state dict whose tensors are in the model's present layout.

    Some modules refuse a dict that names no version, so it is given the model's own.
    """
    versioned = OrderedDict(state)
    versioned._metadata = getattr(model.state_dict(), "_metadata", None)  # type: ignore[attr-defined]
    model.load_state_dict(versioned, strict)


def _can_copy(value: object, memo: dict[int, Any]) -> bool:
    """Tell whether `deepcopy` succeeds. It does not descend into the objects in `memo`."""
    try:
        copy.deepcopy(value, memo)
    except _COPY_ERRORS:
        return False
    return True
