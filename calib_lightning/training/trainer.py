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

from calib_lightning.base import Settings, UserError, distributed, instantiate, names_code, one_line, resolved, suggest

_IN_EPOCHS = "schedules are laid out in epochs: use trainer.max_epochs and +trainer.limit_train_batches"
_REFUSED = {
    "max_steps": _IN_EPOCHS,
    "fast_dev_run": _IN_EPOCHS,
    "overfit_batches": "use data.limit_train",
    "logger": "use logger=",
    "default_root_dir": "use out=",
    "enable_checkpointing": "evaluation reads the checkpoints",
    "barebones": "evaluation reads the checkpoints",
}
# Arguments that leave the trained weights as they are, and so may change when a run goes on.
_OPERATIONAL = {
    *("accelerator", "devices", "num_nodes", "strategy", "max_time", "profiler", "detect_anomaly", "inference_mode"),
    *("enable_progress_bar", "enable_model_summary", "log_every_n_steps", "benchmark", "deterministic"),
    *("check_val_every_n_epoch", "val_check_interval", "limit_val_batches", "num_sanity_val_steps"),
}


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


class TrainerSettings(Settings):
    model_config = ConfigDict(extra="allow")

    max_epochs: PositiveInt
    accelerator: str
    devices: int | list[int] | str
    num_nodes: PositiveInt
    precision: int | str

    @model_validator(mode="after")
    def _known_arguments(self) -> Self:
        known = inspect.signature(Trainer).parameters
        for name in self.model_extra or {}:
            if name in _REFUSED:
                raise ValueError(f"{name} cannot be set: {_REFUSED[name]}")
            if name not in known:
                raise ValueError(f"Lightning's Trainer has no argument {name}{suggest(name, known)}")
        return self

    def training_settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=_OPERATIONAL)


class TrainerFactory:
    """Makes Trainers from the user's arguments. It tries them out at once, so that a bad one fails before any work."""

    def __init__(self, settings: TrainerSettings, try_objects: bool = True) -> None:
        """Without `try_objects`, no `_target_` among the arguments is built until a Trainer has to train."""
        plain = {key: value for key, value in settings.model_dump().items() if not names_code(value)}
        self.settings = settings
        self.max_epochs = settings.max_epochs
        self._precision = "32-true"  # Until the device is known.
        try:
            device = self._made(plain, logger=False).strategy.root_device
            if device.type == "cuda":
                torch.cuda.set_device(device)
            self._precision = resolved(str(settings.precision), device)
            self._trial = self(logger=False) if try_objects else self._made(plain, logger=False)
        except (MisconfigurationException, ValueError, TypeError) as error:
            raise UserError(f"trainer: {one_line(error)}") from error
        strategy = self._trial.strategy
        is_ddp = type(strategy) is DDPStrategy and strategy._start_method == "popen"
        if distributed.size() > 1 and not is_ddp:
            raise UserError("trainer.strategy: several devices need ddp, or one of its variants that start no process")
        if not self._trial.limit_train_batches or self._trial.accumulate_grad_batches < 1:
            raise UserError("trainer: limit_train_batches and accumulate_grad_batches must be positive")

    def __call__(self, first: Sequence[Callback] = (), uses_every_weight: bool = True, **ours: Any) -> Trainer:
        """Our arguments win, but lists of callbacks and plugins are joined. Those `first` go before the user's."""
        trainer = self._made(instantiate(self.settings.model_dump()), first, **ours)
        if isinstance(trainer.strategy, DDPStrategy) and not uses_every_weight:
            # Or DDP would wait for the gradient of a weight that no step uses, such as DINOv2's mask token.
            trainer.strategy._ddp_kwargs.setdefault("find_unused_parameters", True)
        return trainer

    def _made(self, given: dict[str, Any], first: Sequence[Callback] = (), **ours: Any) -> Trainer:
        arguments: dict[str, Any] = {"num_sanity_val_steps": 0, "enable_model_summary": False}
        arguments |= given | {"precision": self._precision}
        if arguments.get("sync_batchnorm"):
            ours["plugins"] = [*ours.get("plugins", []), SyncBatchNorm()]
        cluster = cluster_arguments()
        for name in ("callbacks", "plugins"):
            theirs = arguments.get(name) or []
            ours[name] = [*(theirs if isinstance(theirs, list) else [theirs]), *ours.get(name, []), *cluster[name]]
        ours["callbacks"][:0] = first
        arguments["enable_progress_bar"] = False  # It switches ours, which spans a whole stage.
        return Trainer(**arguments | ours)

    @property
    def device(self) -> torch.device:
        return self._trial.strategy.root_device

    @property
    def shows_progress(self) -> bool:
        return (self.settings.model_extra or {}).get("enable_progress_bar", True)

    @property
    def batches_per_step(self) -> int:
        return self._trial.accumulate_grad_batches

    def batches_per_epoch(self, batches: int) -> int:
        """Returns how many of a loader's `batches` an epoch takes."""
        limit = self._trial.limit_train_batches
        batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
        if batches == 0:
            raise UserError(f"trainer.limit_train_batches={limit} leaves no batch")
        return batches
