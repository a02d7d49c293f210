"""The one collector behind SWA, SWAG-diagonal, SWAG and SWAG with batch means."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from calib_lightning.base import UserError
from calib_lightning.posteriors.gaussian import LowRankGaussian, select_parameters, unflatten

_STATE_FORMAT = 1  # The version of the state dict's layout.
_BLOCK_FOR_A_THREAD = 2**16  # The weights that a thread updates at a time, so that five passes stay in a CPU's cache.


def check_swag_sizes(rank: int, batch_size: int) -> None:
    """Refuse a rank, or a number of snapshots in an observation, that gives no posterior."""
    if rank < 0 or rank == 1:
        raise UserError(f"rank must be 0 (a diagonal posterior) or at least 2; got {rank}")
    if batch_size < 1:
        raise UserError(f"batch_size must be at least 1; got {batch_size}")


def count_swag_vectors(rank: int, batch_size: int, half_precision: bool, offload: bool) -> tuple[float, float]:
    """Return how many float32 copies of the covered weights a collector keeps on the device, and how many off it."""
    on_device = 3  # The origin, the offset and the squares.
    if batch_size > 1:
        on_device += 1  # The unfinished observation.
    if half_precision or offload or not rank:
        on_device += 1  # The update's scratch vector.
    deviations = rank / (2 if half_precision else 1)
    return (on_device, deviations) if offload else (on_device + deviations, 0)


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

    Example:
        ```python
        moments = SwagMoments(model, rank=20, batch_size=10)
        for inputs, labels in loader:
            optimizer.zero_grad()
            loss_function(model(inputs), labels).backward()
            optimizer.step()
            moments.update()
        weights = moments.sample(scale=0.5, seed=0)
        ```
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
        check_swag_sizes(rank, batch_size)
        chosen = select_parameters(model, parameters)
        self._parameters = list(chosen.values())
        self._layout = {name: list(parameter.shape) for name, parameter in chosen.items()}
        self._rank = rank
        self._batch_size = batch_size
        self._snapshots = 0

        size = sum(parameter.numel() for parameter in self._parameters)
        device = self._parameters[0].device
        dtype = reduce(torch.promote_types, (parameter.dtype for parameter in self._parameters), torch.float32)
        self._origin = torch.zeros(size, dtype=dtype, device=device)  # The first observation.
        self._offset = torch.zeros(size, dtype=dtype, device=device)  # The mean, less the origin.
        self._squares = torch.zeros(size, dtype=dtype, device=device)  # The sum of squared deviations from the mean.
        self._pending: list[Tensor] = []  # The mean of the snapshots in the unfinished observation.
        if batch_size > 1:
            # Each has its parameter's strides, so that a snapshot is one pass through memory and one kernel on a GPU.
            self._pending = [torch.zeros_like(parameter, dtype=dtype) for parameter in self._parameters]
        # The latest deviations. A new one overwrites the oldest.
        self._ring = torch.empty(
            rank, size, dtype=torch.bfloat16 if half_precision else dtype, device="cpu" if offload else device
        )
        # The update works in the row that it is about to overwrite, if it can.
        works_in_ring = rank > 0 and self._ring.dtype == dtype and self._ring.device == device
        self._scratch = None if works_in_ring else torch.empty_like(self._origin)

    @property
    def count(self) -> int:
        """The number of finished observations."""
        return self._snapshots // self._batch_size

    @torch.no_grad()
    def update(self) -> None:
        """Take one snapshot of the model's weights now. This allocates nothing.

        Example:
            ```python
            optimizer.step()
            moments.update()
            ```
        """
        weights: list[Tensor] = list(self._parameters)
        pending_snapshots = self._snapshots % self._batch_size
        if pending_snapshots:
            dtype = self._origin.dtype
            weights = [weight if weight.dtype == dtype else weight.to(dtype) for weight in weights]
            torch._foreach_lerp_(self._pending, weights, 1 / (pending_snapshots + 1))
        elif self._pending:
            torch._foreach_copy_(self._pending, weights)
        self._snapshots += 1
        if self._snapshots % self._batch_size == 0:
            self._observe(self._pending or weights)

    def _observe(self, observation: list[Tensor]) -> None:
        """Take the n-th observation x into the moments by Welford's update, and keep its deviation.

        With δ = x − mean:   mean += δ / n;   squares += δ² (n − 1) / n;   deviation = δ (n − 1) / n
        """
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
        """Draw weights from the posterior.

        Args:
            scale: Multiplies the covariance, so 0 gives the mean (SWA).
            seed: Names the draw. It gives the same noise on every device.
            diagonal_scale: If given, takes the place of `scale` for the diagonal term.

        Returns:
            A tensor for each covered parameter, by name.

        Example:
            ```python
            model.load_state_dict(moments.sample(scale=0.5, seed=0), strict=False)
            ```
        """
        return next(self.samples(scale, [seed], diagonal_scale))

    def samples(
        self, scale: float, seeds: Iterable[int], diagonal_scale: float | None = None
    ) -> Iterator[dict[str, Tensor]]:
        """Draw what `sample` gives for each seed, but faster. Take them all before the next `update`.

        Args:
            scale: Multiplies the covariance, so 0 gives the mean (SWA).
            seeds: One for each draw.
            diagonal_scale: If given, takes the place of `scale` for the diagonal term.

        Returns:
            An iterator over the draws, each a dict of tensors by parameter name.

        Example:
            ```python
            draws = list(moments.samples(0.5, range(30)))
            ```
        """
        return LowRankGaussian.from_moments(self.state_dict()).samples(scale, list(seeds), diagonal_scale)

    def state_dict(self) -> dict[str, Any]:
        """Return all that is needed to go on collecting, an unfinished observation included.

        Returns:
            A dict of tensors and plain values. Like a module's, it refers to the live tensors.

        Example:
            ```python
            torch.save(moments.state_dict(), "moments.pt")
            ```
        """
        return {
            "format": _STATE_FORMAT,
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
        """Return the deviations [k, P] that have been written so far, without a copy."""
        rows = self._ring[: min(self.count, self._rank)]
        if len(rows) == len(self._ring):
            return rows
        # Saving a view would save the whole ring, and a clone would double the memory. This is a view that owns less.
        return torch.from_dlpack(rows) if len(rows) else rows.clone()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore saved moments.

        Args:
            state: What `state_dict` returned, for the same parameters, rank and batch size.

        Example:
            ```python
            moments.load_state_dict(torch.load("moments.pt"))
            ```
        """
        if state["format"] > _STATE_FORMAT:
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
        for pending, saved in zip(self._pending, state["pending"], strict=True):
            pending.copy_(saved)
        self._ring[: len(state["deviations"])] = state["deviations"]
