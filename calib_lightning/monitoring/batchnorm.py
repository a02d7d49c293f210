"""BatchNorm's statistics, moved to new images (Schneider et al. 2020) by only as much as their classes do not explain.

Each layer's input gets the mean and variance that clean images in the same class shares would give it. Moments are kept
in units of the layer's own statistics. In those, draws from one posterior agree, so they share them.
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
from calib_lightning.predictors import Drawn, OnDisk, Predictor

EARLY_LAYERS = 0.5  # The share of the layers that are adapted before the class shares are known.
_BATCH = 50  # Of one group's images. Draws take turns at them.
_FLOOR = 1e-4  # Of a variance, in the layer's units.
_WIDEST = 1e3  # The largest factor on a variance, either way.
_HALF = torch.finfo(torch.float16).max


def _layers(member: nn.Module) -> list[nn.Module]:
    return [
        each
        for each in member.modules()
        if isinstance(each, FoldedBatchNorm) or (isinstance(each, _BatchNorm) and each.running_mean is not None)
    ]


def _units(layer: nn.Module) -> tuple[Tensor, Tensor]:
    """The centre and the scale [C] that the layer expects of its input."""
    if isinstance(layer, FoldedBatchNorm):
        return layer.bias, layer.weight.abs().clamp(min=1e-6).copysign(layer.weight)
    assert isinstance(layer, _BatchNorm)
    return layer.get_buffer("running_mean"), (layer.get_buffer("running_var") + layer.eps).sqrt()


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.device).view(-1, *[1] * (like.ndim - 2))


def _image_moments(inputs: Tensor, centre: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's mean and mean square in each channel, in these units: both [N, C]."""
    centred = (inputs - _by_channel(centre, inputs))[..., None].flatten(2)
    return centred.mean(2) / scale, centred.square_().mean(2) / scale.square()


def _origins(predictor: Predictor) -> Iterator[int]:
    """For each leaf, an id that it shares with those that came of the same training."""
    for member in predictor.members:
        if isinstance(member, Predictor):
            yield from _origins(member)
        elif isinstance(predictor.members, Drawn):
            yield id(predictor.members)
        else:
            yield id(member if isinstance(member, OnDisk) else next(member.parameters(), member))


def _lineages(predictor: Predictor) -> tuple[list[int], list[list[nn.Module]]]:
    """Each leaf's lineage as a number, and the leaves of each."""
    origins, leaves = list(_origins(predictor)), [leaf for leaf, _ in predictor.leaves()]
    distinct = list(dict.fromkeys(origins))
    members = [[leaf for leaf, own in zip(leaves, origins, strict=True) if own == each] for each in distinct]
    return [distinct.index(each) for each in origins], members


def _widths(member: nn.Module) -> list[int]:
    return [len(_units(layer)[0]) for layer in _layers(member)]


def count_channels(predictor: Predictor) -> int:
    """Those that `ClassMoments` would hold for each group."""
    return sum(sum(_widths(members[0])) for members in _lineages(predictor)[1])


@dataclass(frozen=True)
class ClassMoments:
    """Of what every BatchNorm layer receives from clean images of each group of classes."""

    lineages: Tensor  # For each of the predictor's leaves, which of the networks below it is or was drawn around.
    moments: Tensor  # [2, G, C], float16: means and mean squares, of all layers of one network after another.

    @classmethod
    @torch.no_grad()
    def fit(cls, predictor: Predictor, inputs: Tensor, groups: Tensor, inference: InferenceSettings) -> Self:
        numbers, lineages = _lineages(predictor)
        by_group = [inputs[(groups == group).to(inputs.device)] for group in range(int(groups.max()) + 1)]
        moments = [_measure(members, by_group, inference) for members in lineages if _layers(members[0])]
        whole = torch.cat([torch.zeros(2, len(by_group), 0), *moments], 2)
        return cls(torch.tensor(numbers), whole.clamp(-_HALF, _HALF).half())

    @property
    def exist(self) -> bool:
        return self.moments.numel() > 0

    def early_class_signal(self, predictor: Predictor, shares: Tensor) -> float:
        """Returns how far the classes move the early layers' statistics, in nats a channel.

        It is the mean, over those channels and over classes in these `shares` [G], of KL(one class ‖ all classes),
        where each is a Gaussian with the stored moments.
        """
        is_early = [
            place < max(1, round(EARLY_LAYERS * len(widths)))
            for widths in (_widths(members[0]) for members in _lineages(predictor)[1])
            for place, width in enumerate(widths)
            for _ in range(width)
        ]
        divergences = kl_divergence(self._gaussians(torch.eye(len(shares))), self._gaussians(shares))  # [G, C]
        return float((shares.float() @ divergences)[torch.tensor(is_early)].mean())

    def _gaussians(self, shares: Tensor) -> Normal:
        """Returns one for each channel, of clean images with these `shares` [G]."""
        means, squares = shares.float() @ self.moments.float()
        return Normal(means, (squares - means.square()).clamp(min=_FLOOR).sqrt())

    def adapting(self, predictor: Predictor, shares: Tensor, depth: float = 1) -> tuple[Predictor, Callable[[], None]]:
        """A copy that adapts the first `depth` of its layers to all that it is shown, and a function that ends that."""
        twin, expected = _twin(predictor), self._gaussians(shares)
        leaves = list(zip((leaf for leaf, _ in twin.leaves()), self.lineages.tolist(), strict=True))
        widths = {lineage: _widths(leaf) for leaf, lineage in leaves}
        targets = torch.stack([expected.mean, expected.variance])
        targets_of = targets.split([sum(each) for each in widths.values()], 1)
        corrections = []
        for leaf, lineage in leaves:
            pairs = list(zip(_layers(leaf), targets_of[lineage].split(widths[lineage], 1), strict=False))
            for layer, (mean, variance) in pairs[: round(depth * len(pairs))]:
                corrections.append(_Correction(mean, variance))
                layer.register_forward_pre_hook(corrections[-1])

        def settle() -> None:
            for correction in corrections:
                correction.is_settled = True

        return twin, settle


