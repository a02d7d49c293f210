"""Tables of formatted cells, made from numbers, and printed to the terminal. `table_formats.py` writes their files."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import PurePath
from typing import Any, Literal

import numpy as np
import pandas as pd
import rich.box
import rich.console
import rich.table
from rich.text import Text

from calib_lightning.analysis import METRIC_TITLES
from calib_lightning.runs import PredictorInfo

NAME_WIDTH = 40  # The letters after which a name goes on in the next line.
# The facts in a predictor's metadata that are shown, with their columns' titles.
_METADATA_TITLES = {
    "members": "Members",
    "observations": "Observations",
    "scale": "Scale",
    "prior_precision": "Prior precision",
    "temperature": "Temperature",
    "calibrator_precision": "Calibrator's prior",
    "validation_nll": "Validation NLL",
}


@dataclass(frozen=True)
class Cell:
    """One entry of a table: its text, and an interval or a remark that follows in small type."""

    text: str
    interval: str = ""
    parts: dict[str, float] = field(default_factory=dict)  # The interval's numbers, for a spreadsheet.
    is_name: bool = False  # A name may be broken over lines, and a number may not.
    is_best: bool = False  # It is set in bold.


@dataclass(frozen=True)
class Table:
    """A table of formatted cells, with its rows by name."""

    title: str
    caption: str
    header: list[str]  # The first title is that of the rows' names.
    rows: dict[str, list[Cell]]
    label: str = ""  # What LaTeX refers to it by, after `tab:`.
    column_groups: Sequence[str] = ()  # If there are any, a title above each column but the first. Equal ones merge.

    @property
    def column_spans(self) -> list[tuple[str, int]]:
        """Each group's title, and its number of columns."""
        return [(title, len(list(columns))) for title, columns in groupby(self.column_groups)]

    @property
    def full_header(self) -> list[str]:
        """The columns' titles, each after that of its group."""
        if not self.column_groups:
            return self.header
        corner, *titles = self.header
        return [corner, *(f"{group}: {title}" for group, title in zip(self.column_groups, titles, strict=True))]


def number_cell(
    value: float, deviation: float = math.nan, *, percent: bool = False, decimals: int = 4, is_best: bool = False
) -> Cell:
    """Return the cell of a number and its standard deviation. In `percent`, two of the `decimals` precede the point."""
    if pd.isna(value):
        return Cell("n/a")
    scale, decimals = (100, max(decimals - 2, 0)) if percent else (1, decimals)
    spread = "" if pd.isna(deviation) else f"± {scale * deviation:.{decimals}f}"
    return Cell(f"{scale * value:.{decimals}f}", spread, {"std": scale * deviation}, is_best=is_best)


def grid_table(cells: pd.DataFrame, title: str, caption: str = "", label: str = "") -> Table:
    """Return a table of a frame of `Cell`s, in which a missing one is left blank.

    The levels of the index are joined into each row's name, under their own names. Of two levels of columns, the
    first spans the second.
    """

    def joined(key: object) -> str:
        return ", ".join(map(str, key)) if isinstance(key, tuple) else str(key)

    rows = {
        joined(key): [cell if isinstance(cell, Cell) else Cell("") for cell in row] for key, row in cells.iterrows()
    }
    corner = ", ".join(str(name) for name in cells.index.names if name)
    if cells.columns.nlevels == 1:
        return Table(title, caption, [corner, *map(joined, cells.columns)], rows, label)
    titles = [joined(key[1:]) for key in cells.columns]
    return Table(title, caption, [corner, *titles], rows, label, [str(key[0]) for key in cells.columns])


