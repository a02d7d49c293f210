"""The manual's CIFAR-10 figures, from the result tables alone."""

import numpy as np
import pandas as pd
from evidence import BY_SEVERITY, Folders
from matplotlib.figure import Figure

from calib_lightning.metrics.paired import HEADLINE
from calib_lightning.report.labels import TITLES
from calib_lightning.report.style import Styles
from calib_lightning.store.predictors import PredictorInfo

_SGD = PredictorInfo("sgd", "")
_SHOWN = {"sgd": _SGD, "sgd+temperature": _SGD.calibrated("temperature", "", {}, [])}
_SHOWN |= {name: PredictorInfo(name, "") for name in ("swa", "swag", "swagbm")}
look = Styles(_SHOWN).look


def severity_figure(studies: dict[str, pd.DataFrame]) -> Figure:
    figure, order = Figure(figsize=(9, 0.5 + 2.4 * len(studies))), [where.name for where in BY_SEVERITY]
    grid = figure.subplots(len(studies), len(HEADLINE), sharex=True, squeeze=False)
    for row, (title, scores) in zip(grid, studies.items(), strict=True):
        means = scores.groupby(["predictor", "condition"]).mean()
        for axes, metric in zip(row, HEADLINE, strict=True):
            for name in _SHOWN:
                axes.plot(means.loc[name].loc[order, metric].to_numpy(), label=name, **look(name))
            axes.set_xticks(range(len(order)), ["clean", *range(1, len(order))])
            axes.set_ylabel(TITLES[metric])
            axes.grid(axis="y")
        row[2].set_ylim(bottom=0)
        row[1].set_title(title)
    figure.supxlabel("Severity of corruption", fontsize=9)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=len(_SHOWN))
    return figure


def covariance_figure(effects: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(7.5, 4))
    grid = figure.subplots(1, 2, sharey=True)
    for axes, (metric, rows) in zip(grid, effects.groupby("metric", sort=False), strict=True):
        low, ratio, high = np.exp(rows[["low", "effect", "high"]].to_numpy().T)
        axes.errorbar(ratio, rows["condition"], xerr=[ratio - low, high - ratio], **look("swagbm") | {"linestyle": ""})
        axes.axvline(1, color="grey", linewidth=0.8)
        axes.set(xlabel="SWAGBM's over SWAG's", title=metric.split()[-1].capitalize())
    grid[0].invert_yaxis()
    return figure


def main() -> None:
    folders = Folders.from_command_line(__doc__)
    studies = {"47,500 training images": "cifar10", "5,000 training images": "overfit"}
    scores = {title: folders.read(f"{name}_scores") for title, name in studies.items()}
    folders.draw("cifar10_severity", lambda: severity_figure(scores))
    folders.draw("cifar10_covariance", lambda: covariance_figure(folders.read("cifar10_effects").query("claim == 8")))


if __name__ == "__main__":
    main()
