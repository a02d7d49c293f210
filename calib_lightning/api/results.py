"""What `evaluate` returns."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from calib_lightning.api.presets import preset
from calib_lightning.base.validation import checked
from calib_lightning.report.doubts import predictor_warnings
from calib_lightning.report.results import score
from calib_lightning.report.settings import ReportSettings
from calib_lightning.store.memory import MemoryRecords
from calib_lightning.store.run import RunFolder

MADE_BY = "evaluate"


class Results:
    """The outcome of `evaluate`.

    Attributes:
        table: A row for each predictor and condition, with the columns of results.csv.
        warnings: Reasons to doubt the table, such as an attack that was too weak or classes in another order.
    """

    def __init__(self, records: MemoryRecords, inputs: str, resamples: int, config: dict[str, Any]) -> None:
        self._records, self._inputs, self._resamples, self._config = records, inputs, resamples, config
        self.table: pd.DataFrame = score(records, resamples)
        self.warnings: list[str] = [f"{name}: {warning}" for name, warning in predictor_warnings(records)]

    def __repr__(self) -> str:
        return repr(self.table[["predictor", "shift", "severity", "attack", "epsilon", "n", "accuracy", "nll", "ece"]])

    def report(
        self,
        out: str | os.PathLike[str],
        *,
        formats: Sequence[str] = ("png", "pdf"),
        style: str | Sequence[str] = (),
        images: bool = True,
    ) -> Path:
        """Writes a report, with its tables, figures and records.

        Args:
            out: A folder. It may hold an earlier report of `evaluate` on the same images, whose other models stay.
            formats: Of the files under `figures/`: any of "png", "pdf" and "svg".
            style: A matplotlib style's name or file, or several. Whatever is set in `rcParams` counts too.
            images: False leaves every image of the data out of the page and the figures.

        Returns:
            The path of report.html.
        """
        # Imported only now: matplotlib writes a list of fonts when it is first imported.
        from calib_lightning.analysis.guarantees import AbstentionSettings
        from calib_lightning.report.publish import publish

        given = {"resamples": self._resamples, "formats": formats, "style": style, "images": images}
        settings, run = checked(ReportSettings, preset("report") | given), RunFolder(Path(out).expanduser().absolute())
        with run.claimed(MADE_BY, self._inputs, self._config):
            self._records.copy_to(run.records)
            publish(run, settings, AbstentionSettings(**preset("abstention")), quiet=True)
        return run.report
