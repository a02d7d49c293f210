"""A progress bar for an attack, whose loop is inside another library."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from calib_lightning.runtime.console import progress


@contextmanager
def counting_queries(model: nn.Module, title: str, total: int) -> Iterator[None]:
    """Counts the images that go through `model`."""
    with progress(None, title, total=total, unit="step", unit_scale=True, leave=False) as bar:

        def count(_: nn.Module, inputs: tuple[Tensor, ...], __: Tensor) -> None:
            bar.update(len(inputs[0]))

        with model.register_forward_hook(count):
            yield
