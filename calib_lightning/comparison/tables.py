"""A comparison's tables."""

from collections.abc import Iterator

import pandas as pd

from calib_lightning.comparison.arms import Group
from calib_lightning.comparison.scores import Scores
from calib_lightning.comparison.sentences import passes, training_seconds
from calib_lightning.comparison.statistics import arm_rows
from calib_lightning.comparison.suites import Suite
from calib_lightning.metrics.paired import HEADLINE
from calib_lightning.report.labels import TITLES
from calib_lightning.report.tables import Cell, Table

_MEANS = "Mean ± standard deviation over seeds."
_DIFFERENCES = (
    "Each predictor minus its baseline, on the seeds that both have, with a 95% interval over images and seeds. "
    "A star marks one over several seeds that excludes zero; it is not corrected for the number of comparisons."
)


def _mean(row: dict, metric: str) -> Cell:
    deviation = row[f"{metric}_std"]
    return Cell(f"{row[metric]:.4f}", "" if pd.isna(deviation) else f"± {deviation:.4f}", {"std": deviation})


def _difference(row: dict, metric: str) -> Cell:
    mean, low, high = (row[f"{metric}_difference{end}"] for end in ("", "_low", "_high"))
    star = " *" if row["paired_seeds"] > 1 and (low > 0 or high < 0) else ""
    interval = "" if pd.isna(low) else f"({low:+.4f}, {high:+.4f}){star}"
    return Cell(f"{mean:+.4f}", interval, {"low": low, "high": high})


def suite_tables(group: Group, suite: Suite) -> Iterator[Table]:
    rows, titles = list(arm_rows(group, suite.mean())), [TITLES[metric] for metric in HEADLINE]
    body = {row["predictor"]: [Cell(str(row["seeds"])), *(_mean(row, metric) for metric in HEADLINE)] for row in rows}
    yield Table(f"On {suite.name}", f"{_MEANS} {_scope(suite)}".strip(), ["Predictor", "Seeds", *titles], body)
    body = {
        row["predictor"]: [Cell(row["baseline"], is_name=True), *(_difference(row, metric) for metric in HEADLINE)]
        for row in rows
        if "baseline" in row
    }
    if body:
        yield Table(f"Differences on {suite.name}", _DIFFERENCES, ["Predictor", "Baseline", *titles], body)
    if suite.kind == "attacked" and len(suite.levels) > 1:
        columns = {suite.level_label(level): suite.mean(level) for level in suite.levels}
        yield _breakdown(f"Accuracy by budget, on {suite.name}", group, columns, "accuracy", spread=True)
    if len(suite.shifts) > 1:
        short = len(suite.shifts) > 8  # Among the common corruptions, the first word is enough.
        columns = {shift.split("_")[0] if short else shift: suite.mean(shift=shift) for shift in suite.shifts}
        yield _breakdown(f"NLL by corruption, on {suite.name}", group, columns, "nll", spread=False)


def _scope(suite: Suite) -> str:
    levels, sizes = ", ".join(map(suite.level_label, suite.levels)), sorted({test.n for test in suite.tests})
    images = f"on {' or '.join(f'{size:,}' for size in sizes)} images"
    return {
        "clean": "",
        "corrupted": f"Each is the mean over {len(suite.tests)} conditions, of severity {levels}, {images}.",
        "shifted": f"Each is the mean over {len(suite.tests)} conditions, {images}.",
        "attacked": f"The worst case over the white-box attacks that all share, {images}. Budgets: {levels}.",
    }[suite.kind]


def _breakdown(title: str, group: Group, columns: dict[str, Scores], metric: str, spread: bool) -> Table:
    body: dict[str, list[Cell]] = {}
    for scores in columns.values():
        for row in arm_rows(group, scores):
            body.setdefault(row["predictor"], []).append(_mean(row, metric) if spread else Cell(f"{row[metric]:.3f}"))
    return Table(title, _MEANS if spread else "Mean over seeds and severities.", ["Predictor", *columns], body)


def cost_table(group: Group) -> Table:
    body = {
        arm.label: [
            Cell(" ".join(map(str, sorted(arm.seeds))) if arm.has_seeds else f"{len(arm.seeds)} sets of weights"),
            Cell(f"{seconds:.1f}" if (seconds := training_seconds(arm)) else ""),
            Cell(str(passes(arm) or "")),
        ]
        for arm in group.arms
    }
    caption = (
        "Mean seconds for all the training that a predictor needs, on whatever hardware its runs had. "
        "Predictors of one run share some of it."
    )
    return Table("Cost", caption, ["Predictor", "Seeds", "Training seconds", "Passes an image"], body)
