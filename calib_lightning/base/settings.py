"""Settings: the base of every group, their checks, and the presets in `conf/`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from calib_lightning.base.errors import UserError

_PACKAGE = Path(__file__).absolute().parents[1]
# The folder of presets. A wheel has it inside the package, and the checkout beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf/config.yaml").exists() else _PACKAGE.parent / "conf"

T = TypeVar("T")
SettingsT = TypeVar("SettingsT", bound=BaseModel)


class Settings(BaseModel):
    """A group of checked, immutable settings. Their defaults and meanings are in `conf/`.

    A field that is added later needs a default here too, one that keeps the old behaviour. Stored configs then still
    load, and since a run's identity leaves out fields at such a default, its folder keeps its name.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Selection(Settings):
    """A group whose YAML files each nest under their own name, so that several can be chosen at once.

    A subclass gives their type as `__pydantic_extra__`. Its own fields apply to all of them.
    """

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _no_stray_values(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Refuse a key that is neither one of the group's fields nor the dict of a chosen option."""
        for key in values.keys() - cls.model_fields.keys():
            if not isinstance(values[key], dict):
                raise ValueError(f"there is no setting {key}")
        return values


def _as_list(value: Any) -> list[Any]:
    """Return one value or several as a list without repeats. They may be dicts, which cannot be hashed."""
    values = value if isinstance(value, list | tuple) else [value]
    return [item for place, item in enumerate(values) if item not in values[:place]]


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError as error:
        raise ValueError(f"{name} is no encoding that Python knows, as cp1251 and shift_jis are") from error
    return name


ZeroOrMore = Annotated[list[T], BeforeValidator(_as_list)]
OneOrMore = Annotated[list[T], BeforeValidator(_as_list), Field(min_length=1)]
# The name of a class or a column, which YAML may read as a number or a truth value.
Name = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, int | float) else value)]
CalibratorName = Literal["temperature", "vector", "dirichlet"]
MEMBERS_OWN_SCORES = ("mutual_information", "spread", "vacuity")  # The pooled probabilities do not show them.
FittedScoreName = Literal["max_logit_pnorm", "mahalanobis", "novelty"]
ScoreName = Literal["energy", "max_logit", FittedScoreName]  # Those that are recorded only if they are asked for.
BUILT_IN_SCORES = ("one_minus_confidence", "entropy", *MEMBERS_OWN_SCORES, *get_args(ScoreName))
Encoding = Annotated[str, AfterValidator(_known_encoding)]
Rate = Annotated[float, Field(gt=0, lt=1)]
Share = Annotated[float, Field(ge=0, lt=1)]
# A path that is made absolute, so that a stored config still finds it from another working directory.
UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


def check_settings(settings: type[SettingsT], values: dict[str, Any]) -> SettingsT:
    """Return the `values` as validated `settings`, or refuse them in one line that names the key as it is typed."""
    try:
        return settings.model_validate(values)
    except ValidationError as error:
        problems = [(_typed_key(values, problem["loc"]), problem) for problem in error.errors()]
        key, first = problems[0]
        if first["type"] == "extra_forbidden":
            raise UserError(f"there is no setting {key}") from error
        if first["type"] == "missing":  # The key is then that of its group.
            missing_key = ".".join(part for part in (key, str(first["loc"][-1])) if part)
            raise UserError(f"{missing_key}= is required") from error
        if first["type"] == "value_error":
            raise UserError(f"{key}: {first['msg'].removeprefix('Value error, ')}") from error
        # A key that takes several types has one complaint for each.
        reasons = dict.fromkeys(
            problem["msg"].removeprefix("Input ") for problem_key, problem in problems if problem_key == key
        )
        raise UserError(f"{key}={first['input']}: {', or '.join(reasons)}") from error


def load_preset(group: str, options: str | Sequence[str] = ()) -> dict[str, Any]:
    """Return the settings that `group=[options]` gives on the command line."""
    values = yaml.safe_load(CONF.joinpath("config.yaml").read_bytes()).get(group, {})
    if isinstance(options, str):
        options = [options]
    for option in options:
        files = {path.name.removesuffix(".yaml"): path for path in CONF.joinpath(group).iterdir()}
        if option not in files:
            raise UserError(f"{group}={option!r} is not one of {', '.join(sorted(files))}")
        values |= yaml.safe_load(files[option].read_bytes())
    return values


def _typed_key(values: Any, location: tuple[int | str, ...]) -> str:
    """Return the dotted key for pydantic's `location` of an error, less the type names that it adds."""
    parts = []
    for part in location:
        if isinstance(values, dict) and part in values:
            parts.append(str(part))
            values = values[part]
    return ".".join(parts)
