"""How training went, stage by stage."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_PANELS = {
    "lr": "Learning rate",
    "train_loss": "Training loss",
    "val_nll": "Validation NLL",
    "val_accuracy": "Validation accuracy",
}
# No method's colour: the collection stage's iterates are none of the predictors.
_STAGES = {"trunk": ("shared", "#999999"), "baseline": ("baseline", "#000000"), "collection": ("collection", "#CC79A7")}


def training_curves(stages: dict[str, list[dict[str, float]]]) -> Figure:
    figure = Figure(figsize=(11, 2.8))
    grid = figure.subplots(1, len(_PANELS))
    for axes, (key, title) in zip(grid, _PANELS.items(), strict=True):
        for stage, (label, shade) in _STAGES.items():
            if stage in stages:
                joint = stages.get("trunk", [])[-1:] if stage != "trunk" else []
                rows = [row for row in joint + stages[stage] if key in row]
                axes.plot([row["epoch"] for row in rows], [row[key] for row in rows], ".-", color=shade, label=label)
        axes.set(title=title, xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(True)
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure
