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

# Of the draws that are made together: half a gigabyte on a CPU, and a share of a GPU's free memory.
_GROUP_VALUES, _GROUP_SHARE = 2**27, 0.2
# Values in a block: on a CPU, few enough to stay in its cache; on a GPU, enough to keep it busy.
_CPU_BLOCK, _GPU_BLOCK = 2**17, 2**24


def select_parameters(model: nn.Module, patterns: str | Sequence[str] | None = None) -> dict[str, nn.Parameter]:
    """The trainable parameters, or those that the patterns name: `head`, `blocks.1[01]`, `*.bias`."""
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
    """Views of `vector` [P] in the parameters' shapes."""
    pieces = vector.split([math.prod(shape) for shape in layout.values()])
    return {name: piece.view(shape) for (name, shape), piece in zip(layout.items(), pieces, strict=True)}


def positions(layout: Layout, name: str) -> slice:
    """The part of the flat vector that holds one parameter."""
    sizes = [math.prod(shape) for shape in layout.values()]
    index = list(layout).index(name)
    return slice(sum(sizes[:index]), sum(sizes[: index + 1]))


@dataclass(frozen=True)
class LowRankGaussian:
    """N(mean, scale · (diag σ² + DᵀD / (k − 1))) over P weights, fitted to `count` observations."""

    layout: Layout
    count: int
    mean: Tensor  # [P]
    std: Tensor  # [P]
    deviations: Tensor  # D, [k, P], perhaps in half precision or on another device. A diagonal Gaussian has no rows.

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
        return next(self.samples(scale, [seed], diagonal_scale))

    def samples(
        self,
        scale: float,
        seeds: Sequence[int],
        diagonal_scale: float | None = None,
        device: torch.device | None = None,
    ) -> Iterator[dict[str, Tensor]]:
        """For each seed, mean + √diagonal_scale · σ ⊙ z₁ + √scale · Dᵀz₂ / √(k − 1), by parameter name.

        A seed names the same draw on every `device`, and the posterior need not be on it.
        """
        diagonal_scale, device = scale if diagonal_scale is None else diagonal_scale, device or self.mean.device
        if not (0 <= scale < math.inf and 0 <= diagonal_scale < math.inf):
            raise UserError(f"a scale must be finite and not negative; got {scale} and {diagonal_scale}")
        if scale == diagonal_scale == 0:
            yield from (unflatten(self.mean.to(device, copy=True), self.layout) for _ in seeds)
            return
        if self.count < 2:
            raise UserError("a draw needs at least 2 observations, and the posterior has 1: collect for longer")
        # Each group reads all the deviations, which on their way to a GPU is most of a draw's time.
        values = _GROUP_VALUES if device.type == "cpu" else int(_GROUP_SHARE * free_memory(device)) // 4
        together = max(1, min(len(seeds), values // len(self.mean)))
        room = self.mean.new_empty(together, len(self.mean), device=device)  # Fresh pages cost as much as the noise.
        for first in range(0, len(seeds), together):
            group = seeds[first : first + together]
            for draw in self._draw(scale, diagonal_scale, group, room[: len(group)]):
                yield {name: value.clone() for name, value in unflatten(draw, self.layout).items()}

    def _draw(self, scale: float, diagonal_scale: float, seeds: Sequence[int], draws: Tensor) -> Tensor:
        """Fills `draws` [M, P] a block of weights at a time, so that the deviations are read once for all M."""
        (k, size), device = self.deviations.shape, draws.device
        keys = torch.tensor([derive_seed(int(seed)) % 2**31 for seed in seeds], dtype=torch.int32, device=device)
        # One z₂ for the whole network: it is all that correlates one layer with another.
        z2 = standard_normal(keys, -k, k).to(draws) * math.sqrt(scale / max(k - 1, 1))
        width = max(1, _CPU_BLOCK // len(seeds) if draws.is_cpu else _GPU_BLOCK // (len(seeds) + k))
        for start in range(0, size, width):
            mean, std, deviations = (
                t[..., start : start + width].to(draws) for t in (self.mean, self.std, self.deviations)
            )
            z1 = standard_normal(keys, start, len(mean))
            steps = torch.mm(z2, deviations, out=draws.new_empty(z1.shape))  # With out=, no autocast can round it.
            steps.addcmul_(z1, std, value=math.sqrt(diagonal_scale))
            torch.add(mean, steps, out=draws[:, start : start + width])
        return draws

    def covariance(self, name: str, limit: int) -> Tensor:
        """The covariance at scale 1 of the first `limit` entries of one parameter, in float64."""
        part = positions(self.layout, name)
        rows = self.deviations[:, part][:, :limit].to(self.std.device, torch.float64)
        return self.std[part][:limit].double().square().diag() + rows.T @ rows / max(len(rows) - 1, 1)
