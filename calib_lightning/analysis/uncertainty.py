"""How well each uncertainty score picks out wrong answers (selective.csv) and outliers (ood.csv)."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from calib_lightning.analysis.guarantees import risk_coverage
from calib_lightning.analysis.labels import sort_predictors
from calib_lightning.analysis.results import Summaries, labelled_records
from calib_lightning.base import MEMBERS_OWN_SCORES, progress
from calib_lightning.metrics import RiskCoverage, Rows, bootstrap_rows, score_detection
from calib_lightning.runs import CLEAN, VALIDATION, PredictorInfo, Records


def score_outliers(records: Records, resamples: int) -> pd.DataFrame | None:
    """Return ood.csv, with a row for each predictor, outlier set and uncertainty score, or None with no outliers."""
    cells = [
        (predictor, condition)
        for predictor in sort_predictors(records.predictors())
        for condition in records.conditions(predictor)
        if condition.is_outlier
    ]
    rows = []
    for predictor, condition in progress(cells, "Scoring detection", unit="record"):
        clean = records.load(predictor, CLEAN)
        outliers = records.load(predictor, condition)
        for score in outliers.uncertainties:
            # Out of fold, the clean images were answered by one fold's model, and the outliers by the mean of all.
            if score not in clean.uncertainties or (score in MEMBERS_OWN_SCORES and records.about().tests_out_of_fold):
                continue
            rows.append(
                {"predictor": predictor.name, "shift": condition.shift, "score": score, "positive": "in_distribution"}
                | {"n_in": len(clean.ids), "n_out": len(outliers.ids)}
                | score_detection(
                    clean.uncertainties[score], outliers.uncertainties[score], resamples, groups=records.groups(clean)
                )
            )
    return pd.DataFrame(rows) if rows else None


def best_validation_thresholds(records: Records, predictor: PredictorInfo) -> dict[str, float]:
    """Return each score's threshold with the best selective accuracy on the validation images, if any were kept."""
    if records.about().tests_out_of_fold or (validation := records.find(predictor, VALIDATION)) is None:
        return {}
    return {name: risk_coverage(validation, name).best_threshold() for name in validation.uncertainties}


def score_selection(records: Records, risk: float, resamples: int) -> pd.DataFrame:
    """Return selective.csv, with a row for each predictor, condition and score. Only the clean rows have intervals."""
    summaries = Summaries(records, resamples, "selective")
    rows: list[dict[str, Any]] = []
    for predictor in progress(sort_predictors(records.predictors()), "Scoring selection", unit="predictor"):
        thresholds = best_validation_thresholds(records, predictor)
        for record in labelled_records(records, predictor):
            thresholds = thresholds or dict.fromkeys(record.uncertainties, np.nan)  # The clean one comes first.
            first_columns = {"predictor": predictor.name, **asdict(record.condition), "n": len(record.ids)}
            for score, threshold in thresholds.items():
                if score not in record.uncertainties:
                    continue
                inputs = record.uncertainties[score], record.correct, threshold, risk
                summarise = partial(bootstrap_rows, partial(_selection_measure, *inputs), len(record.ids))
                if record.condition == CLEAN and resamples:
                    groups = records.groups(record)
                    metrics = summaries.cached(partial(summarise, resamples, groups=groups), *inputs, groups)
                else:
                    metrics = summarise(0)
                rows.append(first_columns | {"score": score, "threshold": threshold, "risk": risk} | metrics)
    summaries.save()
    return pd.DataFrame(rows)


def _selection_measure(
    scores: np.ndarray, correct: np.ndarray, threshold: float, risk: float, rows: Rows
) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    """Return the function from bootstrap counts [B, N] of these `rows` to the metrics of selective.csv [B]."""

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
