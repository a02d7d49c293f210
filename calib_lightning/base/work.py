"""Measuring work: the time that it takes, and the images that go through a network meanwhile."""

import time
from dataclasses import dataclass

from calib_lightning.base import distributed


@dataclass(frozen=True)
class Work:
    seconds: float = 0
    images: int = 0  # Counted at every pass: once for each member, and for each step of an attack.
    parameter_images: int = 0  # The same, each times its network's parameters.

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.seconds + other.seconds, self.images + other.images, self.parameter_images + other.parameter_images
        )


_passed = {"images": 0, "parameter_images": 0}


def count(images: int, parameters: int) -> None:
    _passed["images"] += images
    _passed["parameter_images"] += images * parameters


class Stopwatch:
    def __init__(self) -> None:
        self._time, self._passed = time.perf_counter(), dict(_passed)

    def lap(self) -> Work:
        """The work since the last lap. Every rank must call it, and the first gets the images of all."""
        parts = distributed.gather({name: _passed[name] - before for name, before in self._passed.items()})
        began, self._time, self._passed = self._time, time.perf_counter(), dict(_passed)
        return Work(self._time - began, **{name: sum(part[name] for part in parts) for name in _passed})
