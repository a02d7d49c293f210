"""The report's sections on the clean test images and on the training."""

import pandas as pd

from calib_lightning.report.covariance import covariance_figure
from calib_lightning.report.curves import training_curves
from calib_lightning.report.custom_metrics import custom_metrics
from calib_lightning.report.gallery import Gallery
from calib_lightning.report.intervals import interval_figure
from calib_lightning.report.page import Section
from calib_lightning.report.reliability import MODIFIED, classic_diagram, modified_by_calibrator
from calib_lightning.report.results import clean_rows, load_reliability
from calib_lightning.report.style import Styles, in_order
from calib_lightning.report.tables import members_table, metrics_table, predictors_table
from calib_lightning.report.timings import timings, timings_table
from calib_lightning.store.conditions import CLEAN
from calib_lightning.store.run import RunFolder

_INTERVALS = (
    "Small figures are 95% bootstrap intervals over {}; they leave out the variation between training runs. "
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


def clean_section(run: RunFolder, results: pd.DataFrame, gallery: Gallery, styles: Styles) -> Section:
    rows = clean_rows(results)
    by_width, by_mass = {}, {}
    for predictor in in_order(run.records.predictors()):
        if predictor.name in rows.index:
            by_width[predictor.name] = load_reliability(run.records, predictor, [CLEAN], equal_mass=False)
            by_mass[predictor.name] = load_reliability(run.records, predictor, [CLEAN], equal_mass=True)
    estimators = ["brier", "ece_equal_mass", "ece_classwise", "ece_smooth", "mce"]
    return Section(
        "Clean images",
        [
            metrics_table(
                "Results",
                _INTERVALS.format("test images" if run.records.attributes(CLEAN).groups is None else "whole groups"),
                rows,
                ["accuracy", "nll", "ece", "confidence", "balanced_accuracy", *custom_metrics(run.records)],
            ),
            metrics_table("Other measures", _ESTIMATORS, rows, estimators),
        ],
        [
            *gallery.draw("metrics", lambda: interval_figure(rows, styles), "Each predictor, with its 95% interval."),
            *gallery.draw("reliability", lambda: classic_diagram(by_width, styles), _CLASSIC),
            *gallery.draw("reliability_modified", lambda: modified_by_calibrator(by_mass, styles), MODIFIED),
        ],
    )


def training_section(run: RunFolder, gallery: Gallery) -> Section:
    section, predictors = Section("Training" if run.records.read("training") else "Fitting"), run.records.predictors()
    if any(predictor.metadata.keys() - {"members"} for predictor in predictors):
        section.tables.append(predictors_table(in_order(predictors)))
    if runs := run.read_config().get("method", {}).get("runs"):
        section.tables.append(members_table(runs))
    if (times := timings(run.records)) is not None:
        section.tables.append(timings_table(times))
    if stages := run.records.read("training"):
        section.pictures += gallery.draw("training", lambda: training_curves(stages), _CURVES)
    if matrices := run.records.read("covariance"):
        names = {each.key: each.base_name for each in predictors}
        section.pictures += gallery.draw("covariance", lambda: covariance_figure(matrices, names), _COVARIANCE)
    return section
