"""The figures of one page: drawing those that are not on disk yet, and removing those that an earlier page left."""

import base64
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from calib_lightning.base.errors import UserError
from calib_lightning.base.hashing import digest
from calib_lightning.report.page import Picture
from calib_lightning.report.rendering import current_style, render_all
from calib_lightning.report.settings import ReportSettings
from calib_lightning.runtime.console import progress
from calib_lightning.store.files import read_json, write_json
from calib_lightning.store.output import OutputFolder

_FIGURES, _INDEX = "figures", ".made_from"
_PACKAGE = Path(__file__).parents[1]


class Gallery:
    """Draw and finish within `figure_style`.

    With a digest of the `inputs` of all its figures, it reuses those that the same code made of them in today's style.
    """

    def __init__(self, files: OutputFolder, settings: ReportSettings, inputs: str | None = None) -> None:
        self.settings, self._files = settings, files
        self._folder, self._written = files.path / _FIGURES, set[str]()
        self._formats: list[str] = [*dict.fromkeys(["png", *settings.formats])]  # The page needs the first.
        self._origin = inputs and digest(inputs, settings.model_dump(), repr(current_style()), _code())
        self._waiting: list[tuple[Picture, str, Figure]] = []
        self._known: dict[str, Any] = {}
        self._index: dict[str, Any] = {}
        with suppress(OSError, UserError, KeyError):  # All are then drawn anew.
            self._known = read_json(self._folder / _INDEX, "figures") if inputs else {}

    def draw(self, name: str, make: Callable[[], Figure | None], caption: str, also: object = None) -> list[Picture]:
        """Its picture, if there is a figure, which `finish` fills in. `also` is what it shows beyond the `inputs`."""
        if not self.settings.figures:
            return []
        key = digest(self._origin, also)
        if contents := self._stored(name, key):
            self._save(picture := Picture(name, caption, self._known[name]["width"]), key, contents)
        elif (figure := make()) is not None:
            self._waiting.append((picture := Picture(name, caption, round(figure.get_figwidth() * 100)), key, figure))
        else:
            return []
        return [picture]

    def finish(self) -> None:
        """Saves each figure in each of `report.formats`."""
        rendered = render_all([figure for *_, figure in self._waiting], self._formats)
        bar = progress(rendered, "Drawing figures", total=len(self._waiting), unit="figure")
        for (picture, key, _), contents in zip(self._waiting, bar, strict=True):
            self._save(picture, key, contents)
        self._files.remove_stale(_FIGURES, self._written)
        if self._origin and self._index != self._known:
            write_json(self._folder / _INDEX, "figures", self._index)

    def _stored(self, name: str, key: str) -> dict[str, bytes] | None:
        with suppress(OSError):
            if (known := self._known.get(name)) and known["key"] == key:
                contents = {kind: (self._folder / f"{name}.{kind}").read_bytes() for kind in self._formats}
                return contents if _checksums(contents) == known["files"] else None
        return None

    def _save(self, picture: Picture, key: str, contents: dict[str, bytes]) -> None:
        names = {f"{picture.name}.{kind}": contents[kind] for kind in self.settings.formats}
        picture.files = [name for name, content in names.items() if self._files.offer(f"{_FIGURES}/{name}", content)]
        self._written.update(f"{_FIGURES}/{name}" for name in picture.files)
        picture.png = base64.b64encode(contents["png"]).decode()
        self._index[picture.name] = {"key": key, "width": picture.width, "files": _checksums(contents)}


def _checksums(contents: dict[str, bytes]) -> dict[str, str]:
    return {name: digest(content) for name, content in contents.items()}


def _code() -> object:
    paths = sorted(path for part in ("report", "metrics") for path in _PACKAGE.glob(f"{part}/*.py"))
    return matplotlib.__version__, _checksums({str(path.relative_to(_PACKAGE)): path.read_bytes() for path in paths})
