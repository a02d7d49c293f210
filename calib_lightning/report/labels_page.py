"""Everything that a run with several labels shows: results.csv, summary.json, the figures and report.html."""

import math
from collections.abc import Callable
from dataclasses import replace

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from calib_lightning.analysis import ADVICE_TITLES, LabelFindings, LabelsVerdict, describe_missing_cut, percent
from calib_lightning.base import as_utf8, csv_bytes, log
from calib_lightning.metrics import SCREENING_METRICS
from calib_lightning.report.figures import Gallery, figure_style, scale_to_font, wrap_name
from calib_lightning.report.page import Section, render_page
from calib_lightning.report.screening import draw_positive_reliability, draw_roc
from calib_lightning.report.settings import ReportSettings
from calib_lightning.report.style import Styles
from calib_lightning.report.tables import Cell, Table, metrics_table, print_table
from calib_lightning.report.verdict import print_sentences
from calib_lightning.runs import RunFolder

_PANELS_IN_A_ROW = 5
_MOST_PANELS = 40  # Of more labels, those with the lowest AUROC are drawn.
_RATES_CAPTION = (
    "On the test rows, with 95% intervals. An image is flagged if its calibrated probability reaches the cut. "
    "Precision is at decision.prevalence, or else at the test rows' own. The mean leaves out each n/a."
)
_UNPROMISED_NOTE = " A cut with a * promises nothing."
_ROC_CAPTION = "The orange point is the label's cut, with 95% intervals, and grey is what chance gives."
_RELIABILITY_CAPTION = (
    "For each label's recommended predictor, in 15 bins of equal mass, with 95% intervals, at the test rows' "
    "prevalence. Each panel has its own scale. Under the grey line, the probabilities are too high."
)


def publish_labels(run: RunFolder, settings: ReportSettings, confidence: float) -> None:
    """Write the run's table, summary, figures and page, and print the verdict. `confidence` is each promise's."""
    run.refuse_users_files()
    verdict = LabelsVerdict.of(run.records, settings.resamples, confidence)
    run.files.offer(run.results.name, csv_bytes(verdict.results))
    run.files.offer(run.verdict.name, as_utf8(verdict.as_json()))

    drawn = [label for label in verdict.labels if label.has_both_kinds]
    note = ""
    if len(drawn) > _MOST_PANELS:
        drawn = sorted(drawn, key=lambda label: label.row["auroc"])[:_MOST_PANELS]
        note = f" These are the {_MOST_PANELS} labels with the lowest AUROC."
    with figure_style(settings.style):
        gallery = Gallery(run.files, settings)
        curves = gallery.draw(
            "labels_roc", lambda: _panels(drawn, _draw_roc, "1 − specificity", "Sensitivity"), _ROC_CAPTION + note
        )
        reliability = gallery.draw(
            "labels_reliability",
            lambda: _panels(drawn, _draw_reliability, "Probability", "Share that is positive"),
            _RELIABILITY_CAPTION + note,
        )
        gallery.finish()
    rates = _rates_table(verdict)
    about = run.records.about()
    page = render_page(
        Styles({}),
        run.path,
        title=about.title,
        subtitle=about.subtitle,
        summary=verdict.sentences,
        warnings=about.warnings,
        sections=[
            Section("Finding each label", [rates], curves),
            Section("Advice for each label", [_advice_table(verdict)]),
            Section("Calibration", [_calibration_table(verdict)], reliability),
        ],
        all_open=True,
        config=run.config.read_text(encoding="utf-8"),
    )
    run.files.write(run.report.name, as_utf8(page))

    print_sentences(verdict.sentences, None)
    without_intervals = {name: [Cell(cell.text) for cell in cells] for name, cells in rates.rows.items()}
    note = _UNPROMISED_NOTE if _UNPROMISED_NOTE in rates.caption else ""
    print_table(replace(rates, title=f"The report has the intervals.{note}", rows=without_intervals))
    for warning in about.warnings:
        log.warning("%s", warning)
    log.info("Report: %s", run.report)


