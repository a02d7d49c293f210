"""foolbox's loop of gradient ascent, with our objectives and random starts."""

import math
from collections.abc import Callable

import eagerpy as ep
import foolbox
import torch
from torch import Tensor, nn

from calib_lightning.attacks.attack import AttackResult, Norm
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


def ascend(
    model: nn.Module,
    pixels: Tensor,
    labels: Tensor,
    gain: Callable[[Tensor, Tensor], Tensor],
    norm: Norm,
    budget: float,
    rng: PerSampleRNG,
    *,
    steps: int,
    step_size: float,
    random_start: bool,
) -> AttackResult:
    """Climb the `gain` of (logits, labels) within the budget, in steps that are each `step_size` of it."""
    ascent_class = _LinfAscent if norm == "linf" else _L2Ascent
    ascent = ascent_class(rel_stepsize=step_size, steps=steps, random_start=random_start)
    ascent.gain = gain
    ascent.rng = rng
    ascent.zero_gradient = torch.ones_like(labels, dtype=torch.bool)
    wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=pixels.device)
    attacked = ascent.run(wrapped, pixels, foolbox.criteria.Misclassification(labels), epsilon=budget)
    return AttackResult([attacked], ascent.zero_gradient)
