"""`training.*`: options that combine with any method. PGD adversarial training is from Madry et al. 2018."""

from typing import Annotated, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn

from calib_lightning.attacks.attack import Budget
from calib_lightning.attacks.gradient import Pgd
from calib_lightning.base.rng import PerSampleRNG
from calib_lightning.base.settings import Settings, Share


class TrainingOptions(Settings):
    pgd_budget: Annotated[Budget, Field(le=1)] = 0
    pgd_steps: PositiveInt = 7
    label_smoothing: Share = 0
    focal_gamma: NonNegativeFloat = 0
    mixup_alpha: NonNegativeFloat = 0
    augmix: bool = False
    augmix_consistency: NonNegativeFloat = 12

    @model_validator(mode="after")
    def _compatible(self) -> Self:
        if self.label_smoothing and self.focal_gamma:
            raise ValueError("label_smoothing and focal_gamma each replace the cross-entropy: choose one")
        if self.pgd_budget and self.mixup_alpha:
            raise ValueError("pgd_budget needs one right label to attack, and mixup_alpha gives two: choose one")
        if self.pgd_budget and self.augmix and self.augmix_consistency:
            raise ValueError(
                "pgd_budget trains on one attacked view of an image, and AugMix's consistency loss compares three: "
                "set training.augmix_consistency=0"
            )
        return self

    @property
    def attack(self) -> Pgd:
        # Together the steps can cross the ball from any start, with a little to spare.
        return Pgd(
            kind="pgd", budgets=[self.pgd_budget], limit=None, steps=self.pgd_steps, step_size=2.5 / self.pgd_steps
        )

    def inputs(self, network: nn.Module, pixels: Tensor, labels: Tensor, seed: int) -> Tensor:
        """`pixels`, attacked if training is adversarial. `network` gives logits."""
        if not self.pgd_budget:
            return pixels
        training = network.training
        try:
            # In evaluation mode, so that the attack's passes neither use dropout nor move BatchNorm's statistics.
            rng = PerSampleRNG(seed, torch.arange(len(pixels), device=pixels.device))
            return self.attack.craft(network.eval(), pixels, labels, self.pgd_budget, rng).candidates[0]
        finally:
            network.train(training)
