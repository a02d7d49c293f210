"""`trainer.*`: the arguments of Lightning's Trainer, and telling it about the processes that are running."""

import inspect
import os
import signal
from collections.abc import Sequence
from typing import Any, Self

import torch
from pydantic import ConfigDict, PositiveInt, model_validator
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.plugins import TorchSyncBatchNorm
from pytorch_lightning.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn

from calib_lightning.base import (
    Settings,
    UserError,
    did_you_mean,
    distributed,
    error_in_one_line,
    instantiate,
    names_code,
    resolve_precision,
)

_USE_EPOCHS = "schedules are laid out in epochs: use trainer.max_epochs and +trainer.limit_train_batches"
# The Trainer's arguments that cannot be set, each with the reason or the remedy.
_REFUSED_ARGUMENTS = {
    "max_steps": _USE_EPOCHS,
    "fast_dev_run": _USE_EPOCHS,
    "overfit_batches": "use data.limit_train",
    "logger": "use logger=",
    "default_root_dir": "use out=",
    "enable_checkpointing": "evaluation reads the checkpoints",
    "barebones": "evaluation reads the checkpoints",
}
# Arguments that leave the trained weights as they are, and so may change when a run goes on.
_OPERATIONAL_ARGUMENTS = {
    *("accelerator", "devices", "num_nodes", "strategy", "max_time", "profiler", "detect_anomaly", "inference_mode"),
    *("enable_progress_bar", "enable_model_summary", "log_every_n_steps", "benchmark", "deterministic"),
    *("check_val_every_n_epoch", "val_check_interval", "limit_val_batches", "num_sanity_val_steps"),
}


def set_slurm_master_address() -> None:
    """Under Slurm, set MASTER_ADDR and MASTER_PORT from the allocation, unless the user has."""
    if "SLURM_NODELIST" in os.environ and "MASTER_ADDR" not in os.environ:
        slurm = SLURMEnvironment(auto_requeue=False)
        os.environ.update(MASTER_ADDR=slurm.main_address, MASTER_PORT=str(slurm.main_port))


class TrainerSettings(Settings):
    """The settings `trainer.*`. Any further `+trainer.x=` goes to Lightning's Trainer."""

    model_config = ConfigDict(extra="allow")

    max_epochs: PositiveInt
    accelerator: str
    devices: int | list[int] | str
    num_nodes: PositiveInt
    precision: int | str

    @model_validator(mode="after")
    def _check_further_arguments(self) -> Self:
        trainer_arguments = inspect.signature(Trainer).parameters
        for name in self.model_extra or {}:
            if name in _REFUSED_ARGUMENTS:
                raise ValueError(f"{name} cannot be set: {_REFUSED_ARGUMENTS[name]}")
            if name not in trainer_arguments:
                raise ValueError(f"Lightning's Trainer has no argument {name}{did_you_mean(name, trainer_arguments)}")
        return self

    def training_settings(self) -> dict[str, Any]:
        """Return the settings that bear on the trained weights."""
        return self.model_dump(mode="json", exclude=_OPERATIONAL_ARGUMENTS)


class TrainerFactory:
    """A maker of Trainers with the user's arguments. It tries them at once, so that a bad one fails before any work.

    Without `try_objects`, no `_target_` among the arguments is built until a Trainer has to train.
    """

    def __init__(self, settings: TrainerSettings, try_objects: bool = True) -> None:
        plain_arguments = {key: value for key, value in settings.model_dump().items() if not names_code(value)}
        self.settings = settings
        self.max_epochs = settings.max_epochs
        self._precision = "32-true"  # Until the device is known.
        try:
            device = self._build(plain_arguments, logger=False).strategy.root_device
            if device.type == "cuda":
                torch.cuda.set_device(device)
            self._precision = resolve_precision(str(settings.precision), device)
            self.trial = self(logger=False) if try_objects else self._build(plain_arguments, logger=False)
        except (MisconfigurationException, ValueError, TypeError) as error:
            raise UserError(f"trainer: {error_in_one_line(error)}") from error
        strategy = self.trial.strategy
        is_ddp = type(strategy) is DDPStrategy and strategy._start_method == "popen"
        if distributed.size() > 1 and not is_ddp:
            raise UserError("trainer.strategy: several devices need ddp, or one of its variants that start no process")
        if not self.trial.limit_train_batches or self.trial.accumulate_grad_batches < 1:
            raise UserError("trainer: limit_train_batches and accumulate_grad_batches must be positive")

    def __call__(self, first: Sequence[Callback] = (), uses_every_weight: bool = True, **overrides: Any) -> Trainer:
        """Make a Trainer. `overrides` replace the user's arguments, but lists of callbacks and plugins are joined.

        The callbacks in `first` go before the user's.
        """
        trainer = self._build(instantiate(self.settings.model_dump()), first, **overrides)
        if isinstance(trainer.strategy, DDPStrategy) and not uses_every_weight:
            # Or DDP would wait for the gradient of a weight that no step uses, such as DINOv2's mask token.
            trainer.strategy._ddp_kwargs.setdefault("find_unused_parameters", True)
        return trainer

    def _build(self, user_arguments: dict[str, Any], first: Sequence[Callback] = (), **overrides: Any) -> Trainer:
        """Make a Trainer from the defaults, the user's arguments and `overrides`, in rising order of precedence."""
        arguments: dict[str, Any] = {"num_sanity_val_steps": 0, "enable_model_summary": False}
        arguments |= user_arguments | {"precision": self._precision}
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
        return Trainer(**arguments | overrides)

    @property
    def device(self) -> torch.device:
        return self.trial.strategy.root_device

    @property
    def shows_progress(self) -> bool:
        return (self.settings.model_extra or {}).get("enable_progress_bar", True)

    @property
    def batches_per_step(self) -> int:
        return self.trial.accumulate_grad_batches

    def batches_per_epoch(self, batches: int) -> int:
        """Return how many of a loader's `batches` an epoch takes."""
        limit = self.trial.limit_train_batches
        batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
        if batches == 0:
            raise UserError(f"trainer.limit_train_batches={limit} leaves no batch")
        return batches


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
