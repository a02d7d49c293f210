"""`training.*`: options that combine with any method. PGD adversarial training is from Madry et al. 2018."""

from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from calib_lightning._settings import Settings
from calib_lightning.attacks.attack import Budget
from calib_lightning.attacks.gradient import Pgd
from calib_lightning.corruptions.chance import Chance


class TrainingOptions(Settings):
    pgd_budget: Annotated[Budget, Field(le=1)] = 0
    pgd_steps: PositiveInt = 7

    @property
    def attack(self) -> Pgd:
        # Together the steps can cross the ball from any start, with a little to spare.
        return Pgd(
            kind="pgd", budgets=[self.pgd_budget], limit=None, steps=self.pgd_steps, step_size=2.5 / self.pgd_steps
        )

    def inputs(self, network: nn.Module, pixels: Tensor, labels: Tensor, seed: int) -> Tensor:
        """What the network is trained on in place of `pixels`."""
        if not self.pgd_budget:
            return pixels
        training = network.training
        try:
            # In evaluation mode, so that the attack's passes neither use dropout nor move BatchNorm's statistics.
            chance = Chance(seed, torch.arange(len(pixels), device=pixels.device))
            return self.attack.craft(network.eval(), pixels, labels, self.pgd_budget, chance).candidates[0]
        finally:
            network.train(training)
