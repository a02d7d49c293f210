"""The parts of a page, and their rendering into one self-contained HTML file by page.html."""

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
    """A rendered figure, as a page shows it."""

    name: str
    caption: str
    width: int  # In CSS pixels.
    png: str = ""  # In base64.
    files: list[str] = field(default_factory=list)  # Under figures/.


@dataclass(frozen=True)
class Thumbnail:
    """A small image in a sheet, with two lines of text under it."""

    jpeg: bytes | None  # None if the image is not available, or not to be shown.
    answer: str
    place: str  # Its path, or its row.

    @property
    def source(self) -> str | None:
        """The image as a data URL, if there is one."""
        return f"data:image/jpeg;base64,{base64.b64encode(self.jpeg).decode()}" if self.jpeg else None


@dataclass(frozen=True)
class Sheet:
    """A grid of thumbnails."""

    title: str
    caption: str
    thumbnails: list[Thumbnail]


@dataclass
class Section:
    """A part of a page that can be folded away."""

    title: str
    tables: list[Table] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    note: str = ""
    sheets: list[Sheet] = field(default_factory=list)


def render_page(styles: Styles, folder: Path, sections: Iterable[Section], **content: object) -> str:
    """Return the HTML of the page for this `folder`, without the sections that have nothing to show.

    `content` has the template's other variables. A page gets passed around, so it has no absolute path. Its command
    works in the folder above its own.
    """

    def without_paths(value: object) -> object:
        if not isinstance(value, str) or isinstance(value, Markup):
            return value
        return shorten_paths(value.replace(str(folder.absolute()), folder.name))

    shown = [section for section in sections if section.tables or section.pictures or section.sheets]
    loader = jinja2.PackageLoader("calib_lightning.report", "")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, finalize=without_paths, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    return environment.get_template("page.html").render(styles=styles, sections=shown, **content)
