"""The report's section on what adaptation did."""

import pandas as pd

from calib_lightning.report.labels import condition_label
from calib_lightning.report.page import Section
from calib_lightning.report.results import condition_of
from calib_lightning.report.tables import Cell, Table

_NOTE = (
    "These predictors were fitted anew to each set of test images, without its labels. Having seen those images, they "
    "are never attacked, recommended or given a guarantee. Their figures are in the other sections."
)
_CAPTION = "Where it declines, it is the predictor with a temperature. Numbers are severities."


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
    return Section("Adaptation", [Table("What it moved", _CAPTION, ["Condition", *names], body)], note=_NOTE)
