"""abstention.csv: what each predictor promised, and what it did under each condition."""

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from calib_lightning.analysis.guarantees import AbstentionSettings, Guarantee
from calib_lightning.analysis.labels import sort_predictors
from calib_lightning.analysis.results import labelled_records
from calib_lightning.metrics import rate_interval
from calib_lightning.runs import PredictorInfo, Record, Records


def abstention_table(
    records: Records, guarantees: dict[str, Guarantee], settings: AbstentionSettings
) -> pd.DataFrame | None:
    """Return abstention.csv, with a row for each predictor and condition, or None if no predictor has a guarantee."""
    rows = [
        _row(predictor, record, records.groups(record), guarantees[predictor.name], settings)
        for predictor in sort_predictors(records.predictors())
        if predictor.name in guarantees
        for record in map(guarantees[predictor.name].in_use, labelled_records(records, predictor))
    ]
    return pd.DataFrame(rows) if rows else None


def _row(
    predictor: PredictorInfo,
    record: Record,
    groups: np.ndarray | None,
    guarantee: Guarantee,
    settings: AbstentionSettings,
) -> dict[str, Any]:
    """Return what the certified thresholds do on one record's images. A column is NaN where there is no threshold."""
    row = {"predictor": predictor.name, **asdict(record.condition), "n": len(record.ids), "score": guarantee.score}
    answers = dict.fromkeys(["threshold", "promised_risk", "risk", "risk_low", "risk_high", "coverage"], np.nan)
    if (threshold := guarantee.answers.threshold) is not None and guarantee.score in record.uncertainties:
        accepted = record.uncertainties[guarantee.score] <= threshold
        answers |= {"threshold": threshold, "promised_risk": settings.risk, "coverage": accepted.mean()}
        if accepted.any():
            wrong = ~record.correct[accepted]
            low, high = rate_interval(wrong, None if groups is None else groups[accepted])
            answers |= {"risk": wrong.mean(), "risk_low": float(low), "risk_high": float(high)}
    sets = dict.fromkeys(["set_threshold", "promised_set_coverage", "set_coverage", "set_size"], np.nan)
    lowest_class_coverage = np.nan
    if (thresholds := guarantee.certified_set_threshold) is not None:
        included = record.log_probs >= thresholds
        covered = included[np.arange(len(included)), record.labels] & (record.labels >= 0)
        lowest_class_coverage = pd.Series(covered).groupby(record.labels).mean().min()
        sets = {
            "set_threshold": np.nan if isinstance(thresholds, list) else np.exp(thresholds),
            "promised_set_coverage": settings.set_coverage,
            "set_coverage": covered.mean(),
            "set_size": included.sum(axis=1).mean(),
        }
    holdout = {"holdout": guarantee.holdout, "holdout_needed": guarantee.answers.rows_needed}
    refuted = {"refuted": guarantee.is_refuted, "sets_refuted": guarantee.are_sets_refuted}
    return row | answers | sets | holdout | {"lowest_class_coverage": lowest_class_coverage} | refuted
