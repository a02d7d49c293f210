"""How images go through a network that is not learning: how many at once, and in which precision."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from calib_lightning.base.hashing import digest
from calib_lightning.data.images import Images
from calib_lightning.models.frozen import FrozenBackbone
from calib_lightning.models.network import Network, networks_in
from calib_lightning.predictors.members import paged_in, run_at_once
from calib_lightning.runtime.batching import fitting_batch, in_fitting_batches
from calib_lightning.runtime.compiling import compiled
from calib_lightning.runtime.precision import Precision, resolved

_CHUNK_VALUES, _CPU_CHUNK, _GPU_CHUNK = 2**26, 1024, 8192
_BATCH, _GPU_BATCH_PIXELS = 128, 2**21
_FROZEN_CPU_BATCH = 8
_BYTES_PER_PIXEL = 768  # Three maps of 64 channels in float32 at the input's size, as in VGG. Most models need less.


def chunk_size(images: Images) -> int:
    """How many images to hold at once: enough to be worth paging a member in for, and at most 256 MB as floats."""
    most = _CPU_CHUNK if images.device.type == "cpu" else _GPU_CHUNK
    return max(1, min(most, _CHUNK_VALUES // math.prod(images.preprocessing.shape)))


@dataclass(frozen=True)
class InferenceSettings:
    batch_size: int | None = None
    precision: Precision = "32-true"
    compiles: bool = False

    def batch_for(self, member: nn.Module, shape: tuple[int, ...], device: torch.device) -> int:
        """Returns how many images of a `shape` [C, H, W] to take through the member at once."""
        if self.batch_size:
            return self.batch_size
        pixels = max([math.prod(shape[1:]), *((network.size or 0) ** 2 for network in networks_in(member))])
        if device.type == "cpu":
            wanted = _FROZEN_CPU_BATCH if isinstance(member, FrozenBackbone) else _BATCH
        else:  # With few small images, a GPU would wait for its next instruction.
            wanted = max(_BATCH, _GPU_BATCH_PIXELS // pixels)
        return fitting_batch(wanted, _BYTES_PER_PIXEL * pixels, device)

    def run(self, member: nn.Module, pixels: Tensor, done: Callable[[Tensor], object] = len) -> Tensor:
        """Returns the member's outputs in float32, a batch at a time. `done` is told of each batch."""
        are_features = pixels.ndim == 2  # They cost a head next to nothing.
        size = len(pixels) if are_features else self.batch_for(member, pixels.shape[1:], pixels.device)
        compiles = self._compiles(member)

        def forward(rows: slice) -> Tensor:
            batch = pixels[rows]
            if compiles and isinstance(member, Network) and len(batch) == size:  # Only full ones repay compiling.
                outputs = _compiled_call()(member.backbone, member.normalised(batch))
            else:
                outputs = run_at_once(member, batch)
            done(batch)
            return outputs

        with self.autocast(pixels.device), paged_in(member, pixels.device):
            return torch.cat(list(in_fitting_batches(forward, len(pixels), size))).float()

    def _compiles(self, member: nn.Module) -> bool:
        """Only our own architectures, and none with a hook, which the code compiled for another member would skip."""
        if not (self.compiles and isinstance(member, Network) and member.is_built_in):
            return False
        return not any(each._forward_pre_hooks or each._forward_hooks for each in member.modules())

    def autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, torch.bfloat16, resolved(self.precision, device) == "bf16-mixed")

    def identity(self, weights: str) -> str:
        """A digest of what these weights answer. `auto` is one setting, so that a run can move between machines."""
        return weights if self.precision == "32-true" else digest(weights, self.precision)


@cache
def _compiled_call() -> Callable[[nn.Module, Tensor], Tensor]:
    """The weights are among its inputs, so one compilation serves all members of an architecture."""
    return compiled(lambda backbone, inputs: backbone(inputs))
