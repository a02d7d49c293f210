"""What all figures share: matplotlib's settings, rendering on every core, and the gallery of one page."""

import base64
import io
import math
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

_FONT_POINTS = 9  # The font size of the default style.
_MOST_LINES = 3  # The most lines that a wrapped name takes.
# Defaults, which give way to whatever the user has set.
_DEFAULT_STYLE: dict[Any, Any] = {
    "font.size": _FONT_POINTS,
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
# These override the user's style, since the figures rely on them.
_REQUIRED_STYLE: dict[Any, Any] = {
    "figure.constrained_layout.use": True,
    "figure.autolayout": False,
    # A "$" in a user's name is a dollar sign.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
}

# By format, the metadata that keeps the date out of a file, so that the same figure gives the same bytes.
_UNDATED_METADATA: dict[str, dict[str, None]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
_FOR_A_WORKER = 4  # The fewest figures that repay the start of a worker process.
_MOST_WORKERS = 8

_FIGURES_FOLDER = "figures"
_INDEX_FILE = ".made_from"  # The file in that folder that says what each figure was made from.
_PACKAGE = Path(__file__).parents[1]


class Gallery:
    """The figures of one page. Call `draw` for each and then `finish`, all within `figure_style`.

    Given a digest of the `inputs` of all its figures, it reuses the files that the same code made from those inputs in
    the same style. Unless the settings name the formats, those are the `usual_formats` and any that the folder has.
    """

    def __init__(
        self,
        files: OutputFolder,
        settings: ReportSettings,
        inputs: str | None = None,
        usual_formats: Sequence[str] = ("png",),
    ) -> None:
        if settings.formats is None:
            present = {Path(name).suffix[1:] for name in files.ours_in(_FIGURES_FOLDER)}
            formats = [suffix for suffix in ("png", "pdf", "svg") if suffix in {*usual_formats, *present}]
            settings = settings.model_copy(update={"formats": formats})
        self.settings = settings
        self._files = files
        self._folder = files.path / _FIGURES_FOLDER
        self._formats: list[str] = list(dict.fromkeys(["png", *(settings.formats or ())]))  # The page needs the PNG.
        self._origin = inputs and digest(inputs, settings.model_dump(), repr(current_style()), _fingerprint_code())
        self._unrendered: list[tuple[Picture, str, Figure]] = []  # Each with its key.
        self._written: set[str] = set()
        # By a figure's name, its key, its width and its files' checksums: as of last time, and as of now.
        self._old_index: dict[str, Any] = {}
        self._index: dict[str, Any] = {}
        if inputs:
            with suppress(OSError, UserError, KeyError):  # All are then drawn anew.
                self._old_index = read_json(self._folder / _INDEX_FILE, "figures")

    def draw(self, name: str, make: Callable[[], Figure | None], caption: str, also: object = None) -> list[Picture]:
        """Return the figure's picture in a list, which is empty if figures are off or `make` gives None.

        `make` is called only if no stored figure can be reused, and its picture is blank until `finish`. `also` is
        whatever the figure depends on beyond the gallery's `inputs`.
        """
        if not self.settings.figures:
            return []
        key = digest(self._origin, also)
        if contents := self._read_stored(name, key):
            picture = Picture(name, caption, self._old_index[name]["width"])
            self._save(picture, key, contents)
            return [picture]
        figure = make()
        if figure is None:
            return []
        picture = Picture(name, caption, round(figure.get_figwidth() * 100))
        self._unrendered.append((picture, key, figure))
        return [picture]

    def finish(self) -> None:
        """Render and save the new figures in each of `report.formats`, and remove those that are no longer drawn."""
        rendered = render_all([figure for *_, figure in self._unrendered], self._formats)
        bar = progress(rendered, "Drawing figures", total=len(self._unrendered), unit="figure")
        for (picture, key, _), contents in zip(self._unrendered, bar, strict=True):
            self._save(picture, key, contents)
        self._files.remove_stale(_FIGURES_FOLDER, self._written)
        if self._origin and self._index != self._old_index:
            write_json(self._folder / _INDEX_FILE, "figures", self._index)

    def _read_stored(self, name: str, key: str) -> dict[str, bytes] | None:
        """Return a figure's stored files by format, or None unless they were made under this key and are intact."""
        entry = self._old_index.get(name)
        if not entry or entry["key"] != key:
            return None
        try:
            contents = {suffix: (self._folder / f"{name}.{suffix}").read_bytes() for suffix in self._formats}
        except OSError:
            return None
        return contents if _checksums(contents) == entry["files"] else None

    def _save(self, picture: Picture, key: str, contents: dict[str, bytes]) -> None:
        """Write a figure's files, fill in its picture, and enter it in the index."""
        by_file_name = {f"{picture.name}.{suffix}": contents[suffix] for suffix in self.settings.formats or ()}
        for name, content in by_file_name.items():
            path = f"{_FIGURES_FOLDER}/{name}"
            if self._files.offer(path, content):
                picture.files.append(name)
                self._written.add(path)
        picture.png = base64.b64encode(contents["png"]).decode()
        self._index[picture.name] = {"key": key, "width": picture.width, "files": _checksums(contents)}


@contextmanager
def figure_style(sheets: Sequence[str] = ()) -> Iterator[None]:
    """Apply the package's style, under whatever the user has set in `matplotlibrc`, `rcParams` or style `sheets`."""
    defaults = {
        key: value
        for key, value in _DEFAULT_STYLE.items()
        if matplotlib.rcParams[key] == matplotlib.rcParamsDefault[key]
    }
    with matplotlib.style.context([defaults, *sheets, _REQUIRED_STYLE]):
        yield


def current_style() -> dict[str, Any]:
    """Return matplotlib's current settings, except those of the backend."""
    return {key: matplotlib.rcParams[key] for key in matplotlib.rcParams if not key.startswith("backend")}


def users_palette() -> list[str]:
    """Return the colour cycle of the current style, or an empty list if it is matplotlib's default."""
    cycle = matplotlib.rcParams["axes.prop_cycle"]
    is_default = cycle == matplotlib.rcParamsDefault["axes.prop_cycle"]
    return [] if is_default else [to_hex(colour) for colour in cycle.by_key().get("color", [])]


def scale_to_font(points: float) -> float:
    """Scale a size that suits the default style, in points or inches, to the current style's font size."""
    return points * matplotlib.rcParams["font.size"] / _FONT_POINTS


def wrap_name(name: str, width: int = 36) -> str:
    """Break a name into at most three lines. One that needs more loses its middle, which the tables still show."""
    if len(lines := textwrap.wrap(name, width)) > _MOST_LINES:
        lines = [*lines[: _MOST_LINES - 1], "…" + name[1 - width :]]
    return "\n".join(lines)


def make_rows_figure(names: Sequence[str], panels: int) -> tuple[Figure, Sequence[Axes]]:
    """Return a figure of empty panels side by side, with a labelled row for each name from the top down."""
    labels = [wrap_name(name) for name in names]
    row_height = 0.11 + scale_to_font(0.15) * (1 + max(label.count("\n") for label in labels))
    figure = Figure(figsize=(11, 1.05 + row_height * len(names)))
    grid = figure.subplots(1, panels, sharey=True, squeeze=False)[0]
    grid[0].set_yticks(range(len(names)), labels)
    grid[0].set_ylim(len(names) - 0.4, -0.6)
    for axes in grid:
        axes.locator_params(axis="x", nbins=4)
        axes.grid(True)
    return figure, grid


def add_legend_above(figure: Figure, lines: Mapping[str, Artist]) -> None:
    """Add a legend above the figure, in as many columns as fit. The figure grows by the rows after the first."""
    labels = [wrap_name(name) for name in lines]
    letters = max(len(line) for label in labels for line in label.split("\n"))
    columns = max(1, min(len(labels), int(figure.get_figwidth() / scale_to_font(0.7 + 0.07 * letters))))
    rows = math.ceil(len(labels) / columns) * (1 + max(label.count("\n") for label in labels))
    figure.set_figheight(figure.get_figheight() + scale_to_font(0.18) * (rows - 1))
    figure.legend(lines.values(), labels, loc="outside upper center", ncols=columns)


def render_all(figures: Sequence[Figure], formats: Sequence[str]) -> Iterator[dict[str, bytes]]:
    """Yield each figure's file contents by format, in order and in the current style. Many are done in parallel."""
    workers = min(_MOST_WORKERS, distributed.threads_or(cpu_count()), len(figures) // _FOR_A_WORKER)
    if workers < 2 or multiprocessing.parent_process():  # The other jobs of a sweep have the other cores.
        return (_render_figure(figure, formats) for figure in figures)
    style = current_style()
    fonts = font_manager.fontManager.ttflist
    return Parallel(workers, return_as="generator", pre_dispatch="all", batch_size=1, max_nbytes=None)(
        delayed(_render_in_worker)(figure, formats, style, fonts) for figure in figures
    )


def _render_in_worker(
    figure: Figure, formats: Sequence[str], style: dict[Any, Any], fonts: list[Any]
) -> dict[str, bytes]:
    """Render a figure with the `style` and `fonts` of the main process, which a worker does not inherit."""
    font_manager.fontManager.ttflist = fonts
    with matplotlib.rc_context(style):
        return _render_figure(figure, formats)


def _render_figure(figure: Figure, formats: Sequence[str]) -> dict[str, bytes]:
    """Return the figure's file contents by format.

    The layout is found once. With any engine left on the figure, even a dummy, each file would be drawn twice.
    """
    if isinstance(dpi := matplotlib.rcParams["savefig.dpi"], int | float):
        figure.set_dpi(dpi)
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    with matplotlib.rc_context({"figure.constrained_layout.use": False}):
        figure.set_layout_engine(None)
        files = {suffix: io.BytesIO() for suffix in formats}
        for suffix, file in files.items():
            figure.savefig(file, format=suffix, metadata=_UNDATED_METADATA.get(suffix))
    return {suffix: file.getvalue() for suffix, file in files.items()}


def _checksums(contents: dict[str, bytes]) -> dict[str, str]:
    return {name: digest(content) for name, content in contents.items()}


def _fingerprint_code() -> object:
    """Return what identifies the code behind a figure: matplotlib's version, and checksums of the source files."""
    paths = sorted(path for part in ("report", "analysis", "metrics") for path in _PACKAGE.glob(f"{part}/*.py"))
    return matplotlib.__version__, _checksums({str(path.relative_to(_PACKAGE)): path.read_bytes() for path in paths})
