"""The report's sections on uncertainty scores: selective classification and outlier detection."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from calib_lightning.analysis import (
    best_validation_thresholds,
    condition_label,
    condition_of_row,
    risk_coverage,
    sort_predictors,
)
from calib_lightning.metrics import RiskCoverage
from calib_lightning.report.figures import Gallery, add_legend_above, scale_to_font, wrap_name
from calib_lightning.report.page import Picture, Section
from calib_lightning.report.style import Styles
from calib_lightning.report.tables import Table, metrics_table
from calib_lightning.runs import CLEAN, Condition, PredictorInfo, Record, Records, RunFolder

_NAMED_CLASSES = 20  # The most classes that an axis names. More get numbers.
_MOST_POINTS = 10_000  # The most points that are drawn of a curve or a scatter. More add nothing but time.

_SELECTIVE_NOTE = (
    "An answer is accepted if its uncertainty is at most a threshold. Selective accuracy counts right answers that are "
    "accepted and wrong ones that are deferred, so a predictor that is always wrong and always defers scores 1. "
    "selective.csv has every predictor, condition and score."
)
_TABLE_CAPTION = (
    "Selective accuracy is at the threshold that is best on the validation split. Coverage is the largest with a risk "
    "of at most {:g} on these very images, so it promises nothing."
)
_RISK_COVERAGE_CAPTION = "The error among accepted answers, by one minus confidence. Lower is better."
_SCATTER_CAPTION = (
    "{}. Above, each answer's probability and uncertainty. Below, selective accuracy at each threshold, beside the "
    "plain accuracy; the dotted line is the threshold chosen on the validation split."
)
_PER_CLASS_CAPTION = "The mean uncertainty about each class (columns) on the clean images of each class (rows)."

_OUTLIER_NOTE = (
    "In-distribution is the positive class, and an image is accepted if its uncertainty is low. FPR95 is the share of "
    "outliers accepted when 95% of the clean test images are. Chance is 0.5 for AUROC and 0.95 for FPR95; for AUPR it "
    "is the clean images' share of both sets."
)


@dataclass(frozen=True)
class ScoredRecord:
    """A record, with the uncertainty score and the threshold by which its answers are deferred."""

    record: Record
    score: str
    threshold: float  # Chosen on the validation split.


def selective_section(run: RunFolder, table: pd.DataFrame, gallery: Gallery, styles: Styles) -> Section:
    """Return the section on selective classification. `table` has the rows of selective.csv."""
    conditions = _choose_conditions(table)
    tables = [_condition_table(table, condition, styles) for condition in conditions]
    pictures = list(_draw_pictures(run, conditions, gallery, styles))
    return Section("Selective classification", tables, pictures, _SELECTIVE_NOTE)


def outlier_section(scores: pd.DataFrame) -> Section:
    """Return the section with a table for each outlier set and score. `scores` has the rows of ood.csv."""
    tables = [
        metrics_table(
            f"{str(shift).removeprefix('ood_')} as outliers, by {str(score).replace('_', ' ')}",
            f"{rows['n_in'].max():,} clean test images against {rows['n_out'].max():,} outliers.",
            rows.set_index("predictor"),
            ["auroc", "aupr", "fpr95"],
        )
        for (shift, score), rows in scores.groupby(["shift", "score"])
    ]
    return Section("Out-of-distribution detection", tables, note=_OUTLIER_NOTE)


def preferred_score(record: Record) -> str:
    """Return the name of the record's uncertainty score that is most particular to its method."""
    by_preference = ("vacuity", "spread", "entropy", "one_minus_confidence")
    return next(score for score in by_preference if score in record.uncertainties)


def attach_threshold(records: Records, predictor: PredictorInfo, record: Record) -> ScoredRecord:
    """Return the record with its method's score, and that score's threshold from validation, or NaN if it has none."""
    score = preferred_score(record)
    return ScoredRecord(record, score, best_validation_thresholds(records, predictor).get(score, np.nan))


