"""The report's sections on the clean test images and on the training."""

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from calib_lightning.analysis import (
    METRIC_TITLES,
    clean_rows,
    custom_metric_names,
    load_reliability,
    sort_predictors,
    stage_timings_table,
)
from calib_lightning.report.figures import Gallery, add_legend_above, make_rows_figure, wrap_name
from calib_lightning.report.page import Section
from calib_lightning.report.reliability import MODIFIED_DIAGRAM_CAPTION, classic_diagram, modified_diagram_by_calibrator
from calib_lightning.report.style import Styles
from calib_lightning.report.tables import Cell, Table, members_table, metrics_table, predictors_table
from calib_lightning.runs import CLEAN, RunFolder

# The metrics that are drawn with their intervals, and which way each is better.
_BETTER_DIRECTION = {"accuracy": "higher", "nll": "lower", "ece": "lower", "brier": "lower"}

_TRAINING_PANELS = {
    "lr": "Learning rate",
    "train_loss": "Training loss",
    "val_nll": "Validation NLL",
    "val_accuracy": "Validation accuracy",
}
# The collection has no method's colour, since its iterates are none of the predictors.
_STAGE_COLOURS = {"trunk": "#999999", "collection": "#44AA99", "other members": "#CC79A7", "student": "#117733"}
_STAGE_LABELS = {"member": "other members", "student": "student"}  # By the first word of a stage's name.

_TIMINGS_CAPTION = (
    "Over all devices and attempts. An image counts at each pass: for every member, and every step of an attack."
)
_RESULTS_CAPTION = (
    "Small figures are 95% bootstrap intervals over {}; they leave out the variation between training runs. "
    "NLL is in nats. ECE is that of the top label, in 15 equal-width bins."
)
_ESTIMATORS_CAPTION = "Every estimator of calibration error reads high on few images, so compare them at the same n."
_RELIABILITY_CAPTION = (
    "Accuracy against confidence in 15 equal-width bins: below the diagonal is overconfident. Bands are 95% "
    "Clopper–Pearson intervals, and bars count each bin's images on a log scale. A title gives mean confidence "
    "minus accuracy."
)
_COVARIANCE_CAPTION = (
    "Each posterior's covariance on the classifier layer, at scale 1: the diagonal plus the low-rank term."
)
_TRAINING_CAPTION = (
    "The iterates at the end of each epoch. Stages that share a trunk branch where their schedules part."
)


def clean_section(run: RunFolder, results: pd.DataFrame, gallery: Gallery, styles: Styles) -> Section:
    """Return the section on the clean test images: each predictor's metrics and reliability diagrams."""
    rows = clean_rows(results)
    by_width, by_mass = {}, {}  # Reliability curves, in bins of equal width and of equal mass.
    for predictor in sort_predictors(run.records.predictors()):
        if predictor.name in rows.index:
            by_width[predictor.name] = load_reliability(run.records, predictor, [CLEAN], equal_mass=False)
            by_mass[predictor.name] = load_reliability(run.records, predictor, [CLEAN], equal_mass=True)
    estimators = ["brier", "ece_equal_mass", "ece_classwise", "ece_smooth", "mce"]
    resampled = "test images" if run.records.attributes(CLEAN).groups is None else "whole groups"
    metrics = ["accuracy", "nll", "ece", "confidence", "balanced_accuracy", *custom_metric_names(run.records)]
    tables = [
        metrics_table("Results", _RESULTS_CAPTION.format(resampled), rows, metrics),
        metrics_table("Other measures", _ESTIMATORS_CAPTION, rows, estimators),
    ]
    pictures = [
        *gallery.draw("metrics", lambda: interval_figure(rows, styles), "Each predictor, with its 95% interval."),
        *gallery.draw("reliability", lambda: classic_diagram(by_width, styles), _RELIABILITY_CAPTION),
        *gallery.draw(
            "reliability_modified", lambda: modified_diagram_by_calibrator(by_mass, styles), MODIFIED_DIAGRAM_CAPTION
        ),
    ]
    return Section("Clean images", tables, pictures)


def training_section(run: RunFolder, gallery: Gallery) -> Section:
    """Return the section on how the predictors were made: fitted values, times, training curves and covariances."""
    stages = run.records.read("training")
    predictors = run.records.predictors()
    section = Section("Training" if stages else "Fitting")
    if any(predictor.metadata.keys() - {"members"} for predictor in predictors):
        section.tables.append(predictors_table(sort_predictors(predictors)))
    if runs := run.read_config().get("method", {}).get("runs"):
        section.tables.append(members_table(runs))
    if (times := stage_timings_table(run.records)) is not None:
        section.tables.append(timings_table(times))
    if stages:
        section.pictures += gallery.draw("training", lambda: training_curves(stages), _TRAINING_CAPTION)
    if matrices := run.records.read("covariance"):
        names = {predictor.key: predictor.base_name for predictor in predictors}
        section.pictures += gallery.draw("covariance", lambda: covariance_figure(matrices, names), _COVARIANCE_CAPTION)
    return section


