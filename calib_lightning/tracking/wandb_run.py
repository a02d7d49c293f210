"""One W&B run, and what goes into it."""

import shlex
from collections import Counter
from pathlib import Path
from typing import Any

import pandas as pd
import wandb

from calib_lightning.analysis import custom_metric_names
from calib_lightning.base import error_in_one_line, log, shorten_paths
from calib_lightning.runs import SUMMARY_TABLES, RunFolder
from calib_lightning.tracking.series import SECTION_AXES, curve_points, summary_metrics
from calib_lightning.tracking.settings import WandbLoggerSettings

_SECONDS_TO_FINISH = 600  # By default it waits for ever for a service that is down, and holds the GPU meanwhile.
_PUBLIC_DATA = ("digits", "mnist", "fashion_mnist", "cifar10", "cifar100", "imagenet")
_FIGURES_OF_IMAGES = ("examples_", "attack_examples", "saliency_")  # How the names of such figures start.
# W&B would send the command line, the working directory, the host's name and the git remote.
_PRIVACY_SETTINGS = {
    "x_disable_meta": True,
    "disable_git": True,
    "disable_code": True,
    "disable_job_creation": True,
    "save_code": False,
    "x_save_requirements": False,
    "host": "calib",
}


def is_logged_in_to_wandb() -> bool:
    """Tell whether W&B has a login, asking neither the user nor the service. In its offline mode, no login counts."""
    return wandb.setup().settings.mode == "online" and wandb.login(prompt=False, verify=False)


class WandbRun:
    """One W&B run. It goes offline if there is no login, or if W&B cannot start."""

    def __init__(
        self, settings: WandbLoggerSettings, task: str, config: dict[str, Any], folder: Path, name: str | None
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        options: dict[str, Any] = settings.model_dump(include={"project", "entity", "group", "tags"})
        options |= {
            "name": name,
            "job_type": task,
            "config": _without_paths(config),
            "dir": folder,
            "reinit": "create_new",
        }
        # Bundles may be tens of gigabytes, and no time limit would suit every connection. 0 means no limit.
        limit = 0 if settings.bundles else _SECONDS_TO_FINISH
        timeout = {"finish_timeout": limit, "finish_timeout_raises": True}  # Or a run that timed out seems sent.
        options["settings"] = wandb.Settings(console="off", quiet=True, **timeout, **_PRIVACY_SETTINGS)  # type: ignore[arg-type]
        if wandb.setup().settings.mode == "online" and not is_logged_in_to_wandb():
            options["mode"] = "offline"
        try:
            self._run = wandb.init(**options)
        except wandb.Error as error:
            log.warning("W&B could not start (%s), so it goes offline", error_in_one_line(error))
            options["mode"] = "offline"
            self._run = wandb.init(**options)
        self.id = self._run.id
        self._with_bundles = settings.bundles
        self._with_image_paths = settings.images
        self._with_images = settings.images or config.get("data", {}).get("name") in _PUBLIC_DATA
        self._epochs_sent: Counter[str] = Counter()

    def log_epochs(self, stage: str, history: list[dict[str, float]]) -> None:
        """Send the epochs of a stage's history that this W&B run has not had. After a resume, that is all of them."""
        if stage not in self._epochs_sent:
            self._run.define_metric(f"{stage}/*", step_metric="epoch")
        for row in history[self._epochs_sent[stage] :]:
            self._run.log({key if key == "epoch" else f"{stage}/{key}": value for key, value in row.items()})
        self._epochs_sent[stage] = len(history)

    def log_folder(self, run: RunFolder) -> None:
        """Send what the run folder holds: training curves, metrics, tables, figures and, if asked for, bundles."""
        for stage, history in (run.records.read("training") or {}).items():
            self.log_epochs(stage, history)
        if not run.results.exists():
            return
        results = pd.read_csv(run.results)
        self._run.summary.update(summary_metrics(results, custom_metric_names(run.records)))
        for section, axis in SECTION_AXES.items():
            self._run.define_metric(f"{section}/*", step_metric=axis)
        for point in curve_points(results):
            self._run.log(point)
        self._run.log(self._tables_and_figures(run))
        if self._with_bundles and run.bundles.exists():
            artifact = wandb.Artifact(f"bundles-{self.id}", "model")
            # With either default, W&B would make a copy of the bundles.
            artifact.add_dir(str(run.bundles), skip_cache=True, policy="immutable")
            self._run.log_artifact(artifact)

    def _tables_and_figures(self, run: RunFolder) -> dict[str, Any]:
        """Return the run's tables and figures. Images' paths, and private images, are left out unless asked for."""
        media: dict[str, Any] = {}
        for path in (run.results, *map(run.summary, SUMMARY_TABLES)):
            if run.files.is_ours(path.name):
                table = pd.read_csv(path).drop(columns=[] if self._with_image_paths else ["path"], errors="ignore")
                if "path" in table:
                    table["path"] = table["path"].fillna("").map(str).map(shorten_paths)
                media[f"tables/{path.stem}"] = wandb.Table(dataframe=table)
        for path in (run.path / name for name in run.files.ours_in("figures") if name.endswith(".png")):
            if self._with_images or not path.name.startswith(_FIGURES_OF_IMAGES):
                media[f"figures/{path.stem}"] = wandb.Image(str(path))
        return media

    def finish(self, failed: bool) -> None:
        """End the run and, if it was offline, say how to upload it."""
        offline, folder = self._run.offline, self._run.settings.sync_dir
        self._run.finish(exit_code=int(failed))
        if offline:
            log.info("W&B was offline. To upload this run: wandb login && wandb sync %s", shlex.quote(folder))


def _without_paths(value: Any) -> Any:
    """Return a config, or any part of one, with each path replaced by "(a path)"."""
    if isinstance(value, dict):
        return {key: _without_paths(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_without_paths(entry) for entry in value]
    return "(a path)" if isinstance(value, str) and shorten_paths(value) != value else value