def risk_coverage_curves(panels: dict[str, dict[str, RiskCoverage]], styles: Styles) -> Figure:
    """Draw risk against coverage, with a panel for each condition and a curve for each predictor."""
    figure = Figure(figsize=(1.4 + 3.2 * len(panels), 3.2))
    lines = {}
    for axes, (title, curves) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for name, curve in curves.items():
            shown = 1 + _spaced_indices(len(curve.thresholds) - 1)
            (lines[name],) = axes.plot(
                curve.coverage[0, shown], curve.risk[0, shown], markevery=[-1], **styles.look(name)
            )
        axes.set(title=wrap_name(title, 44), xlabel="Coverage", ylabel="Risk", xlim=(0, 1.02))
        axes.set_ylim(bottom=0)
        axes.grid(True)
    add_legend_above(figure, lines)
    return figure


def selective_figure(columns: dict[str, ScoredRecord], styles: Styles) -> Figure:
    """Draw Figure 3 of Pautsch et al. 2023, with a column for each predictor."""
    figure = Figure(figsize=(0.6 + min(3.4, 11 / len(columns)) * len(columns), 5.4))
    grid = figure.subplots(2, len(columns), squeeze=False, sharey="row")
    for (top, bottom), (name, scored_record) in zip(grid.T, columns.items(), strict=True):
        _draw_answers(top, scored_record)
        _draw_selective_accuracy(bottom, scored_record, styles.colour(name))
        top.set_title(wrap_name(name, 24))
    grid[0, 0].set_ylabel("Probability of the answer")
    grid[1, 0].set_ylabel("Accuracy")
    grid[0, 0].legend(fontsize=scale_to_font(7), loc="lower left", handletextpad=0.1)
    grid[1, 0].legend(fontsize=scale_to_font(7))
    return figure


def class_uncertainty_figure(panels: dict[str, tuple[np.ndarray, np.ndarray]], classes: list[str]) -> Figure:
    """Draw the mean uncertainty about each class by true class. Each panel has labels [N] and uncertainties [N, K]."""
    figure = Figure(figsize=(min(4.4, 11.4 / len(panels)) * len(panels), 3.6))
    grid = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, (labels, uncertainties)) in zip(grid, panels.items(), strict=True):
        means = pd.DataFrame(uncertainties).groupby(labels).mean().reindex(range(len(classes)))
        figure.colorbar(axes.imshow(means, cmap="cividis", vmin=0, interpolation="nearest"), shrink=0.7)
        axes.set(title=wrap_name(title, 30), xlabel="Uncertain about", ylabel="True class")
        if len(classes) <= _NAMED_CLASSES:
            names = [f"{name:.12}" for name in classes]
            rotation = 90 if max(map(len, names)) > 2 else 0
            axes.set_xticks(range(len(names)), names, rotation=rotation, fontsize=scale_to_font(7))
            axes.set_yticks(range(len(names)), names, fontsize=scale_to_font(7))
    return figure


def _choose_conditions(table: pd.DataFrame) -> list[Condition]:
    """Return the conditions to show: clean images, the most harmful shift, and the most harmful white-box attack."""
    shifted = table[table["shift"] != "clean"]
    attacked = table[table["threat"] == "white_box"]
    condition_columns = list(asdict(CLEAN))
    conditions = [CLEAN]
    for rows in (shifted, attacked):
        if len(rows):
            means = rows.groupby(condition_columns)["accuracy"].mean().reset_index()
            worst = next(means.nsmallest(1, "accuracy").itertuples())
            conditions.append(condition_of_row(worst))
    return conditions


def _condition_table(table: pd.DataFrame, condition: Condition, styles: Styles) -> Table:
    """Return the metrics under one condition, with a row for each score of each predictor that has no calibrator."""
    rows = table[(table[list(asdict(condition))] == pd.Series(asdict(condition))).all(axis=1)]
    rows = rows[rows["predictor"].map(styles.calibrator) == ""]
    rows.index = rows["predictor"] + " by " + rows["score"].str.replace("_", " ")
    metrics = ["accuracy", "selective_accuracy", "aurc", "augrc", "coverage_at_risk"]
    return metrics_table(condition_label(condition), _TABLE_CAPTION.format(table["risk"].iloc[0]), rows, metrics)


