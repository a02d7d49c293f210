"""FGSM, PGD in both norms, and PGD on the model's confidence in a wrong answer."""

import math
from typing import Any, ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from calib_lightning.attacks.attack import Attack, AttackResult, Norm, log_odds
from calib_lightning.base import PerSampleRNG


class _Gradient(Attack):
    """An attack that follows the gradient of its `gain` within the budget."""

    serves_any_temperature: ClassVar[bool] = True
    couples_images: ClassVar[bool] = False

    def _ascend(
        self, model: nn.Module, pixels: Tensor, labels: Tensor, budget: float, rng: PerSampleRNG, **stepping: Any
    ) -> AttackResult:
        from calib_lightning.attacks.ascent import ascend  # foolbox is slow to import, and settings need none of it.

        return ascend(model, pixels, labels, self.gain, self.norm, budget, rng, steps=self.iterations, **stepping)


class Fgsm(_Gradient):
    """The fast gradient sign method: x′ = clip(x + ε sign ∇ₓ gain)."""

    kind: Literal["fgsm"]

    @property
    def iterations(self) -> int:
        return 1

    def _craft(
        self, model: nn.Module, pixels: Tensor, labels: Tensor, budget: float, rng: PerSampleRNG
    ) -> AttackResult:
        return self._ascend(model, pixels, labels, budget, rng, step_size=1, random_start=False)


class _Projected(_Gradient):
    """Projected gradient ascent from a random start. After each step it returns to the budget's ball and to [0, 1]."""

    steps: PositiveInt
    step_size: PositiveFloat  # As a share of the budget.

    @property
    def iterations(self) -> int:
        return self.steps

    def _craft(
        self, model: nn.Module, pixels: Tensor, labels: Tensor, budget: float, rng: PerSampleRNG
    ) -> AttackResult:
        return self._ascend(model, pixels, labels, budget, rng, step_size=self.step_size, random_start=True)


class Pgd(_Projected):
    """PGD in the L∞ norm: x ← project(x + step_size · ε sign ∇ₓ gain)."""

    kind: Literal["pgd"]


class PgdL2(_Projected):
    """PGD in the L2 norm: x ← project(x + step_size · ε g / ‖g‖₂), where g = ∇ₓ gain."""

    kind: Literal["pgd_l2"]
    norm: ClassVar[Norm] = "l2"


class Confidence(_Projected):
    """PGD on the model's confidence in its likeliest wrong class.

    Plain PGD raises the loss, which it can do by spreading doubt. This puts all belief on one wrong class.
    """

    kind: Literal["confidence"]
    serves_any_temperature: ClassVar[bool] = False  # It aims at the confidence, which a temperature changes.

    def gain(self, logits: Tensor, labels: Tensor) -> Tensor:
        likeliest_wrong = logits.scatter(1, labels[:, None], -math.inf).argmax(1)
        return log_odds(logits, likeliest_wrong)
