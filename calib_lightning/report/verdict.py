"""The verdict as it is shown: one screen in the terminal, and one figure."""

import shutil
import textwrap

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from calib_lightning.analysis import TITLES, Findings, Verdict, clean_rows
from calib_lightning.metrics import HEADLINE
from calib_lightning.report.figures import font, wrap
from calib_lightning.report.tables import Cell, Table, number, print_table

CAPTION = (
    "The accuracy of {} with its 95% interval, and its mean confidence, on the clean images and on the worst of each "
    "kind. It is overconfident where the diamond lies to the right."
)
_ACCURACY, _CONFIDENCE = "#0072B2", "#D55E00"

_WIDEST, _MOST_ROWS, _MOST_SETS = 120, 10, 2
_NOTABLE = 0.01  # A gap between the accuracy and the balanced one.


def verdict_figure(verdict: Verdict) -> Figure:
    spots = [verdict.clean, *sorted(verdict.worst.values(), key=lambda each: -each.accuracy)]
    labels = [f"{wrap(each.name, 24)}\n{each.n:,} images" for each in spots]
    figure = Figure(figsize=(5.2, 0.8 + font(0.22) * sum(label.count("\n") + 1 for label in labels)))
    axes, places = figure.subplots(), range(len(spots))
    axes.hlines(places, [s.accuracy_low for s in spots], [s.accuracy_high for s in spots], _ACCURACY, linewidth=2)
    axes.plot([each.accuracy for each in spots], places, "o", color=_ACCURACY, markersize=6, label="Accuracy")
    hollow = {"color": _CONFIDENCE, "markerfacecolor": "none", "markersize": 7, "markeredgewidth": 1.4}
    axes.plot([each.confidence for each in spots], places, "D", label="Confidence", **hollow)  # type: ignore[arg-type]
    axes.set_yticks(places, labels)
    axes.set_ylim(len(spots) - 0.5, -0.5)
    axes.locator_params(axis="x", nbins=5, steps=[1, 2, 5, 10])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(True)
    figure.legend(loc="outside upper right", ncols=2)
    return figure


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
