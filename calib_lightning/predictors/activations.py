"""Backward passes through many members, whose activations may not all fit in memory."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from calib_lightning.predictors.members import run_at_once
from calib_lightning.runtime.resources import free_memory

_SHARE_OF_FREE_MEMORY, _MOST_BYTES = 0.25, 4e9


class KeepingWhatFits:
    """Runs the members of one forward pass. Those for which there is no room run again in the backward pass.

    The first is always kept, and shows how much each takes.
    """

    def __init__(self, device: torch.device) -> None:
        self._room, self._each = _SHARE_OF_FREE_MEMORY * free_memory(device), 0
        if device.type != "cuda":  # Other jobs may share that memory.
            self._room = min(self._room, _MOST_BYTES)

    def __call__(self, member: nn.Module, pixels: Tensor) -> Tensor:
        if not self._each:
            return self._measured(member, pixels)
        self._room -= self._each
        if self._room >= self._each:
            return run_at_once(member, pixels)
        return checkpoint(run_at_once, member, pixels, use_reentrant=False, preserve_rng_state=False)

    def _measured(self, member: nn.Module, pixels: Tensor) -> Tensor:
        saved: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            saved[tensor.data_ptr()] = tensor.nbytes
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            outputs = run_at_once(member, pixels)
        self._each = 1 + sum(saved.values())
        return outputs
