"""A network that predicts through the code of a user's own training method."""

from typing import Any

import torch
from torch import Tensor, nn

from calib_lightning.base import call, derive_seed, seeded
from calib_lightning.models.network import Network, networks_in


def make_method(config: dict[str, Any], network: nn.Module, seed: int) -> Any:
    """The method's module around `network`. The seed decides any weights that it adds."""
    with seeded(derive_seed(seed, "method")):
        return call(config, "method", network)


class MethodNetwork(Network):
    """Its backbone is the whole method, which resizes and normalises in the network that it was given.

    Pixels [N, C, H, W] → logits [N, K] or, if the method has M members of its own, [N, M, K].
    """

    def __init__(self, config: dict[str, Any], network: Network, seed: int) -> None:
        super().__init__(make_method(config, network, seed), [0], [1], network.size)
        self.recipe = network.recipe | {"method": config, "method_seed": seed}
        vars(self)["frozen_backbone"] = network.frozen_backbone
        self.members = self.passes = 1  # Until `measure` has counted them.

    @property
    def kind(self) -> str:
        return "custom"

    def forward(self, pixels: Tensor) -> Tensor:
        logits = self.backbone.member_logits(self.inputs(pixels))  # type: ignore[operator]
        return logits[0] if len(logits) == 1 else logits.movedim(0, 1)

    @torch.no_grad()
    def measure(self, pixels: Tensor) -> None:
        """Counts its members, and how often each image goes through a network."""
        seen: list[int] = []
        hooks = [
            each.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
            for each in networks_in(self.backbone)
        ]
        logits = self(pixels)
        for hook in hooks:
            hook.remove()
        self.members, self.passes = logits.shape[1] if logits.ndim == 3 else 1, max(1, sum(seen) // len(pixels))
