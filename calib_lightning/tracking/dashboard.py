"""A W&B workspace for the metrics that `series.py` names."""

import wandb_workspaces.reports.v2 as reports
import wandb_workspaces.workspaces as workspaces

from calib_lightning.analysis import METRIC_TITLES
from calib_lightning.metrics import HEADLINE_METRICS
from calib_lightning.tracking.series import SECTION_AXES

_SECTION_TITLES = {
    "generated_cifar": "Corruptions, generated with CIFAR's constants",
    "generated_imagenet": "Corruptions, generated with ImageNet's constants",
    "published": "Corruptions, published",
    "attacked_linf": "L∞ attacks, worst case",
    "attacked_l2": "L2 attacks, worst case",
}
_TRAINING_CURVE_TITLES = {
    "train_loss": "Training loss",
    "val_nll": "Validation NLL",
    "val_accuracy": "Validation accuracy",
    "swag.*_spread": "Spread of the collected weights",
}


def build_workspace(entity: str, project: str) -> workspaces.Workspace:
    """Return a workspace of the project's corruption, attack and training plots, with a line per predictor and run."""

    def section(name: str, axis: str, panels: dict[str, str]) -> workspaces.Section:
        plots = [reports.LinePlot(title=title, x=axis, metric_regex=pattern) for pattern, title in panels.items()]
        return workspaces.Section(name=name, panels=[*plots], is_open=True)

    sections = [
        section(title, SECTION_AXES[name], {f"^{name}/{metric}/": METRIC_TITLES[metric] for metric in HEADLINE_METRICS})
        for name, title in _SECTION_TITLES.items()
    ]
    sections.append(section("Training", "epoch", {f"/{key}$": title for key, title in _TRAINING_CURVE_TITLES.items()}))
    return workspaces.Workspace(entity=entity, project=project, name="Calibration", sections=sections)
