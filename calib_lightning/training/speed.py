"""`speed.*`, and the callback that applies it to the networks in training."""

from collections.abc import Callable
from typing import Literal

from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from calib_lightning.base.settings import Settings
from calib_lightning.models.network import networks_in
from calib_lightning.runtime.compiling import compiled
from calib_lightning.runtime.precision import Precision
from calib_lightning.training.graphs import GraphedStep

_Forward = Callable[..., Tensor]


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
