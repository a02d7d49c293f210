"""`speed.*`: compiling the networks in training, or replaying their steps as CUDA graphs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from calib_lightning.base import Precision, Settings, UserError, compile_if_possible, describe_value
from calib_lightning.models import networks_in

_WARM_UP_STEPS = 2  # Eager steps before a CUDA graph is captured.

_Forward = Callable[..., Tensor]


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


class Accelerate(Callback):
    """A callback that swaps each backbone's forward pass in training mode for a faster one, until training ends.

    `is_custom` marks a user's own method. It may run the network twice in a step, which a CUDA graph's replay cannot.
    """

    def __init__(self, settings: SpeedSettings, is_custom: bool = False) -> None:
        self._settings = settings
        self._is_custom = is_custom

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A replay overwrites the gradients, and runs none of DDP's hooks.
        can_replay = pl_module.device.type == "cuda" and trainer.world_size == trainer.accumulate_grad_batches == 1
        for network in networks_in(pl_module):
            backbone = network.backbone
            fast: _Forward = compile_if_possible(backbone.forward) if self._settings.compile else backbone.forward
            if not self._settings.fused_attention:
                fast = sdpa_kernel(SDPBackend.MATH)(fast)
            wants_graphs = self._settings.graphs
            if wants_graphs == "auto":
                wants_graphs = network.is_built_in and not self._is_custom
            if can_replay and wants_graphs:
                fast = GraphedStep(backbone, fast)
            if fast != backbone.forward:
                _swap_training_forward(backbone, fast)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for network in networks_in(pl_module):
            vars(network.backbone).pop("forward", None)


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


def _swap_training_forward(module: nn.Module, fast: _Forward) -> None:
    """Make the module run `fast` in training mode, and its own `forward` in evaluation mode."""
    plain = module.forward
    vars(module)["forward"] = lambda *inputs, **named: (fast if module.training else plain)(*inputs, **named)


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
