"""The values of `optimizer=`, and the learning-rate schedule."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import nn

from calib_lightning.base.settings import Settings, Share
from calib_lightning.models.network import networks_in


class _Optimizer(Settings):
    name: str
    lr: PositiveFloat
    head_lr_factor: PositiveFloat
    weight_decay: NonNegativeFloat

    def groups(self, network: nn.Module) -> list[dict[str, Any]]:
        """The trainable parameters, each group with the factor by which it multiplies the scheduled rate."""
        heads = [
            each.backbone.get_submodule(head) for each in networks_in(network) if (head := each.head()) is not None
        ]
        in_head = {parameter for head in heads for parameter in head.parameters()}
        by_factor: dict[float, list[nn.Parameter]] = {}
        for parameter in network.parameters():
            if parameter.requires_grad:
                by_factor.setdefault(self.head_lr_factor if parameter in in_head else 1.0, []).append(parameter)
        return [{"params": parameters, "factor": factor} for factor, parameters in by_factor.items()]


class Sgd(_Optimizer):
    name: Literal["sgd"]
    momentum: Share
    nesterov: bool
    state_vectors: ClassVar[int] = 1

    def build(self, network: nn.Module, fused: bool) -> torch.optim.Optimizer:
        nesterov = self.nesterov and self.momentum > 0
        return torch.optim.SGD(
            self.groups(network),
            self.lr,
            self.momentum,
            weight_decay=self.weight_decay,
            nesterov=nesterov,
            fused=fused or None,
        )


class Adam(_Optimizer):
    name: Literal["adam"]
    betas: tuple[Share, Share]
    decoupled: bool
    state_vectors: ClassVar[int] = 2

    def build(self, network: nn.Module, fused: bool) -> torch.optim.Optimizer:
        adam = torch.optim.AdamW if self.decoupled else torch.optim.Adam
        return adam(self.groups(network), self.lr, self.betas, weight_decay=self.weight_decay, fused=fused or None)


OptimizerSettings = Annotated[Sgd | Adam, Field(discriminator="name")]


@dataclass(frozen=True)
class Schedule:
    """Holds `initial` for half of `span` epochs, falls linearly to `final` at 0.9 of them, and stays there."""

    initial: float
    final: float
    span: int

    def __call__(self, epoch: float) -> float:
        if epoch >= 0.9 * self.span:
            return self.final
        return float(np.interp(epoch / self.span, [0.5, 0.9], [self.initial, self.final]))

    @property
    def constant_epochs(self) -> int:
        """Whole epochs before the rate starts to fall."""
        return self.span // 2
