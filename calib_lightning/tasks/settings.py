"""All the settings of a run, and which of them make it that run."""

from pathlib import Path
from typing import Any, Literal

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from pydantic import NonNegativeInt

from calib_lightning._errors import UserError
from calib_lightning._settings import Settings, UserPath
from calib_lightning.attacks.plan import AttackSettings
from calib_lightning.data.catalogue import DataSettings, Location
from calib_lightning.evaluation.corrupted import CorruptionSettings
from calib_lightning.explain.saliency import ExplainSettings
from calib_lightning.methods import MethodSettings
from calib_lightning.models.catalogue import ModelSettings
from calib_lightning.report.results import ReportSettings
from calib_lightning.store.run import RunFolder
from calib_lightning.tasks.config import checked, flatten, plain
from calib_lightning.training.adversarial import TrainingOptions
from calib_lightning.training.optimizers import OptimizerSettings
from calib_lightning.training.trainer import TrainerSettings

_FROM_THE_RUN = ("seed", "data", "model", "method", "optimizer", "training", "trainer", "corruption", "attack", "ood")
# The images themselves are compared by digest, so the data may move.
_DATA_NOT_TRAINING = {"root", "limit_test", "eval_batch_size", "resident_gb", "workers"}
IMAGES_KEY = "training_images"


class LoggerSettings(Settings):
    name: Literal["csv"]


class RunSettings(Settings):
    """What `config.yaml` holds."""

    seed: NonNegativeInt
    data: DataSettings
    model: ModelSettings
    method: MethodSettings
    optimizer: OptimizerSettings
    training: TrainingOptions
    trainer: TrainerSettings
    corruption: CorruptionSettings
    attack: AttackSettings
    ood: dict[str, Location]
    logger: LoggerSettings
    report: ReportSettings

    def training_settings(self) -> dict[str, Any]:
        """Those that decide the trained weights, by dotted key."""
        return flatten(
            {
                "seed": self.seed,
                "data": self.data.model_dump(mode="json", exclude=_DATA_NOT_TRAINING, exclude_defaults=True),
                "model": self.model.model_dump(mode="json", by_alias=True, exclude_defaults=True),
                "method": self.method.training_settings(),
                "optimizer": self.optimizer.model_dump(mode="json", exclude_defaults=True),
                "training": self.training.model_dump(mode="json", exclude_defaults=True),
                "trainer": self.trainer.training_settings(),
            }
        )

    def stored(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, include=set(RunSettings.model_fields))


class Request(RunSettings):
    """One command."""

    task: str
    out: UserPath | None
    run: UserPath | None
    runs: None
    explain: ExplainSettings


def read_request(config: DictConfig) -> Request:
    """With `run=`, the settings come from that run's config.yaml, and then the command line's own overrides."""
    values = plain(config)
    if values["runs"] is not None:
        raise UserError(f"runs= is for task=report; task={values['task']} takes run=")
    if values["run"] is None:
        return checked(Request, values)
    if values["out"] is not None:
        raise UserError("give run= or out=, not both: results are added to the run's own folder")

    stored = RunFolder(Path(values["run"]).expanduser()).read_config()
    merged = values | {key: stored[key] for key in _FROM_THE_RUN}
    # A run goes on wherever it is now, not on the hardware where it began.
    merged["trainer"] |= {key: values["trainer"][key] for key in ("accelerator", "devices", "num_nodes")}
    for override in HydraConfig.get().overrides.task:
        group, _, key = override.partition("=")[0].lstrip("+").partition(".")
        if group == "experiment":
            raise UserError("give run= or +experiment=, not both: a run has its own settings")
        if group in _FROM_THE_RUN and key:
            key = key.partition(".")[0]
            merged[group][key] = values[group][key]
        elif group in _FROM_THE_RUN:
            merged[group] = values[group]
    return checked(Request, merged)
