"""The base of every group of settings. Each group is declared beside the code that reads it."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

T = TypeVar("T")


class Settings(BaseModel):
    """Checked, immutable values. Their defaults and meanings are in `conf/`.

    A field that is added later needs a default here too, one that keeps the old behaviour. Stored configs then still
    load, and since a run's identity leaves out fields at such a default, its folder keeps its name.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Selection(Settings):
    """A group whose YAML files each nest under their own name, so that several can be chosen at once.

    A subclass gives their type as `__pydantic_extra__`. Its own fields apply to all of them.
    """

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _no_stray_values(cls, values: dict[str, Any]) -> dict[str, Any]:
        for key in values.keys() - cls.model_fields.keys():
            if not isinstance(values[key], dict):
                raise ValueError(f"there is no setting {key}")
        return values


def _as_list(value: Any) -> list[Any]:
    """Returns the values without repeats. They may be dicts, which cannot be hashed."""
    values = value if isinstance(value, list | tuple) else [value]
    return [each for place, each in enumerate(values) if each not in values[:place]]


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError as error:
        raise ValueError(f"{name} is no encoding that Python knows, as cp1251 and shift_jis are") from error
    return name


ZeroOrMore = Annotated[list[T], BeforeValidator(_as_list)]
OneOrMore = Annotated[list[T], BeforeValidator(_as_list), Field(min_length=1)]
# Of a class or a column, which YAML may read as a number or a truth value.
Name = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, int | float) else value)]
CalibratorName = Literal["temperature", "vector", "dirichlet"]
FittedScoreName = Literal["max_logit_pnorm", "mahalanobis", "novelty"]
ScoreName = Literal["energy", "max_logit", FittedScoreName]  # Those that are recorded only if they are asked for.
Encoding = Annotated[str, AfterValidator(_known_encoding)]
Rate = Annotated[float, Field(gt=0, lt=1)]
Share = Annotated[float, Field(ge=0, lt=1)]
# Absolute, so that a stored config still finds it from another working directory.
UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
