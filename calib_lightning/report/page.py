"""The one self-contained page."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import jinja2

from calib_lightning.report.style import Styles
from calib_lightning.report.tables import Table


@dataclass
class Picture:
    name: str
    caption: str
    width: int  # In CSS pixels.
    png: str = ""  # In base64.
    files: list[str] = field(default_factory=list)  # Under figures/.


@dataclass(frozen=True)
class Thumbnail:
    source: str | None  # A data URL, if the image is to be had.
    answer: str
    place: str  # Its path, or its row.


@dataclass(frozen=True)
class Sheet:
    title: str
    caption: str
    thumbnails: list[Thumbnail]


@dataclass
class Section:
    title: str
    tables: list[Table] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    note: str = ""
    sheets: list[Sheet] = field(default_factory=list)


def each_once(warnings: Iterable[tuple[str, str]], predictors: int) -> list[str]:
    """From pairs of a name and a warning: each warning once, after those of all the `predictors` that it concerns."""
    concerned: dict[str, dict[str, None]] = {}
    for name, warning in warnings:
        concerned.setdefault(warning, {})[name] = None
    everyone = max(predictors, 3)  # Fewer are quickly named.
    return [
        f"{'every predictor' if len(names) == everyone else ', '.join(names)}: {warning}"
        for warning, names in concerned.items()
    ]


def render(styles: Styles, **content: object) -> str:
    loader = jinja2.PackageLoader("calib_lightning.report", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.get_template("page.html").render(styles=styles, **content)
