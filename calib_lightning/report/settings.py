"""`report.*`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt

from calib_lightning.base import Name, OneOrMore, Settings, ZeroOrMore
from calib_lightning.corruptions import ALL


def _a_corruption(name: str) -> str:
    if name not in ALL:
        raise ValueError(f"there is no corruption '{name}'; the names are {', '.join(ALL)}")
    return name


def _a_style(sheet: str) -> str:
    import matplotlib.style

    sheet = str(path.absolute()) if (path := Path(sheet).expanduser()).is_file() else sheet
    try:
        with matplotlib.style.context(sheet):
            return sheet
    except (OSError, UnicodeError) as error:
        raise ValueError(f"{sheet} is neither a matplotlib style's name nor a style file in UTF-8") from error


class ReportSettings(Settings):
    resamples: NonNegativeInt
    corruptions: OneOrMore[Annotated[str, AfterValidator(_a_corruption)]] | None
    baseline: Name | None = None
    figures: bool = True
    images: bool = True
    formats: ZeroOrMore[Literal["png", "pdf", "svg"]] = Field(default=["png", "pdf"])
    style: ZeroOrMore[Annotated[str, AfterValidator(_a_style)]] = Field(default_factory=list)
