"""The verdict as it is shown: one screen in the terminal, and one figure."""

import shutil
import textwrap

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from calib_lightning.analysis import METRIC_TITLES, Findings, Verdict, clean_rows
from calib_lightning.metrics import HEADLINE_METRICS
from calib_lightning.report.figures import scale_to_font, wrap_name
from calib_lightning.report.tables import Cell, Table, format_metric, print_table

VERDICT_CAPTION = (
    "The accuracy of {} with its 95% interval, and its mean confidence, on the clean images and on the worst of each "
    "kind. It is overconfident where the diamond lies to the right."
)
_ACCURACY_COLOUR = "#0072B2"
_CONFIDENCE_COLOUR = "#D55E00"

_WIDEST_LINE = 120  # The most letters in a printed line.
_MOST_ROWS = 10  # The most predictors in the printed table.
_MOST_SETS = 2  # The most further test sets in it.
_NOTABLE_GAP = 0.01  # Balanced accuracy is printed too if it differs from the accuracy by more than this.


def verdict_figure(verdict: Verdict) -> Figure:
    """Draw the recommended predictor's accuracy and confidence, on the clean images and on the worst of each kind."""
    subsets = [verdict.clean, *sorted(verdict.worst.values(), key=lambda subset: -subset.accuracy)]
    labels = [f"{wrap_name(subset.name, 24)}\n{subset.n:,} images" for subset in subsets]
    figure = Figure(figsize=(5.2, 0.8 + scale_to_font(0.22) * sum(label.count("\n") + 1 for label in labels)))
    axes = figure.subplots()
    places = range(len(subsets))
    lows = [subset.accuracy_low for subset in subsets]
    highs = [subset.accuracy_high for subset in subsets]
    accuracies = [subset.accuracy for subset in subsets]
    confidences = [subset.confidence for subset in subsets]
    axes.hlines(places, lows, highs, _ACCURACY_COLOUR, linewidth=2)
    axes.plot(accuracies, places, "o", color=_ACCURACY_COLOUR, markersize=6, label="Accuracy")
    hollow = {"color": _CONFIDENCE_COLOUR, "markerfacecolor": "none", "markersize": 7, "markeredgewidth": 1.4}
    axes.plot(confidences, places, "D", label="Confidence", **hollow)  # type: ignore[arg-type]
    axes.set_yticks(places, labels)
    axes.set_ylim(len(subsets) - 0.5, -0.5)
    axes.locator_params(axis="x", nbins=5, steps=[1, 2, 5, 10])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(True)
    figure.legend(loc="outside upper right", ncols=2)
    return figure


def print_verdict(verdict: Verdict, findings: Findings, advises: bool) -> None:
    """Print the verdict and a table of the main metrics. Unless it `advises`, the advice on shipping is left out."""
    if advises:
        print_sentences(verdict.sentences, verdict.next_step)
    else:
        print_sentences(verdict.findings, None)
    print_table(_overview_table(findings))


def print_sentences(sentences: list[str], next_step: tuple[str, str] | None) -> None:
    """Print the sentences as a list, and then the `next_step`: what it is for, and its command."""
    width = min(_WIDEST_LINE, shutil.get_terminal_size((_WIDEST_LINE, 0)).columns)
    print()
    for sentence in sentences:
        print(textwrap.fill(sentence, width, initial_indent="* ", subsequent_indent="  ", break_on_hyphens=False))
    if next_step:
        purpose, command = next_step
        print(f"* {purpose}:\n  {command}")
    print()


def _overview_table(findings: Findings) -> Table:
    """Return the terminal's table: each predictor's metrics on clean images, then its accuracy and ECE under shifts."""
    results = findings.results
    clean = clean_rows(results)
    metrics = list(HEADLINE_METRICS)
    if ((clean["balanced_accuracy"] - clean["accuracy"]).abs() > _NOTABLE_GAP).any():
        metrics.append("balanced_accuracy")
    if any(fitted.certified.is_set and fitted.certified.positive for fitted in findings.decisions.values()):
        metrics = ["auroc", "sensitivity", "specificity", *HEADLINE_METRICS]
    columns = {METRIC_TITLES[metric]: clean[metric].map(format_metric) for metric in metrics}

    shifted = list(results[results["source"] == "test_set"].groupby("shift"))[:_MOST_SETS]
    if findings.benchmarks:
        shifted.append(("Corrupted", findings.benchmarks[0].rows))
    if len(attacked := results[results["threat"].isin(["white_box", "worst"])]):
        shifted.append(("Worst attack", attacked.sort_values("accuracy").drop_duplicates("predictor")))
    for title, rows in shifted:
        means = rows.groupby("predictor")[["accuracy", "ece"]].mean()
        columns[f"{title}:\naccuracy / ECE"] = (
            means["accuracy"].map(format_metric) + " / " + means["ece"].map(format_metric)
        )

    # The recommended predictor always has a row, in its usual place.
    by_priority = list(dict.fromkeys([findings.recommendation.predictor.name, *clean.index]))
    shown = [name for name in clean.index if name in by_priority[:_MOST_ROWS]]
    body = {name: [Cell(column.get(name, "")) for column in columns.values()] for name in shown}
    count = f"{len(shown)} of {len(clean)} predictors. " if len(shown) < len(clean) else ""
    return Table(f"{count}The report has the intervals.", "", ["Predictor", *columns], body)
