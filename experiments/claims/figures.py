"""The manual's CIFAR-10 figures, from the result tables alone."""

import numpy as np
import pandas as pd
from cifar10 import ODD_SEVERITIES, SPANNING
from evidence import Folders
from matplotlib.figure import Figure

from calib_lightning.analysis import METRIC_TITLES
from calib_lightning.metrics import HEADLINE_METRICS
from calib_lightning.report.style import Styles
from calib_lightning.runs import PredictorInfo

_SGD = PredictorInfo("sgd", "")
_SHOWN = {"sgd": _SGD, "sgd+temperature": _SGD.calibrated("temperature", "", {}, [])}
_SHOWN |= {name: PredictorInfo(name, "") for name in ("swa", "laplace", "swag", "swagbm")}
_SHOWN[SPANNING] = PredictorInfo(SPANNING, "")
look = Styles(_SHOWN).look


def severity_figure(scores: pd.DataFrame) -> Figure:
    figure, order = Figure(figsize=(9, 3.2)), [where.name for where in ODD_SEVERITIES]
    grid, means = figure.subplots(1, len(HEADLINE_METRICS)), scores.groupby(["predictor", "condition"]).mean()
    for axes, metric in zip(grid, HEADLINE_METRICS, strict=True):
        for name in _SHOWN:
            axes.plot(means.loc[name].loc[order, metric].to_numpy(), label=name, **look(name))
        axes.set_xticks(range(len(order)), [name.removeprefix("severity ") for name in order])
        axes.set_ylabel(METRIC_TITLES[metric])
        axes.grid(axis="y")
    grid[-1].set_ylim(bottom=0)
    figure.supxlabel("Severity of corruption", fontsize=9)
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(_SHOWN))
    return figure


def covariance_figure(effects: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(7.5, 4.4))
    grid = figure.subplots(1, 2, sharey=True)
    for axes, (metric, both) in zip(grid, effects.groupby("metric", sort=False), strict=True):
        for offset, (name, rows) in zip((-0.15, 0.15), both.groupby("predictor"), strict=True):
            low, ratio, high = np.exp(rows[["low", "effect", "high"]].to_numpy().T)
            style = look(name) | {"linestyle": "", "label": name}
            axes.errorbar(ratio, np.arange(len(rows)) + offset, xerr=[ratio - low, high - ratio], **style)
        axes.set_yticks(range(len(rows)), rows["condition"])
        axes.axvline(1, color="grey", linewidth=0.8)
        axes.set(xlabel="Ratio to SWAG's", title=metric.split()[-1].capitalize())
    grid[0].invert_yaxis()
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure


def main() -> None:
    folders = Folders.from_command_line(__doc__)
    folders.draw("cifar10_severity", lambda: severity_figure(folders.read("cifar10_scores")))
    folders.draw("cifar10_covariance", lambda: covariance_figure(folders.read("cifar10_effects").query("claim == '8'")))


if __name__ == "__main__":
    main()
