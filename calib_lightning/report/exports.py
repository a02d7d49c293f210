"""A table for a paper or a spreadsheet."""

import re

import pandas as pd
from pylatexenc.latexencode import unicode_to_latex

from calib_lightning.report.tables import NAME_WIDTH, Table
from calib_lightning.store.files import as_text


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
