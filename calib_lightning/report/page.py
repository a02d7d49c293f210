"""The one self-contained page."""

import base64
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
from markupsafe import Markup

from calib_lightning.base import shorten_paths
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
    jpeg: bytes | None  # If the image is to be had.
    answer: str
    place: str  # Its path, or its row.

    @property
    def source(self) -> str | None:
        return f"data:image/jpeg;base64,{base64.b64encode(self.jpeg).decode()}" if self.jpeg else None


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


def render(styles: Styles, folder: Path, sections: Iterable[Section], **content: object) -> str:
    """Returns the page for this `folder`, without the sections that have nothing to show.

    A page gets passed around, so it has no absolute path. Its command works in the folder above its own.
    """

    def without_paths(value: object) -> object:
        if not isinstance(value, str) or isinstance(value, Markup):
            return value
        return shorten_paths(value.replace(str(folder.absolute()), folder.name))

    shown = [each for each in sections if each.tables or each.pictures or each.sheets]
    loader = jinja2.PackageLoader("calib_lightning.report", "")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, finalize=without_paths, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    return environment.get_template("page.html").render(styles=styles, sections=shown, **content)
