"""Running a scale's jobs as one Hydra sweep of `calib`."""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import OmegaConf

from calib_lightning.base import CONF, log, write_text
from calib_lightning.runs import RunFolder
from experiments.paper.scales import Scale, Setup

_EVERY_JOB = "method.calibrators=[] bundles=false"  # Neither paper has a calibrator, and nothing here is shipped.


@dataclass(frozen=True)
class Job:
    """One option of the sweep's `+job=`."""

    data: str
    words: str
    folder: str


@dataclass(frozen=True)
class Sweep:
    """A scale, with where its runs go and what the user added to it."""

    scale: Scale
    out: Path
    roots: Mapping[str, Path]  # The user's copies of data sets, by name.
    settings: Sequence[str] = ()  # For every job.
    launcher: Sequence[str] = ()  # Hydra's launcher, with its own settings.

    def runs_of(self, setup: Setup) -> Path:
        return self.out / "runs" / setup.folder

    def studies(self) -> dict[str, Job]:
        """Return the jobs that train and test, by name."""
        return {
            f"{setup.folder}_{name}": Job(setup.data, words, setup.folder)
            for setup in self.scale.setups
            for name, words in setup.jobs.items()
        }

    def members(self) -> dict[str, Job]:
        """Return the jobs that are timed, by name."""
        return {
            timing.folder: Job(timing.data, f"task=train {timing.member}", timing.folder)
            for timing in self.scale.timings
        }

    def run(self, jobs: Mapping[str, Job], *words: str) -> bool:
        """Run these jobs as one sweep, with further settings. Tell whether all of them succeeded."""
        self.write_configs(jobs)
        return self._calib("--config-dir", str(self.out / "conf"), f"+job={','.join(jobs)}", *words)

    def explain(self) -> bool:
        """Add saliency maps to the first seed's ensemble of ViTs. Tell whether that succeeded."""
        runs = finished_runs(self.runs_of(self.scale.vit_imagenet))
        if not (ensembles := [run for run in runs if run.read_study()["method"]["name"] == "ensemble"]):
            log.warning("There are no saliency maps until %s_ensemble has finished", self.scale.vit_imagenet.folder)
            return False
        first = min(ensembles, key=lambda run: run.read_study()["seed"])
        return self._calib("task=explain", f"run={first.path}", *self.scale.explain.split())

    def write_configs(self, jobs: Mapping[str, Job]) -> None:
        """Write each job's settings as a config file, since Hydra sweeps over files and not over lists of words."""
        for name, job in jobs.items():
            write_text(self.out / "conf/job" / f"{name}.yaml", self._as_config(job))

    def _calib(self, *words: str) -> bool:
        """Run a sweep of `calib`, whose notes of failed jobs go to `out`. Tell whether there were none."""
        folder = QuotedString(_literal(self.out), Quote.single).with_quotes()
        settings = [*words, *self.settings, *self.launcher, f"hydra.sweep.dir={folder}"]
        return subprocess.run([sys.executable, "-m", "calib_lightning", "-m", *settings], check=False).returncode == 0

    def _as_config(self, job: Job) -> str:
        """Return the job's settings as the text of a config file."""
        recipes = []
        options = {}
        settings = OmegaConf.create({"out": _literal(self.out / "runs" / job.folder)})
        for override in OverridesParser.create().parse_overrides(f"{_EVERY_JOB} {job.words}".split()):
            key = override.key_or_group
            if key == "experiment":
                recipes.append(f"/experiment/{override.value()}")
            elif (CONF / key).is_dir():
                options[f"override /{key}"] = override.value()
            else:
                OmegaConf.update(settings, key, override.value())
        if job.data in self.roots:
            OmegaConf.update(settings, "data.root", _literal(self.roots[job.data]))
        defaults = [*recipes, "_self_", *({group: option} for group, option in options.items())]
        config = {"defaults": defaults} | OmegaConf.to_container(settings)
        return "# @package _global_\n" + yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def finished_runs(folder: Path) -> list[RunFolder]:
    """Return the runs in a folder that have been evaluated. The folder need not exist."""
    return [run for run in map(RunFolder, sorted(folder.glob("*/"))) if run.results.exists()]


def _literal(path: Path) -> str:
    """Return a path as a config's value, in which nothing is an interpolation."""
    return str(path).replace("${", r"\${")
