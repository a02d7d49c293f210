"""Running predictors over images: how many at once, and in which precision."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn
from tqdm import tqdm

from calib_lightning.base import (
    Precision,
    compile_if_possible,
    digest,
    fit_batch_size,
    in_fitting_batches,
    resolve_precision,
)
from calib_lightning.data import Images
from calib_lightning.models import FrozenBackbone, Network, are_features, networks_in
from calib_lightning.predictors import Prediction, Predictor, count_member_passes, paged_in, run_at_once

# A chunk is the images that are held at once. A batch is the part of it that goes through a member at once.
_CHUNK_VALUES = 2**26  # The most pixel values in a chunk: 256 MB in float32.
_CPU_CHUNK = 1024  # The most images in a chunk on a CPU.
_GPU_CHUNK = 8192  # The most on any other device.
_BATCH = 128  # The images in a batch, by default.
_GPU_BATCH_PIXELS = 2**21  # On a GPU, a batch of small images grows to this many pixels.
_FROZEN_CPU_BATCH = 8  # The images in a frozen backbone's batch on a CPU.
_BYTES_PER_PIXEL = 768  # Three maps of 64 channels in float32 at the input's size, as in VGG. Most models need less.


@dataclass(frozen=True)
class InferenceSettings:
    """How members are run: the batch size, or None to choose one, the precision, and whether they are compiled."""

    batch_size: int | None = None
    precision: Precision = "32-true"
    compiles: bool = False

    def batch_for(self, member: nn.Module, shape: tuple[int, ...], device: torch.device) -> int:
        """Return how many images of a `shape` [C, H, W] to take through the member at once."""
        if self.batch_size:
            return self.batch_size
        # A network with an input size of its own may enlarge the images.
        pixels = max([math.prod(shape[1:]), *((network.size or 0) ** 2 for network in networks_in(member))])
        if device.type == "cpu":
            wanted = _FROZEN_CPU_BATCH if isinstance(member, FrozenBackbone) else _BATCH
        else:  # With few small images, a GPU would wait for its next instruction.
            wanted = max(_BATCH, _GPU_BATCH_PIXELS // pixels)
        return fit_batch_size(wanted, _BYTES_PER_PIXEL * pixels, device)

    def run(self, member: nn.Module, pixels: Tensor, done: Callable[[Tensor], object] = len) -> Tensor:
        """Return the member's outputs in float32, computed a batch at a time. `done` is called with each batch."""
        # Features cost a head next to nothing.
        size = len(pixels) if are_features(pixels) else self.batch_for(member, pixels.shape[1:], pixels.device)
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
        """Tell whether to compile this member: only if its architecture is built in, and it has no hook.

        The code compiled for another member would skip the hook.
        """
        if not (self.compiles and isinstance(member, Network) and member.is_built_in):
            return False
        return not any(module._forward_pre_hooks or module._forward_hooks for module in member.modules())

    def autocast(self, device: torch.device) -> torch.autocast:
        """Return a context that computes in bfloat16 if that is the precision on this device."""
        return torch.autocast(device.type, torch.bfloat16, resolve_precision(self.precision, device) == "bf16-mixed")

    def identity(self, weights: str) -> str:
        """Return a digest of what the `weights`, given by their digest, answer in this precision.

        `auto` is one setting whatever it resolves to, so that a run can move between machines.
        """
        return weights if self.precision == "32-true" else digest(weights, self.precision)


def chunk_size(images: Images) -> int:
    """Return how many images to hold at once: enough to be worth paging a member in for, and at most 256 MB."""
    most = _CPU_CHUNK if images.device.type == "cpu" else _GPU_CHUNK
    return max(1, min(most, _CHUNK_VALUES // math.prod(images.preprocessing.shape)))


def count_passes(predictors: Iterable[Predictor]) -> int:
    """Count the forward passes that one image takes. Shared members, or a shared frozen backbone, count once."""
    passes = {}
    for predictor in predictors:
        shared = predictor.frozen_backbone.digest if predictor.frozen_backbone else predictor.members
        passes[shared] = predictor.passes
    return sum(passes.values())


@torch.no_grad()
def predict_chunks(
    predictors: Sequence[Predictor],
    chunks: Iterable[Tensor],
    inference: InferenceSettings,
    bar: tqdm,
    per_class: bool = False,
) -> list[Prediction]:
    """Return each predictor's answers, on the CPU, for `chunks` of pixels [N, C, H, W] in [0, 1].

    A chunk is made once for all predictors, and a calibrated variant reuses the outputs of the predictor before it.
    Heads on one frozen backbone share its pass, or the chunks may be its features [N, D]. `bar` counts forward passes.
    Uncertainties `per_class` are as large as the probabilities, so they are kept only if asked for.
    """

    def run(member: nn.Module, inputs: Tensor) -> Tensor:
        passes = 0 if are_features(inputs) else count_member_passes(member)  # A head's own pass is not counted.
        return inference.run(member, inputs, lambda batch: bar.update(len(batch) * passes))

    parts: list[list[Prediction]] = [[] for _ in predictors]
    with_features = any(predictor.needs_features for predictor in predictors)
    for chunk in chunks:
        members = None  # Those that `outputs` are of.
        features = {}  # By the frozen backbone's digest.
        if are_features(chunk):  # They stand for the backbone's pass.
            bar.update(len(chunk))
        for predictor, predictor_parts in zip(predictors, parts, strict=True):
            if predictor.members is not members:
                members = predictor.members
                inputs = chunk
                if (frozen := predictor.frozen_backbone) and not are_features(chunk):
                    if frozen.digest not in features:
                        features[frozen.digest] = run(frozen, chunk)
                    inputs = features[frozen.digest]
                outputs = predictor.run_members(inputs, run, with_features)
            part = predictor.read_out(outputs)
            class_uncertainties = _on_cpu(part.per_class) if per_class else {}
            predictor_parts.append(Prediction(part.log_probs.cpu(), _on_cpu(part.uncertainties), class_uncertainties))
    return [concatenate_predictions(predictor_parts) for predictor_parts in parts]


def concatenate_predictions(parts: list[Prediction]) -> Prediction:
    """Concatenate the predictions for successive chunks of images."""
    return Prediction(
        torch.cat([part.log_probs for part in parts]),
        {name: torch.cat([part.uncertainties[name] for part in parts]) for name in parts[0].uncertainties},
        {name: torch.cat([part.per_class[name] for part in parts]) for name in parts[0].per_class},
    )


@cache
def _compiled_call() -> Callable[[nn.Module, Tensor], Tensor]:
    """Return a compiled function that calls a backbone on a batch.

    The weights are among its inputs, so one compilation serves all members of an architecture.
    """
    return compile_if_possible(lambda backbone, inputs: backbone(inputs))


def _on_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.cpu() for name, tensor in tensors.items()}
