"""Where bfloat16 is faster than float32."""

from typing import Literal

import torch

Precision = Literal["auto", "bf16-mixed", "32-true"]


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Others emulate it, which is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def resolved(precision: str, device: torch.device) -> str:
    if precision != "auto":
        return precision
    return "bf16-mixed" if has_bfloat16(device) else "32-true"
