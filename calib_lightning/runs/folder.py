"""Where things are in a run folder."""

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
    format_of,
    one_line,
    refuse_links_out,
    write_text,
)
from calib_lightning.runs.records import Records
from calib_lightning.runs.upgrade import FIRST_FORMAT, from_format_2

IMAGES_KEY = "training_images"  # In config.yaml: their digest.
# Tables beside results.csv.
SUMMARIES = (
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
_RELEASE = "release"  # In config.yaml.
_KEYS_OF_OURS = ({"made_by", "inputs"}, {IMAGES_KEY})  # In config.yaml.


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def files(self) -> OutputFolder:
        """Its tables, figures and page."""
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
        """One of SUMMARIES."""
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
        """Where no report can do without ours."""
        self.files.require_free(self.results.name, self.report.name)

    def has_something_to_lose(self) -> bool:
        """Whether it holds a run that got anywhere. A stranger's files where ours would go are refused."""
        paths = [self.checkpoints, self.records.path, self.results, self.report, self.figures, self.bundles]
        outputs = [
            path for path in (*paths, *map(self.summary, SUMMARIES)) if path.is_file() or any(path.glob("[!.]*"))
        ]
        if self.config.exists():
            self.read_config()
            return bool(self.checkpoints in outputs or self.results in outputs or self.records.predictors())
        if outputs:
            raise UserError(f"{outputs[0]} exists and is not part of a run: choose another out=")
        return False

    def read_config(self) -> dict[str, Any]:
        return {key: each for key, each in self._read_in_todays_format().items() if key not in (FIRST_FORMAT, _RELEASE)}

    def first_format(self) -> int:
        """Returns the format that config.yaml had when the run was begun."""
        return self._read_in_todays_format().get(FIRST_FORMAT, format_of("config"))

    def has_earlier_defaults(self) -> bool:
        """Whether it holds a run that was begun by release 0.1, some of whose defaults were not today's."""
        return self.has_something_to_lose() and self.first_format() <= 2

    def _read_in_todays_format(self) -> dict[str, Any]:
        if not self.config.is_file():
            raise UserError(f"{self.path} is not a run folder: it has no {self.config.name}")
        try:
            config = yaml.safe_load(self.config.read_bytes())
        except yaml.YAMLError as error:
            raise UserError(f"{self.config} is damaged: {one_line(error)}") from error
        check_format(version := config.pop("format", None) if isinstance(config, dict) else None, self.config, "config")
        if not any(keys <= config.keys() for keys in _KEYS_OF_OURS):
            raise UserError(f"{self.config} was not written by calib_lightning")
        return from_format_2(config, version) if version in (1, 2) else config

    def read_study(self) -> dict[str, Any]:
        """The config of a run that has a model."""
        if kind := (config := self.read_config()).get("made_by"):
            raise UserError(f"{self.path} was made by {kind}, and has no model to go on with")
        return config

    def write_config(self, config: dict[str, Any]) -> None:
        header = {"format": format_of("config"), _RELEASE: VERSION}
        if self.config.exists() and self.has_earlier_defaults():
            header[FIRST_FORMAT] = self.first_format()
        write_text(self.config, yaml.safe_dump(header | config, sort_keys=False, allow_unicode=True, width=10_000))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Jobs that share a folder take turns. The system frees the lock when its holder dies."""
        if not distributed.is_first():  # It holds the lock for the whole job.
            yield
            return
        refuse_links_out(self.path, ("records", "bundles", "figures", "logs", "checkpoints/fitted"))
        with self.files.locked():
            yield

    @contextmanager
    def claimed(self, made_by: str, inputs: str, config: dict[str, Any]) -> Iterator[None]:
        """Lock it for results that come from no study. It must hold none for other `inputs`, which is a digest."""
        with self.locked():
            self.refuse_other_inputs(made_by, inputs)
            self.write_config({"made_by": made_by, "inputs": inputs} | config)
            yield

    def refuse_other_inputs(self, made_by: str, inputs: str) -> None:
        if (
            self.has_something_to_lose()
            and not {"made_by": made_by, "inputs": inputs}.items() <= self.read_config().items()
        ):
            raise UserError(f"{self.path} holds results for other data: choose another out=")
        self.refuse_users_files()


def find_runs(path: Path) -> list[RunFolder]:
    """`path` if it is a run folder, and those directly in it."""
    folders = [RunFolder(folder) for folder in [path, *sorted(path.glob("*/"))]]
    if not (runs := [folder for folder in folders if folder.config.exists()]):
        raise UserError(f"found no run in {path}")
    return runs