def numbers_table(
    means: pd.DataFrame,
    title: str,
    caption: str = "",
    label: str = "",
    *,
    deviations: pd.DataFrame | None = None,
    percent: bool = False,
    decimals: int = 4,
    best: Literal["highest", "lowest"] | None = None,
) -> Table:
    """Return a table of one metric's `means`, laid out as by `grid_table`. `deviations` has the same rows and columns.

    The `best` of each row is bold, with any that print the same. For other rules, give `grid_table` your own cells.

    Example:
        ```python
        means = results.pivot_table("accuracy", index="shift", columns="predictor")
        latex = as_latex(numbers_table(means, "Accuracy (%)", label="accuracy", percent=True, best="highest"))
        ```
    """
    deviations = means * math.nan if deviations is None else deviations.reindex_like(means)
    formatted = partial(number_cell, percent=percent, decimals=decimals)
    rows = []
    for (_, values), (_, spreads) in zip(means.iterrows(), deviations.iterrows(), strict=True):
        winner = formatted(values.max() if best == "highest" else values.min()).text if best else None
        rows.append(
            [
                formatted(value, spread, is_best=formatted(value).text == winner)
                for value, spread in zip(values, spreads, strict=True)
            ]
        )
    return grid_table(pd.DataFrame(np.array(rows, object), means.index, means.columns), title, caption, label)


def format_metric(value: float) -> str:
    """Format a metric with four decimals, or with two from 10 upwards."""
    if pd.isna(value):
        return "n/a"
    return f"{value:.4f}" if abs(value) < 10 else f"{value:.2f}"


def metrics_table(title: str, caption: str, rows: pd.DataFrame, metrics: Sequence[str]) -> Table:
    """Return a table of these `metrics`, with their intervals where `rows` has any. Its index names the rows."""

    def cell(row: pd.Series, metric: str) -> Cell:
        bounds = [format_metric(row[key]) for key in (f"{metric}_low", f"{metric}_high") if pd.notna(row.get(key))]
        chance = (
            f", chance {format_metric(row['ece_chance'])}"
            if metric == "ece" and pd.notna(row.get("ece_chance"))
            else ""
        )
        return Cell(format_metric(row[metric]), "–".join(bounds) + chance)

    body = {str(name): [cell(row, metric) for metric in metrics] for name, row in rows.iterrows()}
    return Table(title, caption, ["Predictor", *(METRIC_TITLES.get(metric, metric) for metric in metrics)], body)


def predictors_table(predictors: Sequence[PredictorInfo]) -> Table:
    """Return a table of what was set or fitted for each predictor, such as its members and its temperature."""
    shown = [fact for fact in _METADATA_TITLES if any(fact in predictor.metadata for predictor in predictors)]
    body = {
        predictor.name: [
            Cell(f"{predictor.metadata[fact]:.4g}" if fact in predictor.metadata else "") for fact in shown
        ]
        for predictor in predictors
    }
    caption = "Calibrators, and whatever is set to auto, are chosen on the validation split."
    return Table("Predictors", caption, ["Predictor", *(_METADATA_TITLES[fact] for fact in shown)], body)


def members_table(runs: Sequence[dict[str, Any]]) -> Table:
    """Return a table of the runs that an ensemble was made from. `runs` is `method.runs` of its config."""
    body = {
        f"{place}. {PurePath(run['run']).name}": [
            Cell(run["predictor"], is_name=True),
            Cell(format_metric(run["validation_nll"])),
        ]
        for place, run in enumerate(runs, 1)
    }
    return Table("Members", "In the order in which they were chosen.", ["Run", "Predictor", "Validation NLL"], body)


def print_table(table: Table) -> None:
    """Print a table to the terminal, without its caption."""
    title = textwrap.fill(table.title, 3 * NAME_WIDTH)
    width = max(map(len, title.split("\n")))
    rich_table = rich.table.Table(
        title=Text(title, "italic"), title_justify="left", box=rich.box.SIMPLE_HEAD, min_width=width
    )
    for heading in table.full_header:
        rich_table.add_column(Text("\n".join(textwrap.fill(line, NAME_WIDTH) for line in heading.split("\n"))))
    for name, cells in table.rows.items():
        texts = (
            Text.assemble(
                (textwrap.fill(cell.text, NAME_WIDTH), "bold" if cell.is_best else ""),
                (f" {cell.interval}".rstrip(), "dim"),
            )
            for cell in cells
        )
        rich_table.add_row(Text(textwrap.fill(name, NAME_WIDTH)), *texts)
    # Never narrower than the table, or digits would be cut off.
    rich.console.Console(width=1000, highlight=False).print(rich_table)
