"""The settings `trainer.*`, which are the arguments of Lightning's Trainer."""

import inspect
from typing import Any, Self

from pydantic import ConfigDict, PositiveInt, model_validator

from calib_lightning.base import Settings, did_you_mean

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
        if not self.model_extra:
            return self
        from pytorch_lightning import Trainer  # It takes seconds to import.

        trainer_arguments = inspect.signature(Trainer).parameters
        for name in self.model_extra:
            if name in _REFUSED_ARGUMENTS:
                raise ValueError(f"{name} cannot be set: {_REFUSED_ARGUMENTS[name]}")
            if name not in trainer_arguments:
                raise ValueError(f"Lightning's Trainer has no argument {name}{did_you_mean(name, trainer_arguments)}")
        return self

    def training_settings(self) -> dict[str, Any]:
        """Return the settings that bear on the trained weights."""
        return self.model_dump(mode="json", exclude=_OPERATIONAL_ARGUMENTS)
