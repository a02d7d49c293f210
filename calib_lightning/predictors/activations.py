"""Backward passes whose activations may not fit in memory: those of many members, or of many images."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from calib_lightning.base import free_memory, is_main_memory
from calib_lightning.predictors.members import run_at_once

_SHARE_OF_FREE_MEMORY = 0.25  # How much of a device's free memory the activations may take.
_MOST_BYTES = 4e9  # The most that they may take of main memory, which other jobs may share.


def room_for_activations(device: torch.device) -> float:
    """Return the bytes that members may keep between a forward and a backward pass."""
    room = _SHARE_OF_FREE_MEMORY * free_memory(device)
    return min(room, _MOST_BYTES) if is_main_memory(device) else room


def activation_bytes(module: nn.Module, image: Tensor) -> int:
    """Measure the bytes that the module keeps for its backward pass, for each image like this one, [C, H, W]."""

    def saved_bytes(count: int) -> int:
        pixels = torch.stack([image] * count).requires_grad_().clone()  # A model may change its input in place.
        return _with_saved_bytes(module, pixels)[1]

    with torch.inference_mode(False), torch.enable_grad():
        return saved_bytes(2) - saved_bytes(1)  # The weights are among what it keeps, and cancel out.


def _with_saved_bytes(module: nn.Module, pixels: Tensor) -> tuple[Tensor, int]:
    """Return the outputs of a forward pass, and the bytes that it saved for the backward pass."""
    saved: dict[int, int] = {}  # Each tensor's bytes by its address, so that one saved twice counts once.

    def record_size(tensor: Tensor) -> Tensor:
        saved[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        outputs = run_at_once(module, pixels)
    return outputs, sum(saved.values())


class CheckpointingRunner:
    """A `Run` for the members of one forward pass, which keeps their activations for as long as there is room.

    The other members run again in the backward pass (gradient checkpointing). The first shows how much each takes.
    """

    def __init__(self, device: torch.device) -> None:
        self._room = room_for_activations(device)
        self._bytes_per_member: int | None = None

    def __call__(self, member: nn.Module, pixels: Tensor) -> Tensor:
        outputs = None
        if self._bytes_per_member is None:
            outputs, self._bytes_per_member = _with_saved_bytes(member, pixels)
        self._room -= self._bytes_per_member
        if self._room >= 0:
            return run_at_once(member, pixels) if outputs is None else outputs
        del outputs  # Its activations go with it.
        return checkpoint(run_at_once, member, pixels, use_reentrant=False, preserve_rng_state=False)


class ChunkedModel(nn.Module):
    """A wrapper that gives a model's outputs and gradients for a whole batch, with `size` images in it at a time."""

    def __init__(self, model: nn.Module, size: int) -> None:
        super().__init__()
        self.model = model
        self.size = size
        self.training = model.training

    def forward(self, pixels: Tensor) -> Tensor:
        if len(pixels) <= self.size:
            return self.model(pixels)
        return torch.cat([_Recomputed.apply(piece, self.model) for piece in pixels.split(self.size)])


class _Recomputed(torch.autograd.Function):
    """A forward pass that keeps only the pixels, and runs the model again in the backward pass.

    torch's `checkpoint` cannot go around `CheckpointingRunner`, which may keep other members the second time.
    """

    @staticmethod
    def forward(context: Any, pixels: Tensor, model: nn.Module) -> Tensor:
        context.pixels = pixels.detach()
        context.model = model
        return model(context.pixels)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        with torch.enable_grad():
            pixels = context.pixels.detach().requires_grad_()
            return torch.autograd.grad(context.model(pixels), pixels, upstream)[0], None
