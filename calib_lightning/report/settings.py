"""The settings under `report.*`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, model_validator

from calib_lightning.base import Name, OneOrMore, Settings, ZeroOrMore
from calib_lightning.corruptions import ALL_CORRUPTIONS

_Dimension = Literal["predictor", "metric", "corruption", "severity", "attack", "budget"]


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


class TableLayout(Settings):
    """One of `report.tables`: what goes down, and what goes across."""

    rows: OneOrMore[_Dimension]
    columns: OneOrMore[_Dimension]
    metrics: OneOrMore[Name] | None = None  # None is all of `report.metrics`.
    severities: OneOrMore[int] | None = None  # None is all that were tested.
    caption: str = ""

    @property
    def images(self) -> Literal["clean", "corrupted", "attacked"]:
        """The images that the table is about, which its rows and columns decide."""
        dimensions = {*self.rows, *self.columns}
        if dimensions & {"attack", "budget"}:
            return "attacked"
        return "corrupted" if self.severities or dimensions & {"corruption", "severity"} else "clean"

    @model_validator(mode="after")
    def _check_dimensions(self) -> Self:
        """Refuse a layout in which a cell would hold numbers that cannot be averaged."""
        dimensions = [*self.rows, *self.columns]
        if len(set(dimensions)) < len(dimensions):
            raise ValueError("name each of the rows and columns once")
        if "predictor" not in dimensions:
            raise ValueError("put predictor in its rows or its columns")
        if "metric" not in dimensions and len(self.metrics or ()) != 1:
            raise ValueError("put metric in its rows or its columns, or name one, as in metrics:nll")
        if self.images == "attacked" and (
            self.severities or set(dimensions) - {"predictor", "metric", "attack"} != {"budget"}
        ):
            raise ValueError("a table of attacks needs budget, and can have no corruption or severity")
        return self


class ReportSettings(Settings):
    """What a report computes and shows, and the formats and style of its figures."""

    resamples: NonNegativeInt
    corruptions: OneOrMore[Annotated[str, AfterValidator(_check_corruption)]] | None
    baseline: Name | None = None
    predictors: OneOrMore[Name] | None = None
    metrics: OneOrMore[Name] | None = None
    better: dict[Name, Literal["higher", "lower"]] = Field(default_factory=dict)
    correction: Literal["none", "holm"] = "none"
    percent: bool = False
    tables: dict[Name, TableLayout] = Field(default_factory=dict)
    figures: bool = True
    images: bool = True
    formats: ZeroOrMore[Literal["png", "pdf", "svg"]] | None = None
    style: ZeroOrMore[Annotated[str, AfterValidator(_check_style)]] = Field(default_factory=list)
