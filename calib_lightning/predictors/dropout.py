"""Members for MC dropout (Gal and Ghahramani 2016): one set of weights, and for each member masks that never change."""

import torch
from torch import Tensor, nn

from calib_lightning.predictors.members import with_weights

_KINDS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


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
