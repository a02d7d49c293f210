"""The report's sections on further test sets, users' own shifts, and adaptation to them."""

from functools import partial

import pandas as pd

from calib_lightning.analysis import condition_label, condition_of_row, custom_metric_names, load_reliability
from calib_lightning.metrics import HEADLINE_METRICS
from calib_lightning.report.figures import Gallery
from calib_lightning.report.page import Section
from calib_lightning.report.reliability import MODIFIED_DIAGRAM_CAPTION, modified_diagram_by_calibrator
from calib_lightning.report.style import Styles
from calib_lightning.report.tables import Cell, Table, metrics_table
from calib_lightning.runs import Condition, Records, safe_file_name

_FURTHER_SETS_NOTE = "Nothing is fitted on these images: calibrators and thresholds are those of the run's own data."

_ADAPTATION_NOTE = (
    "These predictors were fitted anew to each set of test images, without its labels. Having seen those images, they "
    "are never attacked, recommended or given a guarantee. Their figures are in the other sections."
)
_ADAPTATION_CAPTION = "Where it declines, it is the predictor with a temperature. Numbers are severities."


def further_sets_section(records: Records, results: pd.DataFrame, gallery: Gallery, styles: Styles) -> Section:
    """Return the section with a table and a reliability diagram for each further test set."""
    tables = shift_tables(records, results, "test_set", [*HEADLINE_METRICS, "balanced_accuracy", "confidence"])
    section = Section("Further test sets", list(tables.values()), note=_FURTHER_SETS_NOTE)
    predictors = records.predictors()
    for condition, table in tables.items():
        curves = {}
        for predictor in predictors:
            if predictor.name in table.rows:
                curves[predictor.name] = load_reliability(records, predictor, [condition], equal_mass=True)
        name = f"reliability_on_{safe_file_name(condition.shift)}"
        caption = f"{condition.shift}. {MODIFIED_DIAGRAM_CAPTION}"
        section.pictures += gallery.draw(name, partial(modified_diagram_by_calibrator, curves, styles), caption)
    return section


def custom_shift_section(records: Records, results: pd.DataFrame) -> Section:
    """Return the section with a table for each of the user's own shifts."""
    tables = shift_tables(records, results, "custom", [*HEADLINE_METRICS, "confidence"])
    return Section("Other shifts", list(tables.values()))


def adaptation_section(results: pd.DataFrame) -> Section:
    """Return the section on what each adapting predictor changed under each shift."""
    if "adaptation" not in results:
        return Section("Adaptation")
    rows = results.dropna(subset="adaptation")
    names = rows["predictor"].unique()
    shifts = [condition_label(condition_of_row(row), severity=False) for row in rows.itertuples()]
    body = {
        str(shift): [_adaptation_cell(of_shift[of_shift["predictor"] == name]) for name in names]
        for shift, of_shift in rows.groupby(pd.Series(shifts, rows.index), sort=False)
    }
    table = Table("What it moved", _ADAPTATION_CAPTION, ["Condition", *names], body)
    return Section("Adaptation", [table], note=_ADAPTATION_NOTE)


def shift_tables(records: Records, results: pd.DataFrame, source: str, metrics: list[str]) -> dict[Condition, Table]:
    """Return a table of `metrics` and of the user's own metrics for each condition whose images are from `source`."""
    tables = {}
    for _, rows in results[results["source"] == source].groupby(["shift", "severity"], sort=False):
        condition = condition_of_row(next(rows.itertuples()))
        caption = f"On {rows['n'].max():,} images."
        shown = [*metrics, *custom_metric_names(records)]
        tables[condition] = metrics_table(condition_label(condition), caption, rows.set_index("predictor"), shown)
    return tables


def _adaptation_cell(rows: pd.DataFrame) -> Cell:
    """List the changes in one predictor's rows for one shift, each after the severities at which it was made."""
    with_severity = rows[rows["severity"] > 0]
    severities = with_severity.groupby("adaptation")["severity"].agg(lambda levels: ", ".join(map(str, levels)))
    parts = [
        f"{severities[change]}: {change}" if change in severities else change for change in rows["adaptation"].unique()
    ]
    return Cell("; ".join(parts), is_name=True)
