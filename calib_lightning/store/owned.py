"""A folder of files that each report writes anew, among which the user may keep files of their own."""

from dataclasses import dataclass, field
from pathlib import Path

from calib_lightning.runtime.console import log
from calib_lightning.store.files import replacing, write_text


@dataclass
class OwnedFiles:
    """An index names those that we wrote. No other is replaced or removed."""

    folder: Path
    _current: list[str] = field(default_factory=list)

    def write(self, name: str, content: bytes) -> bool:
        """Returns whether it did."""
        if name not in (ours := self._ours()):
            if (self.folder / name).exists():
                log.warning(
                    "%s is not ours, so it stays as it is: move it away to get this report's", self.folder / name
                )
                return False
            self._note([*ours, name])  # First, so that no stop leaves a file of ours unlisted.
        with replacing(self.folder / name) as partial:
            partial.write_bytes(content)
        self._current.append(name)
        return True

    def remove_stale(self) -> None:
        """Removes what an earlier report wrote and this one has not, as it may show old results."""
        stale = set(self._ours()).difference(self._current)
        for path in self.folder.glob("*"):
            if path.name in stale:
                path.unlink()
        self._note(self._current)

    def _ours(self) -> list[str]:
        index = self.folder / ".drawn"
        return index.read_text(encoding="utf-8").splitlines() if index.exists() else []

    def _note(self, names: list[str]) -> None:
        write_text(self.folder / ".drawn", "\n".join(names))
