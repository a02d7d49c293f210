"""How torch computes: in which precision, whether deterministically, and whether compiled."""

from collections.abc import Callable
from functools import cache
from typing import Any, Literal, TypeVar

import torch

from calib_lightning.base.console import log
from calib_lightning.base.errors import error_in_one_line

_T = TypeVar("_T")
Precision = Literal["auto", "bf16-mixed", "32-true"]

_NOT_DETERMINISTIC = " does not have a deterministic implementation"  # In torch's error, after the kernel's name.


def has_bfloat16(device: torch.device) -> bool:
    """Tell whether the device has bfloat16 in hardware. Others emulate it, which is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def resolve_precision(precision: str, device: torch.device) -> str:
    """Return the `precision`, with "auto" replaced by the faster one on this device."""
    if precision != "auto":
        return precision
    return "bf16-mixed" if has_bfloat16(device) else "32-true"


def deterministic_if_possible(work: Callable[[], _T]) -> _T:
    """Do the `work`. If torch refuses one of its kernels as not deterministic, warn, allow it and do it again."""
    try:
        return work()
    except RuntimeError as error:
        kernel, is_refusal, _ = str(error).partition(_NOT_DETERMINISTIC)
        if not is_refusal:
            raise
    _warn_once(kernel)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        return work()
    finally:
        torch.use_deterministic_algorithms(True)


def compile_if_possible(function: Callable[..., _T]) -> Callable[..., _T]:
    """Return the function under `torch.compile`. If compiling fails, a warning says so, and it runs as it is."""
    from torch._dynamo.exc import BackendCompilerFailed  # It takes a second to import.

    current = torch.compile(function)

    def call(*arguments: Any, **options: Any) -> _T:
        nonlocal current
        try:
            return current(*arguments, **options)
        except BackendCompilerFailed as error:
            log.warning("going on without compiling, which failed: %.200s", error_in_one_line(error.inner_exception))
            current = function
            return function(*arguments, **options)

    return call


@cache
def _warn_once(kernel: str) -> None:
    log.warning("the model's gradient needs %s, which is not deterministic: attacks may differ by rounding", kernel)
