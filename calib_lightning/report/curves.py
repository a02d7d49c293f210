"""How training went, stage by stage."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from calib_lightning.report.style import colour

_PANELS = {
    "lr": "Learning rate",
    "train_loss": "Training loss",
    "val_nll": "Validation NLL",
    "val_accuracy": "Validation accuracy",
}
# The collection has no method's colour, since its iterates are none of the predictors.
_STAGES = {"trunk": "#999999", "baseline": "#000000", "collection": "#44AA99"}


def _label_and_colour(stage: str) -> tuple[str, str]:
    if stage.startswith("member_"):
        return "other members", colour("ensemble")
    return stage, _STAGES.get(stage) or colour(stage)


def training_curves(stages: dict[str, list[dict[str, float]]]) -> Figure:
    figure = Figure(figsize=(11, 2.8))
    grid = figure.subplots(1, len(_PANELS))
    lines = {}
    for axes, (key, title) in zip(grid, _PANELS.items(), strict=True):
        for stage, history in stages.items():
            label, shade = _label_and_colour(stage)
            joint = stages.get("trunk", [])[-1:] if stage != "trunk" else []
            rows = [row for row in joint + history if key in row]
            (lines[label],) = axes.plot([row["epoch"] for row in rows], [row[key] for row in rows], ".-", color=shade)
        axes.set(title=title, xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(True)
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=3)
    return figure