def _rates_table(verdict: LabelsVerdict) -> Table:
    """Return each label's areas, cut and rates at that cut, and last their mean."""

    def metric(row: pd.Series, name: str) -> Cell:
        if pd.isna(row.get(name)):
            return Cell("n/a")
        has_interval = pd.notna(row.get(f"{name}_low"))
        return Cell(f"{row[name]:.3f}", f"{row[f'{name}_low']:.3f}–{row[f'{name}_high']:.3f}" if has_interval else "")

    decisions = {label.name: label.fitted.shipped for label in verdict.labels}
    unpromised = [
        name for name, decision in decisions.items() if decision.settings.promise and decision.basis == "none"
    ]
    body = {}
    for _, row in verdict.results[verdict.results["recommended"]].iterrows():
        auroc, average_precision, *rates = (metric(row, name) for name in SCREENING_METRICS)
        mark = "*" if row["label"] in unpromised else ""
        cut = Cell("" if pd.isna(row["cut"]) else percent(row["cut"], 3) + mark)
        body[row["label"]] = [auroc, average_precision, cut, *rates]
    header = ["Label", "AUROC", "Average precision", "Cut", "Sensitivity", "Specificity", "Precision"]
    return Table("", _RATES_CAPTION + (_UNPROMISED_NOTE if unpromised else ""), header, body)


def _advice_table(verdict: LabelsVerdict) -> Table:
    """Return each label's advice and its reasons, with what its cut does to 1,000 images."""

    def cells(label: LabelFindings) -> list[Cell]:
        reasons = ", and ".join(label.advice.reasons)
        why = f"{reasons[0].upper()}{reasons[1:]}."
        decision = label.fitted.certified
        if decision.settings.promise and decision.log_odds_cut is None:
            why += f" {describe_missing_cut(label.fitted)}"
        counts = label.screen.flagged_per_1000, label.screen.missed_per_1000
        return [
            Cell(ADVICE_TITLES[label.advice.advice]),
            Cell(f"{label.row['positives']:,}", f"of {label.row['n']:,}"),
            *(Cell("n/a" if pd.isna(count) else f"{count:.1f}") for count in counts),
            Cell(why, is_name=True),
        ]

    caption = "Flagged and missed are of 1,000 images, at decision.prevalence or else at the test rows' own."
    body = {label.name: cells(label) for label in verdict.labels}
    return Table("", caption, ["Label", "Advice", "Test positives", "Flagged", "Missed", "Why"], body)


def _calibration_table(verdict: LabelsVerdict) -> Table:
    """Return how good each label's probabilities are: as they came, and after each calibrator."""
    rows = verdict.results.iloc[:-1]
    caption = "With 95% intervals. score.calibration=0.3 fits a calibrator for each label."
    names = rows["label"]
    if len(rows) > len(verdict.labels):
        caption = "With 95% intervals. The tick marks each label's recommended predictor, by its validation rows."
        names = names + ": " + rows["predictor"] + rows["recommended"].map({True: " ✓", False: ""})
    table = metrics_table("", caption, rows.set_axis(names), ["nll", "brier", "ece"])
    return replace(table, header=["Label", *table.header[1:]])


def _panels(
    labels: list[LabelFindings], draw: Callable[[Axes, LabelFindings], None], x_title: str, y_title: str
) -> Figure | None:
    """Return a figure with a small panel for each label, or None if there are none."""
    if not labels:
        return None
    columns = min(len(labels), _PANELS_IN_A_ROW)
    rows = math.ceil(len(labels) / columns)
    figure = Figure(figsize=(0.4 + scale_to_font(2.1) * columns, 0.3 + scale_to_font(2.1) * rows))
    for place, label in enumerate(labels, 1):
        axes = figure.add_subplot(rows, columns, place)
        draw(axes, label)
        axes.locator_params(nbins=4)
        axes.grid(True)
    figure.supxlabel(x_title, fontsize="medium")
    figure.supylabel(y_title, fontsize="medium")
    return figure


def _draw_roc(axes: Axes, label: LabelFindings) -> None:
    draw_roc(axes, label.fitted.certified, label.test, label.row)
    axes.set(title=f"{wrap_name(label.name, 24)}\nAUROC {label.row['auroc']:.3f}", xlim=(0, 1), ylim=(0, 1))


def _draw_reliability(axes: Axes, label: LabelFindings) -> None:
    bins = draw_positive_reliability(axes, label.fitted.certified, label.test, label.groups)
    top = min(1, 1.05 * max(bins.confidence.max(), bins.high.max()))  # A rare label's probabilities are all low.
    axes.set(title=wrap_name(label.name, 24), xlim=(0, top), ylim=(0, top))
