"""One W&B run, and what goes into it."""

import shlex
from collections import Counter
from pathlib import Path
from typing import Any

import pandas as pd
import wandb

from calib_lightning.base import log, one_line, shorten_paths
from calib_lightning.runs import SUMMARIES, RunFolder
from calib_lightning.tracking.series import AXES, series, summary
from calib_lightning.tracking.settings import Wandb

_SECONDS_TO_FINISH = 600  # By default it waits for ever for a service that is down, and holds the GPU meanwhile.
_PUBLIC_DATA = ("digits", "mnist", "fashion_mnist", "cifar10", "cifar100", "imagenet")
_FIGURES_OF_IMAGES = ("examples_", "attack_examples", "saliency_")
# W&B would send the command line, the working directory, the host's name and the git remote.
_NOTHING_OF_THIS_MACHINE = {
    **dict.fromkeys(("x_disable_meta", "disable_git", "disable_code", "disable_job_creation"), True),
    **dict.fromkeys(("save_code", "x_save_requirements"), False),
    "host": "calib",
}


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_paths, value))
    return "(a path)" if isinstance(value, str) and shorten_paths(value) != value else value


def is_logged_in() -> bool:
    """It asks neither the user nor the service. In W&B's own offline mode, no login counts."""
    return wandb.setup().settings.mode == "online" and wandb.login(prompt=False, verify=False)


class WandbRun:
    def __init__(self, settings: Wandb, task: str, config: dict[str, Any], folder: Path, name: str | None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        options: dict[str, Any] = settings.model_dump(include={"project", "entity", "group", "tags"})
        options |= {
            "name": name,
            "job_type": task,
            "config": _without_paths(config),
            "dir": folder,
            "reinit": "create_new",
        }
        # Bundles may be tens of gigabytes, for which no limit would suit every line. 0 is none.
        limit = 0 if settings.bundles else _SECONDS_TO_FINISH
        patience = {"finish_timeout": limit, "finish_timeout_raises": True}  # Or it would seem sent.
        options["settings"] = wandb.Settings(console="off", quiet=True, **patience, **_NOTHING_OF_THIS_MACHINE)  # type: ignore[arg-type]
        if wandb.setup().settings.mode == "online" and not is_logged_in():
            options["mode"] = "offline"
        try:
            self._run = wandb.init(**options)
        except wandb.Error as error:
            log.warning("W&B could not start (%s), so it goes offline", one_line(error))
            options["mode"] = "offline"
            self._run = wandb.init(**options)
        self.id, self._with_bundles = self._run.id, settings.bundles
        self._with_names = settings.images
        self._with_images = settings.images or config.get("data", {}).get("name") in _PUBLIC_DATA
        self._epochs_sent: Counter[str] = Counter()

    def log_epochs(self, stage: str, history: list[dict[str, float]]) -> None:
        """Those that are new to this run, which after a resume are all."""
        if stage not in self._epochs_sent:
            self._run.define_metric(f"{stage}/*", step_metric="epoch")
        for row in history[self._epochs_sent[stage] :]:
            self._run.log({key if key == "epoch" else f"{stage}/{key}": value for key, value in row.items()})
        self._epochs_sent[stage] = len(history)

    def log_folder(self, run: RunFolder) -> None:
        for stage, history in (run.records.read("training") or {}).items():
            self.log_epochs(stage, history)
        if not run.results.exists():
            return
        results = pd.read_csv(run.results)
        self._run.summary.update(summary(results))
        for section, axis in AXES.items():
            self._run.define_metric(f"{section}/*", step_metric=axis)
        for point in series(results):
            self._run.log(point)
        media: dict[str, Any] = {}
        for path in (run.results, *map(run.summary, SUMMARIES)):
            if run.files.is_ours(path.name):
                table = pd.read_csv(path).drop(columns=[] if self._with_names else ["path"], errors="ignore")
                if "path" in table:
                    table["path"] = table["path"].fillna("").map(str).map(shorten_paths)
                media[f"tables/{path.stem}"] = wandb.Table(dataframe=table)
        for path in (run.path / name for name in run.files.ours_in("figures") if name.endswith(".png")):
            if self._with_images or not path.name.startswith(_FIGURES_OF_IMAGES):
                media[f"figures/{path.stem}"] = wandb.Image(str(path))
        self._run.log(media)
        if self._with_bundles and run.bundles.exists():
            artifact = wandb.Artifact(f"bundles-{self.id}", "model")
            artifact.add_dir(str(run.bundles), skip_cache=True, policy="immutable")  # Each would be a copy.
            self._run.log_artifact(artifact)

    def finish(self, failed: bool) -> None:
        offline, folder = self._run.offline, self._run.settings.sync_dir
        self._run.finish(exit_code=int(failed))
        if offline:
            log.info("W&B was offline. To upload this run: wandb login && wandb sync %s", shlex.quote(folder))
