"""What a sweep's folder holds beside its runs: a note of each job that failed, and a comparison."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import quote

from calib_lightning.base.errors import UserError
from calib_lightning.base.hashing import digest
from calib_lightning.store.files import read_json, refuse_links_out, write_json


@dataclass(frozen=True)
class Failure:
    overrides: list[str]
    reason: str
    traceback: str
    attempt: str  # The same for the jobs of one command.

    def __str__(self) -> str:
        return f"{' '.join(self.overrides)}: {self.reason}"


@dataclass(frozen=True)
class SweepFolder:
    path: Path

    def failures(self) -> list[Failure]:
        """Of the jobs that have not succeeded since."""
        notes = (Failure(**read_json(path, "failure")) for path in self.path.glob("failed/[!.]*.json"))
        return sorted(notes, key=lambda failure: failure.overrides)

    def note_failure(self, failure: Failure) -> None:
        refuse_links_out(self.path, ["failed"])
        write_json(self._note(failure.overrides), "failure", asdict(failure))

    def forget_failure(self, overrides: list[str]) -> None:
        self._note(overrides).unlink(missing_ok=True)

    def claim(self) -> None:
        """For a comparison, which replaces an earlier one's files and nobody else's."""
        refuse_links_out(self.path, ("figures", "tables"))
        mark = self.path / ".comparison.json"
        if mark.exists():
            read_json(mark, "comparison")
            return
        for name in ("config.yaml", "report.html", "comparison.csv", "figures", "tables"):
            if (self.path / name).exists():
                raise UserError(f"{self.path / name} exists and is not part of a comparison: choose another out=")
        try:
            write_json(mark, "comparison", {})
        except OSError as error:
            raise UserError(f"cannot write to {self.path} ({error.strerror}): choose another out=") from error

    def link_to(self, path: Path) -> str:
        """From a page in this folder."""
        return quote(Path(os.path.relpath(path, self.path)).as_posix())

    def _note(self, overrides: list[str]) -> Path:
        job = digest(sorted(each for each in overrides if not each.startswith("out=")))
        return self.path / "failed" / f"{job}.json"
