"""Tables as text, for the terminal and the page alike."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import pandas as pd
import rich.box
import rich.console
import rich.table
from rich.text import Text

from calib_lightning.report.labels import TITLES
from calib_lightning.store.predictors import PredictorInfo

NAME_WIDTH = 40  # Letters, after which a name goes on in the next line.
_METADATA = {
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
    text: str
    interval: str = ""
    parts: dict[str, float] = field(default_factory=dict)  # The interval's numbers, for a spreadsheet.
    is_name: bool = False  # A name may be broken over lines, and a number may not.


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    header: list[str]  # The first names the rows.
    rows: dict[str, list[Cell]]


def number(value: float) -> str:
    if pd.isna(value):
        return "n/a"
    return f"{value:.4f}" if abs(value) < 10 else f"{value:.2f}"


def metrics_table(title: str, caption: str, rows: pd.DataFrame, metrics: Sequence[str]) -> Table:
    def cell(row: pd.Series, metric: str) -> Cell:
        bounds = [number(row[key]) for key in (f"{metric}_low", f"{metric}_high") if pd.notna(row.get(key))]
        chance = f", chance {number(row['ece_chance'])}" if metric == "ece" and pd.notna(row.get("ece_chance")) else ""
        return Cell(number(row[metric]), "–".join(bounds) + chance)

    body = {str(name): [cell(row, metric) for metric in metrics] for name, row in rows.iterrows()}
    return Table(title, caption, ["Predictor", *(TITLES.get(metric, metric) for metric in metrics)], body)


def predictors_table(predictors: Sequence[PredictorInfo]) -> Table:
    shown = [fact for fact in _METADATA if any(fact in predictor.metadata for predictor in predictors)]
    body = {
        p.name: [Cell(f"{p.metadata[fact]:.4g}" if fact in p.metadata else "") for fact in shown] for p in predictors
    }
    caption = "Calibrators, and whatever is set to auto, are chosen on the validation split."
    return Table("Predictors", caption, ["Predictor", *(_METADATA[fact] for fact in shown)], body)


def members_table(runs: Sequence[dict[str, Any]]) -> Table:
    """`runs` is `method.runs` of an ensemble's config."""
    body = {
        f"{place}. {PurePath(run['run']).name}": [
            Cell(run["predictor"], is_name=True),
            Cell(number(run["validation_nll"])),
        ]
        for place, run in enumerate(runs, 1)
    }
    return Table("Members", "In the order in which they were chosen.", ["Run", "Predictor", "Validation NLL"], body)


def print_table(table: Table) -> None:
    title = textwrap.fill(table.title, 3 * NAME_WIDTH)
    width = max(map(len, title.split("\n")))
    shown = rich.table.Table(
        title=Text(title, "italic"), title_justify="left", box=rich.box.SIMPLE_HEAD, min_width=width
    )
    for heading in table.header:
        shown.add_column(Text("\n".join(textwrap.fill(line, NAME_WIDTH) for line in heading.split("\n"))))
    for name, cells in table.rows.items():
        texts = (Text.assemble(textwrap.fill(c.text, NAME_WIDTH), (f" {c.interval}".rstrip(), "dim")) for c in cells)
        shown.add_row(Text(textwrap.fill(name, NAME_WIDTH)), *texts)
    # Never narrower than the table, or digits would be cut off.
    rich.console.Console(width=1000, highlight=False).print(shown)
