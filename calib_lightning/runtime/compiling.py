"""`torch.compile`, for machines that may have no C++ compiler."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from calib_lightning.base.errors import one_line
from calib_lightning.runtime.console import log

_T = TypeVar("_T")


def compiled(function: Callable[..., _T]) -> Callable[..., _T]:
    """If compiling fails, a warning says so, and `function` runs as it is."""
    from torch._dynamo.exc import BackendCompilerFailed  # It takes a second to import.

    current = torch.compile(function)

    def call(*arguments: Any, **named: Any) -> _T:
        nonlocal current
        try:
            return current(*arguments, **named)
        except BackendCompilerFailed as error:
            log.warning("going on without compiling, which failed: %.200s", one_line(error.inner_exception))
            current = function
            return function(*arguments, **named)

    return call
