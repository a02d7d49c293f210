"""The processes of one job. All run the same code, and only the first writes to the run folder.

With one process, nothing here imports torch. The group is our own, so a user's process group is never touched.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from calib_lightning.base.errors import UserError

T = TypeVar("T")


@dataclass
class _World:
    """This process's place in its job. The defaults are those of a job with one process."""

    rank: int = 0
    size: int = 1
    group: Any = None


_world = _World()


def join(rank: int, size: int, group: Any) -> None:
    """Make this process the given `rank` of `size`, which talk through the process `group`."""
    _world.rank, _world.size, _world.group = rank, size, group


def rank() -> int:
    return _world.rank


def size() -> int:
    """Return the number of processes in the job."""
    return _world.size


def is_first() -> bool:
    """Tell whether this is rank 0, which alone writes files and prints."""
    return _world.rank == 0


def threads_or(default: int) -> int:
    """Return the number of threads that OMP_NUM_THREADS asks for, or else the `default`."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(requested) if requested.isdecimal() else default)


def shard(count: int, unit: int = 1) -> slice:
    """Return this rank's part of `count` items, in whole `unit`s. Nothing is padded, so a later rank's may be empty."""
    units = (count + unit - 1) // unit
    units_per_rank, spare_units = divmod(units, size())

    def start_of(of_rank: int) -> int:
        return min(count, unit * (of_rank * units_per_rank + min(of_rank, spare_units)))

    return slice(start_of(rank()), start_of(rank() + 1))


def broadcast(value: T) -> T:
    """Return the first rank's `value` on every rank. The others wait for it."""
    if _world.group is None:
        return value
    import torch.distributed as dist

    box = [value]
    dist.broadcast_object_list(box, 0, _world.group)
    return box[0]


def gather(value: T) -> list[T]:
    """Return every rank's `value`, in order, on the first rank, and an empty list on the others."""
    if _world.group is None:
        return [value]
    import torch.distributed as dist

    values: list[Any] = [None] * size() if is_first() else []
    dist.gather_object(value, values or None, 0, _world.group)
    return values


def rank_zero_first(work: Callable[[], T]) -> T:
    """Do the `work` on the first rank, and then on the others, which find in the run folder what it has cached."""
    if is_first():
        try:
            result = work()
        except UserError:
            broadcast(None)  # The others meet it too, and the caller may go on from it.
            raise
        broadcast(None)
        return result
    broadcast(None)
    return work()


def require_same(value: object, what: str) -> None:
    """Refuse a `value` that differs from the first rank's. `what` names it in the message."""
    if broadcast(value) != value:
        raise UserError(
            f"rank {rank()} has other {what} than rank 0: "
            "every node needs the same command and data, and the run folder on a file system that all share"
        )
