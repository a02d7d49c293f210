"""What `study` and `evaluate` return."""

import base64
import html
import json
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from calib_lightning.analysis import (
    AbstentionSettings,
    fit_decisions,
    predictor_warnings,
    results_table,
    score_outliers,
)
from calib_lightning.base import UserError, check_settings, load_preset, quote_names
from calib_lightning.bundles import Bundle, load
from calib_lightning.report import ReportSettings
from calib_lightning.runs import MANIFEST, MemoryRecords, Records, RunFolder

MADE_BY_EVALUATE = "evaluate"  # The `made_by` in the config.yaml of a folder that `evaluate` wrote.
_SHOWN_COLUMNS = ["predictor", "shift", "severity", "attack", "epsilon", "n", "accuracy", "nll", "ece"]
_SHOWN_FOR_LABELS = ["label", "predictor", "positives", "auroc", "cut", "sensitivity", "specificity"]


class Results:
    """A run's table, verdict and bundles. A notebook shows the verdict and its figure.

    Args:
        folder: A run folder.
        model: An instance of the run's model, if that was given as an object.

    Example:
        ```python
        results = Results("my_run")
        print(results.verdict["advice"], results.table[["predictor", "shift", "nll"]])
        ```
    """

    def __init__(self, folder: str | os.PathLike[str], *, model: nn.Module | None = None) -> None:
        self._run = RunFolder(Path(folder).expanduser().absolute())
        self._run.read_config()  # It refuses a folder that holds no run.
        self._model = model

    @property
    def folder(self) -> Path:
        """The run folder, which holds report.html."""
        return self._run.path

    @cached_property
    def table(self) -> pd.DataFrame:
        """The rows of results.csv: one for each predictor and condition."""
        return _read_table(self._report_file("results.csv"))

    @cached_property
    def ood(self) -> pd.DataFrame | None:
        """The rows of ood.csv, if outliers were tested: one for each predictor, outlier set and score."""
        path = self.folder / "ood.csv"
        return _read_table(path) if path.exists() else None

    @cached_property
    def verdict(self) -> dict[str, Any]:
        """The contents of summary.json. Its `advice` is `ship`, `not_yet` or `do_not_ship`."""
        return json.loads(self._report_file("summary.json").read_bytes())

    @cached_property
    def warnings(self) -> list[str]:
        """Reasons to doubt the table, such as an attack that was too weak or classes in another order."""
        return _warnings_of(self._run.records)

    def bundle(
        self, name: str | None = None, *, device: str | torch.device = "cpu", trust_code: bool = False
    ) -> Bundle:
        """Load one of the run's predictors.

        Args:
            name: The predictor's name in the table. By default, the one that the verdict is about.
            device: Where its members go.
            trust_code: Allow it to import and call the code that it names, as for `load`.

        Returns:
            The predictor, with its classes, preprocessing and thresholds.

        Example:
            ```python
            predictions = results.bundle("sgd+temperature").label("new_images")
            ```
        """
        name = name or self.verdict["predictor"]
        saved = sorted(path.parent.name for path in self.folder.glob(f"bundles/*/{MANIFEST}"))
        if name not in saved:
            raise UserError(f"{self.folder} has no bundle {name!r}: it has {quote_names(saved) or 'none'}")
        return load(self.folder / "bundles" / name, model=self._model, device=device, trust_code=trust_code)

    def __repr__(self) -> str:
        if not self._run.results.exists():
            return f"Results({str(self.folder)!r})"
        return repr(self.table[_SHOWN_FOR_LABELS if self.table.columns[0] == "label" else _SHOWN_COLUMNS])

    def _repr_html_(self) -> str | None:
        if not self._run.verdict.exists():
            return None
        page = "<ul>" + "".join(f"<li>{html.escape(sentence)}</li>" for sentence in self.verdict["sentences"]) + "</ul>"
        if (figure := self._run.figures / "verdict.png").exists():
            picture = base64.b64encode(figure.read_bytes()).decode()
            page += f'<img width="640" alt="Accuracy and confidence" src="data:image/png;base64,{picture}">'
        return page

    def _report_file(self, name: str) -> Path:
        """Return the path of one of the report's files, or refuse if it has not been written."""
        if not (self.folder / name).exists():
            raise UserError(f"{self.folder} has no {name} yet: task=study evaluates it and writes its report")
        return self.folder / name


class Evaluation(Results):
    """The results of `evaluate`, which stay in memory. They have a `folder` and a `verdict` once `report` wrote one."""

    def __init__(self, records: MemoryRecords, inputs: str, resamples: int, config: dict[str, Any]) -> None:
        self._records = records
        self._inputs = inputs
        self._resamples = resamples
        self._config = config
        self._written: Path | None = None
        self.table = results_table(records, resamples, fit_decisions(records, load_preset("abstention")["confidence"]))
        self.ood = score_outliers(records, resamples)
        self.warnings = _warnings_of(records)

    @property
    def folder(self) -> Path:
        """The folder that `report` last wrote."""
        if self._written is None:
            raise UserError("these results are only in memory: give evaluate() an out=, or call report() first")
        return self._written

    def __repr__(self) -> str:
        return repr(self.table[_SHOWN_COLUMNS])

    def _repr_html_(self) -> str:
        return self.table[_SHOWN_COLUMNS].to_html()

    def report(
        self,
        out: str | os.PathLike[str],
        *,
        formats: Sequence[str] = ("png", "pdf"),
        style: str | Sequence[str] = (),
        images: bool = True,
    ) -> Path:
        """Write a report, with its tables, figures and records.

        Args:
            out: A folder. It may hold an earlier report of `evaluate` on the same images, whose other models stay.
            formats: The formats of the files under `figures/`: any of "png", "pdf" and "svg".
            style: A matplotlib style's name or file, or several. Whatever is set in `rcParams` counts too.
            images: False leaves every image of the data out of the page and the figures.

        Returns:
            The path of report.html.

        Example:
            ```python
            page = evaluate(model, dataset).report("my_report", formats=["svg"], images=False)
            ```
        """
        # Imported only now: matplotlib writes a list of fonts when it is first imported.
        from calib_lightning.report import publish_run

        options = {"resamples": self._resamples, "formats": formats, "style": style, "images": images}
        settings = check_settings(ReportSettings, load_preset("report") | options)
        run = RunFolder(Path(out).expanduser().absolute())
        with run.claimed(MADE_BY_EVALUATE, self._inputs, self._config):
            self._records.copy_to(run.records)
            publish_run(run, settings, AbstentionSettings(**load_preset("abstention")), quiet=True)
        self._written = run.path
        return run.report


def _read_table(path: Path) -> pd.DataFrame:
    """Read one of a run's tables. A label, predictor or shift may be called `1` or `NA`."""
    return pd.read_csv(path, converters={"label": str, "predictor": str, "shift": str})


def _warnings_of(records: Records) -> list[str]:
    """Return the run's warnings, and then each predictor's under its name."""
    return [*records.about().warnings, *(f"{name}: {warning}" for name, warning in predictor_warnings(records))]
