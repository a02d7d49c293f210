"""The one collector behind SWA, SWAG-diagonal, SWAG and SWAG with batch means."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from calib_lightning._errors import UserError
from calib_lightning.posteriors.gaussian import LowRankGaussian
from calib_lightning.posteriors.layout import select_parameters, unflatten

_FORMAT = 1


def check_sizes(rank: int, batch_size: int) -> None:
    if rank < 0 or rank == 1:
        raise UserError(f"rank must be 0 (a diagonal posterior) or at least 2; got {rank}")
    if batch_size < 1:
        raise UserError(f"batch_size must be at least 1; got {batch_size}")


def vectors_held(rank: int, batch_size: int) -> int:
    """How many copies of the covered weights a collector keeps."""
    return 3 + max(rank, 1) + (batch_size > 1)


class SwagMoments:
    """Running moments of a model's weights.

    Every `batch_size` snapshots are averaged into an observation x. Welford's update then gives the mean, the sum of
    squares and the deviation from the mean that includes x, all in place:

        δ = x − mean;   mean += δ / n;   squares += δ² (n − 1) / n;   deviation = δ (n − 1) / n

    The mean is held as an offset from the first observation. Added to a large weight, δ / n would fall below the last
    bit of a float32 after some thousand observations, and the mean would stop moving.

    Args:
        model: Its parameters are read at each update and never changed. Move it to its device first.
        rank: How many of the latest deviations to keep. 0 gives a diagonal posterior.
        batch_size: Snapshots in one observation. 1 is SWAG, more is SWAGBM.
        parameters: Names or glob patterns of the modules or parameters to cover. By default, all that are trainable.
    """

    def __init__(
        self, model: nn.Module, rank: int = 20, batch_size: int = 1, parameters: str | Sequence[str] | None = None
    ) -> None:
        check_sizes(rank, batch_size)
        chosen = select_parameters(model, parameters)
        self._parameters = list(chosen.values())
        self._layout = {name: list(parameter.shape) for name, parameter in chosen.items()}
        self._rank, self._batch_size = rank, batch_size
        self._snapshots = 0

        size = sum(parameter.numel() for parameter in self._parameters)
        dtype = reduce(torch.promote_types, (parameter.dtype for parameter in self._parameters), torch.float32)
        self._origin = torch.zeros(size, dtype=dtype, device=self._parameters[0].device)
        self._offset = torch.zeros_like(self._origin)
        self._squares = torch.zeros_like(self._origin)
        self._pending = self._origin.new_zeros(size if batch_size > 1 else 0)
        # The row about to be overwritten is the update's scratch space, so even rank 0 has one.
        self._ring = self._origin.new_empty(max(rank, 1), size)

    @property
    def count(self) -> int:
        """The number of finished observations."""
        return self._snapshots // self._batch_size

    @torch.no_grad()
    def update(self) -> None:
        """Take one snapshot of the model's weights now."""
        row = self._ring[self.count % len(self._ring)]
        mean = self._pending if self._batch_size > 1 else row
        views = list(unflatten(mean, self._layout).values())
        if waiting := self._snapshots % self._batch_size:
            torch._foreach_lerp_(views, [parameter.to(mean) for parameter in self._parameters], 1 / (waiting + 1))
        else:
            torch._foreach_copy_(views, list(self._parameters))
        self._snapshots += 1
        if self._snapshots % self._batch_size == 0:
            self._observe(mean, row)

    def _observe(self, observation: Tensor, row: Tensor) -> None:
        n = self.count
        if n == 1:
            self._origin.copy_(observation)
        delta = torch.sub(observation, self._origin, out=row).sub_(self._offset)
        self._offset.add_(delta, alpha=1 / n)
        self._squares.addcmul_(delta, delta, value=(n - 1) / n)
        delta.mul_((n - 1) / n)

    def sample(self, scale: float = 0.5, seed: int = 0, diagonal_scale: float | None = None) -> dict[str, Tensor]:
        """Draw weights, by parameter name. `scale` multiplies the covariance, so 0 gives the mean (SWA).

        `diagonal_scale`, if given, takes the place of `scale` for the diagonal term.
        """
        return LowRankGaussian.from_moments(self.state_dict()).sample(scale, seed, diagonal_scale)

    def state_dict(self) -> dict[str, Any]:
        """All that is needed to go on, an unfinished batch included. Like a module's, it refers to the live tensors."""
        return {
            "format": _FORMAT,
            "layout": self._layout,
            "rank": self._rank,
            "batch_size": self._batch_size,
            "snapshots": self._snapshots,
            "count": self.count,
            "origin": self._origin,
            "offset": self._offset,
            "squares": self._squares,
            "pending": self._pending,
            "deviations": self._rows_in_use(),
        }

    def _rows_in_use(self) -> Tensor:
        rows = self._ring[: min(self.count, self._rank)]
        if len(rows) == len(self._ring):
            return rows
        # Saving a view would save the whole ring, and a clone would double the memory. This is a view that owns less.
        return torch.from_dlpack(rows) if len(rows) else rows.clone()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["format"] > _FORMAT:
            raise UserError(f"these moments have format {state['format']}: upgrade calib_lightning to read them")
        for key, ours in (("rank", self._rank), ("batch_size", self._batch_size)):
            if state[key] != ours:
                raise UserError(f"the saved moments have {key}={state[key]}, not {ours}")
        if list(state["layout"].items()) != list(self._layout.items()):
            raise UserError("the saved moments cover other parameters than these")
        self._snapshots = state["snapshots"]
        self._origin.copy_(state["origin"])
        self._offset.copy_(state["offset"])
        self._squares.copy_(state["squares"])
        self._pending.copy_(state["pending"])
        self._ring[: len(state["deviations"])] = state["deviations"]
