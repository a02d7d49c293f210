"""What every attack has in common, and the checks that none can skip."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import BeforeValidator, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from calib_lightning.base import OneOrMore, PerSampleRNG, Settings, UserError, deterministic_if_possible, progress

Norm = Literal["linf", "l2", "l1", "l0"]
NORM_ORDERS: dict[Norm, float] = {"linf": math.inf, "l2": 2, "l1": 1, "l0": 0}  # Each norm's p.


class BrokenAttack(UserError, RuntimeError):
    """An attack made images that its threat model does not allow."""


def _parse_fraction(value: Any) -> Any:
    """Turn a string such as "8/255" into a float. Any other type passes unchanged."""
    if not isinstance(value, str):
        return value
    numerator, slash, denominator = value.replace(" ", "").partition("/")
    try:
        return float(Fraction(numerator) / Fraction(denominator if slash else 1))
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"'{value}' is neither a number nor a fraction such as 8/255") from None


Budget = Annotated[NonNegativeFloat, BeforeValidator(_parse_fraction)]
"""The largest perturbation that an attack may make, in its norm and in pixel units of [0, 1]."""


def perturbation_size(attacked: Tensor, clean: Tensor, norm: Norm) -> Tensor:
    """Return the size of each image's perturbation in this norm, [N], in pixel units of [0, 1]."""
    return torch.linalg.vector_norm((attacked - clean).flatten(1), NORM_ORDERS[norm], dim=1)


def log_odds(logits: Tensor, classes: Tensor) -> Tensor:
    """Return log(p / (1 − p)) = z_c − log Σ_{k ≠ c} exp z_k for each row's logits z and class c, [N].

    Cross-entropy is a monotone function of this, so both give the same direction of steepest ascent. But its gradient
    underflows to zero on a confident model, which then looks robust. This one's never does.
    """
    column = classes[:, None]
    return logits.gather(1, column)[:, 0] - logits.scatter(1, column, -math.inf).logsumexp(1)


@dataclass(frozen=True)
class AttackResult:
    """An attack's work on one batch. The caller scores the candidates and keeps the worst for each image."""

    candidates: list[Tensor]  # Each [N, C, H, W].
    zero_gradient: Tensor  # [N], true where the attack had nothing to follow.


class Attack(Settings, ABC):
    """An attack with its settings: one file of `conf/attack/`, or a foolbox object."""

    kind: str
    budgets: OneOrMore[Budget]
    limit: PositiveInt | None

    norm: ClassVar[Norm] = "linf"
    # If so, it looks for the smallest perturbation, and one search serves every budget.
    minimises: ClassVar[bool] = False
    # If so, it aims at labels by a gradient that never fades, and one attack serves a predictor at every temperature.
    serves_any_temperature: ClassVar[bool] = False
    # If so, what it finds for an image depends on the others of its batch, as by a shared rule for stopping.
    couples_images: ClassVar[bool] = True

    @property
    @abstractmethod
    def iterations(self) -> int:
        """Gradient steps for each image: the `steps` column."""

    @abstractmethod
    def _craft(
        self, model: nn.Module, pixels: Tensor, labels: Tensor, budget: float, rng: PerSampleRNG
    ) -> AttackResult:
        """Run the attack itself. `craft` calls this with gradients on, and checks the images that it gives."""

    def gain(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the objective that the attacker maximises, [N]."""
        return -log_odds(logits, labels)

    def candidates_at(self, result: AttackResult, clean: Tensor, budget: float) -> list[Tensor]:
        """Return the images to score at one budget. A minimising attack's are found once, for all budgets."""
        return result.candidates

    def check(self, budget: float) -> None:
        """Refuse a budget at which this attack cannot run."""
        if self.norm == "linf" and budget > 1:
            raise UserError(
                f"budgets are in pixel units of [0, 1], and {budget:g} is more: did you mean {budget:g}/255?"
            )

    def craft(self, model: nn.Module, pixels: Tensor, labels: Tensor, budget: float, rng: PerSampleRNG) -> AttackResult:
        """Attack `model`, which must be in evaluation mode. Its weights gather no gradient."""
        low = pixels.min().item()
        high = pixels.max().item()
        if not 0 <= low <= high <= 1:
            raise UserError(f"attacks take pixels in [0, 1], not [{low:g}, {high:g}]: normalise inside the model")
        if budget == 0 and not self.minimises:
            return AttackResult([], torch.zeros_like(labels, dtype=torch.bool))
        with torch.inference_mode(False), torch.enable_grad():
            result = deterministic_if_possible(
                lambda: self._craft(model, pixels.clone(), labels.clone(), budget, copy.copy(rng))
            )
        for candidate in result.candidates:
            in_budget = (
                self.minimises or (perturbation_size(candidate, pixels, self.norm) <= budget * (1 + 1e-5) + 1e-6).all()
            )
            if not (in_budget and 0 <= candidate.min() <= candidate.max() <= 1):
                raise BrokenAttack(f"{self.kind} left its budget of {budget:g} or the range [0, 1], or gave NaN")
        return result


@contextmanager
def counting_queries(model: nn.Module, title: str, total: int) -> Iterator[None]:
    """Show a progress bar of the images that go through `model` within the block."""
    with progress(None, title, total=total, unit="step", unit_scale=True, leave=False) as bar:

        def count(_model: nn.Module, inputs: tuple[Tensor, ...], _outputs: Tensor) -> None:
            bar.update(len(inputs[0]))

        with model.register_forward_hook(count):
            yield
