"""How long each stage took."""

import pandas as pd

from calib_lightning.report.tables import Cell, Table
from calib_lightning.store.records import Records
from calib_lightning.store.timings import read_timings

_CAPTION = "Over all devices and attempts. An image counts at each pass: for every member, and every step of an attack."


def timings(records: Records) -> pd.DataFrame | None:
    """timings.csv."""
    rows = [
        {
            "stage": stage,
            "seconds": work.seconds,
            "images": work.images,
            "images_per_second": work.images / work.seconds,
            "parameters_per_second": work.parameter_images / work.seconds,
        }
        for stage, work in read_timings(records).items()
    ]
    return pd.DataFrame(rows) if rows else None


def timings_table(rows: pd.DataFrame) -> Table:
    body = {
        row.stage: [
            Cell(f"{row.seconds:,.1f}"),
            Cell(f"{row.images_per_second:,.0f}"),
            Cell(f"{row.parameters_per_second:.2e}"),
        ]
        for row in rows.itertuples()
    }
    return Table("Time", _CAPTION, ["Stage", "Seconds", "Images a second", "Parameters a second"], body)
