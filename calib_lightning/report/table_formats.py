"""A table as the content of a file: Markdown, LaTeX or CSV."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

import pandas as pd
from pylatexenc.latexencode import unicode_to_latex

from calib_lightning.base import escape_formula
from calib_lightning.report.tables import Cell, Table

_LONGEST_NAME = 60  # The most letters of a name that LaTeX sets on one line.
_HEADING_WIDTH = 16  # The letters after which a column's title in LaTeX goes on in the next line.
_MOST_FLOATS = 16  # LaTeX can hold back only so many tables that wait for a page.
# A table that is wider than the line is shrunk to fit, in a document that has loaded graphicx.
_SHRINK_TO_FIT = [
    r"\providecommand{\resizebox}[3]{#3}%",
    r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
]
_PREAMBLE = [r"\documentclass{article}", r"\usepackage[margin=2cm]{geometry}", r"\usepackage{booktabs,graphicx}"]


def as_markdown(table: Table) -> str:
    """Return the table in Markdown, under its title and caption."""

    def escape(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|$&~]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))

    def entry(cell: Cell) -> str:
        text = f"**{escape(cell.text)}**" if cell.is_best else escape(cell.text)
        return f"{text} {escape(cell.interval)}".strip()

    rows = [map(escape, table.full_header), *([escape(name), *map(entry, cells)] for name, cells in table.rows.items())]
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    rule = "|---|" + "---:|" * (len(table.header) - 1)
    return "\n".join([f"**{escape(table.title)}.** {escape(table.caption)}", "", header, rule, *body, ""])


def as_latex(table: Table) -> str:
    """Return the table as a LaTeX float, which needs the booktabs package. Its label is `tab:` and the table's own."""
    names = [Cell(name, is_name=True) for name in table.rows]
    columns = [names, *zip(*table.rows.values(), strict=True)] if table.rows else [names] * len(table.header)
    body = [[name, *cells] for name, cells in zip(names, table.rows.values(), strict=True)]
    caption = _escape(f"{table.title}. {table.caption}")
    label = re.sub(r"[^A-Za-z0-9_.:-]+", "_", table.label)
    lines = [
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{caption}}}",
        *([rf"\label{{tab:{label}}}"] if label else []),
        r"\smallskip",
        *_SHRINK_TO_FIT,
        rf"\begin{{tabular}}{{{''.join(map(_alignment, columns))}}}",
        r"\toprule",
        *_group_lines(table.column_spans),
        _line(map(_heading, table.header)),
        r"\midrule",
        *(_line(map(_entry, row)) for row in body),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join([*lines, ""])


def as_latex_document(tables: Iterable[Table]) -> str:
    """Return a whole document of these tables, for pdflatex."""
    body = []
    for number, table in enumerate(tables, 1):
        body.append(as_latex(table).replace(r"\begin{table}", r"\begin{table}[!htp]", 1))
        if number % _MOST_FLOATS == 0:
            body.append(r"\clearpage")
    return "\n".join([*_PREAMBLE, r"\begin{document}", *body, r"\end{document}", ""])


def as_csv(table: Table) -> str:
    """Return the table as CSV. A standard deviation and the ends of an interval get columns of their own."""
    corner, *titles = table.full_header
    rows = []
    for name, cells in table.rows.items():
        row: dict[str, object] = {corner: escape_formula(name)}
        for title, cell in zip(titles, cells, strict=True):
            row[title] = escape_formula(cell.text) if cell.is_name else cell.text.removeprefix("+")
            row |= {f"{title} {key}": value for key, value in cell.parts.items()}
        rows.append(row)
    return (
        pd.DataFrame(rows).rename(columns=escape_formula).to_csv(index=False, float_format="%.4f", lineterminator="\n")
    )


def _escape(text: str) -> str:
    """Return LaTeX that prints the text as it is."""
    escaped = unicode_to_latex(" ".join(text.split()), unknown_char_policy="unihex", unknown_char_warning=False)
    return escaped.replace("|", r"\textbar{}")  # The default font has a dash in its place.


def _escape_name(name: str) -> str:
    """Escape a name, and let a long one break after every 12 letters of a word."""
    words = re.findall(r"\S{1,12}\s*", name) if len(name) > _LONGEST_NAME else [name]
    return r"\allowbreak{}".join(_escape(word) + (" " if word.endswith(" ") else "") for word in words).strip()


def _escape_numbers(text: str) -> str:
    """Escape numbers, with a true minus sign before those below zero."""
    return re.sub(r"(?<![\w.])-(?=\d)", "$-$", _escape(text))


def _entry(cell: Cell) -> str:
    text = _escape_name(cell.text) if cell.is_name else _escape_numbers(cell.text)
    if cell.is_best:
        text = rf"\textbf{{{text}}}"
    return rf"{text} {{\scriptsize {_escape_numbers(cell.interval)}}}" if cell.interval else text


def _heading(title: str) -> str:
    """Return a column's title, on several lines if it is long."""
    lines = textwrap.wrap(title.replace("=", "= "), _HEADING_WIDTH, break_long_words=len(title) > _LONGEST_NAME)
    if len(lines) < 2:
        return _escape(title)
    stacked = r"\\{}".join(_escape(line.replace("= ", "=")) for line in lines)
    return rf"\begin{{tabular}}[b]{{@{{}}c@{{}}}}{stacked}\end{{tabular}}"


def _line(entries: Iterable[str]) -> str:
    """Return a row. A bracket or a star at its start would be read as an option of the line before, without the {}."""
    return re.sub(r"^(?=[\[*])", "{}", " & ".join(entries)) + r" \\"


def _alignment(column: Sequence[Cell]) -> str:
    if any(cell.is_name and len(cell.text) > _LONGEST_NAME for cell in column):
        return r"p{0.4\linewidth}"
    return "l" if all(cell.is_name for cell in column) else "r"


def _group_lines(column_spans: Sequence[tuple[str, int]]) -> Iterator[str]:
    """Yield a row of titles that each span their group's columns, and the rules under them."""
    if not column_spans:
        return
    yield _line(["", *(rf"\multicolumn{{{width}}}{{c}}{{{_heading(title)}}}" for title, width in column_spans)])
    edges = accumulate((width for _, width in column_spans), initial=1)  # The last column before each group.
    yield " ".join(rf"\cmidrule(lr){{{before + 1}-{last}}}" for before, last in pairwise(edges))
