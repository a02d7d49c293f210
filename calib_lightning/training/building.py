"""Building Lightning's Trainer, and telling it about the processes that are running."""

import logging
import os
import signal
import warnings
from collections.abc import Sequence
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.plugins import TorchSyncBatchNorm
from pytorch_lightning.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn

from calib_lightning.base import UserError, distributed, error_in_one_line


def build_trainer(
    user_arguments: dict[str, Any], first: Sequence[Callback] = (), uses_every_weight: bool = True, **overrides: Any
) -> Trainer:
    """Make a Trainer from the defaults, the user's arguments and `overrides`, in rising order of precedence.

    Lists of callbacks and plugins are joined, and the callbacks in `first` go before the user's.
    """
    quieten_lightning()
    arguments: dict[str, Any] = {"num_sanity_val_steps": 0, "enable_model_summary": False} | user_arguments
    if arguments.get("sync_batchnorm"):
        overrides["plugins"] = [*overrides.get("plugins", []), SyncBatchNorm()]
    cluster = _cluster_arguments()
    for name in ("callbacks", "plugins"):
        user_objects = arguments.get(name) or []
        if not isinstance(user_objects, list):
            user_objects = [user_objects]
        overrides[name] = [*user_objects, *overrides.get(name, []), *cluster[name]]
    overrides["callbacks"] = [*first, *overrides["callbacks"]]
    arguments["enable_progress_bar"] = False  # The user's setting switches `StageProgress` instead.
    trainer = Trainer(**arguments | overrides)
    if isinstance(trainer.strategy, DDPStrategy) and not uses_every_weight:
        # Or DDP would wait for the gradient of a weight that no step uses, such as DINOv2's mask token.
        trainer.strategy._ddp_kwargs.setdefault("find_unused_parameters", True)
    return trainer


def try_trainer(user_arguments: dict[str, Any]) -> Trainer:
    """Make a Trainer that is only looked at, and refuse arguments that training could not use."""
    try:
        trainer = build_trainer(user_arguments, logger=False)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(f"trainer: {error_in_one_line(error)}") from error
    strategy = trainer.strategy
    is_ddp = type(strategy) is DDPStrategy and strategy._start_method == "popen"
    if distributed.size() > 1 and not is_ddp:
        raise UserError("trainer.strategy: several devices need ddp, or one of its variants that start no process")
    if not trainer.limit_train_batches or trainer.accumulate_grad_batches < 1:
        raise UserError("trainer: limit_train_batches and accumulate_grad_batches must be positive")
    return trainer


def quieten_lightning() -> None:
    """Drop Lightning's banners and tips, which it would repeat for every stage. Real warnings stay."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in (
        ".*smaller than the logging interval",
        ".*LeafSpec",
        "Attribute 'network' ",  # About a method's save_hyperparameters(), which no checkpoint of ours keeps.
        "The `srun` command is available",
        "Detected call of `lr_scheduler.step",  # After resuming, the optimiser's step came in the process before.
    ):
        warnings.filterwarnings("ignore", message)


def set_slurm_master_address() -> None:
    """Under Slurm, set MASTER_ADDR and MASTER_PORT from the allocation, unless the user has."""
    if "SLURM_NODELIST" in os.environ and "MASTER_ADDR" not in os.environ:
        slurm = SLURMEnvironment(auto_requeue=False)
        os.environ.update(MASTER_ADDR=slurm.main_address, MASTER_PORT=str(slurm.main_port))


class SyncBatchNorm(TorchSyncBatchNorm):
    """timm's conversion to synchronised BatchNorm. torch's would drop the activation inside timm's layers."""

    def apply(self, model: nn.Module) -> nn.Module:
        from timm.layers import convert_sync_batchnorm  # It takes seconds to import.

        return convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        """Leave the layers as they are, since evaluation builds the model again from its checkpoint."""
        return model


class _DieOnSigterm(Callback):
    """A callback that lets SIGTERM end the process at once.

    Lightning's handler talks to the other ranks, which hangs if they are in the middle of a step.
    """

    def on_train_start(self, *_: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _cluster_arguments() -> dict[str, list[Any]]:
    """Return the plugins and callbacks that tell a Trainer about the processes that are already running.

    Left to detect its surroundings, it would start processes or requeue Slurm jobs itself.
    """
    if distributed.size() == 1:
        return {"plugins": [LightningEnvironment()], "callbacks": []}
    return {"plugins": [TorchElasticEnvironment()], "callbacks": [_DieOnSigterm()]}
