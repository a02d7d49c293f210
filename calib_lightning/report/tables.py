"""Tables as text: for the terminal, the page, a paper or a spreadsheet."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import pandas as pd
import rich.box
import rich.console
import rich.table
from pylatexenc.latexencode import unicode_to_latex
from rich.text import Text

from calib_lightning.analysis import METRIC_TITLES
from calib_lightning.base import escape_formula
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


@dataclass(frozen=True)
class Table:
    """A table of formatted cells, with its rows by name."""

    title: str
    caption: str
    header: list[str]  # The first title is that of the rows' names.
    rows: dict[str, list[Cell]]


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
    for heading in table.header:
        rich_table.add_column(Text("\n".join(textwrap.fill(line, NAME_WIDTH) for line in heading.split("\n"))))
    for name, cells in table.rows.items():
        texts = (
            Text.assemble(textwrap.fill(cell.text, NAME_WIDTH), (f" {cell.interval}".rstrip(), "dim")) for cell in cells
        )
        rich_table.add_row(Text(textwrap.fill(name, NAME_WIDTH)), *texts)
    # Never narrower than the table, or digits would be cut off.
    rich.console.Console(width=1000, highlight=False).print(rich_table)


def as_markdown(table: Table) -> str:
    """Return the table in Markdown, under its title and caption."""

    def escape(cell: str) -> str:
        return re.sub(r"[\\`*\[\]<>|$&~]|\b_|_\b", r"\\\g<0>", " ".join(cell.split()))

    header, *body = (f"| {' | '.join(map(escape, row))} |" for row in _text_rows(table))
    rule = "|---|" + "---:|" * (len(table.header) - 1)
    return "\n".join([f"**{escape(table.title)}.** {escape(table.caption)}", "", header, rule, *body, ""])


def as_latex(table: Table) -> str:
    """Return the table in LaTeX, which needs the booktabs package."""

    def escape(text: str) -> str:
        return unicode_to_latex(" ".join(text.split()), unknown_char_policy="unihex", unknown_char_warning=False)

    def escape_with_breaks(cell: str) -> str:
        """Escape a cell, and let a long one break after every 12 letters of a word."""
        words = re.findall(r"\S{1,12}\s*", cell) if len(cell) > NAME_WIDTH else [cell]
        return r"\allowbreak{}".join(escape(word) + (" " if word.endswith(" ") else "") for word in words).strip()

    def alignment(index: int, column: Sequence[str]) -> str:
        if max(map(len, column)) > NAME_WIDTH:
            return r"p{0.25\linewidth}"
        return "l" if index == 0 else "r"

    rows = _text_rows(table)
    header, *body = (" & ".join(map(escape_with_breaks, row)) + r" \\" for row in rows)
    alignments = "".join(alignment(index, column) for index, column in enumerate(zip(*rows, strict=True)))
    caption = escape(f"{table.title}. {table.caption}")
    opening = [r"\begin{table}", r"\centering\small", rf"\caption{{{caption}}}", rf"\begin{{tabular}}{{{alignments}}}"]
    closing = [r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]
    return "\n".join([*opening, r"\toprule", header, r"\midrule", *body, *closing])


def as_csv(table: Table) -> str:
    """Return the table as CSV. A standard deviation and the ends of an interval get columns of their own."""
    rows = []
    for name, cells in table.rows.items():
        row: dict[str, object] = {table.header[0]: escape_formula(name)}
        for title, cell in zip(table.header[1:], cells, strict=True):
            row[title] = escape_formula(cell.text) if cell.is_name else cell.text.removeprefix("+")
            row |= {f"{title} {key}": value for key, value in cell.parts.items()}
        rows.append(row)
    return (
        pd.DataFrame(rows).rename(columns=escape_formula).to_csv(index=False, float_format="%.4f", lineterminator="\n")
    )


def _text_rows(table: Table) -> list[list[str]]:
    """Return the header and every row as plain text, with each interval after its number."""
    body = [[name, *(f"{cell.text} {cell.interval}".strip() for cell in cells)] for name, cells in table.rows.items()]
    return [table.header, *body]
