"""`model.finetune=head`: a backbone that is never trained, and a linear head on its features."""

from collections import OrderedDict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from calib_lightning.models.network import FrozenBackbone, Network

# The floor on a feature's standard deviation, as a share of the mean one. A feature that hardly varies in training may
# vary later.
_LEAST_DEVIATION = 0.1


class LinearProbe(Network):
    """A linear head from features [N, D] to logits [N, K], in float32. Pixels go through the frozen backbone first.

    That backbone is no submodule, so checkpoints, optimisers and posteriors hold the head alone. `mean` and `std` are
    those of the training features.
    """

    def __init__(self, frozen: FrozenBackbone, features: int, outputs: int) -> None:
        super().__init__(nn.Sequential(OrderedDict(head=nn.Linear(features, outputs))), [0], [1])
        vars(self)["frozen_backbone"] = frozen  # Plain assignment would register it as a submodule.
        self.mean = torch.zeros(features)
        self.std = torch.ones(features)
        self.classes = outputs
        backbone_recipe = {"outputs": frozen.network.classes, "heads": frozen.heads, "features": features}
        self.recipe = frozen.network.recipe | {"outputs": outputs, "frozen": backbone_recipe}
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def standardise_by(self, features: Tensor) -> None:
        """Take the mean and standard deviation that standardise the head's input from these features [N, D]."""
        std, mean = torch.std_mean(features, 0, correction=0)
        self.mean.copy_(mean)
        self.std.copy_(std.clamp(min=_LEAST_DEVIATION * std.mean().item() or 1))

    def outputs(self, pixels: Tensor) -> Tensor:
        features = self.inputs(pixels)
        with torch.autocast(features.device.type, enabled=False):
            return self.backbone((features.to(self.mean.dtype) - self.mean) / self.std)


def shared_backbone(modules: Iterable[nn.Module]) -> FrozenBackbone | None:
    """Return the frozen backbone whose features all the modules take, if there is one."""
    first, *others = (getattr(module, "frozen_backbone", None) for module in modules)
    if not isinstance(first, FrozenBackbone):
        return None
    for other in others:
        if not isinstance(other, FrozenBackbone) or (other is not first and other.digest != first.digest):
            return None
    return first
