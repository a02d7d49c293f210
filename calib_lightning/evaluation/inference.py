"""Running predictors over images: how many at once, and in which precision."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn
from tqdm import tqdm

from calib_lightning.base import Precision, compiled, digest, fitting_batch, in_fitting_batches, resolved
from calib_lightning.data import Images
from calib_lightning.models import FrozenBackbone, Network, networks_in
from calib_lightning.predictors import Prediction, Predictor, paged_in, passes_of, run_at_once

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


def count_passes(predictors: Iterable[Predictor]) -> int:
    """The forward passes that one image takes."""
    once = {each.frozen_backbone.digest if each.frozen_backbone else each.members: each.passes for each in predictors}
    return sum(once.values())


@torch.no_grad()
def predict(
    predictors: Sequence[Predictor],
    chunks: Iterable[Tensor],
    inference: InferenceSettings,
    bar: tqdm,
    per_class: bool = False,
) -> list[Prediction]:
    """Each predictor's answers, on the CPU, for `chunks` of pixels [N, C, H, W] in [0, 1]. `bar` counts forward passes.

    A chunk is made once for all predictors, and a calibrated variant reuses the outputs of the predictor before it.
    Heads on one frozen backbone share its pass, or the chunks may be its features.
    Uncertainties `per_class` are as large as the probabilities, so they are kept only if asked for.
    """

    def run(member: nn.Module, pixels: Tensor) -> Tensor:
        return inference.run(
            member, pixels, lambda batch: bar.update(len(batch) * passes_of(member) * (batch.ndim > 2))
        )

    parts: list[list[Prediction]] = [[] for _ in predictors]
    with_features = any(each.needs_features for each in predictors)
    for pixels in chunks:
        members, features = None, {}
        bar.update(len(pixels) * (pixels.ndim == 2))
        for predictor, so_far in zip(predictors, parts, strict=True):
            if predictor.members is not members:
                members, inputs = predictor.members, pixels
                if (frozen := predictor.frozen_backbone) and pixels.ndim > 2:
                    if frozen.digest not in features:
                        features[frozen.digest] = run(frozen, pixels)
                    inputs = features[frozen.digest]
                outputs = predictor.run_members(inputs, run, with_features)
            part = predictor.read_out(outputs)
            kept = _on_cpu(part.per_class) if per_class else {}
            so_far.append(Prediction(part.log_probs.cpu(), _on_cpu(part.uncertainties), kept))
    return [joined(each) for each in parts]


def _on_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def joined(parts: list[Prediction]) -> Prediction:
    return Prediction(
        torch.cat([part.log_probs for part in parts]),
        {name: torch.cat([part.uncertainties[name] for part in parts]) for name in parts[0].uncertainties},
        {name: torch.cat([part.per_class[name] for part in parts]) for name in parts[0].per_class},
    )
