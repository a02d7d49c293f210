"""Any attack object of foolbox, held to the same checks as ours."""

from typing import Any, Self

import foolbox
import torch
from foolbox.attacks.base import MinimizationAttack, Repeated
from pydantic import Field
from torch import Tensor, nn

from calib_lightning.attacks.attack import NORM_ORDERS, Attack, AttackResult, Norm
from calib_lightning.base import PerSampleRNG, UserError, expecting_of_user_code, seeded


class _GradientWatch(nn.Module):
    """A wrapper of the model that notes the images whose gradient was asked for and was always zero."""

    def __init__(self, model: nn.Module, labels: Tensor) -> None:
        super().__init__()
        self.model = model
        self._had_gradient = torch.zeros_like(labels, dtype=torch.bool)
        self._gradient_was_asked = False

    def forward(self, pixels: Tensor) -> Tensor:
        if pixels.requires_grad and len(pixels) == len(self._had_gradient):
            pixels = pixels.clone()
            pixels.register_hook(self._record_gradient)
        return self.model(pixels)

    def _record_gradient(self, gradient: Tensor) -> None:
        self._had_gradient = self._had_gradient | (gradient != 0).flatten(1).any(1)
        self._gradient_was_asked = True

    @property
    def zero_gradient(self) -> Tensor:
        """A mask [N] of the images whose gradient was always zero. It is all false if none was asked for."""
        return ~self._had_gradient & self._gradient_was_asked


class FoolboxObject(Attack):
    """A user's attack object of foolbox, in the norm of its own `distance`."""

    attack: Any = Field(exclude=True)

    @classmethod
    def of(cls, name: str, attack: object, budgets: Any) -> Self:
        """Wrap `attack` under this name. Refuse anything but an attack of foolbox in L∞, L2, L1 or L0."""
        if not isinstance(attack, foolbox.Attack):
            raise UserError(f"the attack {name} must be a name or an attack object of foolbox, not {attack!r:.80}")
        with expecting_of_user_code(
            f"the attack {name} needs a `distance` that its budget is in, such as foolbox.distances.linf"
        ):
            if attack.distance.p not in NORM_ORDERS.values():  # type: ignore[attr-defined]
                raise UserError("it is none of L∞, L2, L1 and L0")
        return cls(kind=name, attack=attack, budgets=budgets, limit=None)

    @property
    def norm(self) -> Norm:  # type: ignore[override]
        return next(norm for norm, order in NORM_ORDERS.items() if order == self.attack.distance.p)

    @property
    def minimises(self) -> bool:  # type: ignore[override]
        return isinstance(self._base_attack, MinimizationAttack)

    @property
    def iterations(self) -> int:
        steps = getattr(self._base_attack, "steps", 0)
        return steps if isinstance(steps, int) else 0

    @property
    def _base_attack(self) -> Any:
        """The attack itself, without any `Repeated` around it."""
        return self.attack.attack if isinstance(self.attack, Repeated) else self.attack

    def candidates_at(self, result: AttackResult, clean: Tensor, budget: float) -> list[Tensor]:
        """Return the candidates and, for a minimising attack, each of them cut down to the budget as well.

        A perturbation that is too large may still work when it is cut down, and foolbox counts that as a success.
        """
        if not self.minimises or self.norm == "l0":
            return result.candidates
        safe_budget = max(0, budget * (1 - 1e-5) - 1e-7)  # So that rounding cannot take an image over the budget.
        cut_down = [
            self.attack.distance.clip_perturbation(clean, candidate, safe_budget).clamp(0, 1)
            for candidate in result.candidates
        ]
        return [*result.candidates, *cut_down]

    def _craft(
        self, model: nn.Module, pixels: Tensor, labels: Tensor, budget: float, rng: PerSampleRNG
    ) -> AttackResult:
        watch = _GradientWatch(model, labels).eval()
        wrapped = foolbox.PyTorchModel(watch, bounds=(0, 1), device=pixels.device)
        with seeded(int(rng.integers(2**30)[0])):
            raw, clipped, _ = self.attack(wrapped, pixels.clone(), labels, epsilons=None if self.minimises else budget)
        # foolbox's own attacks may rely on its clipping. Any other that leaves its budget has a fault.
        is_stock = type(self._base_attack).__module__.startswith("foolbox.")
        attacked = (clipped.clamp(0, 1) if is_stock else raw).detach()
        if self.minimises:  # Some give a black image where they fail.
            failed = (attacked == 0).flatten(1).all(1)
            attacked = torch.where(failed[:, None, None, None], pixels, attacked)
        return AttackResult([attacked], watch.zero_gradient)
