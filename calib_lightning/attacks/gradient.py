"""FGSM, PGD in both norms, and PGD on the model's confidence in a wrong answer."""

import math
from collections.abc import Callable
from typing import ClassVar, Literal

import eagerpy as ep
import foolbox
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from calib_lightning.attacks.attack import Attack, AttackResult, Norm, log_odds
from calib_lightning.base import PerSampleRNG

_Loss = Callable[[ep.Tensor], ep.Tensor]


class _Ascent(foolbox.attacks.gradient_descent_base.BaseGradientDescent):
    """foolbox's loop, with our objective, a start that belongs to the image, and no gradient for the weights."""

    gain: Callable[[Tensor, Tensor], Tensor]
    rng: PerSampleRNG
    zero_gradient: Tensor

    def get_loss_fn(self, model: foolbox.Model, labels: ep.Tensor) -> _Loss:
        return lambda pixels: ep.astensor(self.gain(model(pixels).raw.float(), labels.raw).sum())

    def value_and_grad(self, loss_fn: _Loss, x: ep.Tensor) -> tuple[ep.Tensor, ep.Tensor]:
        """Return the loss and its gradient for the pixels, and note the images for which that is not zero."""
        pixels = x.raw.detach().requires_grad_()
        loss = loss_fn(ep.astensor(pixels)).raw
        (gradient,) = torch.autograd.grad(loss, pixels)
        gradient = gradient.nan_to_num(0, 0, 0)
        self.zero_gradient &= (gradient == 0).flatten(1).all(1)
        return ep.astensor(loss.detach()), ep.astensor(gradient)


class _LinfAscent(_Ascent, foolbox.attacks.gradient_descent_base.LinfBaseGradientDescent):
    """Gradient ascent in an L∞ ball. Its random start is uniform in the ball."""

    def get_random_start(self, x0: ep.Tensor, epsilon: float) -> ep.Tensor:
        return x0 + ep.astensor(self.rng.uniform(-epsilon, epsilon, *x0.shape[1:]))


class _L2Ascent(_Ascent, foolbox.attacks.gradient_descent_base.L2BaseGradientDescent):
    """Gradient ascent in an L2 ball. Its random start is uniform in the ball: radius ε u^(1/d) in d dimensions."""

    def get_random_start(self, x0: ep.Tensor, epsilon: float) -> ep.Tensor:
        direction = nn.functional.normalize(self.rng.normal(1, math.prod(x0.shape[1:])))
        radius = epsilon * self.rng.uniform(0, 1, 1) ** (1 / direction.shape[1])
        return x0 + ep.astensor((radius * direction).view(x0.shape))


class _Gradient(Attack):
    """An attack that follows the gradient of its `gain` within the budget."""

    serves_any_temperature: ClassVar[bool] = True
    couples_images: ClassVar[bool] = False

    def _ascend(
        self, ascent: _Ascent, model: nn.Module, pixels: Tensor, labels: Tensor, budget: float, rng: PerSampleRNG
    ) -> AttackResult:
        """Run foolbox's loop `ascent` on this attack's objective."""
        ascent.gain = self.gain
        ascent.rng = rng
        ascent.zero_gradient = torch.ones_like(labels, dtype=torch.bool)
        wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=pixels.device)
        attacked = ascent.run(wrapped, pixels, foolbox.criteria.Misclassification(labels), epsilon=budget)
        return AttackResult([attacked], ascent.zero_gradient)


class Fgsm(_Gradient):
    """The fast gradient sign method: x′ = clip(x + ε sign ∇ₓ gain)."""

    kind: Literal["fgsm"]

    @property
    def iterations(self) -> int:
        return 1

    def _craft(
        self, model: nn.Module, pixels: Tensor, labels: Tensor, budget: float, rng: PerSampleRNG
    ) -> AttackResult:
        ascent = _LinfAscent(rel_stepsize=1, steps=1, random_start=False)
        return self._ascend(ascent, model, pixels, labels, budget, rng)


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
        ascent_class = _LinfAscent if self.norm == "linf" else _L2Ascent
        ascent = ascent_class(rel_stepsize=self.step_size, steps=self.steps, random_start=True)
        return self._ascend(ascent, model, pixels, labels, budget, rng)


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
