"""The settings `speed.*`, and replaying a network's training steps as CUDA graphs."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor, nn

from calib_lightning.base import Precision, Settings, UserError, describe_value

_WARM_UP_STEPS = 2  # Eager steps before a CUDA graph is captured.


class SpeedSettings(Settings):
    """The settings `speed.*`."""

    eval_precision: Precision | None = None
    graphs: bool | Literal["auto"] = "auto"
    compile: bool = False
    compile_evaluation: bool | Literal["auto"] = "auto"
    fused_attention: bool = True

    def evaluation(self, training: int | str) -> Precision:
        """Return the precision of evaluation, given that of training."""
        if self.eval_precision:
            return self.eval_precision
        if str(training).startswith("bf16"):
            return "bf16-mixed"
        return "auto" if training == "auto" or str(training).startswith("16") else "32-true"


def synchronised_time(device: torch.device) -> float:
    """Return the time once the device has done all that it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


class GraphedStep:
    """A stand-in for `forward` that replays its forward and backward passes as CUDA graphs.

    `forward` must launch the same kernels for every batch, and batches must have one shape. The backward pass sets
    the gradients of `module`, and does not add to them.
    """

    def __init__(self, module: nn.Module, forward: Callable[[Tensor], Tensor]) -> None:
        self._module = module
        self._eager_forward = forward
        self._gradients: dict[nn.Parameter, Tensor | None] = {}

    def __call__(self, pixels: Tensor) -> Tensor:
        if not self._gradients:
            self._capture(pixels)
        self._pixels.copy_(pixels)
        self._forward_graph.replay()
        outputs = self._outputs.clone().requires_grad_()
        outputs.register_hook(self._replay_backward)
        return outputs

    def _replay_backward(self, upstream: Tensor) -> None:
        self._upstream.copy_(upstream)
        self._backward_graph.replay()
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient

    def _capture(self, pixels: Tensor) -> None:
        """Record both graphs on this batch, and leave the module's buffers and the random state as they were."""
        module = self._module
        stream = torch.cuda.Stream()
        saved_buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
        self._pixels = pixels.clone()
        self._forward_graph = torch.cuda.CUDAGraph()
        self._backward_graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.random.fork_rng([pixels.device]), torch.cuda.stream(stream), _without_autocast_cache():
            for _ in range(_WARM_UP_STEPS):  # Libraries choose their kernels and allocate, which a graph cannot hold.
                outputs = self._eager_forward(self._pixels)
                if not isinstance(outputs, Tensor):
                    raise UserError(
                        f"speed.graphs=true needs a model that returns one tensor, and this one returns "
                        f"{describe_value(outputs)}: set speed.graphs=false"
                    )
                _backward_without_autocast(outputs, torch.zeros_like(outputs))
            module.zero_grad()
            self._upstream = torch.zeros_like(outputs)
            # A data loader's thread may pin memory meanwhile.
            with torch.cuda.graph(self._forward_graph, None, stream, "thread_local"):
                outputs = self._eager_forward(self._pixels)
            with torch.cuda.graph(self._backward_graph, self._forward_graph.pool(), stream, "thread_local"):
                _backward_without_autocast(outputs, self._upstream)
        torch.cuda.current_stream().wait_stream(stream)
        self._outputs = outputs.detach()
        self._gradients = {parameter: parameter.grad for parameter in module.parameters()}
        for buffer, saved_value in saved_buffers:
            buffer.copy_(saved_value)


@contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """Turn off autocast's cache. It would leave the weights' casts out of a graph, which would replay stale ones."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def _backward_without_autocast(outputs: Tensor, upstream: Tensor) -> None:
    with torch.autocast("cuda", enabled=False):
        outputs.backward(upstream)
