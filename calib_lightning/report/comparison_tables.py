"""A comparison's tables: means and differences, and any metrics laid out by predictor and condition."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd

from calib_lightning.analysis import (
    METRIC_TITLES,
    ArmGroup,
    ArmScores,
    Better,
    Suite,
    Test,
    arm_rows,
    attack_series_label,
    best_arms,
    budget_label,
    compared_metric,
    mean_scores,
    most_complete,
    summarise_seeds,
)
from calib_lightning.metrics import SIGNIFICANCE_LEVEL
from calib_lightning.report.settings import ReportSettings, TableLayout
from calib_lightning.report.tables import Cell, Table, grid_table, number_cell

_MOST_ACROSS = 10  # The most predictors that get a column each. More get a row each.
_MEAN = "Mean"  # The name of the row, or the column, that averages the corruptions.
_MEANS_CAPTION = "Mean ± standard deviation over seeds."
_BOLD_CAPTION = "Bold marks the best predictor, and those within noise of it{}."
_DIFFERENCES_CAPTION = (
    "Each predictor minus its baseline, on the seeds that both have, with a 95% interval over images and seeds. "
    "A star marks one over several seeds that {}."
)
_STAR_MEANINGS = {
    "none": "excludes zero; it is not corrected for the number of comparisons",
    "holm": "is significant at 5% after Holm's correction for all in this table; the intervals are not corrected",
}


def better_of(metric: str, settings: ReportSettings) -> Better | None:
    """Return which way a metric is better, if that is known."""
    return settings.better.get(metric) or compared_metric(metric).better


def measured_metrics(scores: ArmScores, metrics: Sequence[str]) -> dict[str, int]:
    """Return the row in the scores of each of their `metrics` that some arm has."""
    is_measured = np.any([np.isfinite(summarise_seeds(seeds)[0]) for seeds in scores.values()], axis=0)
    return {metric: index for index, metric in enumerate(metrics) if is_measured[index]}


@dataclass(frozen=True)
class ComparisonTables:
    """The tables of one group of arms."""

    group: ArmGroup
    settings: ReportSettings

    def of_suite(self, suite: Suite) -> Iterator[Table]:
        """Yield the suite's means, their differences from the baseline, and any breakdown by budget or corruption."""
        scores = suite.mean()
        metrics = measured_metrics(scores, suite.first_test.metrics)
        titles = [self._title(metric) for metric in metrics]
        columns = [self._cells(scores, metric, index) for metric, index in metrics.items()]
        body = {
            arm.label: [Cell(str(len(scores[arm]))), *(column[arm.label] for column in columns)]
            for arm in self.group.arms
            if arm in scores
        }
        caption = f"{self._caption()} {_describe_suite(suite)}"
        yield Table(f"On {suite.name}", caption, ["Predictor", "Seeds", *titles], body)
        body = {
            row["predictor"]: [
                Cell(row["baseline"], is_name=True),
                *(self._difference_cell(row, metric) for metric in metrics),
            ]
            for row in arm_rows(self.group, scores, suite.first_test.metrics, self.settings.correction)
            if "baseline" in row
        }
        if body:
            caption = _DIFFERENCES_CAPTION.format(_STAR_MEANINGS[self.settings.correction])
            yield Table(f"Differences on {suite.name}", caption, ["Predictor", "Baseline", *titles], body)
        if suite.kind == "attacked" and len(suite.levels) > 1 and "accuracy" in metrics:
            layout = TableLayout(rows=["predictor"], columns=["budget"], metrics=["accuracy"])
            yield self.laid_out(layout, suite.tests, f"Accuracy by budget, on {suite.name}")
        if len(suite.shifts) > 1:
            yield from self.for_each_metric(["corruption"], suite.tests, f"by corruption, on {suite.name}")

    def for_each_metric(self, conditions: list[str], tests: dict[Test, ArmScores], subject: str) -> Iterator[Table]:
        """Yield a table for each metric, with these `conditions` down and the predictors across, if they fit."""
        metrics = {metric: None for test, scores in tests.items() for metric in measured_metrics(scores, test.metrics)}
        sides = [conditions, ["predictor"]]
        rows, columns = sides if len(self.group.arms) <= _MOST_ACROSS else sides[::-1]
        for metric in metrics:
            layout = TableLayout.model_validate({"rows": rows, "columns": columns, "metrics": [metric]})
            yield self.laid_out(layout, tests, f"{METRIC_TITLES.get(metric, metric)} {subject}")

    def laid_out(self, layout: TableLayout, tests: dict[Test, ArmScores], title: str) -> Table:
        """Return a table with the layout's rows and columns. Each cell is the mean over the tests that it fits."""
        all_metrics = next(iter(tests)).metrics
        metrics = layout.metrics or all_metrics
        conditions = [name for name in (*layout.rows, *layout.columns) if name not in ("predictor", "metric")]
        parts: dict[tuple[str, ...], dict[Test, ArmScores]] = defaultdict(dict)
        for test, scores in tests.items():
            parts[tuple(_place(test, name) for name in conditions)][test] = scores
        if conditions == ["corruption"] and len(parts) > 1:
            parts[(_MEAN,)] = tests
        complete_parts = {places: most_complete(part) for places, part in parts.items()}

        cells: dict[tuple, dict[tuple, Cell]] = defaultdict(dict)  # By row, then by column.
        names: dict[str, dict[str, None]] = defaultdict(dict)  # Of each dimension, in order.
        for (places, part), metric in product(complete_parts.items(), metrics):
            for label, cell in self._cells(mean_scores(part.values()), metric, all_metrics.index(metric)).items():
                place = dict(zip(conditions, places, strict=True)) | {"predictor": label, "metric": self._title(metric)}
                cells[tuple(map(place.get, layout.rows))][tuple(map(place.get, layout.columns))] = cell
                for dimension, name in place.items():
                    names[dimension][name] = None
        names["predictor"] = dict.fromkeys(arm.label for arm in self.group.arms)
        rows = [row for row in product(*(names[dimension] for dimension in layout.rows)) if row in cells]
        columns = [
            column
            for column in product(*(names[dimension] for dimension in layout.columns))
            if any(column in row for row in cells.values())
        ]
        frame = pd.DataFrame(
            np.array([[cells[row].get(column) for column in columns] for row in rows], object),
            pd.MultiIndex.from_tuples(rows, names=[dimension.capitalize() for dimension in layout.rows]),
            pd.MultiIndex.from_tuples(columns),
        )
        sizes = " or ".join(f"{n:,}" for n in sorted({test.n for part in complete_parts.values() for test in part}))
        what = f"{self._title(metrics[0])}, on" if len(metrics) == 1 else "On"
        averaged = any(len(part) > 1 for part in complete_parts.values())
        over = ", averaged over the corruptions and severities that it does not name" if averaged else ""
        return grid_table(frame, title, f"{what} {sizes} images{over}. {self._caption()}")

    def _cells(self, scores: ArmScores, metric: str, index: int) -> dict[str, Cell]:
        """Return the mean and the deviation of one metric for each arm, by label, with the best in bold."""
        better = better_of(metric, self.settings)
        best = best_arms(scores, index, better, self.settings.correction) if better else []
        cells = {}
        for arm, seeds in scores.items():
            means, deviations = summarise_seeds(seeds)
            cells[arm.label] = number_cell(
                means[index], deviations[index], percent=self._is_percent(metric), is_best=arm in best
            )
        return cells

    def _difference_cell(self, row: dict, metric: str) -> Cell:
        """Format a metric's difference from the baseline, with a star if it is significant over several seeds."""
        scale, decimals = (100, 2) if self._is_percent(metric) else (1, 4)
        mean, low, high = (scale * row[f"{metric}_difference{end}"] for end in ("", "_low", "_high"))
        if pd.isna(mean):
            return Cell("n/a")
        star = " *" if row["paired_seeds"] > 1 and row[f"{metric}_difference_p"] < SIGNIFICANCE_LEVEL else ""
        interval = "" if pd.isna(low) else f"({low:+.{decimals}f}, {high:+.{decimals}f}){star}"
        return Cell(f"{mean:+.{decimals}f}", interval, {"low": low, "high": high})

    def _is_percent(self, metric: str) -> bool:
        return self.settings.percent and compared_metric(metric).is_share

    def _title(self, metric: str) -> str:
        return METRIC_TITLES.get(metric, metric) + (" (%)" if self._is_percent(metric) else "")

    def _caption(self) -> str:
        correction = " after Holm's correction" if self.settings.correction == "holm" else ""
        return f"{_MEANS_CAPTION} {_BOLD_CAPTION.format(correction)}"


def _place(test: Test, dimension: str) -> str:
    """Return the name of the row or the column that a test belongs to."""
    condition = test.condition
    if dimension == "corruption":
        return condition.shift
    if dimension == "severity":
        return str(condition.severity)
    if dimension == "attack":
        return attack_series_label(condition.attack, condition.steps, condition.threat)
    return budget_label(condition.epsilon)


def _describe_suite(suite: Suite) -> str:
    """Return a caption's sentence on the conditions and images that the suite's means are over."""
    levels = ", ".join(map(suite.level_label, suite.levels))
    images = f"on {suite.first_test.n:,} images"
    return {
        "clean": f"There are {suite.first_test.n:,} images.",
        "corrupted": f"Each is the mean over {len(suite.tests)} conditions, of severity {levels}, {images}.",
        "shifted": f"Each is the mean over {len(suite.tests)} conditions, {images}.",
        "attacked": f"The worst case over the white-box attacks that all share, {images}. Budgets: {levels}.",
        "outliers": f"The clean images, which are the positives, against {suite.first_test.n:,} outliers.",
    }[suite.kind]
