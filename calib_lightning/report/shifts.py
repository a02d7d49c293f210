"""The report's sections on further test sets, users' own shifts, and adaptation to them."""

from functools import partial

import pandas as pd

from calib_lightning.analysis import condition_label, condition_of, custom_metrics, load_reliability
from calib_lightning.metrics import HEADLINE
from calib_lightning.report.figures import Gallery
from calib_lightning.report.page import Section
from calib_lightning.report.reliability import MODIFIED, modified_by_calibrator
from calib_lightning.report.style import Styles
from calib_lightning.report.tables import Cell, Table, metrics_table
from calib_lightning.runs import Condition, Records, file_name

_NOTE = "Nothing is fitted on these images: calibrators and thresholds are those of the run's own data."

_ADAPTATION_NOTE = (
    "These predictors were fitted anew to each set of test images, without its labels. Having seen those images, they "
    "are never attacked, recommended or given a guarantee. Their figures are in the other sections."
)
_CAPTION = "Where it declines, it is the predictor with a temperature. Numbers are severities."


def shift_tables(records: Records, results: pd.DataFrame, source: str, metrics: list[str]) -> dict[Condition, Table]:
    tables = {}
    for _, rows in results[results["source"] == source].groupby(["shift", "severity"], sort=False):
        condition, caption = condition_of(next(rows.itertuples())), f"On {rows['n'].max():,} images."
        shown = [*metrics, *custom_metrics(records)]
        tables[condition] = metrics_table(condition_label(condition), caption, rows.set_index("predictor"), shown)
    return tables


def custom_shift_section(records: Records, results: pd.DataFrame) -> Section:
    return Section("Other shifts", [*shift_tables(records, results, "custom", [*HEADLINE, "confidence"]).values()])


def further_sets_section(records: Records, results: pd.DataFrame, gallery: Gallery, styles: Styles) -> Section:
    tables = shift_tables(records, results, "test_set", [*HEADLINE, "balanced_accuracy", "confidence"])
    section, predictors = Section("Further test sets", [*tables.values()], note=_NOTE), records.predictors()
    for condition, table in tables.items():
        curves = {}
        for predictor in predictors:
            if predictor.name in table.rows:
                curves[predictor.name] = load_reliability(records, predictor, [condition], equal_mass=True)
        name, caption = f"reliability_on_{file_name(condition.shift)}", f"{condition.shift}. {MODIFIED}"
        section.pictures += gallery.draw(name, partial(modified_by_calibrator, curves, styles), caption)
    return section


def adaptation_section(results: pd.DataFrame) -> Section:
    if "adaptation" not in results:
        return Section("Adaptation")
    rows = results.dropna(subset="adaptation")
    names, shifts = (
        rows["predictor"].unique(),
        [condition_label(condition_of(r), severity=False) for r in rows.itertuples()],
    )

    def cell(own: pd.DataFrame) -> Cell:
        severities = (
            own[own["severity"] > 0].groupby("adaptation")["severity"].agg(lambda each: ", ".join(map(str, each)))
        )
        parts = (f"{severities[what]}: {what}" if what in severities else what for what in own["adaptation"].unique())
        return Cell("; ".join(parts), is_name=True)

    body = {
        str(shift): [cell(own[own["predictor"] == name]) for name in names]
        for shift, own in rows.groupby(pd.Series(shifts, rows.index), sort=False)
    }
    return Section("Adaptation", [Table("What it moved", _CAPTION, ["Condition", *names], body)], note=_ADAPTATION_NOTE)
