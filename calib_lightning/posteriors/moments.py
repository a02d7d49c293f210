"""The one collector behind SWA, SWAG-diagonal, SWAG and SWAG with batch means."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from calib_lightning.base import UserError
from calib_lightning.posteriors.gaussian import LowRankGaussian, select_parameters, unflatten

_FORMAT = 1
_BLOCK_FOR_A_THREAD = 2**16  # Weights. The update's five passes over them stay in a CPU's cache.


def check_sizes(rank: int, batch_size: int) -> None:
    if rank < 0 or rank == 1:
        raise UserError(f"rank must be 0 (a diagonal posterior) or at least 2; got {rank}")
    if batch_size < 1:
        raise UserError(f"batch_size must be at least 1; got {batch_size}")


def vectors_held(rank: int, batch_size: int, half_precision: bool, offload: bool) -> tuple[float, float]:
    """How many float32 copies of the covered weights a collector keeps on the device, and how many off it."""
    moments, deviations = 3 + (batch_size > 1), rank / (1 + half_precision)
    scratch = half_precision or offload or not rank
    return (moments + scratch, deviations) if offload else (moments + scratch + deviations, 0)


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
        half_precision: Keep the deviations in bfloat16, which halves them. The mean and variance stay as they are.
        offload: Keep the deviations in main memory, and not on the model's device.
    """

    def __init__(
        self,
        model: nn.Module,
        rank: int = 20,
        batch_size: int = 1,
        parameters: str | Sequence[str] | None = None,
        *,
        half_precision: bool = False,
        offload: bool = False,
    ) -> None:
        check_sizes(rank, batch_size)
        chosen = select_parameters(model, parameters)
        self._parameters = list(chosen.values())
        self._layout = {name: list(parameter.shape) for name, parameter in chosen.items()}
        self._rank, self._batch_size = rank, batch_size
        self._snapshots = 0

        size, device = sum(parameter.numel() for parameter in self._parameters), self._parameters[0].device
        dtype = reduce(torch.promote_types, (parameter.dtype for parameter in self._parameters), torch.float32)
        self._origin, self._offset, self._squares = (torch.zeros(size, dtype=dtype, device=device) for _ in range(3))
        # Each has its parameter's strides, so that a snapshot is one pass through memory and one kernel on a GPU.
        self._pending = [torch.zeros_like(each, dtype=dtype) for each in self._parameters if batch_size > 1]
        self._ring = torch.empty(
            rank, size, dtype=torch.bfloat16 if half_precision else dtype, device="cpu" if offload else device
        )
        # The update works in the row that it is about to overwrite, if it can.
        in_ring = rank and (self._ring.dtype, self._ring.device) == (dtype, device)
        self._scratch = None if in_ring else torch.empty_like(self._origin)

    @property
    def count(self) -> int:
        """The number of finished observations."""
        return self._snapshots // self._batch_size

    @torch.no_grad()
    def update(self) -> None:
        """Take one snapshot of the model's weights now."""
        weights: list[Tensor] = list(self._parameters)
        if waiting := self._snapshots % self._batch_size:
            dtype = self._origin.dtype
            weights = [each if each.dtype == dtype else each.to(dtype) for each in weights]
            torch._foreach_lerp_(self._pending, weights, 1 / (waiting + 1))
        elif self._pending:
            torch._foreach_copy_(self._pending, weights)
        self._snapshots += 1
        if self._snapshots % self._batch_size == 0:
            self._observe(self._pending or weights)

    def _observe(self, observation: list[Tensor]) -> None:
        n = self.count
        row = self._ring[(n - 1) % self._rank] if self._scratch is None else self._scratch
        torch._foreach_copy_(list(unflatten(row, self._layout).values()), observation)
        if n == 1:
            self._origin.copy_(row)
        width = _BLOCK_FOR_A_THREAD * torch.get_num_threads() if row.is_cpu else len(row)
        vectors = row, self._origin, self._offset, self._squares
        for delta, origin, offset, squares in zip(*(vector.split(width) for vector in vectors), strict=True):
            delta.sub_(origin).sub_(offset)
            offset.add_(delta, alpha=1 / n)
            squares.addcmul_(delta, delta, value=(n - 1) / n)
            delta.mul_((n - 1) / n)
        if self._rank and self._scratch is not None:
            self._ring[(n - 1) % self._rank] = row

    def sample(self, scale: float = 0.5, seed: int = 0, diagonal_scale: float | None = None) -> dict[str, Tensor]:
        """Draw weights, by parameter name. `scale` multiplies the covariance, so 0 gives the mean (SWA).

        `diagonal_scale`, if given, takes the place of `scale` for the diagonal term.
        """
        return next(self.samples(scale, [seed], diagonal_scale))

    def samples(
        self, scale: float, seeds: Iterable[int], diagonal_scale: float | None = None
    ) -> Iterator[dict[str, Tensor]]:
        """What `sample` gives for each seed, but faster. Take them all before the next `update`."""
        return LowRankGaussian.from_moments(self.state_dict()).samples(scale, list(seeds), diagonal_scale)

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
        for key, size in (("rank", self._rank), ("batch_size", self._batch_size)):
            if state[key] != size:
                raise UserError(f"the saved moments have {key}={state[key]}, not {size}")
        if list(state["layout"].items()) != list(self._layout.items()):
            raise UserError("the saved moments cover other parameters than these")
        self._snapshots = state["snapshots"]
        self._origin.copy_(state["origin"])
        self._offset.copy_(state["offset"])
        self._squares.copy_(state["squares"])
        for ours, saved in zip(self._pending, state["pending"], strict=True):
            ours.copy_(saved)
        self._ring[: len(state["deviations"])] = state["deviations"]
