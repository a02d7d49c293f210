"""The base of every group of settings. Each group is declared beside the code that reads it."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

T = TypeVar("T")


class Settings(BaseModel):
    """Checked, immutable values. Their defaults and meanings are in `conf/`.

    A field that is added later needs a default here too, one that keeps the old behaviour. Stored configs then still
    load, and since a run's identity leaves out fields at such a default, its folder keeps its name.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def _as_list(value: Any) -> list[Any]:
    return list(dict.fromkeys(value)) if isinstance(value, list | tuple) else [value]


OneOrMore = Annotated[list[T], BeforeValidator(_as_list), Field(min_length=1)]
Share = Annotated[float, Field(ge=0, lt=1)]
# Absolute, so that a stored config still finds it from another working directory.
UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
