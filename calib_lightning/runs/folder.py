"""The run folder: where its files are, its config.yaml, and the checks that keep one run from overwriting another."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from calib_lightning.base import (
    VERSION,
    OutputFolder,
    UserError,
    check_format,
    distributed,
    error_in_one_line,
    newest_format_of,
    refuse_links_out,
    write_text,
)
from calib_lightning.runs.records import Records
from calib_lightning.runs.upgrade import FIRST_FORMAT_KEY, upgrade_config

IMAGES_KEY = "training_images"  # The key in config.yaml for the digest of the training images.
# The names of the tables beside results.csv.
SUMMARY_TABLES = (
    "corruptions",
    "ood",
    "selective",
    "abstention",
    "timings",
    "per_class",
    "slices",
    "confusion",
    "mistakes",
    "label_errors",
    "duplicates",
)
_RELEASE_KEY = "release"  # The key in config.yaml for the release that wrote it.
_IDENTIFYING_KEYS = ({"made_by", "inputs"}, {IMAGES_KEY})  # A config.yaml of ours has one of these sets of keys.
_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # A command reads its config many times.


@dataclass(frozen=True)
class RunFolder:
    """The folder of one run, with its config, checkpoints, records, bundles and report."""

    path: Path

    @property
    def files(self) -> OutputFolder:
        """The output folder through which its tables, figures and page are written."""
        return OutputFolder(self.path)

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def records(self) -> Records:
        return Records(self.path / "records")

    @property
    def bundles(self) -> Path:
        return self.path / "bundles"

    @property
    def results(self) -> Path:
        return self.path / "results.csv"

    @property
    def splits(self) -> Path:
        return self.path / "splits.csv"

    def summary(self, name: str) -> Path:
        """Return the path of one of the tables in `SUMMARY_TABLES`."""
        return self.path / f"{name}.csv"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def verdict(self) -> Path:
        return self.path / "summary.json"

    @property
    def figures(self) -> Path:
        return self.path / "figures"

    def has_checkpoints(self) -> bool:
        return any(self.checkpoints.glob("*.ckpt"))

    def refuse_users_files(self) -> None:
        """Refuse to go on if a user's file is in the place of results.csv or report.html, which every run needs."""
        self.files.require_free(self.results.name, self.report.name)

    def has_something_to_lose(self) -> bool:
        """Tell whether it holds a run with checkpoints, records or results.

        Refuse a folder that holds no run, but has other files where a run's would go.
        """
        paths = [self.checkpoints, self.records.path, self.results, self.report, self.figures, self.bundles]
        outputs = [
            path for path in (*paths, *map(self.summary, SUMMARY_TABLES)) if path.is_file() or any(path.glob("[!.]*"))
        ]
        if self.config.exists():
            self.read_config()  # It refuses a config.yaml that is not ours.
            return bool(self.checkpoints in outputs or self.results in outputs or self.records.predictors())
        if outputs:
            raise UserError(f"{outputs[0]} exists and is not part of a run: choose another out=")
        return False

    def read_config(self) -> dict[str, Any]:
        """Return the run's settings in the current format, without the keys that describe the file itself."""
        config = self._read_upgraded_config()
        return {key: value for key, value in config.items() if key not in (FIRST_FORMAT_KEY, _RELEASE_KEY)}

    def first_format(self) -> int:
        """Return the format that config.yaml had when the run was begun."""
        return self._read_upgraded_config().get(FIRST_FORMAT_KEY, newest_format_of("config"))

    def has_earlier_defaults(self) -> bool:
        """Tell whether it holds a run that was begun by release 0.1, some of whose defaults have since changed."""
        return self.has_something_to_lose() and self.first_format() <= 2

    def _read_upgraded_config(self) -> dict[str, Any]:
        """Return config.yaml in the current format. Refuse one that is missing, damaged, too new or not ours."""
        if not self.config.is_file():
            raise UserError(f"{self.path} is not a run folder: it has no {self.config.name}")
        try:
            config = yaml.load(self.config.read_bytes(), _YAML_LOADER)
        except yaml.YAMLError as error:
            raise UserError(f"{self.config} is damaged: {error_in_one_line(error)}") from error
        version = config.pop("format", None) if isinstance(config, dict) else None
        check_format(version, self.config, "config")
        if not any(keys <= config.keys() for keys in _IDENTIFYING_KEYS):
            raise UserError(f"{self.config} was not written by calib_lightning")
        return upgrade_config(config, version) if version in (1, 2) else config

    def read_study(self) -> dict[str, Any]:
        """Return the run's settings, and refuse a run that has no model, such as a scored file's."""
        config = self.read_config()
        if made_by := config.get("made_by"):
            raise UserError(f"{self.path} was made by {made_by}, and has no model to go on with")
        return config

    def write_config(self, config: dict[str, Any]) -> None:
        """Write config.yaml, headed by its format, this release and any earlier format that the run began in."""
        header = {"format": newest_format_of("config"), _RELEASE_KEY: VERSION}
        if self.config.exists() and self.has_earlier_defaults():
            header[FIRST_FORMAT_KEY] = self.first_format()
        write_text(self.config, yaml.safe_dump(header | config, sort_keys=False, allow_unicode=True, width=10_000))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder's lock, so that jobs that share it take turns. The system frees it when its holder dies."""
        if not distributed.is_first():  # The first rank holds the lock for the whole job.
            yield
            return
        refuse_links_out(self.path, ("records", "bundles", "figures", "logs", "checkpoints/fitted"))
        with self.files.locked():
            yield

    @contextmanager
    def claimed(self, made_by: str, inputs: str, config: dict[str, Any]) -> Iterator[None]:
        """Lock the folder and write its config, for results that come from no study.

        `made_by` names the task or function, and `inputs` is a digest of its data. Results for other data are refused.
        """
        with self.locked():
            self.refuse_other_inputs(made_by, inputs)
            self.write_config({"made_by": made_by, "inputs": inputs} | config)
            yield

    def refuse_other_inputs(self, made_by: str, inputs: str) -> None:
        """Refuse a folder that holds results of another task or for other `inputs`, or a user's files in their way."""
        if self.has_something_to_lose():
            config = self.read_config()
            if config.get("made_by") != made_by or config.get("inputs") != inputs:
                raise UserError(f"{self.path} holds results for other data: choose another out=")
        self.refuse_users_files()


def find_runs(path: Path) -> list[RunFolder]:
    """Return the run folders among `path` and the folders directly in it. There must be at least one."""
    folders = [RunFolder(folder) for folder in [path, *sorted(path.glob("*/"))]]
    if not (runs := [folder for folder in folders if folder.config.exists()]):
        raise UserError(f"found no run in {path}")
    return runs
