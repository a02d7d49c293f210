"""`speed.*`: compiling the networks in training, or replaying their steps as CUDA graphs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from calib_lightning.base import Precision, Settings, UserError, compiled, describe
from calib_lightning.models import networks_in

_WARM_UP_STEPS = 2

_Forward = Callable[..., Tensor]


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


class SpeedSettings(Settings):
    eval_precision: Precision | None = None
    graphs: bool | Literal["auto"] = "auto"
    compile: bool = False
    compile_evaluation: bool | Literal["auto"] = "auto"
    fused_attention: bool = True

    def evaluation(self, training: int | str) -> Precision:
        """Its precision, after training in this one."""
        if self.eval_precision:
            return self.eval_precision
        if str(training).startswith("bf16"):
            return "bf16-mixed"
        return "auto" if training == "auto" or str(training).startswith("16") else "32-true"


class Accelerate(Callback):
    """For the length of a fit, swaps each backbone's forward pass in training mode for a faster one."""

    def __init__(self, settings: SpeedSettings, is_custom: bool = False) -> None:
        """A user's own method may run the network twice in a step, which a replay cannot."""
        self._settings, self._is_custom = settings, is_custom

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A replay overwrites the gradients, and runs none of DDP's hooks.
        can_replay = pl_module.device.type == "cuda" and trainer.world_size == trainer.accumulate_grad_batches == 1
        for network in networks_in(pl_module):
            backbone, graphs = network.backbone, self._settings.graphs
            fast: _Forward = compiled(backbone.forward) if self._settings.compile else backbone.forward
            if not self._settings.fused_attention:
                fast = sdpa_kernel(SDPBackend.MATH)(fast)
            if can_replay and (network.is_built_in and not self._is_custom if graphs == "auto" else graphs):
                fast = GraphedStep(backbone, fast)
            if fast != backbone.forward:
                _in_training(backbone, fast)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for network in networks_in(pl_module):
            vars(network.backbone).pop("forward", None)


def _in_training(module: nn.Module, fast: _Forward) -> None:
    plain = module.forward
    vars(module)["forward"] = lambda *inputs, **named: (fast if module.training else plain)(*inputs, **named)
