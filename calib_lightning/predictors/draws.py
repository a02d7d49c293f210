"""Members that are seeded draws: from a SWAG posterior, or of dropout's masks (Gal and Ghahramani 2016)."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from calib_lightning.base import load_tensors, progress
from calib_lightning.models import Network, find_folds, fold, in_network
from calib_lightning.posteriors import LowRankGaussian
from calib_lightning.predictors.members import Members, Offloader, with_weights

Statistics = dict[str, Tensor]

_KINDS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


@dataclass(frozen=True)
class Draws:
    network: nn.Module  # It supplies the weights that the posterior does not cover.
    posterior: LowRankGaussian  # Its names start from the network's backbone.
    scale: float
    diagonal_scale: float | None
    seeds: list[int]

    def members(
        self, offloader: Offloader, title: str, batchnorm: list[Statistics] | Callable[[nn.Module], Statistics]
    ) -> "Drawn":
        """`batchnorm` is each member's statistics, or else the way to find them."""
        network, members, found = self.network, [], []
        assert isinstance(network, Network)
        # A user's own code may use a layer in ways that no trace shows. A convolution that is shared stays shared.
        possible = {} if network.kind == "custom" else find_folds(with_weights(network, {}))
        folds = {first: then for first, then in possible.items() if f"{first}.weight" in self.posterior.layout}
        template = fold(with_weights(network, {}), folds)
        draws = self.posterior.samples(self.scale, self.seeds, self.diagonal_scale, network.mean.device)
        for index, weights in enumerate(progress(draws, title, total=len(self.seeds), unit="member")):
            member = with_weights(network, {in_network(name): value for name, value in weights.items()})
            found.append(batchnorm(member) if callable(batchnorm) else batchnorm[index])
            load_tensors(member, found[-1], strict=False)
            members.append(offloader.place(fold(member, folds), template))
        return Drawn(members, self, found)


class Drawn(Members):
    """Members that keep their posterior and seeds, which a bundle stores in place of their weights."""

    def __init__(self, members: Iterable[nn.Module], draws: Draws, batchnorm: list[Statistics]) -> None:
        super().__init__(members)
        self.draws, self.batchnorm = draws, batchnorm


def dropout_layers(network: nn.Module) -> list[str]:
    """The names of those that drop anything."""
    modules = network.named_modules(remove_duplicate=False)
    return [name for name, module in modules if isinstance(module, _KINDS) and module.p > 0]


class _FixedMask(nn.Module):
    """Every image gets the same mask, so an answer depends neither on the batch nor on earlier calls."""

    def __init__(self, dropout: nn.Module, seed: int) -> None:
        super().__init__()
        assert isinstance(dropout, _KINDS)
        self.seed, self._keep, self._by_channel = seed, 1 - dropout.p, not isinstance(dropout, nn.Dropout)
        self._masks: dict[tuple[torch.Size, torch.device, torch.dtype], Tensor] = {}

    def forward(self, features: Tensor) -> Tensor:
        key = features.shape[1:], features.device, features.dtype
        if key not in self._masks:
            shape = [side if axis == 0 or not self._by_channel else 1 for axis, side in enumerate(key[0])]
            # On the CPU, and not by `bernoulli`, which differs between builds: a seed names one member everywhere.
            with torch.inference_mode(False):
                kept = torch.rand(shape, generator=torch.Generator().manual_seed(self.seed)) < self._keep
                self._masks[key] = (kept / self._keep).to(features)
        return features * self._masks[key]


def with_masks(network: nn.Module, seeds: dict[str, int]) -> nn.Module:
    """A copy that shares the weights, with each of these dropout layers replaced by one draw of its mask."""
    member = with_weights(network, {})
    for name, seed in seeds.items():
        member.set_submodule(name, _FixedMask(network.get_submodule(name), seed))
    return member


def mask_seeds(member: nn.Module) -> dict[str, int]:
    """What `with_masks` was given."""
    layers = member.named_modules(remove_duplicate=False)
    return {name: layer.seed for name, layer in layers if isinstance(layer, _FixedMask)}