def _draw_pictures(run: RunFolder, conditions: list[Condition], gallery: Gallery, styles: Styles) -> Iterator[Picture]:
    """Yield the risk-coverage curves, the selective accuracy under the last condition, and the uncertainty by class."""
    predictors = {
        predictor.name: predictor for predictor in sort_predictors(run.records.predictors()) if not predictor.calibrator
    }
    by_condition = {
        condition: {
            name: record for name, predictor in predictors.items() if (record := run.records.find(predictor, condition))
        }
        for condition in conditions
    }
    panels = {
        condition_label(condition): {
            name: risk_coverage(record, "one_minus_confidence") for name, record in records.items()
        }
        for condition, records in by_condition.items()
    }
    yield from gallery.draw("risk_coverage", lambda: risk_coverage_curves(panels, styles), _RISK_COVERAGE_CAPTION)

    hardest = conditions[-1]
    columns = {
        name: attach_threshold(run.records, predictors[name], record) for name, record in by_condition[hardest].items()
    }
    caption = _SCATTER_CAPTION.format(condition_label(hardest))
    yield from gallery.draw("selective", lambda: selective_figure(columns, styles), caption)

    per_class = {
        f"{name}: {preferred_score(record)}": (record.labels, record.extras[key])
        for name, record in by_condition[CLEAN].items()
        if (key := f"per_class.{preferred_score(record)}") in record.extras
    }
    if per_class:
        classes = run.records.about().classes
        figure = partial(class_uncertainty_figure, per_class, classes)
        yield from gallery.draw("class_uncertainty", figure, _PER_CLASS_CAPTION)


def _draw_answers(axes: Axes, scored_record: ScoredRecord) -> None:
    """Scatter each answer's probability against its uncertainty, marked as right or wrong."""
    record = scored_record.record
    shown = _spaced_indices(len(record.ids))
    uncertainty = record.uncertainties[scored_record.score][shown]
    right = record.correct[shown]
    probability = np.exp(record.log_probs.max(axis=1)[shown])
    dots = partial(axes.plot, markersize=3.5, markeredgewidth=0.7, alpha=0.6, rasterized=True)
    dots(uncertainty[right], probability[right], ".", color="#999999", label="right")
    dots(uncertainty[~right], probability[~right], "x", color="#CC3311", label="wrong")
    axes.set(xlabel=scored_record.score.replace("_", " ").capitalize(), ylim=(0, 1.03))


def _draw_selective_accuracy(axes: Axes, scored_record: ScoredRecord, colour: str) -> None:
    """Draw selective accuracy against the threshold, with lines at the plain accuracy and at the chosen threshold."""
    curve = RiskCoverage.of(scored_record.record.uncertainties[scored_record.score], scored_record.record.correct)
    shown = _spaced_indices(len(curve.thresholds))
    thresholds = np.maximum(curve.thresholds[shown], 0)
    accuracy = curve.selective_accuracy[0, shown]
    axes.axhline(accuracy[-1], color="#999999", linestyle="--", label="plain")
    axes.step(thresholds, accuracy, where="post", color=colour, label="selective")
    axes.axvline(np.clip(scored_record.threshold, 0, thresholds[-1]), color="#555555", linestyle=":", linewidth=1)
    axes.set(xlabel=f"Threshold on {scored_record.score.replace('_', ' ')}", ylim=(0, 1.03))
    axes.grid(True)


def _spaced_indices(length: int) -> np.ndarray:
    """Return at most `_MOST_POINTS` evenly spaced indices into a sequence, the first and the last among them."""
    return np.linspace(0, length - 1, min(length, _MOST_POINTS)).round().astype(int)
