"""The diagonal-plus-low-rank Gaussian of SWAG (Maddox et al. 2019, equation 1), over a flat vector of parameters."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Self

import torch
from torch import Tensor, nn

from calib_lightning.base import UserError, derive_seed, free_memory, standard_normal

Layout = dict[str, list[int]]
"""Each parameter's shape by name, in the order of the flat vector."""

_GROUP_VALUES = 2**27  # The values in a group of draws that a CPU makes together: half a gigabyte.
_GROUP_SHARE = 0.2  # The share of a GPU's free memory that such a group may take.
_CPU_BLOCK = 2**17  # The values that a CPU computes at a time: few enough to stay in its cache.
_GPU_BLOCK = 2**24  # The values that a GPU computes at a time: enough to keep it busy.


def select_parameters(model: nn.Module, patterns: str | Sequence[str] | None = None) -> dict[str, nn.Parameter]:
    """Return the trainable parameters, or those that the patterns name: `head`, `blocks.1[01]`, `*.bias`."""
    named = dict(model.named_parameters())
    if patterns is None:
        chosen = {name for name, parameter in named.items() if parameter.requires_grad}
    else:
        chosen = set()
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            matches = {name for name in named if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
            if not matches:
                parts = ", ".join(dict.fromkeys(name.split(".")[0] for name in named))
                raise UserError(f"no parameter matches '{pattern}'; the model's names begin with {parts}")
            chosen |= matches
    if not chosen:
        raise UserError("the posterior would cover no parameter: the model has none that is trainable")
    return {name: parameter for name, parameter in named.items() if name in chosen}


def unflatten(vector: Tensor, layout: Layout) -> dict[str, Tensor]:
    """Return views of `vector` [P] in the parameters' shapes."""
    pieces = vector.split([math.prod(shape) for shape in layout.values()])
    return {name: piece.view(shape) for (name, shape), piece in zip(layout.items(), pieces, strict=True)}


def parameter_slice(layout: Layout, name: str) -> slice:
    """Return the part of the flat vector that holds one parameter."""
    sizes = [math.prod(shape) for shape in layout.values()]
    index = list(layout).index(name)
    return slice(sum(sizes[:index]), sum(sizes[: index + 1]))


@dataclass(frozen=True)
class LowRankGaussian:
    """The Gaussian N(mean, scale · (diag σ² + DᵀD / (k − 1))) over P weights, fitted to `count` observations."""

    layout: Layout
    count: int
    mean: Tensor  # [P]
    std: Tensor  # [P]
    deviations: Tensor  # D, [k, P], perhaps in half precision or on another device. A diagonal Gaussian has no rows.

    @classmethod
    def from_moments(cls, state: dict[str, Any]) -> Self:
        """Return the Gaussian that `SwagMoments.state_dict()` describes. It shares the deviations' memory."""
        if state["count"] == 0:
            raise UserError(
                f"the posterior has no observation yet: it has seen {state['snapshots']} snapshots, "
                f"and averages {state['batch_size']} into each"
            )
        std = (state["squares"] / state["count"]).sqrt_()
        return cls(state["layout"], state["count"], state["origin"] + state["offset"], std, state["deviations"])

    def diagonal(self) -> Self:
        """Return this Gaussian without its low-rank term (SWAG-diagonal)."""
        return replace(self, deviations=self.deviations[:0])

    def sample(self, scale: float, seed: int, diagonal_scale: float | None = None) -> dict[str, Tensor]:
        """Return the one draw that `samples` gives for this seed."""
        return next(self.samples(scale, [seed], diagonal_scale))

    def samples(
        self,
        scale: float,
        seeds: Sequence[int],
        diagonal_scale: float | None = None,
        device: torch.device | None = None,
    ) -> Iterator[dict[str, Tensor]]:
        """Yield a draw of the weights for each seed, by parameter name.

            θ = mean + √diagonal_scale · σ ⊙ z₁ + √scale · Dᵀz₂ / √(k − 1),   where z₁ and z₂ are standard normal

        A seed names the same draw on every `device`, and the posterior need not be on it.
        """
        if diagonal_scale is None:
            diagonal_scale = scale
        device = device or self.mean.device
        if not (0 <= scale < math.inf and 0 <= diagonal_scale < math.inf):
            raise UserError(f"a scale must be finite and not negative; got {scale} and {diagonal_scale}")
        if scale == diagonal_scale == 0:
            yield from (unflatten(self.mean.to(device, copy=True), self.layout) for _ in seeds)
            return
        if self.count < 2:
            raise UserError("a draw needs at least 2 observations, and the posterior has 1: collect for longer")
        # Each group reads all the deviations, which on their way to a GPU is most of a draw's time.
        group_values = _GROUP_VALUES if device.type == "cpu" else int(_GROUP_SHARE * free_memory(device)) // 4
        group_size = max(1, min(len(seeds), group_values // len(self.mean)))
        # All groups use one buffer, since fresh pages cost as much as the noise.
        buffer = self.mean.new_empty(group_size, len(self.mean), device=device)
        for first in range(0, len(seeds), group_size):
            group = seeds[first : first + group_size]
            for draw in self._draw(scale, diagonal_scale, group, buffer[: len(group)]):
                yield {name: value.clone() for name, value in unflatten(draw, self.layout).items()}

    def _draw(self, scale: float, diagonal_scale: float, seeds: Sequence[int], draws: Tensor) -> Tensor:
        """Fill `draws` [M, P] a block of weights at a time, so that the deviations are read once for all M."""
        k, size = self.deviations.shape
        keys = torch.tensor([derive_seed(int(seed)) % 2**31 for seed in seeds], dtype=torch.int32, device=draws.device)
        # One z₂ for the whole network: it is all that correlates one layer with another.
        z2 = standard_normal(keys, -k, k).to(draws) * math.sqrt(scale / max(k - 1, 1))
        width = max(1, _CPU_BLOCK // len(seeds) if draws.is_cpu else _GPU_BLOCK // (len(seeds) + k))
        for start in range(0, size, width):
            block = slice(start, start + width)
            mean = self.mean[block].to(draws)
            std = self.std[block].to(draws)
            deviations = self.deviations[:, block].to(draws)
            z1 = standard_normal(keys, start, len(mean))
            steps = torch.mm(z2, deviations, out=draws.new_empty(z1.shape))  # With out=, no autocast can round it.
            steps.addcmul_(z1, std, value=math.sqrt(diagonal_scale))
            torch.add(mean, steps, out=draws[:, block])
        return draws

    def covariance(self, name: str, limit: int) -> Tensor:
        """Return the covariance at scale 1 of the first `limit` entries of one parameter, in float64."""
        part = parameter_slice(self.layout, name)
        rows = self.deviations[:, part][:, :limit].to(self.std.device, torch.float64)
        return self.std[part][:limit].double().square().diag() + rows.T @ rows / max(len(rows) - 1, 1)
