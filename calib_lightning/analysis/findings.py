"""All the numbers of one run's report, and its warnings."""

from dataclasses import dataclass
from typing import Self

import pandas as pd

from calib_lightning.analysis.breakdown import Breakdown
from calib_lightning.analysis.doubts import each_once, predictor_warnings, shift_warnings
from calib_lightning.analysis.guarantees import AbstentionSettings, Guarantee, fit_guarantees, shortfalls
from calib_lightning.analysis.labels import in_order
from calib_lightning.analysis.mistakes import Mistakes
from calib_lightning.analysis.observed import observe
from calib_lightning.analysis.recommendation import Recommendation, recommend
from calib_lightning.analysis.results import results_table
from calib_lightning.analysis.robustness import Benchmark, benchmarks
from calib_lightning.analysis.uncertainty import score_outliers, score_selection
from calib_lightning.runs import Records, read_timings


@dataclass(frozen=True)
class Findings:
    """A table is None where the run has nothing for it."""

    results: pd.DataFrame
    benchmarks: list[Benchmark]
    detection: pd.DataFrame | None
    selection: pd.DataFrame
    guarantees: dict[str, Guarantee]
    observed: pd.DataFrame | None
    breakdown: Breakdown
    recommendation: Recommendation
    mistakes: Mistakes  # Of the recommended predictor.

    @classmethod
    def of(cls, records: Records, resamples: int, baseline: str | None, abstention: AbstentionSettings) -> Self:
        results, guarantees = results_table(records, resamples), fit_guarantees(records, abstention)
        recommendation = recommend(records)
        return cls(
            results,
            list(benchmarks(results, _baseline(records, baseline))),
            score_outliers(records, resamples),
            score_selection(records, abstention.risk, resamples),
            guarantees,
            observe(records, guarantees, abstention),
            Breakdown.of(records, resamples),
            recommendation,
            Mistakes.of(records, recommendation.predictor),
        )


def _baseline(records: Records, chosen: str | None) -> str | None:
    """`report.baseline` if this run has it. It may be meant for a comparison, and be in another run."""
    predictors = in_order(records.predictors())
    if any(each.name == chosen for each in predictors):
        return chosen
    return next((each.name for each in predictors if each.is_baseline), None)


def duplicates_table(records: Records) -> pd.DataFrame | None:
    found = records.read("duplicates")
    return pd.DataFrame(found["table"]) if found and found["pairs"] else None


def timings(records: Records) -> pd.DataFrame | None:
    """timings.csv."""
    rows = [
        {
            "stage": stage,
            "seconds": work.seconds,
            "images": work.images,
            "images_per_second": work.images / work.seconds,
            "parameters_per_second": work.parameter_images / work.seconds,
        }
        for stage, work in read_timings(records).items()
    ]
    return pd.DataFrame(rows) if rows else None


def run_warnings(records: Records, found: Findings, abstention: AbstentionSettings) -> list[str]:
    about = records.about()
    own = [
        *predictor_warnings(records),
        *shortfalls(found.guarantees, abstention, about.holdout_setting, about.classes),
    ]
    shifted = shift_warnings(
        records, found.results, found.breakdown.per_class, found.observed, found.recommendation.predictor
    )
    return [*about.warnings, *shifted, *each_once(own, len(records.predictors()))]
