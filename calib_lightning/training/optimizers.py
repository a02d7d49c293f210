"""The values of `optimizer=`, and the learning-rate schedule."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import nn

from calib_lightning._settings import Settings, Share


class Sgd(Settings):
    name: Literal["sgd"]
    lr: PositiveFloat
    weight_decay: NonNegativeFloat
    momentum: Share
    nesterov: bool
    state_vectors: ClassVar[int] = 1

    def build(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        nesterov = self.nesterov and self.momentum > 0
        return torch.optim.SGD(parameters, self.lr, self.momentum, weight_decay=self.weight_decay, nesterov=nesterov)


class Adam(Settings):
    name: Literal["adam"]
    lr: PositiveFloat
    weight_decay: NonNegativeFloat
    betas: tuple[Share, Share]
    decoupled: bool
    state_vectors: ClassVar[int] = 2

    def build(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        adam = torch.optim.AdamW if self.decoupled else torch.optim.Adam
        return adam(parameters, self.lr, self.betas, weight_decay=self.weight_decay)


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
