"""The figures of one page: drawing them, saving them, and removing those that an earlier page left."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.figure import Figure

from calib_lightning.report.page import Picture, remove_stale
from calib_lightning.report.settings import ReportSettings
from calib_lightning.store.files import replacing

_UNDATED: dict[str, dict[str, None]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


@dataclass
class Gallery:
    folder: Path
    settings: ReportSettings
    _files: list[str] = field(default_factory=list)

    def draw(self, name: str, make: Callable[[], Figure | None], caption: str) -> list[Picture]:
        """Saves the figure in each of `report.formats`. Returns its picture for the page, if there is a figure."""
        if not self.settings.figures or (figure := make()) is None:
            return []
        png = io.BytesIO()
        figure.savefig(png, format="png")
        figure.set_layout_engine("none")  # The layout is settled, and finding it again would double the time.
        files = {kind: f"{name}.{kind}" for kind in self.settings.formats}
        for kind, file in files.items():
            with replacing(self.folder / file) as partial:
                if kind == "png":
                    partial.write_bytes(png.getvalue())
                else:
                    figure.savefig(partial, format=kind, metadata=_UNDATED[kind])
        self._files += files.values()
        width = round(figure.get_figwidth() * 100)
        return [Picture(name, caption, base64.b64encode(png.getvalue()).decode(), width, list(files.values()))]

    def remove_stale(self) -> None:
        remove_stale(self.folder, self._files)
