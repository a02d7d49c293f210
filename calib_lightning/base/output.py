"""The folder that a task writes for people. A file in it is replaced only if we wrote it and nobody has changed it."""

import hashlib
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from calib_lightning.base.console import log
from calib_lightning.base.errors import UserError
from calib_lightning.base.files import read_json, replacing_atomically, write_json
from calib_lightning.base.hashing import digest

OUTPUT_INDEX = ".calib_files.json"  # The files that we wrote into a folder, with their digests.
_LOCK_FILE = ".calib.lock"

# How each file of a run of release 0.1 begins, in lower-case letters alone. That release kept no index.
_EARLIER_BEGINNINGS = {
    "results.csv": "predictorshiftseverityattackepsilonthreatn",
    "corruptions.csv": "sourceconstantscorruptionpredictor",
    "ood.csv": "predictorshiftscorepositiveninnout",
    **dict.fromkeys(("selective.csv", "abstention.csv"), "predictorshiftseverityattackepsilonthreatstepssource"),
    "per_class.csv": "predictorshiftclassnaccuracynllece",
    "slices.csv": "predictorshiftcolumnvaluenaccuracynllece",
    "confusion.csv": "predictorshiftclasspredictednsharesharelow",
    **dict.fromkeys(("mistakes.csv", "label_errors.csv"), "predictorshiftrowpathlabelpredictedconfidence"),
    "summary.json": "madebycaliblightning",
    "timings.csv": "stagesecondsimagesimagespersecond",
    "report.html": "doctypehtmlhtmllangenheadmetacharsetutfmetanameviewport"
    "contentwidthdevicewidthinitialscalelinkreliconhrefdata",
}
_UNFILLED_LABELS = re.compile(rb"path,label\n(.+,\n)*")  # A to_label.csv in which nobody has entered a label.


@dataclass(frozen=True)
class OutputFolder:
    """A folder of a task's outputs, in which a user's files are never overwritten.

    Files are named by their paths within it, such as `figures/verdict.png`. Write while it is `locked`.
    """

    path: Path

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder's lock, so that jobs that share it take turns. The system frees it when its holder dies."""
        lock = FileLock(self.path / _LOCK_FILE)
        try:
            if Path(lock.lock_file).is_symlink():
                Path(lock.lock_file).unlink()
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            log.info("Waiting for the job that is using %s", self.path)
            lock.acquire()
        except OSError as error:
            raise UserError(f"cannot write to {self.path}: {error.strerror}") from error
        try:
            yield
        finally:
            lock.release()

    def is_ours(self, name: str) -> bool:
        """Tell whether the file is there, just as we wrote it."""
        path = self.path / name
        return path.is_file() and _file_digest(path) in self._index().get(name, ())

    def ours_in(self, subfolder: str) -> list[str]:
        """Return the names of the files in the subfolder that are just as we wrote them."""
        return sorted(name for name in self._index() if name.startswith(f"{subfolder}/") and self.is_ours(name))

    def require_free(self, *names: str) -> None:
        """Refuse to go on if a user's file is in the place of any of these."""
        for name in names:
            if obstacle := self._obstacle(name):
                raise UserError(f"{obstacle} and run again, or choose another out=")

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a path to write to, which then becomes the file in one step. Refuse to replace a user's file."""
        with replacing_atomically(self.path / name) as partial:
            yield partial
            self.require_free(name)
            index = self._index()
            # Both digests stand until the next write, so that no stop leaves a file of ours unknown.
            old_digests = [_file_digest(self.path / name)] if (self.path / name).exists() else []
            self._save_index(index | {name: [*old_digests, _file_digest(partial)]})

    def offer(self, name: str, content: bytes) -> bool:
        """Write a file that the task can do without, unless a user's is in the way. Return whether it was written."""
        if obstacle := self._obstacle(name):
            log.warning("%s to get the new one", obstacle)
            return False
        self.write(name, content)
        return True

    def write(self, name: str, content: bytes) -> None:
        """Write a file that the task needs. Refuse to replace a user's file."""
        is_indexed = (self.path / OUTPUT_INDEX).exists() and self.is_ours(name)
        if is_indexed and (self.path / name).read_bytes() == content:
            return
        with self.writing(name) as partial:
            partial.write_bytes(content)

    def remove(self, name: str) -> None:
        """Remove the file if it is just as we wrote it."""
        if self.is_ours(name):
            self._save_index(self._index())
            (self.path / name).unlink()

    def remove_stale(self, subfolder: str, current: Collection[str]) -> None:
        """Remove our files from the subfolder, but for the `current` ones, since they may show old results."""
        for name in set(self.ours_in(subfolder)).difference(current):
            self.remove(name)

    def _obstacle(self, name: str) -> str | None:
        """Return the start of a message that says why the file must not be overwritten, or None if it may be."""
        if not (self.path / name).exists() or self.is_ours(name):
            return None
        reason = "it has been changed since calib wrote it" if name in self._index() else "calib did not write it"
        return f"not overwriting {self.path / name}: {reason}. Move it"

    def _index(self) -> dict[str, list[str]]:
        """Return the digests that each of our files may have, by name. Names that leave the folder are ignored."""
        if not (self.path / OUTPUT_INDEX).exists():
            return {name: [_file_digest(self.path / name)] for name in earlier_outputs(self.path)}
        index = read_json(self.path / OUTPUT_INDEX, "files")
        return {name: digests for name, digests in index.items() if not {"..", ""} & set(name.split("/"))}

    def _save_index(self, index: dict[str, list[str]]) -> None:
        if not (self.path / OUTPUT_INDEX).exists():
            self._keep_earlier_tables(index)
        write_json(self.path / OUTPUT_INDEX, "files", index)

    def _keep_earlier_tables(self, names: Collection[str]) -> None:
        """Copy the tables of release 0.1 into `records/earlier_tables`, before any is replaced.

        That release stored no digests, so a table that seems to be ours may hold the user's notes.
        """
        for name in set(earlier_outputs(self.path)).intersection(names):
            if name.endswith(".csv") and (self.path / "records").is_dir():
                with replacing_atomically(self.path / "records/earlier_tables" / name) as partial:
                    partial.write_bytes((self.path / name).read_bytes())


