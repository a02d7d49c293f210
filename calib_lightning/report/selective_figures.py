"""Figures of selective classification."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from calib_lightning.metrics.selective import RiskCoverage
from calib_lightning.report.drawing import font, legend_above, wrap
from calib_lightning.report.style import Styles
from calib_lightning.store.records import Record

_NAMED_CLASSES = 20  # More than these get numbers on an axis.
_POINTS = 10_000  # More than these add nothing to a figure but time.


def _thinned(length: int) -> np.ndarray:
    """Evenly spaced places, the first and the last among them."""
    return np.linspace(0, length - 1, min(length, _POINTS)).round().astype(int)


@dataclass(frozen=True)
class Scored:
    record: Record
    score: str
    threshold: float  # Chosen on the validation split.


def risk_coverage_curves(panels: dict[str, dict[str, RiskCoverage]], styles: Styles) -> Figure:
    """A panel for each condition, and a curve for each predictor."""
    figure = Figure(figsize=(1.4 + 3.2 * len(panels), 3.2))
    lines = {}
    for axes, (title, curves) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for name, curve in curves.items():
            shown = 1 + _thinned(len(curve.thresholds) - 1)
            (lines[name],) = axes.plot(
                curve.coverage[0, shown], curve.risk[0, shown], markevery=[-1], **styles.look(name)
            )
        axes.set(title=wrap(title, 44), xlabel="Coverage", ylabel="Risk", xlim=(0, 1.02))
        axes.set_ylim(bottom=0)
        axes.grid(True)
    legend_above(figure, lines)
    return figure


def selective_figure(columns: dict[str, Scored], styles: Styles) -> Figure:
    """Figure 3 of Pautsch et al. 2023, with a column for each predictor."""
    figure = Figure(figsize=(0.6 + min(3.4, 11 / len(columns)) * len(columns), 5.4))
    grid = figure.subplots(2, len(columns), squeeze=False, sharey="row")
    for (top, bottom), (name, scored) in zip(grid.T, columns.items(), strict=True):
        _draw_answers(top, scored)
        _draw_selective_accuracy(bottom, scored, styles.colour(name))
        top.set_title(wrap(name, 24))
    grid[0, 0].set_ylabel("Probability of the answer")
    grid[1, 0].set_ylabel("Accuracy")
    grid[0, 0].legend(fontsize=font(7), loc="lower left", handletextpad=0.1)
    grid[1, 0].legend(fontsize=font(7))
    return figure


def _draw_answers(axes: Axes, scored: Scored) -> None:
    record, shown = scored.record, _thinned(len(scored.record.ids))
    uncertainty, right = record.uncertainties[scored.score][shown], record.correct[shown]
    probability = np.exp(record.log_probs.max(axis=1)[shown])
    dots = partial(axes.plot, markersize=3.5, markeredgewidth=0.7, alpha=0.6, rasterized=True)
    dots(uncertainty[right], probability[right], ".", color="#999999", label="right")
    dots(uncertainty[~right], probability[~right], "x", color="#CC3311", label="wrong")
    axes.set(xlabel=scored.score.replace("_", " ").capitalize(), ylim=(0, 1.03))


def _draw_selective_accuracy(axes: Axes, scored: Scored, colour: str) -> None:
    curve = RiskCoverage.of(scored.record.uncertainties[scored.score], scored.record.correct)
    shown = _thinned(len(curve.thresholds))
    thresholds, accuracy = np.maximum(curve.thresholds[shown], 0), curve.selective_accuracy[0, shown]
    axes.axhline(accuracy[-1], color="#999999", linestyle="--", label="plain")
    axes.step(thresholds, accuracy, where="post", color=colour, label="selective")
    axes.axvline(np.clip(scored.threshold, 0, thresholds[-1]), color="#555555", linestyle=":", linewidth=1)
    axes.set(xlabel=f"Threshold on {scored.score.replace('_', ' ')}", ylim=(0, 1.03))
    axes.grid(True)


def class_uncertainty(panels: dict[str, tuple[np.ndarray, np.ndarray]], classes: list[str]) -> Figure:
    """Each panel has labels [N] and uncertainties [N, K]."""
    figure = Figure(figsize=(min(4.4, 11.4 / len(panels)) * len(panels), 3.6))
    for axes, (title, (labels, values)) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        means = pd.DataFrame(values).groupby(labels).mean().reindex(range(len(classes)))
        figure.colorbar(axes.imshow(means, cmap="cividis", vmin=0, interpolation="nearest"), shrink=0.7)
        axes.set(title=wrap(title, 30), xlabel="Uncertain about", ylabel="True class")
        if len(classes) <= _NAMED_CLASSES:
            names = [f"{name:.12}" for name in classes]
            axes.set_xticks(range(len(names)), names, rotation=90 * (max(map(len, names)) > 2), fontsize=font(7))
            axes.set_yticks(range(len(names)), names, fontsize=font(7))
    return figure
