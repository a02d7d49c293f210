"""BatchNorm's statistics, moved to new images (Schneider et al. 2020) by only as much as their classes do not explain.

Each layer's input gets the mean and variance that clean images in the same class shares would give it. Moments are kept
in units of the layer's own statistics. In those, draws from one posterior agree, so they share them.

A leaf is one of the networks that a predictor runs. A lineage is the leaves that came of one training, such as the
draws from one posterior.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, cycle
from typing import Self

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.nn.modules.batchnorm import _BatchNorm

from calib_lightning.base import copy_model
from calib_lightning.data import to_unit
from calib_lightning.evaluation import InferenceSettings
from calib_lightning.models import FoldedBatchNorm, FrozenBackbone, networks_in
from calib_lightning.predictors import DrawnMembers, OnDiskMember, Predictor

EARLY_LAYER_SHARE = 0.5  # The share of the layers that are adapted before the class shares are known.
_BATCH_SIZE = 50  # When a group's moments are measured. The draws from a posterior take turns at the batches.
_LEAST_VARIANCE = 1e-4  # In the layer's units.
_MOST_VARIANCE_RATIO = 1e3  # The largest factor by which a variance is corrected, either way.
_FLOAT16_MAX = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class ClassMoments:
    """The moments of what every BatchNorm layer receives from clean images, for each of G groups of classes."""

    lineages: Tensor  # For each of the predictor's leaves, which of the networks below it is or was drawn around.
    moments: Tensor  # [2, G, C], float16: means and mean squares, of all layers of one network after another.

    @classmethod
    @torch.no_grad()
    def fit(cls, predictor: Predictor, inputs: Tensor, groups: Tensor, inference: InferenceSettings) -> Self:
        """Measure the moments on clean `inputs`, whose classes are in these `groups` [N]."""
        lineage_numbers, lineages = _find_lineages(predictor)
        inputs_by_group = [inputs[(groups == group).to(inputs.device)] for group in range(int(groups.max()) + 1)]
        by_lineage = [
            _measure_moments(leaves, inputs_by_group, inference) for leaves in lineages if _batchnorm_layers(leaves[0])
        ]
        no_channels = torch.zeros(2, len(inputs_by_group), 0)  # All that a predictor without BatchNorm has.
        moments = torch.cat([no_channels, *by_lineage], 2)
        return cls(torch.tensor(lineage_numbers), moments.clamp(-_FLOAT16_MAX, _FLOAT16_MAX).half())

    @property
    def exist(self) -> bool:
        """Whether the predictor has any BatchNorm layer to adapt."""
        return self.moments.numel() > 0

    def early_class_signal(self, predictor: Predictor, shares: Tensor) -> float:
        """Return how far the classes move the early layers' statistics, in nats a channel.

        It is the mean, over those channels and over classes in these `shares` [G], of KL(one class ‖ all classes),
        where each is a Gaussian with the stored moments.
        """
        _, lineages = _find_lineages(predictor)
        is_early: list[bool] = []  # For each channel.
        for leaves in lineages:
            widths = _layer_widths(leaves[0])
            early_count = max(1, round(EARLY_LAYER_SHARE * len(widths)))
            for position, width in enumerate(widths):
                is_early += [position < early_count] * width
        divergences = kl_divergence(self._gaussians(torch.eye(len(shares))), self._gaussians(shares))  # [G, C]
        return float((shares.float() @ divergences)[torch.tensor(is_early)].mean())

    def adapting(self, predictor: Predictor, shares: Tensor, depth: float = 1) -> tuple[Predictor, Callable[[], None]]:
        """Return a copy that adapts BatchNorm to all that it is shown, and a function that ends the adaptation.

        `shares` [G] are the groups' assumed shares. `depth` is the share of the layers that adapt, from the first on.
        """
        copy = _copy_sharing_tensors(predictor)
        clean = self._gaussians(shares)
        leaves = list(zip((leaf for leaf, _ in copy.leaves()), self.lineages.tolist(), strict=True))
        widths = {lineage: _layer_widths(leaf) for leaf, lineage in leaves}
        targets = torch.stack([clean.mean, clean.variance])
        targets_by_lineage = targets.split([sum(layer_widths) for layer_widths in widths.values()], 1)
        corrections = []
        for leaf, lineage in leaves:
            targets_by_layer = targets_by_lineage[lineage].split(widths[lineage], 1)
            layers = list(zip(_batchnorm_layers(leaf), targets_by_layer, strict=False))
            for layer, (mean, variance) in layers[: round(depth * len(layers))]:
                correction = _Correction(mean, variance)
                layer.register_forward_pre_hook(correction)
                corrections.append(correction)

        def settle() -> None:
            for correction in corrections:
                correction.is_settled = True

        return copy, settle

    def _gaussians(self, shares: Tensor) -> Normal:
        """Return a Gaussian for each channel, fitted to clean images whose groups have these `shares` [G]."""
        means, mean_squares = shares.float() @ self.moments.float()
        return Normal(means, (mean_squares - means.square()).clamp(min=_LEAST_VARIANCE).sqrt())


def count_batchnorm_channels(predictor: Predictor) -> int:
    """Count the BatchNorm channels that `ClassMoments` would hold for each group of classes."""
    _, lineages = _find_lineages(predictor)
    return sum(sum(_layer_widths(leaves[0])) for leaves in lineages)


class _Correction:
    """A hook that gives one layer's input the `mean` and `variance` [C], which are in the layer's units.

    It goes by all the images so far. The change is shrunk by the share of it that their chance alone would explain, as
    in James and Stein's estimator, so that a small batch does no harm.
    """

    def __init__(self, mean: Tensor, variance: Tensor) -> None:
        self.is_settled = False
        self._target_mean = mean
        self._target_std = variance.sqrt()
        self._count = 0
        self._sums = torch.zeros(5, len(mean))  # Of a, b, a², ab and b², as `_update` defines them.
        self._gain = torch.ones_like(mean)
        self._offset = torch.zeros_like(mean)

    def __call__(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        activations, *other_inputs = inputs
        if not self.is_settled:
            self._update(activations, *_centre_and_scale(layer))
        gain = _along_channels(self._gain, activations)
        offset = _along_channels(self._offset, activations)
        return torch.addcmul(offset, activations, gain).to(activations.dtype), *other_inputs

    def _update(self, activations: Tensor, layer_centre: Tensor, layer_scale: Tensor) -> None:
        """Take a batch into account, and work out the gain and the offset again.

        Let a and b be an image's mean and mean square in a channel, in units where the target is N(0, 1). Over the
        images, the channel has the mean μ = E[a] and the variance σ² = E[b] − μ², and the correction is
        x ← (x − μ) / σ. First μ and log σ² are shrunk, by the variance of what one image adds to them. That is Var a
        for μ and, by the delta method, (Var b − 4μ Cov(a, b) + 4μ² Var a) / σ⁴ for log σ².
        """
        centre = layer_centre + layer_scale * self._target_mean.to(layer_scale)
        scale = layer_scale * self._target_std.to(layer_scale)
        a, b = _image_moments(activations, centre, scale)
        self._count += len(activations)
        self._sums += torch.stack([a, b, a * a, a * b, b * b]).sum(1).cpu()
        mean_a, mean_b, mean_aa, mean_ab, mean_bb = self._sums / self._count
        variance = (mean_b - mean_a.square()).clamp(1 / _MOST_VARIANCE_RATIO, _MOST_VARIANCE_RATIO)

        var_a = mean_aa - mean_a * mean_a
        cov_ab = mean_ab - mean_a * mean_b
        var_b = mean_bb - mean_b**2
        var_log_variance = (var_b - 4 * mean_a * cov_ab + 4 * mean_a.square() * var_a) / variance.square()
        shift = self._shrink(mean_a, var_a)
        log_variance = self._shrink(variance.log(), var_log_variance)

        self._gain = (-log_variance / 2).exp().to(scale)
        self._offset = centre - (centre + scale * shift.to(scale)) * self._gain

    def _shrink(self, change: Tensor, image_variance: Tensor) -> Tensor:
        """Shrink a `change` θ [C] that n images show, each with the variance v [C], to θ (1 − Σv / n‖θ‖²)₊."""
        chance_share = image_variance.sum() / self._count / change.square().sum().clamp(min=1e-12)
        return change * (1 - chance_share).clamp(0, 1)


def _batchnorm_layers(member: nn.Module) -> list[nn.Module]:
    """Return the BatchNorm layers that normalise by stored statistics, folded ones included."""
    return [
        layer
        for layer in member.modules()
        if isinstance(layer, FoldedBatchNorm) or (isinstance(layer, _BatchNorm) and layer.running_mean is not None)
    ]


def _layer_widths(member: nn.Module) -> list[int]:
    """Return the number of channels of each BatchNorm layer."""
    return [len(_centre_and_scale(layer)[0]) for layer in _batchnorm_layers(member)]


def _centre_and_scale(layer: nn.Module) -> tuple[Tensor, Tensor]:
    """Return the layer's units: the centre and the scale [C] that it expects of its input."""
    if isinstance(layer, FoldedBatchNorm):
        return layer.bias, layer.weight.abs().clamp(min=1e-6).copysign(layer.weight)
    assert isinstance(layer, _BatchNorm)
    return layer.get_buffer("running_mean"), (layer.get_buffer("running_var") + layer.eps).sqrt()


def _along_channels(values: Tensor, activations: Tensor) -> Tensor:
    """Reshape `values` [C] to broadcast over `activations` [N, C, …], on the same device."""
    return values.to(activations.device).view(-1, *[1] * (activations.ndim - 2))


def _image_moments(activations: Tensor, centre: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return each image's mean and mean square of (activations − centre) / scale in each channel, both [N, C]."""
    centred = (activations - _along_channels(centre, activations))[..., None].flatten(2)
    return centred.mean(2) / scale, centred.square_().mean(2) / scale.square()


def _find_lineages(predictor: Predictor) -> tuple[list[int], list[list[nn.Module]]]:
    """Group the predictor's leaves by the training they came of. Return each leaf's number, and each group's leaves."""
    origins = list(_origin_ids(predictor))
    lineages: dict[int, list[nn.Module]] = {}
    for (leaf, _), origin in zip(predictor.leaves(), origins, strict=True):
        lineages.setdefault(origin, []).append(leaf)
    numbers = {origin: number for number, origin in enumerate(lineages)}
    return [numbers[origin] for origin in origins], list(lineages.values())


def _origin_ids(predictor: Predictor) -> Iterator[int]:
    """Yield for each leaf an id that it shares with those that came of the same training."""
    for member in predictor.members:
        if isinstance(member, Predictor):
            yield from _origin_ids(member)
        elif isinstance(predictor.members, DrawnMembers):
            yield id(predictor.members)
        elif isinstance(member, OnDiskMember):
            yield id(member)
        else:  # Copies of one network, such as those with different dropout masks, share their parameters.
            yield id(next(member.parameters(), member))


def _measure_moments(leaves: list[nn.Module], inputs_by_group: list[Tensor], inference: InferenceSettings) -> Tensor:
    """Return one lineage's means and mean squares [2, G, C]. A layer that never runs keeps zeros."""
    widths = _layer_widths(leaves[0])
    leaves_in_turn = cycle(leaves)
    by_group = []
    for inputs in inputs_by_group:
        sums = [torch.zeros(3, width, device=inputs.device) for width in widths]
        for batch, leaf in zip(inputs.split(_BATCH_SIZE), leaves_in_turn, strict=False):
            _add_moments(leaf, to_unit(batch), dict(zip(_batchnorm_layers(leaf), sums, strict=True)), inference)
        counts, *moments = torch.cat(sums, 1).cpu()
        by_group.append(torch.stack(moments) / counts.clamp(min=1))
    return torch.stack(by_group, 1)


def _add_moments(
    member: nn.Module, pixels: Tensor, sums: dict[nn.Module, Tensor], inference: InferenceSettings
) -> None:
    """Add to each layer's `sums` [3, C] the count, means and mean squares of what it receives from these images."""
    # A pass that runs out of memory is done again, and must not count. So its moments wait here until it has finished.
    pending: list[tuple[nn.Module, Tensor]] = []

    def measure(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        means, mean_squares = _image_moments(inputs[0], *_centre_and_scale(layer))
        pending.append((layer, torch.stack([torch.ones_like(means), means, mean_squares]).sum(1)))

    def add_pending(_: Tensor) -> None:
        for layer, moments in pending:
            sums[layer].add_(moments)

    with ExitStack() as hooks:
        hooks.enter_context(member.register_forward_pre_hook(lambda *_: pending.clear()))
        for layer in sums:
            hooks.enter_context(layer.register_forward_pre_hook(measure))
        inference.run(member, pixels, add_pending)


def _copy_sharing_tensors(predictor: Predictor) -> Predictor:
    """Return a copy that shares every tensor, but has layers of its own to put hooks on."""

    def copy_member(member: nn.Module) -> nn.Module:
        if isinstance(member, Predictor):
            return _copy_sharing_tensors(member)
        backbones: list[FrozenBackbone | None] = [network.frozen_backbone for network in networks_in(member)]
        on_disk = member.tensors.values() if isinstance(member, OnDiskMember) else ()
        shared = chain(member.parameters(), member.buffers(), backbones, on_disk)
        return copy_model(member, {id(part): part for part in shared})

    return predictor.scored_by({}, predictor.members.replaced(copy_member))
