"""Auto-PGD of Croce and Hein 2020, in the L∞ norm: PGD with momentum, which finds a step size for each image."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import ClassVar, Literal, NamedTuple

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from calib_lightning.attacks.attack import Attack, AttackResult
from calib_lightning.base import PerSampleRNG

_MOMENTUM = 0.25  # The paper's 1 − α.
_SHARE_OF_RISES = 0.75  # The paper's ρ: a step size is halved if a smaller share of its steps raised the objective.
# The per cent of a run after which that is checked: p₀ = 0, p₁ = 22, pⱼ₊₁ = pⱼ + max(pⱼ − pⱼ₋₁ − 3, 6), and the end.
_CHECKPOINTS = (0, 22, 41, 57, 70, 80, 87, 93, 99, 100)


class AutoPgd(Attack):
    """Several runs of Auto-PGD from random starts, each on the images that the earlier ones left right.

    The first `restarts` runs lower the log-odds of the label. Each of the next `targets` raises the margin of one wrong
    class over it, the likeliest first. That margin is the paper's targeted DLR loss without its denominator, which
    needs four classes.
    """

    kind: Literal["apgd"]
    steps: PositiveInt
    restarts: PositiveInt
    targets: NonNegativeInt

    serves_any_temperature: ClassVar[bool] = True
    couples_images: ClassVar[bool] = False

    @property
    def iterations(self) -> int:
        return self.steps * (self.restarts + self.targets)

    def _craft(
        self, model: nn.Module, pixels: Tensor, labels: Tensor, budget: float, rng: PerSampleRNG
    ) -> AttackResult:
        with torch.no_grad():
            targets = _wrong_classes(model(pixels), labels)[:, : self.targets]  # [N, T]
        attacked = pixels.clone()
        margins = torch.full_like(labels, -math.inf, dtype=torch.float32)
        zero_gradient = torch.ones_like(labels, dtype=torch.bool)
        for target in [None] * self.restarts + list(targets.unbind(1)):
            (rows,) = torch.where(margins <= 0)
            if len(rows) == 0:
                break
            objective = self.gain if target is None else partial(_margin, targets=target[rows])
            start = pixels + rng.uniform(-budget, budget, *pixels.shape[1:])
            worst, was_flat = ascend(model, objective, pixels[rows], labels[rows], start[rows], budget, self.steps)
            is_worse = worst.margin > margins[rows]
            attacked[rows[is_worse]] = worst.pixels[is_worse]
            margins[rows[is_worse]] = worst.margin[is_worse]
            zero_gradient[rows] &= was_flat
        return AttackResult([attacked], zero_gradient)


class Iterate(NamedTuple):
    """A batch of attacked images, with what the model made of them."""

    pixels: Tensor  # [N, C, H, W]
    gradient: Tensor  # Of the objective, [N, C, H, W].
    objective: Tensor  # [N]
    margin: Tensor  # Of the likeliest wrong class, [N]. It is positive where the image is misclassified.


def ascend(
    model: nn.Module,
    objective: Callable[[Tensor, Tensor], Tensor],
    clean: Tensor,
    labels: Tensor,
    start: Tensor,
    budget: float,
    steps: int,
) -> tuple[Iterate, Tensor]:
    """Raise `objective(logits, labels)` from `start` by the paper's Algorithm 1, within the budget and [0, 1].

    Return each image's iterate of the highest margin, and a mask [N] of the images whose gradient was always zero.
    An image goes on after it is first misclassified, where the model's confidence in its error would still be low.
    """
    project = partial(torch.clamp, min=(clean - budget).clamp(min=0), max=(clean + budget).clamp(max=1))

    def query(pixels: Tensor) -> Iterate:
        logits = model(pixels.requires_grad_()).float()
        values = objective(logits, labels)
        (gradient,) = torch.autograd.grad(values.sum(), pixels)
        margins = _margin(logits, labels, _wrong_classes(logits, labels)[:, 0])
        return Iterate(pixels.detach(), gradient.nan_to_num(0, 0, 0), values.detach(), margins.detach())

    current = query(project(start))
    previous = current
    best = current  # By the objective, which can be highest where the answer is still right.
    most_wrong = current
    zero_gradient = (current.gradient == 0).flatten(1).all(1)
    step_size = torch.full_like(clean[:, :1, :1, :1], 2 * budget)
    was_halved = torch.zeros_like(zero_gradient)
    for first, last in pairwise(sorted({math.ceil(per_cent * steps / 100) for per_cent in _CHECKPOINTS})):
        best_before = best.objective
        rises = torch.zeros_like(labels)
        for step in range(first, last):
            # z = P(x + η sign ∇f),  x′ = P(α z + (1 − α) (2x − x_previous))
            pixels = project(current.pixels + step_size * current.gradient.sign())
            if step > 0:
                pixels = project(pixels.lerp(2 * current.pixels - previous.pixels, _MOMENTUM))
            previous = current
            current = query(pixels)
            rises += current.objective > previous.objective
            best = _where(current.objective > best.objective, current, best)
            most_wrong = _where(current.margin > most_wrong.margin, current, most_wrong)
            zero_gradient &= (current.gradient == 0).flatten(1).all(1)
        oscillates = rises < _SHARE_OF_RISES * (last - first)
        has_stalled = ~was_halved & (best.objective == best_before)
        was_halved = oscillates | has_stalled
        step_size = torch.where(was_halved.view_as(step_size), step_size / 2, step_size)
        current = _where(was_halved, best, current)
    return most_wrong, zero_gradient


def _where(mask: Tensor, chosen: Iterate, other: Iterate) -> Iterate:
    """Take each image from `chosen` where the `mask` [N] is true, and else from `other`."""
    pairs = zip(chosen, other, strict=True)
    return Iterate(*(torch.where(mask.view(-1, *[1] * (new.ndim - 1)), new, old) for new, old in pairs))


def _margin(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Return z_t − z_y for each row's logits z, label y and target t, [N]."""
    return (logits.gather(1, targets[:, None]) - logits.gather(1, labels[:, None]))[:, 0]


def _wrong_classes(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each row's wrong classes with the likeliest first, [N, K − 1]."""
    return logits.scatter(1, labels[:, None], math.inf).argsort(dim=1, descending=True, stable=True)[:, 1:]
