"""Members for MC dropout (Gal and Ghahramani 2016): one set of weights, and for each member masks that never change."""

import torch
from torch import Tensor, nn

from calib_lightning._hashing import derive_seed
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
        self._kind, self._rate, self._seed = type(dropout), dropout.p, seed
        self._masks: dict[tuple[torch.Size, torch.device, torch.dtype], Tensor] = {}

    def forward(self, features: Tensor) -> Tensor:
        key = features.shape[1:], features.device, features.dtype
        if key not in self._masks:
            # Drawn on the CPU, so that a seed names the same member on every device.
            with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
                torch.default_generator.manual_seed(self._seed)
                self._masks[key] = self._kind(self._rate)(torch.ones(1, *features.shape[1:])).to(features)
        return features * self._masks[key]


def with_masks(network: nn.Module, seed: int) -> nn.Module:
    """A copy that shares the weights, with each dropout layer replaced by one draw of its mask."""
    member = with_weights(network, {})
    for name in dropout_layers(network):
        member.set_submodule(name, _FixedMask(network.get_submodule(name), derive_seed(seed, name)))
    return member
