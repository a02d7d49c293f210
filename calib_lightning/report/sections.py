"""The sections that every report has: the clean test images, and the training."""

import pandas as pd

from calib_lightning.metrics.reliability import reliability
from calib_lightning.report.covariance import covariance_figure
from calib_lightning.report.curves import training_curves
from calib_lightning.report.intervals import interval_figure
from calib_lightning.report.page import Section, save_figure
from calib_lightning.report.reliability import MODIFIED, classic_diagram, modified_diagram
from calib_lightning.report.results import clean_rows, load_outcomes
from calib_lightning.report.style import by_calibrator, in_order
from calib_lightning.report.tables import members_table, metrics_table, predictors_table
from calib_lightning.report.timings import timings, timings_table
from calib_lightning.store.records import CLEAN
from calib_lightning.store.run import RunFolder

_INTERVALS = (
    "Small figures are 95% bootstrap intervals over test images; they leave out the variation between training runs. "
    "NLL is in nats. ECE is that of the top label, in 15 equal-width bins."
)
_ESTIMATORS = "Every estimator of calibration error reads high on few images, so compare them at the same n."
_CLASSIC = (
    "Accuracy against confidence in 15 equal-width bins: below the diagonal is overconfident. Bands are 95% "
    "Clopper–Pearson intervals, and bars count each bin's images on a log scale. A title gives mean confidence "
    "minus accuracy."
)
_COVARIANCE = "Each posterior's covariance on the classifier layer, at scale 1: the diagonal plus the low-rank term."
_CURVES = "The iterates at the end of each epoch. Stages that share a trunk branch where their schedules part."


def clean_section(run: RunFolder, results: pd.DataFrame) -> Section:
    rows = clean_rows(results)
    by_width, by_mass = {}, {}
    for predictor in in_order(run.records.predictors()):
        if predictor.name in rows.index:
            outcomes = load_outcomes(run.records, predictor, CLEAN)
            by_width[predictor.name] = reliability(outcomes.confidence, outcomes.correct)
            by_mass[predictor.name] = reliability(outcomes.confidence, outcomes.correct, equal_mass=True)
    panels = {title: {name: by_mass[name] for name in names} for title, names in by_calibrator(by_mass).items()}
    estimators = ["ece_equal_mass", "ece_classwise", "ece_smooth", "mce", "aurc"]
    return Section(
        "Clean images",
        [
            metrics_table("Results", _INTERVALS, rows, ["accuracy", "nll", "ece", "brier", "confidence"]),
            metrics_table("Other measures", _ESTIMATORS, rows, estimators),
        ],
        [
            save_figure(run.figures, "metrics", interval_figure(rows), "Each predictor, with its 95% interval."),
            save_figure(run.figures, "reliability", classic_diagram(by_width), _CLASSIC),
            save_figure(run.figures, "reliability_modified", modified_diagram(panels), MODIFIED),
        ],
    )


def training_section(run: RunFolder) -> Section:
    section, predictors = Section("Training" if run.records.read("training") else "Fitting"), run.records.predictors()
    if any(predictor.metadata.keys() - {"members"} for predictor in predictors):
        section.tables.append(predictors_table(in_order(predictors)))
    if runs := run.read_config().get("method", {}).get("runs"):
        section.tables.append(members_table(runs))
    if (times := timings(run.records)) is not None:
        section.tables.append(timings_table(times))
    if stages := run.records.read("training"):
        section.pictures.append(save_figure(run.figures, "training", training_curves(stages), _CURVES))
    if matrices := run.records.read("covariance"):
        section.pictures.append(save_figure(run.figures, "covariance", covariance_figure(matrices), _COVARIANCE))
    return section
