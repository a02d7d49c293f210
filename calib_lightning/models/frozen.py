"""`model.finetune=head`: a backbone that is never trained, and a linear head on its features."""

from collections import OrderedDict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from calib_lightning.models.network import FrozenBackbone, Network

_LEAST_DEVIATION = 0.1  # Of the features' mean one. A feature that hardly varies in training may do so later.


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
