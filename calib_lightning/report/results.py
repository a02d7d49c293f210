"""The table of results: a row for each predictor and condition."""

from dataclasses import asdict

import pandas as pd
from pydantic import NonNegativeInt

from calib_lightning._console import progress
from calib_lightning._settings import Settings
from calib_lightning.metrics.outcomes import Outcomes
from calib_lightning.metrics.summary import summarise
from calib_lightning.report.style import in_order
from calib_lightning.store.records import Condition, PredictorInfo, Records


class ReportSettings(Settings):
    resamples: NonNegativeInt


def load_outcomes(records: Records, predictor: PredictorInfo, condition: Condition) -> Outcomes:
    record = records.load(predictor, condition)
    return Outcomes.from_logits(record.log_probs, record.labels)


def score(records: Records, resamples: int) -> pd.DataFrame:
    cells = [(p, condition) for p in in_order(records.predictors()) for condition in records.conditions(p)]
    rows = []
    for predictor, condition in progress(cells, "Scoring", unit="record"):
        outcomes = load_outcomes(records, predictor, condition)
        rows.append(
            {"predictor": predictor.name, **asdict(condition), "n": len(outcomes), **summarise(outcomes, resamples)}
        )
    return pd.DataFrame(rows)


def clean_rows(results: pd.DataFrame) -> pd.DataFrame:
    return results[(results["shift"] == "clean") & (results["attack"] == "none")].set_index("predictor")
