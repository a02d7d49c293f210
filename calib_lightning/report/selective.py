"""Selective classification: selective.csv and the report's section."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from calib_lightning.analysis.guarantees import risk_coverage
from calib_lightning.metrics.bootstrap import Rows, bootstrap_rows
from calib_lightning.metrics.selective import RiskCoverage
from calib_lightning.report.gallery import Gallery
from calib_lightning.report.labels import condition_label
from calib_lightning.report.page import Picture, Section
from calib_lightning.report.results import condition_of, labelled_records
from calib_lightning.report.selective_figures import Scored, class_uncertainty, risk_coverage_curves, selective_figure
from calib_lightning.report.style import Styles, in_order
from calib_lightning.report.tables import Table, metrics_table
from calib_lightning.runtime.console import progress
from calib_lightning.store.conditions import CLEAN, VALIDATION, Condition
from calib_lightning.store.predictors import PredictorInfo
from calib_lightning.store.records import Record, Records
from calib_lightning.store.run import RunFolder

_NOTE = (
    "An answer is accepted if its uncertainty is at most a threshold. Selective accuracy counts right answers that are "
    "accepted and wrong ones that are deferred, so a predictor that is always wrong and always defers scores 1. "
    "selective.csv has every predictor, condition and score."
)
_TABLE = (
    "Selective accuracy is at the threshold that is best on the validation split. Coverage is the largest with a risk "
    "of at most {:g} on these very images, so it promises nothing."
)
_CURVES = "The error among accepted answers, by one minus confidence. Lower is better."
_SCATTER = (
    "{}. Above, each answer's probability and uncertainty. Below, selective accuracy at each threshold, beside the "
    "plain accuracy; the dotted line is the threshold chosen on the validation split."
)
_PER_CLASS = "The mean uncertainty about each class (columns) on the clean images of each class (rows)."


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


def _chosen_thresholds(records: Records, predictor: PredictorInfo) -> dict[str, float]:
    """By score, if any validation rows were kept."""
    if (validation := records.find(predictor, VALIDATION)) is None:
        return {}
    return {name: risk_coverage(validation, name).best_threshold() for name in validation.uncertainties}


def score_selection(records: Records, risk: float, resamples: int) -> pd.DataFrame:
    """A row for each predictor, condition and uncertainty score. The clean rows have intervals."""
    rows: list[dict[str, Any]] = []
    for predictor in progress(in_order(records.predictors()), "Scoring selection", unit="predictor"):
        thresholds = _chosen_thresholds(records, predictor)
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


def own_score(record: Record) -> str:
    """The uncertainty that is particular to its method."""
    return next(filter(record.uncertainties.__contains__, ("vacuity", "spread", "entropy", "one_minus_confidence")))


def scored(records: Records, predictor: PredictorInfo, record: Record) -> Scored:
    score = own_score(record)
    return Scored(record, score, _chosen_thresholds(records, predictor).get(score, np.nan))


def _showcase(table: pd.DataFrame) -> list[Condition]:
    """Clean images, the most harmful shift, and the most harmful white-box attack."""
    kinds = table[table["shift"] != "clean"], table[table["threat"] == "white_box"]
    means = (rows.groupby(list(asdict(CLEAN)))["accuracy"].mean().reset_index() for rows in kinds if len(rows))
    return [CLEAN, *(condition_of(next(rows.nsmallest(1, "accuracy").itertuples())) for rows in means)]


def selective_section(run: RunFolder, table: pd.DataFrame, gallery: Gallery, styles: Styles) -> Section:
    shown = _showcase(table)
    tables = [_table(table, condition, styles) for condition in shown]
    return Section("Selective classification", tables, list(_pictures(run, shown, gallery, styles)), _NOTE)


def _table(table: pd.DataFrame, condition: Condition, styles: Styles) -> Table:
    rows = table[(table[list(asdict(condition))] == pd.Series(asdict(condition))).all(axis=1)]
    rows = rows[rows["predictor"].map(styles.calibrator) == ""]
    rows.index = rows["predictor"] + " by " + rows["score"].str.replace("_", " ")
    metrics = ["accuracy", "selective_accuracy", "aurc", "augrc", "coverage_at_risk"]
    return metrics_table(condition_label(condition), _TABLE.format(table["risk"].iloc[0]), rows, metrics)


def _pictures(run: RunFolder, shown: list[Condition], gallery: Gallery, styles: Styles) -> Iterator[Picture]:
    predictors = {each.name: each for each in in_order(run.records.predictors()) if not each.calibrator}
    found = {
        condition: {name: record for name, each in predictors.items() if (record := run.records.find(each, condition))}
        for condition in shown
    }
    panels = {
        condition_label(condition): {name: risk_coverage(r, "one_minus_confidence") for name, r in records.items()}
        for condition, records in found.items()
    }
    yield from gallery.draw("risk_coverage", lambda: risk_coverage_curves(panels, styles), _CURVES)

    hardest = shown[-1]
    columns = {name: scored(run.records, predictors[name], record) for name, record in found[hardest].items()}
    caption = _SCATTER.format(condition_label(hardest))
    yield from gallery.draw("selective", lambda: selective_figure(columns, styles), caption)

    per_class = {
        f"{name}: {own_score(record)}": (record.labels, record.extras[key])
        for name, record in found[CLEAN].items()
        if (key := f"per_class.{own_score(record)}") in record.extras
    }
    if per_class:
        classes = run.records.about().classes
        yield from gallery.draw("class_uncertainty", lambda: class_uncertainty(per_class, classes), _PER_CLASS)
