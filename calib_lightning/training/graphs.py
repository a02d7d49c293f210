"""A network's forward and backward passes as two CUDA graphs.

A step on small images is hundreds of short kernels, and Python launches them more slowly than a GPU runs them. A graph
launches them all at once. `torch.cuda.make_graphed_callables` does that too, but its warm-up moves BatchNorm's
statistics and dropout's generator, so that a resumed run would differ, and it hands each gradient to autograd in turn.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from calib_lightning.base.errors import UserError, describe

_WARM_UP_STEPS = 2


class GraphedStep:
    """Stands in for `forward`, which must launch the same kernels for every batch. Batches must have one shape.

    Its backward pass sets the gradients of `module`, and does not add to them.
    """

    def __init__(self, module: nn.Module, forward: Callable[[Tensor], Tensor]) -> None:
        self._module, self._eager = module, forward
        self._gradients: dict[nn.Parameter, Tensor | None] = {}

    def __call__(self, pixels: Tensor) -> Tensor:
        if not self._gradients:
            self._capture(pixels)
        self._pixels.copy_(pixels)
        self._forward.replay()
        outputs = self._outputs.clone().requires_grad_()
        outputs.register_hook(self._go_back)
        return outputs

    def _go_back(self, upstream: Tensor) -> None:
        self._upstream.copy_(upstream)
        self._backward.replay()
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient

    def _capture(self, pixels: Tensor) -> None:
        module, stream = self._module, torch.cuda.Stream()
        buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
        self._pixels, self._forward, self._backward = pixels.clone(), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.random.fork_rng([pixels.device]), torch.cuda.stream(stream), _casting_anew():
            for _ in range(_WARM_UP_STEPS):  # Libraries choose their kernels and allocate, which a graph cannot hold.
                if not isinstance(outputs := self._eager(self._pixels), Tensor):
                    raise UserError(
                        f"speed.graphs=true needs a model that returns one tensor, and this one returns "
                        f"{describe(outputs)}: set speed.graphs=false"
                    )
                _backward(outputs, torch.zeros_like(outputs))
            module.zero_grad()
            self._upstream = torch.zeros_like(outputs)
            # A data loader's thread may pin memory meanwhile.
            with torch.cuda.graph(self._forward, None, stream, "thread_local"):
                outputs = self._eager(self._pixels)
            with torch.cuda.graph(self._backward, self._forward.pool(), stream, "thread_local"):
                _backward(outputs, self._upstream)
        torch.cuda.current_stream().wait_stream(stream)
        self._outputs, self._gradients = outputs.detach(), {each: each.grad for each in module.parameters()}
        for buffer, before in buffers:
            buffer.copy_(before)


@contextmanager
def _casting_anew() -> Iterator[None]:
    """With autocast's cache, the weights' casts would be left out of the graph, which would replay stale ones."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def _backward(outputs: Tensor, upstream: Tensor) -> None:
    with torch.autocast("cuda", enabled=False):
        outputs.backward(upstream)
