"""What all figures share: matplotlib's settings, rendering on every core, and the gallery of one page."""

import base64
import io
import multiprocessing
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import matplotlib
import matplotlib.style
from joblib import Parallel, cpu_count, delayed
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from calib_lightning.base import OutputFolder, UserError, digest, distributed, progress, read_json, write_json
from calib_lightning.report.page import Picture
from calib_lightning.report.settings import ReportSettings

_POINTS, _LINES = 9, 3
_OUR_STYLE: dict[Any, Any] = {
    "font.size": _POINTS,
    "axes.titlesize": "medium",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "lines.markersize": 4.5,
    "lines.linewidth": 1.3,
    "savefig.dpi": 130,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "svg.hashsalt": "calib_lightning",  # Without one, an SVG file differs each time.
}
_IN_ANY_STYLE: dict[Any, Any] = {
    "figure.constrained_layout.use": True,
    "figure.autolayout": False,
    # A "$" in a user's name is a dollar sign.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
}

_UNDATED: dict[str, dict[str, None]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
_FOR_A_WORKER, _MOST_WORKERS = 4, 8  # With fewer figures, it would not repay its start.

_FIGURES, _INDEX = "figures", ".made_from"
_PACKAGE = Path(__file__).parents[1]


@contextmanager
def figure_style(sheets: Sequence[str] = ()) -> Iterator[None]:
    """Our look, under whatever the user has changed: in `matplotlibrc`, in `rcParams` or by these style `sheets`."""
    untouched = {
        key: ours for key, ours in _OUR_STYLE.items() if matplotlib.rcParams[key] == matplotlib.rcParamsDefault[key]
    }
    with matplotlib.style.context([untouched, *sheets, _IN_ANY_STYLE]):
        yield


def users_palette() -> list[str]:
    """The colours of the current style, if it has any of its own."""
    cycle = matplotlib.rcParams["axes.prop_cycle"]
    is_default = cycle == matplotlib.rcParamsDefault["axes.prop_cycle"]
    return [] if is_default else [to_hex(colour) for colour in cycle.by_key().get("color", [])]


def font(points: float) -> float:
    """The size of text that has this many points in our own style."""
    return points * matplotlib.rcParams["font.size"] / _POINTS


def wrap(name: str, width: int = 36) -> str:
    """In at most three lines. A name that needs more loses its middle, which the tables still show."""
    if len(lines := textwrap.wrap(name, width)) > _LINES:
        lines = [*lines[: _LINES - 1], "…" + name[1 - width :]]
    return "\n".join(lines)


def rows_figure(names: Sequence[str], panels: int) -> tuple[Figure, Sequence[Axes]]:
    """Panels side by side, with a row for each name from the top down."""
    labels = [wrap(name) for name in names]
    height = 0.11 + font(0.15) * (1 + max(label.count("\n") for label in labels))
    figure = Figure(figsize=(11, 1.05 + height * len(names)))
    grid = figure.subplots(1, panels, sharey=True)
    grid[0].set_yticks(range(len(names)), labels)
    grid[0].set_ylim(len(names) - 0.4, -0.6)
    for axes in grid:
        axes.locator_params(axis="x", nbins=4)
        axes.grid(True)
    return figure, grid


def legend_above(figure: Figure, lines: Mapping[str, Artist]) -> None:
    """In as many columns as fit the figure, which grows by the rows after the first."""
    labels = [wrap(name) for name in lines]
    letters = max(len(line) for label in labels for line in label.split("\n"))
    columns = max(1, min(len(labels), int(figure.get_figwidth() / font(0.7 + 0.07 * letters))))
    rows = -(-len(labels) // columns) * (1 + max(label.count("\n") for label in labels))
    figure.set_figheight(figure.get_figheight() + font(0.18) * (rows - 1))
    figure.legend(lines.values(), labels, loc="outside upper center", ncols=columns)


def current_style() -> dict[str, Any]:
    return {key: matplotlib.rcParams[key] for key in matplotlib.rcParams if not key.startswith("backend")}


def render_all(figures: Sequence[Figure], formats: Sequence[str]) -> Iterator[dict[str, bytes]]:
    """Each figure's files by format, in order and in the current style."""
    workers = min(_MOST_WORKERS, distributed.threads_or(cpu_count()), len(figures) // _FOR_A_WORKER)
    if workers < 2 or multiprocessing.parent_process():  # The other jobs of a sweep have the other cores.
        return (_rendered(figure, formats) for figure in figures)
    look = current_style(), font_manager.fontManager.ttflist
    return Parallel(workers, return_as="generator", pre_dispatch="all", batch_size=1, max_nbytes=None)(
        delayed(_rendered_like)(figure, formats, *look) for figure in figures
    )


def _rendered_like(figure: Figure, formats: Sequence[str], style: dict[Any, Any], fonts: list[Any]) -> dict[str, bytes]:
    font_manager.fontManager.ttflist = fonts
    with matplotlib.rc_context(style):
        return _rendered(figure, formats)


def _rendered(figure: Figure, formats: Sequence[str]) -> dict[str, bytes]:
    """The layout is found once. With any engine left on it, even a dummy, each file would be drawn twice."""
    if isinstance(dpi := matplotlib.rcParams["savefig.dpi"], int | float):
        figure.set_dpi(dpi)
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    with matplotlib.rc_context({"figure.constrained_layout.use": False}):
        figure.set_layout_engine(None)
        files = {kind: io.BytesIO() for kind in formats}
        for kind, file in files.items():
            figure.savefig(file, format=kind, metadata=_UNDATED.get(kind))
    return {kind: file.getvalue() for kind, file in files.items()}


class Gallery:
    """Draw and finish within `figure_style`.

    With a digest of the `inputs` of all its figures, it reuses those that the same code made of them in today's style.
    """

    def __init__(self, files: OutputFolder, settings: ReportSettings, inputs: str | None = None) -> None:
        self.settings, self._files = settings, files
        self._folder, self._written = files.path / _FIGURES, set[str]()
        self._formats: list[str] = [*dict.fromkeys(["png", *settings.formats])]  # The page needs the first.
        self._origin = inputs and digest(inputs, settings.model_dump(), repr(current_style()), _code())
        self._waiting: list[tuple[Picture, str, Figure]] = []
        self._known: dict[str, Any] = {}
        self._index: dict[str, Any] = {}
        with suppress(OSError, UserError, KeyError):  # All are then drawn anew.
            self._known = read_json(self._folder / _INDEX, "figures") if inputs else {}

    def draw(self, name: str, make: Callable[[], Figure | None], caption: str, also: object = None) -> list[Picture]:
        """Its picture, if there is a figure, which `finish` fills in. `also` is what it shows beyond the `inputs`."""
        if not self.settings.figures:
            return []
        key = digest(self._origin, also)
        if contents := self._stored(name, key):
            self._save(picture := Picture(name, caption, self._known[name]["width"]), key, contents)
        elif (figure := make()) is not None:
            self._waiting.append((picture := Picture(name, caption, round(figure.get_figwidth() * 100)), key, figure))
        else:
            return []
        return [picture]

    def finish(self) -> None:
        """Saves each figure in each of `report.formats`."""
        rendered = render_all([figure for *_, figure in self._waiting], self._formats)
        bar = progress(rendered, "Drawing figures", total=len(self._waiting), unit="figure")
        for (picture, key, _), contents in zip(self._waiting, bar, strict=True):
            self._save(picture, key, contents)
        self._files.remove_stale(_FIGURES, self._written)
        if self._origin and self._index != self._known:
            write_json(self._folder / _INDEX, "figures", self._index)

    def _stored(self, name: str, key: str) -> dict[str, bytes] | None:
        with suppress(OSError):
            if (known := self._known.get(name)) and known["key"] == key:
                contents = {kind: (self._folder / f"{name}.{kind}").read_bytes() for kind in self._formats}
                return contents if _checksums(contents) == known["files"] else None
        return None

    def _save(self, picture: Picture, key: str, contents: dict[str, bytes]) -> None:
        names = {f"{picture.name}.{kind}": contents[kind] for kind in self.settings.formats}
        picture.files = [name for name, content in names.items() if self._files.offer(f"{_FIGURES}/{name}", content)]
        self._written.update(f"{_FIGURES}/{name}" for name in picture.files)
        picture.png = base64.b64encode(contents["png"]).decode()
        self._index[picture.name] = {"key": key, "width": picture.width, "files": _checksums(contents)}


def _checksums(contents: dict[str, bytes]) -> dict[str, str]:
    return {name: digest(content) for name, content in contents.items()}


def _code() -> object:
    paths = sorted(path for part in ("report", "analysis", "metrics") for path in _PACKAGE.glob(f"{part}/*.py"))
    return matplotlib.__version__, _checksums({str(path.relative_to(_PACKAGE)): path.read_bytes() for path in paths})
