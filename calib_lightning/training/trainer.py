"""What a job knows of its Trainers. With plain settings, it needs no Lightning until one has to train."""

from typing import TYPE_CHECKING, Any

import torch

from calib_lightning.base import UserError, distributed, instantiate, names_code, resolve_precision
from calib_lightning.training.trainer_settings import TrainerSettings

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class TrainerFactory:
    """A maker of Trainers with the user's arguments. It tries them at once, so that a bad one fails before any work.

    Without `try_objects`, no `_target_` among the arguments is built until a Trainer has to train.
    """

    def __init__(self, settings: TrainerSettings, try_objects: bool = True) -> None:
        self.settings = settings
        self.max_epochs = settings.max_epochs
        self.device = torch.device("cpu")
        self._trial: Trainer | None = None
        if not _is_plain_on_the_cpu(settings):
            self._try_arguments(try_objects)

    def __call__(self, **options: Any) -> "Trainer":
        """Make a Trainer, with the `options` of `build_trainer`."""
        from calib_lightning.training.building import build_trainer

        return build_trainer(self._arguments(with_objects=True), **options)

    @property
    def trial(self) -> "Trainer":
        """A Trainer with the user's arguments, which is only looked at."""
        return self._trial or self(logger=False)

    @property
    def shows_progress(self) -> bool:
        return (self.settings.model_extra or {}).get("enable_progress_bar", True)

    @property
    def stops_early(self) -> bool:
        """Whether `trainer.callbacks` has an `EarlyStopping`."""
        return bool(self._trial and self._trial.early_stopping_callbacks)

    @property
    def batches_per_step(self) -> int:
        return self._trial.accumulate_grad_batches if self._trial else 1

    def batches_per_epoch(self, batches: int) -> int:
        """Return how many of a loader's `batches` an epoch takes."""
        limit = self._trial.limit_train_batches if self._trial else 1.0
        batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
        if batches == 0:
            raise UserError(f"trainer.limit_train_batches={limit} leaves no batch")
        return batches

    def _try_arguments(self, try_objects: bool) -> None:
        """Ask Lightning for the device, on which the precision depends, and then try all the arguments."""
        from calib_lightning.training.building import try_trainer

        self.device = try_trainer(self._arguments(with_objects=False) | {"precision": "32-true"}).strategy.root_device
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self._trial = try_trainer(self._arguments(try_objects))

    def _arguments(self, with_objects: bool) -> dict[str, Any]:
        """Return the user's arguments, with the precision for this device. Each `_target_` is built, or left out."""
        arguments = self.settings.model_dump()
        arguments["precision"] = resolve_precision(str(self.settings.precision), self.device)
        if with_objects:
            return instantiate(arguments)
        return {key: value for key, value in arguments.items() if not names_code(value)}


def _is_plain_on_the_cpu(settings: TrainerSettings) -> bool:
    """Tell whether the settings ask for one process on the CPU, and for nothing that Lightning could refuse."""
    is_on_the_cpu = settings.accelerator == "cpu" or (
        settings.accelerator == "auto" and torch.accelerator.current_accelerator(check_available=True) is None
    )
    is_one_process = settings.devices == settings.num_nodes == distributed.size() == 1
    has_usual_precision = settings.precision in ("auto", "32-true", "bf16-mixed")
    return is_on_the_cpu and is_one_process and has_usual_precision and not settings.model_extra
