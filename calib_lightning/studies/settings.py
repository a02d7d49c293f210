"""All the settings of a run, and which of them make it that run."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, Field, NonNegativeInt, SkipValidation, model_validator

from calib_lightning.analysis import AbstentionSettings
from calib_lightning.attacks import AttackSettings
from calib_lightning.base import (
    BUILT_IN_SCORES,
    TARGET,
    FittedScoreName,
    Name,
    ScoreName,
    Settings,
    Target,
    UserError,
    UserPath,
    ZeroOrMore,
    check_settings,
    target_label,
)
from calib_lightning.bundles import SHARED_TENSORS_FOLDER
from calib_lightning.data import DataLocation, DataSettings
from calib_lightning.evaluation import CorruptionSettings, ExplainSettings, InMemoryTestSets, TestSets
from calib_lightning.methods import DistillSettings, Method, MethodSettings, with_posterior_members
from calib_lightning.metrics import holdout_sizes
from calib_lightning.models import ModelSettings
from calib_lightning.report import ReportSettings
from calib_lightning.runs import DecisionSettings, RunFolder
from calib_lightning.studies.command import Command, flatten_settings
from calib_lightning.studies.early_checks import OF_OTHER_TASKS, refuse_unread_keys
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
# What `run=` takes from that run's config.yaml.
_FROM_THE_RUN = (
    *TRAINING_GROUPS,
    *_TESTED_UNDER,
    *("name", "tta", "adapt", "uncertainty_scores", "scores", "metrics", "speed", "abstention", "decision"),
)
# The images themselves are compared by digest, so the data may move.
WHERE_DATA_IS = {"root", "layout", "train_folder", "test_folder", "pixel_range", "sheet", "image_folder", "reduce_jpeg"}
_HOW_DATA_IS_READ = {"eval_batch_size", "resident_gb", "workers", "skip_damaged", "encoding", "labels_as_written"}
DATA_KEYS_NOT_AFFECTING_TRAINING = {*WHERE_DATA_IS, *_HOW_DATA_IS_READ, "limit_test", "slice_columns"}
UNTRAINED_METHODS = ("pretrained", "selected_ensemble")  # The methods that train nothing.
_LONGEST_NAME = 240  # In bytes. A file name can have 255, and a calibrator's name is added to a predictor's.


def _check_folder_name(name: str) -> str:
    """Refuse a predictor's name that cannot also be the name of its bundle's folder."""
    if (
        not name.strip()
        or not name.isprintable()
        or name.startswith(".")
        or name == SHARED_TENSORS_FOLDER
        or {"/", "\\"} & set(name)
    ):
        raise ValueError(f"{name!r} cannot be a folder's name: leave out slashes and a leading dot")
    if len(name.encode()) > _LONGEST_NAME:
        raise ValueError(f"it can have up to {_LONGEST_NAME} bytes")
    return name


_ColumnName = Annotated[str, Field(pattern=r"^\w+$")]


class RunSettings(Settings):
    """The settings of a run, as its `config.yaml` holds them."""

    seed: NonNegativeInt
    name: Annotated[Name, AfterValidator(_check_folder_name)] | None = None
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
    ood: dict[str, DataLocation]
    test_sets: TestSets = Field(default_factory=dict)
    tta: Literal["flip"] | None = None
    adapt: bool = False
    uncertainty_scores: ZeroOrMore[ScoreName] = Field(default_factory=list)
    custom_scores: dict[_ColumnName, Target] = Field(default_factory=dict, alias="scores")
    metrics: dict[_ColumnName, Target] = Field(default_factory=dict)
    abstention: AbstentionSettings
    decision: DecisionSettings = DecisionSettings()
    logger: LoggerSettings
    report: ReportSettings
    trust_code: bool = Field(default=False, exclude=True)  # Whether other runs that it opens may import their code.

    @model_validator(mode="before")
    @classmethod
    def _rates_suit_the_model(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Replace the optimiser's `auto` learning rates with those for this model."""
        return with_auto_rates(values)

    @model_validator(mode="before")
    @classmethod
    def _may_abstain_by_custom_scores(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Tell `abstention.*` the names of the user's own scores, and refuse one that has a name of ours."""
        names = list(values.get("scores") or {})
        if taken := set(names).intersection([*BUILT_IN_SCORES, "log_probs"]):
            raise UserError(f"the score {min(taken)} is one of ours: give yours another name")
        return values | {"abstention": values["abstention"] | {"custom_scores": names}} if names else values

    @model_validator(mode="after")
    def _holdout_is_sized(self) -> Self:
        """Give `data.holdout=auto` the range of sizes that the abstention risk and confidence need."""
        if self.data.holdout == "auto" and self.data.holdout_range is None:
            sizes = holdout_sizes(self.abstention.risk, self.abstention.confidence)
            # The settings are frozen, so plain assignment would be refused.
            vars(self)["data"] = self.data.model_copy(update={"holdout_range": sizes})
        return self

    @property
    def baseline(self) -> str:
        """The name of the predictor that plain training gives: that of the user's class, or else the optimiser's."""
        custom_class = self.method.custom_class
        return target_label(custom_class[TARGET]) if custom_class else self.optimizer.label

    @property
    def scores(self) -> set[str]:
        """The uncertainties that must be recorded."""
        return {*self.uncertainty_scores, self.abstention.score}

    @property
    def needs_reference(self) -> str | None:
        """The setting that cannot do without the statistics of the run's own images, if there is one."""
        if self.adapt:
            return "adapt=true"
        for name in get_args(FittedScoreName):
            if name in self.scores:
                return f"the score {name}"
        return None

    def training_settings(self) -> dict[str, Any]:
        """Return the settings that decide the trained weights, by dotted key."""
        left_out = {*DATA_KEYS_NOT_AFFECTING_TRAINING, "holdout_range"}
        if not self.data.page:  # A run that names no page succeeds only if there is just one, so 0 is the same run.
            left_out.add("page")
        return flatten_settings(
            {
                "seed": self.seed,
                "data": self.data.model_dump(mode="json", exclude=left_out, exclude_defaults=True),
                "model": self.model.model_dump(mode="json", by_alias=True, exclude_defaults=True),
                "method": self.method.training_settings(),
                "optimizer": self.optimizer.model_dump(mode="json", by_alias=True, exclude_defaults=True),
                "scheduler": self.scheduler.model_dump(mode="json", by_alias=True, exclude_defaults=True),
                "training": self.training.model_dump(mode="json", by_alias=True, exclude_defaults=True),
                "trainer": self.trainer.training_settings(),
            }
        )

    def stored(self) -> dict[str, Any]:
        """Return what goes into `config.yaml`, which is none of a subclass's further fields."""
        return self.model_dump(mode="json", by_alias=True, include=set(RunSettings.model_fields))


class Request(RunSettings):
    """A run's settings, with what one command asks to be done with that run."""

    task: str
    out: UserPath | None
    run: UserPath | None
    runs: None
    input: UserPath | None = None
    bundles: bool
    dry_run: bool | Literal["auto"]
    explain: ExplainSettings
    distill: DistillSettings
    given_test_sets: InMemoryTestSets = Field(default_factory=dict, exclude=True)
    command: SkipValidation[Command] = Field(exclude=True, repr=False)

    @property
    def trains(self) -> bool:
        """Whether both the task and the method are ones that train."""
        return self.task in ("study", "train") and self.method.name not in UNTRAINED_METHODS

    @model_validator(mode="before")
    @classmethod
    def _without_other_tasks(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if key not in OF_OTHER_TASKS}

    @model_validator(mode="before")
    @classmethod
    def _with_posterior(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Look for `sample` in the user's class. That imports it, which a stored run's settings alone never do."""
        return values | {"method": with_posterior_members(values["method"])}


def read_request(command: Command) -> Request:
    """Return the command's checked settings.

    With `run=`, they come from that run's config.yaml, and then from the command's own overrides.
    """
    values: dict[str, Any] = command.complete_values() | {"command": command}
    refuse_unread_keys(command)
    if values["run"] is None:
        return check_settings(Request, _as_audit(values, command.typed) if values["task"] == "evaluate" else values)
    if values["out"] is not None:
        raise UserError("give run= or out=, not both: results are added to the run's own folder")
    if "experiment" in command.typed:
        raise UserError("give run= or +experiment=, not both: a run has its own settings")
    stored = RunFolder(Path(values["run"]).expanduser()).read_study()
    trains = command.task in ("study", "train", "distill")
    require_trust(stored, Path(values["run"]), values["trust_code"] is True, trains)
    return check_settings(Request, command.laid_over(stored, _FROM_THE_RUN) | {"command": command})


def _as_audit(values: dict[str, Any], typed: list[str]) -> dict[str, Any]:
    """Return the values for `task=evaluate` without `run=`, which tests the model as it is (`method=pretrained`)."""
    method = values["method"]
    calibration_share = values["data"]["calibration"] or 0
    pretrained = {"name": "pretrained"} | {key: method[key] for key in Method.evaluation_settings}
    for key in typed:
        group, _, name = key.partition(".")
        if group == "method" and name not in pretrained and method["name"] != "pretrained":
            raise UserError(f"task=evaluate trains nothing, so {key} needs run=, the folder of a trained run")
        needs_fitting = key == "method.tune_on" or (key == "method.calibrators" and method["calibrators"])
        if needs_fitting and not calibration_share:
            raise UserError(f"{key} needs images to be fitted on: set data.calibration, such as to 0.3")
    return values | {"method": pretrained, "data": values["data"] | {"calibration": calibration_share}}
