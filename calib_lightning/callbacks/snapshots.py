"""When snapshots are taken, and where a checkpoint keeps them. A finished run needs only this, and no Lightning."""

import math
from collections.abc import Sequence
from typing import Literal

SnapshotInterval = int | Literal["epoch"]
"""The time between snapshots: a number of optimiser steps, or an epoch."""


def first_collection_epoch(start: float, max_epochs: int) -> int:
    """Return the number of epochs before collection. An int counts them, and a float is a share of `max_epochs`."""
    return start if isinstance(start, int) else math.floor(round(start * max_epochs, 6))


def count_snapshots(every: SnapshotInterval, steps: int, steps_per_epoch: int) -> int:
    """Return how many snapshots are taken in `steps` optimiser steps of collection."""
    return max(steps, 0) // (steps_per_epoch if every == "epoch" else every)


def collector_state_key(
    class_name: str, batch_size: int, every: SnapshotInterval, parameters: Sequence[str] | None, submodule: str
) -> str:
    """Return the key of a SWAG callback's state among those of a checkpoint."""
    return class_name + repr(
        {"batch_size": batch_size, "every": every, "parameters": parameters, "submodule": submodule}
    )
