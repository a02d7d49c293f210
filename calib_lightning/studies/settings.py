"""All the settings of a run, and which of them make it that run."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, Field, NonNegativeInt, SkipValidation, model_validator

from calib_lightning.analysis import AbstentionSettings
from calib_lightning.attacks import AttackSettings
from calib_lightning.base import (
    TARGET,
    FittedScoreName,
    Name,
    ScoreName,
    Settings,
    UserError,
    UserPath,
    ZeroOrMore,
    checked,
    label_of,
)
from calib_lightning.bundles import SHARED
from calib_lightning.data import DataSettings, Location
from calib_lightning.evaluation import CorruptionSettings, ExplainSettings, GivenTestSets, TestSets
from calib_lightning.methods import DistillSettings, Method, MethodSettings
from calib_lightning.metrics import holdout_sizes
from calib_lightning.models import ModelSettings
from calib_lightning.report import ReportSettings
from calib_lightning.runs import RunFolder
from calib_lightning.studies.command import Command, flatten
from calib_lightning.studies.trust import require_trust
from calib_lightning.tracking import LoggerSettings
from calib_lightning.training import (
    OptimizerSettings,
    SchedulerSettings,
    SpeedSettings,
    SwagScheduler,
    TrainerSettings,
    TrainingOptions,
    with_auto_rates,
)

TRAINING_GROUPS = ("seed", "data", "model", "method", "optimizer", "scheduler", "training", "trainer")
_TESTED_UNDER = ("corruption", "attack", "ood", "test_sets")
_FROM_THE_RUN = (*TRAINING_GROUPS, *_TESTED_UNDER, "name", "tta", "adapt", "uncertainty_scores", "speed", "abstention")
# The images themselves are compared by digest, so the data may move.
WHERE_DATA_IS = {"root", "layout", "train_folder", "test_folder", "pixel_range", "sheet", "image_folder"}
_HOW_DATA_IS_READ = {"eval_batch_size", "resident_gb", "workers", "skip_damaged", "encoding", "labels_as_written"}
DATA_NOT_TRAINING = {*WHERE_DATA_IS, *_HOW_DATA_IS_READ, "limit_test", "slice_columns"}
UNTRAINED = ("pretrained", "selected_ensemble")  # Methods.
_LONGEST_NAME = 240  # A file name has 255 bytes, and a calibrator's is added.
_OF_OTHER_TASKS = {
    **dict.fromkeys(("members", "selection"), "ensemble; a method's own number is method.members"),
    **dict.fromkeys(("file", "labels", "score"), "score"),
    **dict.fromkeys(("bundle", "input", "threshold", "unknown_rate"), "predict"),
    "monitor": "monitor",
    "clear": "cache",
}


def _a_folder_name(name: str) -> str:
    """A predictor's name is also that of its bundle's folder."""
    if not name.strip() or not name.isprintable() or name.startswith(".") or name == SHARED or {"/", "\\"} & set(name):
        raise ValueError(f"{name!r} cannot be a folder's name: leave out slashes and a leading dot")
    if len(name.encode()) > _LONGEST_NAME:
        raise ValueError(f"it can have up to {_LONGEST_NAME} bytes")
    return name


class RunSettings(Settings):
    """What `config.yaml` holds."""

    seed: NonNegativeInt
    name: Annotated[Name, AfterValidator(_a_folder_name)] | None = None
    data: DataSettings
    model: ModelSettings
    method: MethodSettings
    optimizer: OptimizerSettings
    scheduler: SchedulerSettings = SwagScheduler()
    training: TrainingOptions
    trainer: TrainerSettings
    speed: SpeedSettings = SpeedSettings()
    corruption: CorruptionSettings
    attack: AttackSettings
    ood: dict[str, Location]
    test_sets: TestSets = Field(default_factory=dict)
    tta: Literal["flip"] | None = None
    adapt: bool = False
    uncertainty_scores: ZeroOrMore[ScoreName] = Field(default_factory=list)
    abstention: AbstentionSettings
    logger: LoggerSettings
    report: ReportSettings
    trust_code: bool = Field(False, exclude=True)  # Whether other runs that this one opens may import their code.

    @model_validator(mode="before")
    @classmethod
    def _rates_suit_the_model(cls, values: dict[str, Any]) -> dict[str, Any]:
        optimizer, model = values.get("optimizer"), values.get("model")
        if not (isinstance(optimizer, dict) and isinstance(model, dict)):
            return values
        return values | {"optimizer": with_auto_rates(optimizer, model)}

    @model_validator(mode="after")
    def _holdout_is_sized(self) -> Self:
        if self.data.holdout == "auto" and self.data.holdout_range is None:
            sizes = holdout_sizes(self.abstention.risk, self.abstention.confidence)
            vars(self)["data"] = self.data.model_copy(update={"holdout_range": sizes})
        return self

    @property
    def baseline(self) -> str:
        """The name of the predictor that plain training gives: that of the user's class, or else the optimiser's."""
        return label_of(own[TARGET]) if (own := self.method.custom_class) else self.optimizer.label

    @property
    def scores(self) -> set[str]:
        """The uncertainties that must be recorded."""
        return {*self.uncertainty_scores, self.abstention.score}

    @property
    def needs_reference(self) -> str | None:
        """The setting that cannot do without the statistics of the run's own images, if there is one."""
        fitted = [f"the score {name}" for name in get_args(FittedScoreName) if name in self.scores]
        return next(iter(["adapt=true"] * self.adapt + fitted), None)

    def training_settings(self) -> dict[str, Any]:
        """Those that decide the trained weights, by dotted key."""
        first_page = set() if self.data.page else {"page"}  # Where a run with none succeeds, there is no other.
        return flatten(
            {
                "seed": self.seed,
                "data": self.data.model_dump(
                    mode="json", exclude={*DATA_NOT_TRAINING, "holdout_range", *first_page}, exclude_defaults=True
                ),
                "model": self.model.model_dump(mode="json", by_alias=True, exclude_defaults=True),
                "method": self.method.training_settings(),
                "optimizer": self.optimizer.model_dump(mode="json", by_alias=True, exclude_defaults=True),
                "scheduler": self.scheduler.model_dump(mode="json", by_alias=True, exclude_defaults=True),
                "training": self.training.model_dump(mode="json", by_alias=True, exclude_defaults=True),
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
    bundles: bool
    dry_run: bool | Literal["auto"]
    explain: ExplainSettings
    distill: DistillSettings
    given_test_sets: GivenTestSets = Field(default_factory=dict, exclude=True)
    command: SkipValidation[Command] = Field(exclude=True, repr=False)

    @property
    def trains(self) -> bool:
        return self.task in ("study", "train") and self.method.name not in UNTRAINED

    @model_validator(mode="before")
    @classmethod
    def _without_other_tasks(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if key not in _OF_OTHER_TASKS}


def read_request(command: Command) -> Request:
    """With `run=`, the settings come from that run's config.yaml, and then the command line's own overrides."""
    values: dict[str, Any] = command.complete_values() | {"command": command}
    if values["runs"] is not None:
        raise UserError(f"runs= is for task=report and task=ensemble; task={values['task']} takes run=")
    for key in command.typed:
        if task := _OF_OTHER_TASKS.get(key.partition(".")[0]):
            raise UserError(f"{key}= is for task={task}")
        if key.partition(".")[0] == "distill" and values["task"] != "distill":
            raise UserError(f"{key}= is for task=distill")
    if values["run"] is None:
        return checked(Request, _as_it_is(values, command.typed) if values["task"] == "evaluate" else values)
    if values["out"] is not None:
        raise UserError("give run= or out=, not both: results are added to the run's own folder")
    if "experiment" in command.typed:
        raise UserError("give run= or +experiment=, not both: a run has its own settings")
    stored = RunFolder(Path(values["run"]).expanduser()).read_study()
    trains = command.task in ("study", "train", "distill")
    require_trust(stored, Path(values["run"]), values["trust_code"] is True, trains)
    return checked(Request, command.laid_over(stored, _FROM_THE_RUN) | {"command": command})


def _as_it_is(values: dict[str, Any], typed: list[str]) -> dict[str, Any]:
    """With no run to evaluate, the model itself is audited."""
    method, share = values["method"], values["data"]["calibration"] or 0
    kept = {"name": "pretrained"} | {key: method[key] for key in Method.evaluation_settings}
    for key in typed:
        if key.partition(".")[0] == "method" and key.partition(".")[2] not in kept and method["name"] != "pretrained":
            raise UserError(f"task=evaluate trains nothing, so {key} needs run=, the folder of a trained run")
        if (key == "method.tune_on" or (key == "method.calibrators" and method["calibrators"])) and not share:
            raise UserError(f"{key} needs images to be fitted on: set data.calibration, such as to 0.3")
    return values | {"method": kept, "data": values["data"] | {"calibration": share}}
