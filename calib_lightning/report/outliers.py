"""Out-of-distribution detection: ood.csv and the report's section."""

import pandas as pd

from calib_lightning.metrics.detection import detection
from calib_lightning.report.page import Section
from calib_lightning.report.style import in_order
from calib_lightning.report.tables import metrics_table
from calib_lightning.runtime.console import progress
from calib_lightning.store.conditions import CLEAN
from calib_lightning.store.records import Records

_NOTE = (
    "In-distribution is the positive class, and an image is accepted if its uncertainty is low. FPR95 is the share of "
    "outliers accepted when 95% of the clean test images are. Chance is 0.5 for AUROC and 0.95 for FPR95; for AUPR it "
    "is the clean images' share of both sets."
)


def score_outliers(records: Records, resamples: int) -> pd.DataFrame | None:
    """A row for each predictor, outlier set and uncertainty score."""
    cells = [(p, c) for p in in_order(records.predictors()) for c in records.conditions(p) if c.is_outlier]
    rows = []
    for predictor, condition in progress(cells, "Scoring detection", unit="record"):
        clean, outliers = records.load(predictor, CLEAN), records.load(predictor, condition)
        for score in filter(clean.uncertainties.__contains__, outliers.uncertainties):
            rows.append(
                {"predictor": predictor.name, "shift": condition.shift, "score": score, "positive": "in_distribution"}
                | {"n_in": len(clean.ids), "n_out": len(outliers.ids)}
                | detection(
                    clean.uncertainties[score], outliers.uncertainties[score], resamples, groups=records.groups(clean)
                )
            )
    return pd.DataFrame(rows) if rows else None


def outlier_section(scores: pd.DataFrame) -> Section:
    tables = [
        metrics_table(
            f"{str(shift).removeprefix('ood_')} as outliers, by {str(score).replace('_', ' ')}",
            f"{rows['n_in'].max():,} clean test images against {rows['n_out'].max():,} outliers.",
            rows.set_index("predictor"),
            ["auroc", "aupr", "fpr95"],
        )
        for (shift, score), rows in scores.groupby(["shift", "score"])
    ]
    return Section("Out-of-distribution detection", tables, note=_NOTE)
