"""The figures of one page: drawing them, saving them, and removing those that an earlier page left."""

import base64
import io
from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

from calib_lightning.report.page import Picture
from calib_lightning.report.settings import ReportSettings
from calib_lightning.store.owned import OwnedFiles

_UNDATED: dict[str, dict[str, None]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


class Gallery:
    def __init__(self, folder: Path, settings: ReportSettings) -> None:
        self.settings, self._files = settings, OwnedFiles(folder)

    def draw(self, name: str, make: Callable[[], Figure | None], caption: str) -> list[Picture]:
        """Saves the figure in each of `report.formats`. Returns its picture for the page, if there is a figure."""
        if not self.settings.figures or (figure := make()) is None:
            return []
        contents = {"png": _saved(figure, "png")}
        figure.set_layout_engine("none")  # The layout is settled, and finding it again would double the time.
        contents |= {kind: _saved(figure, kind) for kind in self.settings.formats if kind != "png"}
        files = [
            f"{name}.{kind}" for kind in self.settings.formats if self._files.write(f"{name}.{kind}", contents[kind])
        ]
        return [
            Picture(
                name, caption, base64.b64encode(contents["png"]).decode(), round(figure.get_figwidth() * 100), files
            )
        ]

    def remove_stale(self) -> None:
        self._files.remove_stale()


def _saved(figure: Figure, kind: str) -> bytes:
    figure.savefig(file := io.BytesIO(), format=kind, metadata=_UNDATED.get(kind))
    return file.getvalue()
