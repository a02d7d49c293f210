"""Figures of attacks: metrics against the budget, uncertainty on attacked images, and examples."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from calib_lightning.metrics.detection import detection
from calib_lightning.metrics.paired import HEADLINE
from calib_lightning.report.drawing import font, legend_above, wrap
from calib_lightning.report.labels import TITLES, budget_label
from calib_lightning.report.style import Styles
from calib_lightning.store.records import About, Record


def budget_curves(series: dict[str, pd.DataFrame], styles: Styles) -> Figure:
    """A row for each attack and threat. Each has rows of results, with the clean images' at budget 0."""
    figure = Figure(figsize=(11, 0.6 + 2.4 * len(series)))
    grid = figure.subplots(len(series), len(HEADLINE), squeeze=False)
    lines = {}
    for row, (title, rows) in zip(grid, series.items(), strict=True):
        budgets = sorted(rows["epsilon"].unique())
        for axes, metric in zip(row, HEADLINE, strict=True):
            for name, own in rows.sort_values("epsilon").groupby("predictor", sort=False):
                (lines[name],) = axes.plot(own["epsilon"], own[metric], **styles.look(name))
            axes.set_xticks(
                budgets, [budget_label(budget, rows["norm"].iloc[0]) for budget in budgets], fontsize=font(7)
            )
            axes.set(ylabel=TITLES[metric], xlabel="Budget")
            axes.grid(True)
        row[0].set_title(wrap(title, 60), loc="left")
    names = [name for name in pd.concat(series)["predictor"].unique() if name in lines]
    legend_above(figure, {name: lines[name] for name in names})
    return figure


def uncertainty_histograms(records: dict[str, dict[str, Record]], styles: Styles) -> Figure:
    """A row for each attack and a column for each predictor: entropy on the clean and on the attacked images."""
    columns = max(map(len, records.values()))
    figure = Figure(figsize=(0.6 + 2.2 * max(columns, 2), 0.5 + 2.2 * len(records)))
    grid = figure.subplots(len(records), columns, squeeze=False, sharex=True)
    for row, (title, by_name) in zip(grid, records.items(), strict=True):
        for axes, (name, record) in zip(row, by_name.items(), strict=False):
            clean, attacked = record.extras["clean_entropy"], record.uncertainties["entropy"]
            bins = np.linspace(0, np.log(record.log_probs.shape[1]) + 1e-4, 21).tolist()
            axes.hist(clean, bins, color="#cccccc", label="clean", log=True)
            axes.hist(attacked, bins, histtype="step", color=styles.colour(name), linewidth=1.4, label="attacked")
            axes.set_title(f"{wrap(name, 26)}\nAUROC {detection(clean, attacked, 0)['auroc']:.2f}", fontsize=font(8.5))
            axes.set_ylim(0.7, 1.5 * len(clean))
            axes.minorticks_off()
            axes.yaxis.set_major_formatter("{x:g}")
        row[0].set_ylabel(wrap(title, 26), fontsize=font(8))
    grid[0, 0].legend(fontsize=font(7))
    figure.supxlabel("Entropy in nats", fontsize=font(9))
    return figure


def attack_examples(sheets: dict[str, tuple[np.ndarray, Record]], about: About) -> Figure:
    """A panel for each attack. A sheet has three rows: clean, attacked, and their difference."""
    columns = min(2, len(sheets))
    rows = -(-len(sheets) // columns)
    figure = Figure(figsize=(5.8 * columns, 3.6 * rows))
    classes, (_, height, width) = about.classes, about.shape
    for index, (title, (sheet, record)) in enumerate(sheets.items()):
        axes = figure.add_subplot(rows, columns, index + 1, frame_on=False, title=wrap(title, 70))
        axes.imshow(sheet, "gray", vmin=0, vmax=255)
        places = np.arange(sheet.shape[1] // width)
        answers = [
            "\n".join(
                f"{classes[log_probs[place].argmax()]:.10} ({np.exp(log_probs[place].max()):.2f})"
                for log_probs in (record.extras["clean_log_probs"], record.log_probs)
            )
            for place in places
        ]
        axes.set_xticks((places + 0.5) * width, answers, fontsize=font(7))
        axes.set_yticks((np.arange(3) + 0.5) * height, ["clean", "attacked", "change"], rotation=90, va="center")
        axes.tick_params(length=0)
    return figure