def _measure(members: list[nn.Module], by_group: list[Tensor], inference: InferenceSettings) -> Tensor:
    """[2, G, C]. A layer that never runs keeps zeros."""
    widths, turns, found = _widths(members[0]), cycle(members), []
    for inputs in by_group:
        sums = [torch.zeros(3, width, device=inputs.device) for width in widths]
        for batch, member in zip(inputs.split(_BATCH), turns, strict=False):
            _add_moments(member, to_unit(batch), dict(zip(_layers(member), sums, strict=True)), inference)
        counts, *moments = torch.cat(sums, 1).cpu()
        found.append(torch.stack(moments) / counts.clamp(min=1))
    return torch.stack(found, 1)


def _add_moments(
    member: nn.Module, pixels: Tensor, sums: dict[nn.Module, Tensor], inference: InferenceSettings
) -> None:
    """Adds to each layer's `sums` [3, C] the count, means and mean squares of what it receives from these images."""
    of_this_pass: list[tuple[nn.Module, Tensor]] = []  # One that runs out of memory is done again, and must not count.

    def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        means, squares = _image_moments(inputs[0], *_units(layer))
        of_this_pass.append((layer, torch.stack([torch.ones_like(means), means, squares]).sum(1)))

    def add(_: Tensor) -> None:
        for layer, moments in of_this_pass:
            sums[layer].add_(moments)

    with ExitStack() as hooks:
        hooks.enter_context(member.register_forward_pre_hook(lambda *_: of_this_pass.clear()))
        for layer in sums:
            hooks.enter_context(layer.register_forward_pre_hook(note))
        inference.run(member, pixels, add)


class _Correction:
    """A hook that gives one layer's input the `mean` and `variance` [C], which are in the layer's units.

    It goes by all the images so far. The change is shrunk by the share of it that their chance alone would explain, as
    in James and Stein's estimator, so that a small batch does no harm.
    """

    def __init__(self, mean: Tensor, variance: Tensor) -> None:
        self._mean, self._deviation, self.is_settled = mean, variance.sqrt(), False
        self._count, self._sums = 0, torch.zeros(5, len(mean))
        self._gain, self._offset = torch.ones_like(mean), torch.zeros_like(mean)

    def __call__(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        values, *others = inputs
        if not self.is_settled:
            self._update(values, *_units(layer))
        gain, offset = (_by_channel(each, values) for each in (self._gain, self._offset))
        return torch.addcmul(offset, values, gain).to(values.dtype), *others

    def _update(self, values: Tensor, centre: Tensor, scale: Tensor) -> None:
        centre, scale = centre + scale * self._mean.to(scale), scale * self._deviation.to(scale)
        first, second = _image_moments(values, centre, scale)
        self._count += len(values)
        self._sums += torch.stack([first, second, first * first, first * second, second * second]).sum(1).cpu()
        mean, square, mean_mean, mean_square, square_square = self._sums / self._count
        variance = (square - mean.square()).clamp(1 / _WIDEST, _WIDEST)
        # The variances between images of what each adds to the mean and, by the delta method, to the log-variance.
        of_mean, of_both, of_square = mean_mean - mean * mean, mean_square - mean * square, square_square - square**2
        of_log = (of_square - 4 * mean * of_both + 4 * mean.square() * of_mean) / variance.square()
        shift, log_ratio = (
            change * (1 - noise.sum() / self._count / change.square().sum().clamp(min=1e-12)).clamp(0, 1)
            for change, noise in ((mean, of_mean), (variance.log(), of_log))
        )
        self._gain = (-log_ratio / 2).exp().to(scale)
        self._offset = centre - (centre + scale * shift.to(scale)) * self._gain


def _twin(predictor: Predictor) -> Predictor:
    """It shares every tensor, and has layers of its own."""

    def copied(member: nn.Module) -> nn.Module:
        if isinstance(member, Predictor):
            return _twin(member)
        frozen: Iterator[FrozenBackbone | None] = (each.frozen_backbone for each in networks_in(member))
        on_disk = member.tensors.values() if isinstance(member, OnDisk) else ()
        return copy_model(
            member, {id(each): each for each in chain(member.parameters(), member.buffers(), frozen, on_disk)}
        )

    return predictor.scored_by({}, predictor.members.replaced(copied))
