"""Telling Lightning about processes that are already running and connected."""

import os
import signal
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.plugins import TorchSyncBatchNorm
from pytorch_lightning.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from torch import nn

from calib_lightning.runtime import distributed


def find_first_node() -> None:
    """Under Slurm, set MASTER_ADDR and MASTER_PORT from the allocation, unless the user has."""
    if "SLURM_NODELIST" in os.environ and "MASTER_ADDR" not in os.environ:
        slurm = SLURMEnvironment(auto_requeue=False)
        os.environ.update(MASTER_ADDR=slurm.main_address, MASTER_PORT=str(slurm.main_port))


class _DieOnSigterm(Callback):
    """Lightning's handler talks to the other ranks, which hangs if they are in the middle of a step."""

    def on_train_start(self, *_: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


class SyncBatchNorm(TorchSyncBatchNorm):
    """torch's own conversion would drop the activation that timm keeps inside a BatchNorm layer."""

    def apply(self, model: nn.Module) -> nn.Module:
        from timm.layers import convert_sync_batchnorm  # It takes seconds to import.

        return convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        """Evaluation builds the model again from its checkpoint."""
        return model


def cluster_arguments() -> dict[str, list[Any]]:
    """For a Trainer. Left to detect its surroundings, it would start processes or requeue Slurm jobs itself."""
    if distributed.size() == 1:
        return {"plugins": [LightningEnvironment()], "callbacks": []}
    return {"plugins": [TorchElasticEnvironment()], "callbacks": [_DieOnSigterm()]}
