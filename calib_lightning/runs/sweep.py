"""What a sweep's folder holds beside its runs: a note of each job that failed, and a comparison."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import quote

from calib_lightning.base import OutputFolder, UserError, digest, read_json, refuse_links_out, write_json


@dataclass(frozen=True)
class Failure:
    """A job of a sweep that failed, and why."""

    overrides: list[str]
    reason: str
    traceback: str
    attempt: str  # The same for the jobs of one command.

    def __str__(self) -> str:
        return f"{' '.join(self.overrides)}: {self.reason}"


@dataclass(frozen=True)
class SweepFolder:
    """The folder that holds a sweep's runs, or a comparison of any runs."""

    path: Path

    def failures(self) -> list[Failure]:
        """Return the failures of the jobs that have not succeeded since."""
        notes = (Failure(**read_json(path, "failure")) for path in self.path.glob("failed/[!.]*.json"))
        return sorted(notes, key=lambda failure: failure.overrides)

    def note_failure(self, failure: Failure) -> None:
        refuse_links_out(self.path, ["failed"])
        write_json(self._failure_path(failure.overrides), "failure", asdict(failure))

    def forget_failure(self, overrides: list[str]) -> None:
        self._failure_path(overrides).unlink(missing_ok=True)

    @property
    def files(self) -> OutputFolder:
        """The output folder through which a comparison's tables, figures and page are written."""
        return OutputFolder(self.path)

    def claim(self) -> None:
        """Refuse the folder for a comparison if that would replace any files but an earlier comparison's."""
        refuse_links_out(self.path, ("figures", "tables"))
        if (self.path / "config.yaml").exists():
            raise UserError(f"{self.path / 'config.yaml'} exists and is not part of a comparison: choose another out=")
        self.files.require_free("report.html", "comparison.csv")

    def link_to(self, path: Path) -> str:
        """Return the relative URL of `path`, for a page in this folder."""
        return quote(Path(os.path.relpath(path, self.path)).as_posix())

    def _failure_path(self, overrides: list[str]) -> Path:
        """Return the file for a job's failure. A job is known by its overrides in any order, less `out=`."""
        job = digest(sorted(override for override in overrides if not override.startswith("out=")))
        return self.path / "failed" / f"{job}.json"
