"""All the numbers of one run's report, and its warnings."""

from dataclasses import dataclass
from typing import Self

import pandas as pd

from calib_lightning.analysis.breakdown import Breakdown
from calib_lightning.analysis.cuts import FittedDecision, fit_decisions
from calib_lightning.analysis.doubts import merge_warnings, predictor_warnings, shift_warnings
from calib_lightning.analysis.guarantees import AbstentionSettings, Guarantee, fit_guarantees, guarantee_warnings
from calib_lightning.analysis.labels import sort_predictors
from calib_lightning.analysis.mistakes import Mistakes
from calib_lightning.analysis.observed import abstention_table
from calib_lightning.analysis.recommendation import Recommendation, recommend
from calib_lightning.analysis.results import results_table
from calib_lightning.analysis.robustness import Benchmark, split_into_benchmarks
from calib_lightning.analysis.uncertainty import score_outliers, score_selection
from calib_lightning.runs import Records, read_timings


@dataclass(frozen=True)
class Findings:
    """All the numbers of one run's report. A table is None where the run has nothing for it."""

    results: pd.DataFrame
    benchmarks: list[Benchmark]
    detection: pd.DataFrame | None
    selection: pd.DataFrame
    guarantees: dict[str, Guarantee]
    decisions: dict[str, FittedDecision]  # Of every predictor, or of none.
    observed: pd.DataFrame | None
    breakdown: Breakdown
    recommendation: Recommendation
    mistakes: Mistakes  # Of the recommended predictor.

    @classmethod
    def of(cls, records: Records, resamples: int, baseline: str | None, abstention: AbstentionSettings) -> Self:
        decisions = fit_decisions(records, abstention.confidence)
        results = results_table(records, resamples, decisions)
        guarantees = fit_guarantees(records, abstention)
        recommendation = recommend(records)
        return cls(
            results,
            list(split_into_benchmarks(results, _baseline_name(records, baseline))),
            score_outliers(records, resamples),
            score_selection(records, abstention.risk, resamples),
            guarantees,
            decisions,
            abstention_table(records, guarantees, abstention),
            Breakdown.of(records, resamples, decisions),
            recommendation,
            Mistakes.of(records, recommendation.predictor),
        )


def duplicates_table(records: Records) -> pd.DataFrame | None:
    """Return the table of duplicate images, or None if none were found."""
    duplicates = records.read("duplicates")
    return pd.DataFrame(duplicates["table"]) if duplicates and duplicates["pairs"] else None


def stage_timings_table(records: Records) -> pd.DataFrame | None:
    """Return timings.csv, with a row for each stage, or None if nothing was timed."""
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


def run_warnings(records: Records, findings: Findings, abstention: AbstentionSettings) -> list[str]:
    """Return all the report's warnings: about the run, then its further test sets, then its predictors."""
    about = records.about()
    by_predictor = [
        *predictor_warnings(records),
        *guarantee_warnings(findings.guarantees, abstention, about.holdout_setting, about.classes),
    ]
    by_test_set = shift_warnings(
        records, findings.results, findings.breakdown.per_class, findings.observed, findings.recommendation.predictor
    )
    return [*about.warnings, *by_test_set, *merge_warnings(by_predictor, len(records.predictors()))]


def _baseline_name(records: Records, chosen: str | None) -> str | None:
    """Return `chosen` if this run has such a predictor, or else the name of its plain one.

    `chosen` is `report.baseline`, which may be meant for a comparison, and be in another run.
    """
    predictors = sort_predictors(records.predictors())
    if any(predictor.name == chosen for predictor in predictors):
        return chosen
    return next((predictor.name for predictor in predictors if predictor.is_baseline), None)
