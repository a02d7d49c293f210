"""Working through a large array a part at a time, so that no step copies all of it."""

from collections.abc import Iterator

_VALUES = 2**19


def blocks(count: int, width: int) -> Iterator[slice]:
    """Slices of `count` items, each of which has `width` values."""
    step = max(1, _VALUES // max(1, width))
    return (slice(start, start + step) for start in range(0, count, step))
