"""`+trainer.deterministic=true` after training, where a model may need kernels that training never ran."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch

from calib_lightning.runtime.console import log

_T = TypeVar("_T")
_REFUSAL = " does not have a deterministic implementation"


def deterministic_if_possible(work: Callable[[], _T]) -> _T:
    """Does the `work`. If torch refuses one of its kernels as not deterministic, does it again and allows that."""
    try:
        return work()
    except RuntimeError as error:
        kernel, is_refusal, _ = str(error).partition(_REFUSAL)
        if not is_refusal:
            raise
    _warn_once(kernel)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        return work()
    finally:
        torch.use_deterministic_algorithms(True)


@cache
def _warn_once(kernel: str) -> None:
    log.warning("the model's gradient needs %s, which is not deterministic: attacks may differ by rounding", kernel)
