"""A network that predicts through the code of a user's own training method."""

from typing import Any

import torch
from torch import Tensor, nn

from calib_lightning.base import call_target, derive_seed, seeded
from calib_lightning.models.network import Network, networks_in


def make_method(config: dict[str, Any], network: nn.Module, seed: int) -> Any:
    """Build the module of a user's method around `network`. The seed decides any weights that it adds."""
    with seeded(derive_seed(seed, "method")):
        return call_target(config, "method", network)


class MethodNetwork(Network):
    """A network whose backbone is a user's whole method. The network inside that method resizes and normalises.

    It takes pixels [N, C, H, W] to logits [N, K] or, if the method has M members of its own, [N, M, K].
    """

    def __init__(self, config: dict[str, Any], network: Network, seed: int) -> None:
        super().__init__(make_method(config, network, seed), [0], [1], network.size)
        self.recipe = network.recipe | {"method": config, "method_seed": seed}
        vars(self)["frozen_backbone"] = network.frozen_backbone  # Plain assignment would register it as a submodule.
        self.members = self.passes = 1  # Until `measure` has counted them.

    @property
    def kind(self) -> str:
        return "custom"

    def forward(self, pixels: Tensor) -> Tensor:
        logits = self.backbone.member_logits(self.inputs(pixels))  # type: ignore[operator]
        return logits[0] if len(logits) == 1 else logits.movedim(0, 1)

    @torch.no_grad()
    def measure(self, pixels: Tensor) -> None:
        """Set `members` and `passes`, the times that each image goes through a network, from one forward pass."""
        batch_sizes: list[int] = []
        hooks = [
            network.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
            for network in networks_in(self.backbone)
        ]
        logits = self(pixels)
        for hook in hooks:
            hook.remove()
        self.members = logits.shape[1] if logits.ndim == 3 else 1
        self.passes = max(1, sum(batch_sizes) // len(pixels))
