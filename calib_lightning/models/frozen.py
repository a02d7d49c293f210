"""`model.finetune=head`: a backbone that is never trained, and a linear head on its features."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property

import torch
from torch import Tensor, nn

from calib_lightning.base.errors import UserError
from calib_lightning.base.hashing import digest
from calib_lightning.base.seeding import seeded
from calib_lightning.models.behaviour import fixed_images, without_tf32
from calib_lightning.models.network import Network, in_network, stored_tensors, tensors_digest

_LEAST_DEVIATION = 0.1  # Of the features' mean one. A feature that hardly varies in training may do so later.


class FrozenBackbone(nn.Module):
    """Pixels [N, C, H, W] in [0, 1] → features [N, D]: what the network's own head would receive."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        if not network.heads:
            raise UserError("model.finetune=head needs a model whose logits come from a linear layer or a convolution")
        self.network, self.heads = network.requires_grad_(False).eval(), list(network.heads)
        self._fixed: dict[tuple[int, ...], Tensor] = {}

    def train(self, mode: bool = True) -> "FrozenBackbone":
        return super().train(False)

    def forward(self, pixels: Tensor) -> Tensor:
        seen: dict[nn.Module, Tensor] = {}
        layers = [self.network.get_submodule(in_network(name)) for name in self.heads]
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(lambda own, inputs: seen.update({own: inputs[0]})))
            self.network.outputs(pixels)
        return torch.cat([pooled(seen[layer], layer).float() for layer in layers], 1)

    def tensors(self) -> dict[str, Tensor]:
        """The network's, but for those of its own head, which change no feature."""
        unused = tuple(f"{in_network(name)}." for name in self.heads)
        return {name: each for name, each in stored_tensors(self.network).items() if not name.startswith(unused)}

    @cached_property
    def digest(self) -> str:
        """Of its weights and its architecture."""
        return digest(tensors_digest(self.tensors().values()), self.network.recipe["model"], self.heads)

    @torch.no_grad()
    def fixed_features(self, shape: Sequence[int]) -> Tensor:
        """Those of three images that are the same everywhere. They show how it behaves, and serve to try a head on."""
        if tuple(shape) not in self._fixed:
            with seeded(0), without_tf32():
                self._fixed[tuple(shape)] = self(fixed_images(shape, self.network.mean.device))
        return self._fixed[tuple(shape)]


def pooled(inputs: Tensor, layer: nn.Module) -> Tensor:
    """A head may be applied at every place of a feature map, or to every token."""
    by_channel = inputs.movedim(-1, 1) if isinstance(layer, nn.Linear) else inputs
    return by_channel.flatten(2).mean(2) if inputs.ndim > 2 else inputs


class LinearProbe(Network):
    """Features [N, D] → logits [N, K], in float32. Pixels go through the frozen backbone first.

    That backbone is no submodule, so checkpoints, optimisers and posteriors hold the head alone. `mean` and `std` are
    those of the training features.
    """

    def __init__(self, frozen: FrozenBackbone, features: int, outputs: int) -> None:
        super().__init__(nn.Sequential(OrderedDict(head=nn.Linear(features, outputs))), [0], [1])
        vars(self)["frozen_backbone"] = frozen
        self.mean, self.std, self.classes = torch.zeros(features), torch.ones(features), outputs
        own = {"outputs": frozen.network.classes, "heads": frozen.heads, "features": features}
        self.recipe = frozen.network.recipe | {"outputs": outputs, "frozen": own}
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def standardise_by(self, features: Tensor) -> None:
        std, mean = torch.std_mean(features, 0, correction=0)
        self.mean.copy_(mean)
        self.std.copy_(std.clamp(min=_LEAST_DEVIATION * std.mean().item() or 1))

    def outputs(self, pixels: Tensor) -> Tensor:
        features = self.inputs(pixels)
        with torch.autocast(features.device.type, enabled=False):
            return self.backbone((features.to(self.mean.dtype) - self.mean) / self.std)


def shared_backbone(modules: Iterable[nn.Module]) -> FrozenBackbone | None:
    """The one whose features they all take, if there is one."""
    first, *others = (getattr(each, "frozen_backbone", None) for each in modules)
    if not all(isinstance(each, FrozenBackbone) for each in (first, *others)):
        return None
    return first if all(each is first or each.digest == first.digest for each in others) else None  # type: ignore[union-attr]
