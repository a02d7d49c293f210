"""What all figures share: matplotlib's settings, sizes of text, and room for long names."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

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
