"""Checking settings, with complaints in the words that the user typed."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from calib_lightning.base.errors import UserError

S = TypeVar("S", bound=BaseModel)


def checked(settings: type[S], values: dict[str, Any]) -> S:
    """Validate, and put the first complaint into one line that names the key as the user types it."""
    try:
        return settings.model_validate(values)
    except ValidationError as error:
        problems = [(_key(values, problem["loc"]), problem) for problem in error.errors()]
        key, first = problems[0]
        if first["type"] == "extra_forbidden":
            raise UserError(f"there is no setting {key}") from error
        if first["type"] == "missing":
            raise UserError(f"{'.'.join(filter(None, [key, str(first['loc'][-1])]))}= is required") from error
        if first["type"] == "value_error":
            raise UserError(f"{key}: {first['msg'].removeprefix('Value error, ')}") from error
        # A key that takes several types has one complaint for each.
        reasons = dict.fromkeys(p["msg"].removeprefix("Input ") for other, p in problems if other == key)
        raise UserError(f"{key}={first['input']}: {', or '.join(reasons)}") from error


def _key(values: Any, location: tuple[int | str, ...]) -> str:
    """Pydantic's location, less the type names that it adds."""
    parts = []
    for part in location:
        if isinstance(values, dict) and part in values:
            parts.append(str(part))
            values = values[part]
    return ".".join(parts)
