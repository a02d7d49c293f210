"""Measuring work: the time that it takes, and the images that go through a network meanwhile."""

import time
from dataclasses import dataclass

from calib_lightning.base import distributed


@dataclass(frozen=True)
class Work:
    """The time that a stage took, and the images that went through a network in it."""

    seconds: float = 0
    images: int = 0  # Counted at every pass: once for each member, and for each step of an attack.
    parameter_images: int = 0  # The same, each times its network's parameters.

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.seconds + other.seconds, self.images + other.images, self.parameter_images + other.parameter_images
        )


_totals = {"images": 0, "parameter_images": 0}  # All that this process has counted, by the field of `Work`.


def count(images: int, parameters: int) -> None:
    """Count a pass of so many `images` through a network with so many `parameters`."""
    _totals["images"] += images
    _totals["parameter_images"] += images * parameters


class Stopwatch:
    """A meter of `Work`, which starts when it is made."""

    def __init__(self) -> None:
        self._start_lap()

    def lap(self) -> Work:
        """Return the work since the last lap. Every rank must call it, and the first gets the images of all."""
        by_rank = distributed.gather({name: _totals[name] - before for name, before in self._totals_at_start.items()})
        began = self._start_time
        self._start_lap()
        return Work(self._start_time - began, **{name: sum(counts[name] for counts in by_rank) for name in _totals})

    def _start_lap(self) -> None:
        self._start_time = time.perf_counter()
        self._totals_at_start = dict(_totals)
