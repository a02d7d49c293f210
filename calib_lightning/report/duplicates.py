"""Copies and near copies among a run's images: duplicates.csv, and the pairs on the page."""

import base64

import pandas as pd

from calib_lightning.report.page import Section, Sheet, Thumbnail
from calib_lightning.store.records import Records


def duplicates_table(records: Records) -> pd.DataFrame | None:
    found = records.read("duplicates")
    return pd.DataFrame(found["table"]) if found and found["pairs"] else None


def duplicates_section(records: Records, with_images: bool) -> Section:
    if (table := duplicates_table(records)) is None:
        return Section("Copies")
    found = records.read("duplicates")

    def thumbnail(place: int) -> Thumbnail:
        picture, row = found["thumbnails"].get(str(place)), table.loc[place]
        jpeg = base64.b64decode(picture) if picture and with_images else None
        return Thumbnail(jpeg, f"{row['label']}, {row['split']}", str(row["path"]))

    conflicts = int((table.groupby("cluster")["label"].nunique() > 1).sum())
    sheets: dict[str, list[Thumbnail]] = {}
    for pair in found["pairs"]:
        is_conflict = table.loc[pair, "label"].nunique() > 1
        title = f"Pairs whose labels conflict, from {conflicts:,} clusters" if is_conflict else "Pairs with one label"
        sheets.setdefault(title, []).extend(map(thumbnail, pair))
    is_divided = (table[table["split"] != "unused"].groupby("cluster")["split"].nunique() > 1).any()
    note = (
        f"{len(table):,} images are copies or near copies of each other, in {table['cluster'].nunique():,} clusters. "
        f"{'Some are' if is_divided else 'No cluster is'} in two splits. duplicates.csv has them all."
    )
    return Section("Copies", note=note, sheets=[Sheet(title, "", each) for title, each in sheets.items()])
