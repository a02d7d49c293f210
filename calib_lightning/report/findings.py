"""The numbers of a report."""

from dataclasses import dataclass
from typing import Self

import pandas as pd

from calib_lightning.analysis.guarantees import AbstentionSettings, Guarantee, fit_guarantees
from calib_lightning.report.breakdown import Breakdown
from calib_lightning.report.mistakes import Mistakes
from calib_lightning.report.observed import observe
from calib_lightning.report.outliers import score_outliers
from calib_lightning.report.recommendation import Recommendation, recommend
from calib_lightning.report.results import score
from calib_lightning.report.robustness import Benchmark, benchmarks
from calib_lightning.report.selective import score_selection
from calib_lightning.report.settings import ReportSettings
from calib_lightning.report.style import in_order
from calib_lightning.store.records import Records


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
    def of(cls, records: Records, settings: ReportSettings, abstention: AbstentionSettings) -> Self:
        results, guarantees = score(records, settings.resamples), fit_guarantees(records, abstention)
        recommendation = recommend(records)
        return cls(
            results,
            list(benchmarks(results, _baseline(records, settings.baseline))),
            score_outliers(records, settings.resamples),
            score_selection(records, abstention.risk, settings.resamples),
            guarantees,
            observe(records, guarantees, abstention),
            Breakdown.of(records, settings.resamples),
            recommendation,
            Mistakes.of(records, recommendation.predictor),
        )


def _baseline(records: Records, chosen: str | None) -> str | None:
    """`report.baseline` if this run has it. It may be meant for a comparison, and be in another run."""
    predictors = in_order(records.predictors())
    if any(each.name == chosen for each in predictors):
        return chosen
    return next((each.name for each in predictors if each.is_baseline), None)
