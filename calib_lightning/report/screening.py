"""The report's section on finding the positive class: its rates under every condition, and its curves."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import expit

from calib_lightning.analysis import Findings, clean_rows, condition_label, condition_of_row, percent
from calib_lightning.base import quote_names
from calib_lightning.metrics import SCREENING_METRICS, Reliability, Roc, bin_reliability
from calib_lightning.report.figures import Gallery, wrap_name
from calib_lightning.report.page import Section
from calib_lightning.report.tables import Cell, Table, metrics_table
from calib_lightning.runs import CLEAN, Decision, Record, Records

_CURVE_COLOUR = "#0072B2"
_CUT_COLOUR = "#D55E00"
_CHANCE_COLOUR = "#999999"
_MOST_POINTS = 2000  # Of a drawn curve.
_CURVES_CAPTION = (
    "For {}, on the clean images. The orange point is its decision, with 95% intervals, and grey is what chance gives. "
    "The reliability diagram has 15 bins of equal mass, at the class shares of the test images."
)


def screening_section(records: Records, findings: Findings, gallery: Gallery) -> Section:
    """Return the section on the positive class. It is empty if the run has none."""
    predictor = findings.recommendation.predictor
    fitted = findings.decisions.get(predictor.name)
    if fitted is None or not fitted.certified.positive:
        return Section("Screening")
    decision = fitted.certified
    positive = quote_names((records.about().classes[label] for label in decision.positive), 3)
    clean = clean_rows(findings.results)
    at_prevalence = (
        f"a prevalence of {percent(decision.prevalence)}" if decision.prevalence else "each set's own prevalence"
    )
    caption = f"With 95% intervals. Precision and average precision are at {at_prevalence}."
    rows = findings.results[(findings.results["predictor"] == predictor.name) & findings.results["accuracy"].notna()]
    rows = rows.set_axis([condition_label(condition_of_row(row)) for row in rows.itertuples()])
    section = Section(f"Finding {positive}", [metrics_table("On the clean images", caption, clean, SCREENING_METRICS)])
    if len(rows) > 1:
        section.tables.append(_rates_table(f"{predictor.name}, under each condition", "Condition", rows))
    if (slices := findings.breakdown.slices) is not None:
        for (shift, column), part in slices[slices["predictor"] == predictor.name].groupby(
            ["shift", "column"], sort=False
        ):
            section.tables.append(_rates_table(f"By {column}, on {shift}", str(column), part.set_index("value")))
    if np.isfinite(clean.at[predictor.name, "auroc"]):
        record = records.load(predictor, CLEAN)
        section.pictures += gallery.draw(
            "screening",
            lambda: _screening_figure(decision, record, records.groups(record), clean.loc[predictor.name], positive),
            _CURVES_CAPTION.format(predictor.name),
            decision.model_dump(),
        )
    return section


def _rates_table(title: str, heading: str, rows: pd.DataFrame) -> Table:
    """Return the screening metrics of these rows, after the number of images in each."""
    table = metrics_table(title, "", rows, SCREENING_METRICS)
    sizes = dict(zip(map(str, rows.index), rows["n"], strict=True))
    body = {name: [Cell(f"{sizes[name]:,}"), *cells] for name, cells in table.rows.items()}
    return Table(title, "", [heading, "Images", *table.header[1:]], body)


def _screening_figure(
    decision: Decision, record: Record, groups: np.ndarray | None, row: pd.Series, positive: str
) -> Figure:
    """Draw the ROC curve, the precision–recall curve and the positive class's reliability diagram."""
    is_positive = decision.is_positive(record.labels)
    figure = Figure(figsize=(11, 3.8))
    left, middle, right = figure.subplots(1, 3)

    roc, points = draw_roc(left, decision, record, row)
    sensitivity = roc.sensitivity[0, points]
    left.set(title=f"ROC curve: AUROC {row['auroc']:.3f}", xlabel="1 − specificity", ylabel="Sensitivity")

    middle.axhline(decision.prevalence or is_positive.mean(), color=_CHANCE_COLOUR, linewidth=0.8)
    middle.step(sensitivity, roc.precision(decision.prevalence)[0, points], color=_CURVE_COLOUR, clip_on=False)
    _mark_decision(middle, _with_interval(row, "sensitivity"), _with_interval(row, "precision_positive"))
    title = f"Precision–recall curve: average {row['average_precision']:.3f}"
    middle.set(title=title, xlabel="Recall (sensitivity)", ylabel="Precision")

    draw_positive_reliability(right, decision, record, groups)
    right.set(title=wrap_name(f"Reliability of {positive}", 44), xlabel="Probability", ylabel="Share that is positive")
    for axes in (left, middle, right):
        axes.set(xlim=(0, 1), ylim=(0, 1))
        axes.grid(True)
    return figure


def draw_roc(axes: Axes, decision: Decision, record: Record, row: pd.Series) -> tuple[Roc, np.ndarray]:
    """Draw the ROC curve with the decision of this row of results.csv. Return the curve, and the points drawn of it."""
    roc = Roc.of(decision.log_odds(record.log_probs), decision.is_positive(record.labels))
    points = np.unique(np.linspace(0, roc.sensitivity.shape[1] - 1, _MOST_POINTS).astype(int))
    axes.plot([0, 1], [0, 1], color=_CHANCE_COLOUR, linewidth=0.8)
    sensitivity = roc.sensitivity[0, points]
    axes.plot([0, *roc.false_positive_rate[0, points]], [0, *sensitivity], color=_CURVE_COLOUR, clip_on=False)
    _mark_decision(axes, 1 - _with_interval(row, "specificity"), _with_interval(row, "sensitivity"))
    return roc, points


def draw_positive_reliability(axes: Axes, decision: Decision, record: Record, groups: np.ndarray | None) -> Reliability:
    """Draw the positive class's reliability diagram, at the record's own class shares, and return its bins."""
    is_positive = decision.is_positive(record.labels)
    probabilities = expit(decision.model_copy(update={"prior_ratio": None}).log_odds(record.log_probs))
    order = probabilities.argsort(kind="stable")
    bins = bin_reliability(probabilities[order], is_positive[order], True, None if groups is None else groups[order])
    axes.plot([0, 1], [0, 1], color=_CHANCE_COLOUR, linewidth=0.8)
    axes.vlines(bins.confidence, bins.low, bins.high, _CURVE_COLOUR, alpha=0.35)
    axes.plot(bins.confidence, bins.accuracy, "o-", color=_CURVE_COLOUR, clip_on=False)
    return bins


def _with_interval(row: pd.Series, metric: str) -> np.ndarray:
    """Return a metric's estimate, and then the ends of its interval."""
    return row[[metric, f"{metric}_low", f"{metric}_high"]].to_numpy(float)


def _mark_decision(axes: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """Mark the operating point with a cross of its intervals. `x` and `y` are each an estimate and its two ends."""
    axes.plot(x[1:], [y[0]] * 2, [x[0]] * 2, y[1:], color=_CUT_COLOUR, clip_on=False)
    axes.plot(x[0], y[0], "o", color=_CUT_COLOUR, markersize=6, clip_on=False)
