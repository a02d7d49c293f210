"""The settings under `report.*`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt

from calib_lightning.base import Name, OneOrMore, Settings, ZeroOrMore
from calib_lightning.corruptions import ALL_CORRUPTIONS


def _check_corruption(name: str) -> str:
    """Return the name, or refuse it if no corruption has it."""
    if name not in ALL_CORRUPTIONS:
        raise ValueError(f"there is no corruption '{name}'; the names are {', '.join(ALL_CORRUPTIONS)}")
    return name


def _check_style(sheet: str) -> str:
    """Return a matplotlib style's name or its file's absolute path, or refuse a style that cannot be loaded."""
    import matplotlib.style

    path = Path(sheet).expanduser()
    if path.is_file():
        sheet = str(path.absolute())
    try:
        with matplotlib.style.context(sheet):
            return sheet
    except (OSError, UnicodeError) as error:
        raise ValueError(f"{sheet} is neither a matplotlib style's name nor a style file in UTF-8") from error


class ReportSettings(Settings):
    """What a report computes and shows, and the formats and style of its figures."""

    resamples: NonNegativeInt
    corruptions: OneOrMore[Annotated[str, AfterValidator(_check_corruption)]] | None
    baseline: Name | None = None
    figures: bool = True
    images: bool = True
    formats: ZeroOrMore[Literal["png", "pdf", "svg"]] = Field(default=["png", "pdf"])
    style: ZeroOrMore[Annotated[str, AfterValidator(_check_style)]] = Field(default_factory=list)
