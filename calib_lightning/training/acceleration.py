"""The callback that applies `speed.*` to the networks in training."""

from collections.abc import Callable

from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from calib_lightning.base import compile_if_possible
from calib_lightning.models import networks_in
from calib_lightning.training.speed import GraphedStep, SpeedSettings

_Forward = Callable[..., Tensor]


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


def _swap_training_forward(module: nn.Module, fast: _Forward) -> None:
    """Make the module run `fast` in training mode, and its own `forward` in evaluation mode."""
    plain = module.forward
    vars(module)["forward"] = lambda *inputs, **named: (fast if module.training else plain)(*inputs, **named)
