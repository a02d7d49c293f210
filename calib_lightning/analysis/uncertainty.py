"""How well each uncertainty score picks out wrong answers (selective.csv) and outliers (ood.csv)."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from calib_lightning.analysis.guarantees import risk_coverage
from calib_lightning.analysis.labels import in_order
from calib_lightning.analysis.results import labelled_records
from calib_lightning.base import progress
from calib_lightning.metrics import RiskCoverage, Rows, bootstrap_rows, detection
from calib_lightning.runs import CLEAN, VALIDATION, PredictorInfo, Records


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


def _measure(
    scores: np.ndarray, correct: np.ndarray, threshold: float, risk: float, rows: Rows
) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    def measure(counts: np.ndarray) -> dict[str, np.ndarray]:
        curve = RiskCoverage.of(scores[rows], correct[rows], counts)
        selective = curve.selective_accuracy[:, curve.level(threshold)]
        return {
            "accuracy": 1 - curve.risk[:, -1],
            "selective_accuracy": selective * np.nan if np.isnan(threshold) else selective,
            "aurc": curve.aurc(),
            "augrc": curve.augrc(),
            "coverage_at_risk": curve.coverage_at(risk),
        }

    return measure


def chosen_thresholds(records: Records, predictor: PredictorInfo) -> dict[str, float]:
    """By score, if any validation rows were kept."""
    if (validation := records.find(predictor, VALIDATION)) is None:
        return {}
    return {name: risk_coverage(validation, name).best_threshold() for name in validation.uncertainties}


def score_selection(records: Records, risk: float, resamples: int) -> pd.DataFrame:
    """A row for each predictor, condition and uncertainty score. The clean rows have intervals."""
    rows: list[dict[str, Any]] = []
    for predictor in progress(in_order(records.predictors()), "Scoring selection", unit="predictor"):
        thresholds = chosen_thresholds(records, predictor)
        for record in labelled_records(records, predictor):
            thresholds = thresholds or dict.fromkeys(record.uncertainties, np.nan)  # The clean one comes first.
            start = {"predictor": predictor.name, **asdict(record.condition), "n": len(record.ids)}
            for score in filter(record.uncertainties.__contains__, thresholds):
                threshold = thresholds[score]
                measure = partial(_measure, record.uncertainties[score], record.correct, threshold, risk)
                times = resamples if record.condition == CLEAN else 0
                found = bootstrap_rows(
                    measure, len(record.ids), times, groups=records.groups(record) if times else None
                )
                rows.append(start | {"score": score, "threshold": threshold, "risk": risk} | found)
    return pd.DataFrame(rows)
