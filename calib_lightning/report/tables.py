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

from calib_lightning.analysis import TITLES
from calib_lightning.base import as_text
from calib_lightning.runs import PredictorInfo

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


def _rows(table: Table) -> list[list[str]]:
    body = [[name, *(f"{cell.text} {cell.interval}".strip() for cell in cells)] for name, cells in table.rows.items()]
    return [table.header, *body]


def as_markdown(table: Table) -> str:
    def text(cell: str) -> str:
        return re.sub(r"[\\`*\[\]<>|$&~]|\b_|_\b", r"\\\g<0>", " ".join(cell.split()))

    header, *body = (f"| {' | '.join(map(text, row))} |" for row in _rows(table))
    rule = "|---|" + "---:|" * (len(table.header) - 1)
    return "\n".join([f"**{text(table.title)}.** {text(table.caption)}", "", header, rule, *body, ""])


def as_latex(table: Table) -> str:
    """It needs the booktabs package."""

    def text(cell: str) -> str:
        return unicode_to_latex(" ".join(cell.split()), unknown_char_policy="unihex", unknown_char_warning=False)

    def breakable(cell: str) -> str:
        words = re.findall(r"\S{1,12}\s*", cell) if len(cell) > NAME_WIDTH else [cell]
        return r"\allowbreak{}".join(text(word) + " " * word.endswith(" ") for word in words).strip()

    header, *body = (" & ".join(map(breakable, row)) + r" \\" for row in _rows(table))
    columns = [
        r"p{0.25\linewidth}" if max(map(len, column)) > NAME_WIDTH else "r" if index else "l"
        for index, column in enumerate(zip(*_rows(table), strict=True))
    ]
    opening = [r"\begin{table}", r"\centering\small", rf"\caption{{{text(f'{table.title}. {table.caption}')}}}"]
    opening.append(rf"\begin{{tabular}}{{{''.join(columns)}}}")
    closing = [r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]
    return "\n".join([*opening, r"\toprule", header, r"\midrule", *body, *closing])


def as_csv(table: Table) -> str:
    """Numbers stand alone in their cells: a deviation or the ends of an interval get columns of their own."""
    rows = []
    for name, cells in table.rows.items():
        row: dict[str, object] = {table.header[0]: as_text(name)}
        for title, cell in zip(table.header[1:], cells, strict=True):
            row[title] = as_text(cell.text) if cell.is_name else cell.text.removeprefix("+")
            row |= {f"{title} {key}": value for key, value in cell.parts.items()}
        rows.append(row)
    return pd.DataFrame(rows).rename(columns=as_text).to_csv(index=False, float_format="%.4f", lineterminator="\n")