def timings_table(rows: pd.DataFrame) -> Table:
    """Return a table of each stage's time and throughput, from the rows of timings.csv."""
    body = {
        row.stage: [
            Cell(f"{row.seconds:,.1f}"),
            Cell(f"{row.images_per_second:,.0f}"),
            Cell(f"{row.parameters_per_second:.2e}"),
        ]
        for row in rows.itertuples()
    }
    return Table("Time", _TIMINGS_CAPTION, ["Stage", "Seconds", "Images a second", "Parameters a second"], body)


def interval_figure(rows: pd.DataFrame, styles: Styles) -> Figure:
    """Draw each predictor's metrics with their intervals. `rows` has the results, indexed by predictor."""
    shown = {metric: better for metric, better in _BETTER_DIRECTION.items() if rows[metric].notna().any()}
    figure, grid = make_rows_figure(rows.index, len(shown))
    for axes, (metric, better) in zip(grid, shown.items(), strict=True):
        for place, (name, row) in enumerate(rows.iterrows()):
            if f"{metric}_low" in row:
                axes.hlines(place, row[f"{metric}_low"], row[f"{metric}_high"], styles.colour(name), linewidth=1.2)
            axes.plot(row[metric], place, **styles.look(name))
        axes.set_title(f"{METRIC_TITLES[metric]}\n({better} is better)")
    return figure


def training_curves(stages: dict[str, list[dict[str, float]]]) -> Figure:
    """Draw each stage's learning rate, loss and validation metrics by epoch. `stages` has a row for each epoch."""
    figure = Figure(figsize=(11, 2.8))
    grid = figure.subplots(1, len(_TRAINING_PANELS))
    lines = {}
    for axes, (key, title) in zip(grid, _TRAINING_PANELS.items(), strict=True):
        for stage, history in stages.items():
            name, _, fold = stage.partition("_fold")
            label = _STAGE_LABELS.get(name.partition("_")[0], name)
            trunk = stages.get(f"trunk_fold{fold}" if fold else "trunk", [])
            colour = _STAGE_COLOURS.get(label, matplotlib.rcParams["text.color"])
            # A stage that continues the trunk starts its line at the trunk's last epoch.
            branch_point = trunk[-1:] if label not in ("trunk", "student") else []
            rows = [row for row in branch_point + history if key in row]
            (lines[label],) = axes.plot([row["epoch"] for row in rows], [row[key] for row in rows], ".-", color=colour)
            for row in rows:
                if "kept" in row:
                    (lines["kept by early stopping"],) = axes.plot(row["epoch"], row[key], "o", color="#D55E00")
        axes.set(title=title, xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(True)
    add_legend_above(figure, lines)
    return figure


def covariance_figure(matrices: dict[str, dict[str, list[list[float]]]], names: dict[str, str]) -> Figure:
    """Draw covariance matrices: a row for each parameter, on one colour scale, and a column for each posterior.

    `matrices` is by parameter, then by the posterior's key. `names` has the titles to show in place of some keys.
    """
    first_row, *_ = matrices.values()
    columns = len(first_row)
    figure = Figure(figsize=(1.3 + 3 * columns, 3.2 * len(matrices)))
    grid = figure.subplots(len(matrices), columns, squeeze=False)
    for row, (parameter, by_name) in zip(grid, matrices.items(), strict=True):
        arrays = {name: np.array(matrix) for name, matrix in by_name.items()}
        # Not the maximum: one large variance would wash out all else.
        limit = max(np.quantile(array.diagonal(), 0.9) for array in arrays.values()) or 1
        for axes, (name, array) in zip(row, arrays.items(), strict=True):
            image = axes.imshow(array, cmap="PuOr_r", vmin=-limit, vmax=limit, interpolation="nearest")
            axes.set_title(f"{wrap_name(names.get(name, name), 30)}\nmean variance {array.diagonal().mean():.2e}")
            axes.spines[:].set_visible(True)
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(MaxNLocator(5, integer=True))
        row[0].set_ylabel(f"{parameter}, entries 0 to {len(array) - 1}")
        figure.colorbar(image, ax=row, label="Covariance", format="%.1e", shrink=0.9, extend="both")
    return figure
