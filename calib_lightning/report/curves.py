"""How training went, stage by stage."""

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from calib_lightning.report.drawing import legend_above

_PANELS = {
    "lr": "Learning rate",
    "train_loss": "Training loss",
    "val_nll": "Validation NLL",
    "val_accuracy": "Validation accuracy",
}
# The collection has no method's colour, since its iterates are none of the predictors.
_STAGES = {"trunk": "#999999", "collection": "#44AA99", "other members": "#CC79A7", "student": "#117733"}
_LABELS = {"member": "other members", "student": "student"}


def training_curves(stages: dict[str, list[dict[str, float]]]) -> Figure:
    figure = Figure(figsize=(11, 2.8))
    grid = figure.subplots(1, len(_PANELS))
    lines = {}
    for axes, (key, title) in zip(grid, _PANELS.items(), strict=True):
        for stage, history in stages.items():
            label = _LABELS.get(stage.partition("_")[0], stage)
            shade = _STAGES.get(label, matplotlib.rcParams["text.color"])
            joint = stages.get("trunk", [])[-1:] if label not in ("trunk", "student") else []
            rows = [row for row in joint + history if key in row]
            (lines[label],) = axes.plot([row["epoch"] for row in rows], [row[key] for row in rows], ".-", color=shade)
        axes.set(title=title, xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(True)
    legend_above(figure, lines)
    return figure
