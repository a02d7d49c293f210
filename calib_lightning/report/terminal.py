"""The one screen that a run prints: its verdict, and a row for each predictor."""

import shutil
import textwrap

from calib_lightning.metrics.paired import HEADLINE
from calib_lightning.report.findings import Findings
from calib_lightning.report.labels import TITLES
from calib_lightning.report.results import clean_rows
from calib_lightning.report.tables import Cell, Table, number, print_table
from calib_lightning.report.verdict import Verdict

_WIDEST, _MOST_ROWS, _MOST_SETS = 120, 10, 2
_NOTABLE = 0.01  # A gap between the accuracy and the balanced one.


def print_verdict(verdict: Verdict, found: Findings, advises: bool) -> None:
    if advises:
        print_sentences(verdict.sentences, verdict.next_step)
    else:
        print_sentences(verdict.findings, None)
    print_table(_overview(found))


def print_sentences(sentences: list[str], next_step: tuple[str, str] | None) -> None:
    width = min(_WIDEST, shutil.get_terminal_size((_WIDEST, 0)).columns)
    print()
    for sentence in sentences:
        print(textwrap.fill(sentence, width, initial_indent="* ", subsequent_indent="  ", break_on_hyphens=False))
    if next_step:
        print("* {}:\n  {}".format(*next_step))
    print()


def _overview(found: Findings) -> Table:
    results, clean = found.results, clean_rows(found.results)
    is_uneven = ((clean["balanced_accuracy"] - clean["accuracy"]).abs() > _NOTABLE).any()
    columns = {TITLES[name]: clean[name].map(number) for name in HEADLINE + ["balanced_accuracy"] * bool(is_uneven)}
    shifted = list(results[results["source"] == "test_set"].groupby("shift"))[:_MOST_SETS]
    shifted += [("Corrupted", each.rows) for each in found.benchmarks[:1]]
    if len(attacked := results[results["threat"].isin(["white_box", "worst"])]):
        shifted.append(("Worst attack", attacked.sort_values("accuracy").drop_duplicates("predictor")))
    for title, rows in shifted:
        means = rows.groupby("predictor")[["accuracy", "ece"]].mean()
        columns[f"{title}:\naccuracy / ECE"] = means["accuracy"].map(number) + " / " + means["ece"].map(number)

    first = dict.fromkeys([found.recommendation.predictor.name, *clean.index])
    shown = [name for name in clean.index if name in list(first)[:_MOST_ROWS]]
    body = {name: [Cell(column.get(name, "")) for column in columns.values()] for name in shown}
    some = f"{len(shown)} of {len(clean)} predictors. " * (len(shown) < len(clean))
    return Table(f"{some}The report has the intervals.", "", ["Predictor", *columns], body)
