"""Members that are seeded draws: from a SWAG posterior, or of dropout's masks (Gal and Ghahramani 2016)."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from calib_lightning.base import load_tensors, progress
from calib_lightning.models import Network, find_batchnorm_folds, fold_batchnorm, name_in_network
from calib_lightning.posteriors import LowRankGaussian
from calib_lightning.predictors.members import Members, Offloader, copy_with_weights

BatchNormStatistics = dict[str, Tensor]
"""One member's BatchNorm statistics, by state-dict key."""

_DROPOUT_TYPES = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


@dataclass(frozen=True)
class PosteriorDraws:
    """A posterior, and the scales and seeds that name the members drawn from it."""

    network: nn.Module  # It supplies the weights that the posterior does not cover.
    posterior: LowRankGaussian  # Its names start from the network's backbone.
    scale: float
    diagonal_scale: float | None
    seeds: list[int]

    def members(
        self,
        offloader: Offloader,
        title: str,
        batchnorm: list[BatchNormStatistics] | Callable[[nn.Module], BatchNormStatistics],
    ) -> "DrawnMembers":
        """Draw a member for each seed, and fold its BatchNorm layers into its convolutions where that is possible.

        `batchnorm` holds each member's statistics, or is a function that computes them. `title` heads the progress bar.
        """
        network = self.network
        assert isinstance(network, Network)
        # A user's own code may use a layer in ways that no trace shows. A convolution that is shared stays shared.
        foldable = {} if network.kind == "custom" else find_batchnorm_folds(copy_with_weights(network, {}))
        folds = {layer: norm for layer, norm in foldable.items() if f"{layer}.weight" in self.posterior.layout}
        template = fold_batchnorm(copy_with_weights(network, {}), folds)
        draws = self.posterior.samples(self.scale, self.seeds, self.diagonal_scale, network.mean.device)
        members = []
        statistics = []
        for index, weights in enumerate(progress(draws, title, total=len(self.seeds), unit="member")):
            member = copy_with_weights(network, {name_in_network(name): value for name, value in weights.items()})
            statistics.append(batchnorm(member) if callable(batchnorm) else batchnorm[index])
            load_tensors(member, statistics[-1], strict=False)
            members.append(offloader.place(fold_batchnorm(member, folds), template))
        return DrawnMembers(members, self, statistics)


class DrawnMembers(Members):
    """Members that keep their posterior and seeds, which a bundle stores in place of their weights."""

    def __init__(
        self, members: Iterable[nn.Module], draws: PosteriorDraws, batchnorm: list[BatchNormStatistics]
    ) -> None:
        super().__init__(members)
        self.draws = draws
        self.batchnorm = batchnorm


def dropout_layers(network: nn.Module) -> list[str]:
    """Return the names of the network's dropout layers whose rate is above zero."""
    modules = network.named_modules(remove_duplicate=False)
    return [name for name, module in modules if isinstance(module, _DROPOUT_TYPES) and module.p > 0]


class _FixedMask(nn.Module):
    """Dropout with one mask for every image, so that an answer depends neither on the batch nor on earlier calls."""

    def __init__(self, dropout: nn.Module, seed: int) -> None:
        super().__init__()
        assert isinstance(dropout, _DROPOUT_TYPES)
        self.seed = seed
        self._keep_rate = 1 - dropout.p
        self._by_channel = not isinstance(dropout, nn.Dropout)
        self._masks: dict[tuple[torch.Size, torch.device, torch.dtype], Tensor] = {}

    def forward(self, features: Tensor) -> Tensor:
        key = features.shape[1:], features.device, features.dtype
        if key not in self._masks:
            shape = [side if axis == 0 or not self._by_channel else 1 for axis, side in enumerate(features.shape[1:])]
            # On the CPU, and not by `bernoulli`, which differs between builds: a seed names one member everywhere.
            with torch.inference_mode(False):
                kept = torch.rand(shape, generator=torch.Generator().manual_seed(self.seed)) < self._keep_rate
                self._masks[key] = (kept / self._keep_rate).to(features)
        return features * self._masks[key]


def with_dropout_masks(network: nn.Module, seeds: dict[str, int]) -> nn.Module:
    """Return a copy that shares the weights, with each dropout layer in `seeds` replaced by one draw of its mask."""
    member = copy_with_weights(network, {})
    for name, seed in seeds.items():
        member.set_submodule(name, _FixedMask(network.get_submodule(name), seed))
    return member


def dropout_mask_seeds(member: nn.Module) -> dict[str, int]:
    """Return the seed of each of the member's fixed dropout masks, by the name of its layer."""
    layers = member.named_modules(remove_duplicate=False)
    return {name: layer.seed for name, layer in layers if isinstance(layer, _FixedMask)}
