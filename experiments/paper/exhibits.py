"""What the tables and figures of both papers share: their form, and a table with the paper's numbers beside ours."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import pandas as pd
from matplotlib.figure import Figure

from calib_lightning.analysis import METRIC_TITLES, ArmScores, best_arms, compared_metric, summarise_seeds
from calib_lightning.metrics import HEADLINE_METRICS
from calib_lightning.report import Cell, Table, grid_table, number_cell
from experiments.paper.evidence import Effect, Evidence
from experiments.paper.published import Printed, PrintedTable, is_impossible
from experiments.paper.scales import Setup
from experiments.paper.sweep import Sweep

_TITLES = {"sgd": "SGD", "adam": "Adam", "swag": "SWAG", "swagbm": "SWAGBM"}
_HOW_TO_READ = "The paper's numbers are in brackets. Bold is our best, with those within noise of it."
_IMPOSSIBLE = (
    "† cannot be right: a wrong answer costs at least ln 2, so NLL is at least (1 − accuracy) × ln 2. "
    "{} of the paper's {} NLLs are below that."
)


@dataclass
class Exhibit:
    """Our version of one of a paper's tables or figures, with the differences that its claim is about."""

    notes: str  # What was run, on how many images and seeds.
    tables: list[Table] = field(default_factory=list)
    figure: Callable[[], Figure] | None = None
    caption: str = ""  # The figure's.
    claim: str = ""
    effects: list[Effect] = field(default_factory=list)


class Runs:
    """All that a sweep has finished, with each folder read and scored once."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self.scale = sweep.scale
        self._read = cache(lambda folder: Evidence(folder, sweep.scale.resamples))

    def of(self, setup: Setup) -> Evidence:
        return self._read(self.sweep.runs_of(setup))


def beside_published(
    title: str, caption: str, corner: str, ours: Mapping[str, ArmScores], printed: PrintedTable, metrics: Sequence[str]
) -> Table:
    """Return a table with a row for each of `ours`, and each predictor's `metrics` across, as the SWAGBM paper has."""
    rows = {}
    for row, scores in ours.items():
        cells = {}
        for arm, seeds in scores.items():
            means, deviations = summarise_seeds(seeds)
            for metric in metrics:
                index = HEADLINE_METRICS.index(metric)
                is_best = arm in best_arms(scores, index, compared_metric(metric).better, "none")
                percent = metric == "accuracy"
                cell = number_cell(means[index], deviations[index], percent=percent, decimals=3, is_best=is_best)
                column = _TITLES[arm.predictor], "Accuracy (%)" if percent else METRIC_TITLES[metric]
                cells[column] = _with_printed(cell, metric, printed.get(row, {}).get(arm.predictor, (None, None)))
        rows[row.replace("_", " ")] = cells
    pairs = [pair for row in printed.values() for pair in row.values() if pair[1] is not None]
    caption = f"{caption} {_HOW_TO_READ}"
    if impossible := sum(is_impossible(*pair) for pair in pairs):
        caption += " " + _IMPOSSIBLE.format(impossible, len(pairs))
    return grid_table(pd.DataFrame.from_dict(rows, orient="index").rename_axis(corner), title, caption)


def effects_table(exhibit: Exhibit) -> Table:
    """Return the table of an exhibit's effects, with a column for each metric."""
    rows: dict[str, dict[str, Cell]] = {}
    for effect in exhibit.effects:
        title = METRIC_TITLES[effect.metric]
        scale, decimals = 1, 3
        if effect.metric.endswith("accuracy"):
            title, scale, decimals = f"{title} (points)", 100, 1
        mean, margin = scale * effect.mean, scale * effect.margin
        rows.setdefault(effect.comparison, {})[title] = Cell(
            f"{mean:+.{decimals}f}", f"± {margin:.{decimals}f}, {effect.verdict}", {"margin": margin}
        )
    cells = pd.DataFrame.from_dict(rows, orient="index").rename_axis("Difference")
    return grid_table(cells, f"The claim: {exhibit.claim}", f"Paired differences, with 95% intervals. {exhibit.notes}")


def _with_printed(cell: Cell, metric: str, printed: Printed) -> Cell:
    """Return the cell with the paper's number after ours, if it has one."""
    accuracy, nll = printed
    if (number := accuracy if metric == "accuracy" else nll) is None:
        return cell
    mark = " †" if metric == "nll" and is_impossible(accuracy, nll) else ""
    return replace(cell, interval=f"{cell.interval} [{number:.2f}{mark}]".strip(), parts=cell.parts | {"paper": number})