def holds_our_figures(folder: Path) -> bool:
    """Tell whether this is the `figures` folder of a report, whose pictures must not be taken for data."""
    if folder.name != "figures":
        return False
    index = folder.parent / OUTPUT_INDEX
    return (folder / ".drawn").is_file() or (index.is_file() and b'"figures/' in index.read_bytes())


def earlier_outputs(folder: Path) -> list[str]:
    """Return the files that release 0.1 wrote into the folder. It kept no index, so they are told by their content."""
    return [name for name in _earlier_output_names(folder) if (folder / name).is_file()]


def _earlier_output_names(folder: Path) -> Iterator[str]:
    """Yield the names of the files that the folder's content shows release 0.1 to have written. Some may be gone."""

    def content(name: str, size: int = -1) -> bytes:
        if not (path := folder / name).is_file():
            return b""
        with path.open("rb") as file:
            return file.read(size)

    for subfolder in ("figures", "tables"):
        drawn = content(f"{subfolder}/.drawn").decode(errors="replace").splitlines()
        yield from (f"{subfolder}/{name}" for name in drawn if Path(name).name == name)
    if content("records/about.json", 1):
        for name, beginning in _EARLIER_BEGINNINGS.items():
            if re.sub(rb"[^a-z]", b"", content(name, 400)).startswith(beginning.encode()):
                yield name
        if digest(content("splits.csv")).encode() in content("records/splits.json"):
            yield "splits.csv"
    if content(".comparison.json", 1):
        yield from ("report.html", "comparison.csv")
    if b'"made_by": "task=monitor"' in content("monitor.json", 100):
        yield from ("monitor.json", "report.html")
        if _UNFILLED_LABELS.fullmatch(content("to_label.csv")):
            yield "to_label.csv"
    if b'"panelBankConfig"' in content("dashboard.json"):
        yield "dashboard.json"


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
