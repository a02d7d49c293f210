"""The one self-contained page."""

import base64
import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from calib_lightning.report.style import colour, is_predictor
from calib_lightning.report.tables import Table
from calib_lightning.store.files import replacing, write_text


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    png: str  # In base64.
    width: int  # In CSS pixels.


@dataclass
class Section:
    title: str
    tables: list[Table] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    note: str = ""


def save_figure(folder: Path, name: str, figure: Figure, caption: str) -> Picture:
    """Write `<name>.png` and `<name>.pdf`."""
    png = io.BytesIO()
    figure.savefig(png, format="png")
    figure.set_layout_engine("none")  # The layout is settled, and finding it again would double the time.
    with replacing(folder / f"{name}.png") as partial:
        partial.write_bytes(png.getvalue())
    with replacing(folder / f"{name}.pdf") as partial:
        figure.savefig(partial, format="pdf", metadata={"CreationDate": None})
    return Picture(name, caption, base64.b64encode(png.getvalue()).decode(), round(figure.get_figwidth() * 100))


def remove_stale_figures(folder: Path, sections: list[Section]) -> None:
    names = [picture.name for section in sections for picture in section.pictures]
    remove_stale(folder, [f"{name}.{kind}" for name in names for kind in ("png", "pdf")])


def remove_stale(folder: Path, current: list[str]) -> None:
    """Remove what an earlier report wrote and this one does not, as it may show old results. Other files stay."""
    index = folder / ".drawn"
    stale = set(index.read_text().split()).difference(current) if index.exists() else set()
    for path in folder.glob("*"):
        if path.name in stale:
            path.unlink()
    write_text(index, "\n".join(current))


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


def render(**content: object) -> str:
    loader = jinja2.PackageLoader("calib_lightning.report", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.get_template("page.html").render(colour=colour, is_predictor=is_predictor, **content)
