"""The diagonal-plus-low-rank Gaussian of SWAG (Maddox et al. 2019, equation 1)."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from calib_lightning._errors import UserError
from calib_lightning.posteriors.layout import Layout, positions, unflatten


@dataclass(frozen=True)
class LowRankGaussian:
    """N(mean, scale · (diag σ² + DᵀD / (k − 1))) over P weights, fitted to `count` observations."""

    layout: Layout
    count: int
    mean: Tensor  # [P]
    std: Tensor  # [P]
    deviations: Tensor  # D, [k, P]. With no rows the Gaussian is diagonal.

    @classmethod
    def from_moments(cls, state: dict[str, Any]) -> Self:
        """The Gaussian that `SwagMoments.state_dict()` describes. It shares the deviations' memory."""
        if state["count"] == 0:
            raise UserError(
                f"the posterior has no observation yet: it has seen {state['snapshots']} snapshots, "
                f"and averages {state['batch_size']} into each"
            )
        std = (state["squares"] / state["count"]).sqrt_()
        return cls(state["layout"], state["count"], state["origin"] + state["offset"], std, state["deviations"])

    def diagonal(self) -> Self:
        return replace(self, deviations=self.deviations[:0])

    def sample(self, scale: float, seed: int, diagonal_scale: float | None = None) -> dict[str, Tensor]:
        """mean + √diagonal_scale · σ ⊙ z₁ + √scale · Dᵀz₂ / √(k − 1), by parameter name."""
        diagonal_scale = scale if diagonal_scale is None else diagonal_scale
        if not (0 <= scale < math.inf and 0 <= diagonal_scale < math.inf):
            raise UserError(f"a scale must be finite and not negative; got {scale} and {diagonal_scale}")
        if scale == diagonal_scale == 0:
            return unflatten(self.mean.clone(), self.layout)
        if self.count < 2:
            raise UserError("a draw needs at least 2 observations, and the posterior has 1: collect for longer")

        # Noise comes from the CPU, so that a seed names the same member on every device.
        generator = torch.Generator().manual_seed(seed)
        z1 = torch.randn(len(self.mean), generator=generator).to(self.mean)
        draw = z1.mul_(self.std).mul_(math.sqrt(diagonal_scale)).add_(self.mean)
        if k := len(self.deviations):
            # One z₂ for the whole network: it is all that correlates one layer with another.
            z2 = torch.randn(k, generator=generator).to(self.mean)
            draw.addmv_(self.deviations.T, z2, alpha=math.sqrt(scale / (k - 1)))
        return unflatten(draw, self.layout)

    def covariance(self, name: str, limit: int) -> Tensor:
        """The covariance at scale 1 of the first `limit` entries of one parameter, in float64."""
        part = positions(self.layout, name)
        rows = self.deviations[:, part][:, :limit].double()
        return self.std[part][:limit].double().square().diag() + rows.T @ rows / max(len(rows) - 1, 1)
