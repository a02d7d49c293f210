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
    rank: int = 0
    size: int = 1
    group: Any = None


_world = _World()


def join(rank: int, size: int, group: Any) -> None:
    _world.rank, _world.size, _world.group = rank, size, group


def rank() -> int:
    return _world.rank


def size() -> int:
    return _world.size


def is_first() -> bool:
    return _world.rank == 0


def threads_or(default: int) -> int:
    """For this process: as many as OMP_NUM_THREADS asks for."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(asked) if asked.isdecimal() else default)


def shard(count: int, unit: int = 1) -> slice:
    """This rank's part of `count` items, in whole `unit`s. Nothing is padded, so a later rank's may be empty."""
    each, spare = divmod(-(-count // unit), size())
    start, stop = (min(count, unit * (place * each + min(place, spare))) for place in (rank(), rank() + 1))
    return slice(start, stop)


def broadcast(value: T) -> T:
    """The first rank's `value`. The others wait for it."""
    if _world.group is None:
        return value
    import torch.distributed as dist

    box = [value]
    dist.broadcast_object_list(box, 0, _world.group)
    return box[0]


def gather(value: T) -> list[T]:
    """On the first rank, every rank's `value` in order. On the others, nothing."""
    if _world.group is None:
        return [value]
    import torch.distributed as dist

    values: list[Any] = [None] * size() if is_first() else []
    dist.gather_object(value, values or None, 0, _world.group)
    return values


def rank_zero_first(work: Callable[[], T]) -> T:
    """The first rank does the `work`, and then the others, who find in the run folder what it has cached."""
    if is_first():
        try:
            done = work()
        except UserError:
            broadcast(None)  # The others meet it too, and the caller may go on from it.
            raise
        broadcast(None)
        return done
    broadcast(None)
    return work()


def require_same(value: object, what: str) -> None:
    if broadcast(value) != value:
        raise UserError(
            f"rank {rank()} has other {what} than rank 0: "
            "every node needs the same command and data, and the run folder on a file system that all share"
        )
