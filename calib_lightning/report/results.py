"""The table of results: a row for each predictor and condition."""

from dataclasses import asdict
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import AfterValidator, NonNegativeInt

from calib_lightning._benchmark import ALL
from calib_lightning._console import progress
from calib_lightning._settings import OneOrMore, Settings
from calib_lightning.metrics.outcomes import Outcomes
from calib_lightning.metrics.summary import summarise
from calib_lightning.report.style import in_order
from calib_lightning.store.records import Condition, PredictorInfo, Record, Records

_LAST_COLUMNS = ["source", "constants", "frost", "inputs"]


def _a_corruption(name: str) -> str:
    if name not in ALL:
        raise ValueError(f"there is no corruption '{name}'; the names are {', '.join(ALL)}")
    return name


class ReportSettings(Settings):
    resamples: NonNegativeInt
    corruptions: OneOrMore[Annotated[str, AfterValidator(_a_corruption)]] | None


def load_outcomes(records: Records, predictor: PredictorInfo, condition: Condition) -> Outcomes:
    record = records.load(predictor, condition)
    return Outcomes.from_logits(record.log_probs, record.labels)


def score(records: Records, resamples: int) -> pd.DataFrame:
    cells = [(p, condition) for p in in_order(records.predictors()) for condition in records.conditions(p)]
    rows = [
        _row(p.name, records.load(p, condition), resamples)
        for p, condition in progress(cells, "Scoring", unit="record")
    ]
    table = pd.DataFrame(rows)
    return table.reindex(columns=[*table.columns.drop(_LAST_COLUMNS, errors="ignore"), *_LAST_COLUMNS]).fillna(
        {"frost": "none"}
    )


def _row(predictor: str, record: Record, resamples: int) -> dict[str, Any]:
    row = {
        "predictor": predictor,
        **asdict(record.condition),
        "n": len(record.ids),
        "inputs": record.inputs,
        **record.notes,
    }
    if record.condition.is_outlier:  # No answer is right, so confidence is all there is to measure.
        return row | {"confidence": np.exp(record.log_probs.max(axis=1), dtype=np.float64).mean()}
    return row | summarise(Outcomes.from_logits(record.log_probs, record.labels), resamples)


def clean_rows(results: pd.DataFrame) -> pd.DataFrame:
    return results[(results["shift"] == "clean") & (results["attack"] == "none")].set_index("predictor")
