"""Attention's forward and backward passes, fused and plain, as `speed.fused_attention` chooses.

Each time is the median of 15, for a batch of 32 images.
"""

from functools import partial
from statistics import median

import torch
from harness import DEVICE, PRECISIONS, seconds, start
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

HEADS_AND_TOKENS = {"DINOv2-S at 112 pixels": (6, 65), "ViT-B/16 at 224 pixels": (12, 197)}
IMAGES, WIDTH, REPEATS = 32, 64, 15


def fused(inputs: Tensor) -> None:
    outputs = scaled_dot_product_attention(*inputs)
    outputs.backward(torch.ones_like(outputs))


def main() -> None:
    start(__doc__)
    plain = sdpa_kernel(SDPBackend.MATH)(fused)
    for precision in PRECISIONS:
        dtype = torch.float32 if precision == "32-true" else torch.bfloat16
        for name, shape in HEADS_AND_TOKENS.items():
            inputs = torch.randn(3, IMAGES, *shape, WIDTH, dtype=dtype, device=DEVICE, requires_grad=True)
            pairs = [[seconds(partial(step, inputs)) for step in (fused, plain)] for _ in range(REPEATS)]
            first, second = map(median, zip(*pairs, strict=True))
            print(f"{name}, {precision}: fused {first:.4f} s, plain {second:.4f} s, {first / second:.1f}× as fast")


if __name__ == "__main__":
    main()
