"""The report's sheets of images: mistakes, and copies."""

import base64

import pandas as pd

from calib_lightning.analysis import Mistakes, duplicates_table
from calib_lightning.report.page import Section, Sheet, Thumbnail
from calib_lightning.runs import Records

_NOTE = "Of {}. mistakes.csv has them all, and label_errors.csv ranks the labels that may be at fault."


def mistakes_section(records: Records, mistakes: Mistakes, with_images: bool) -> Section:
    pictures = {shift: records.thumbnails(each) if with_images else {} for shift, each in mistakes.conditions.items()}

    def thumbnail(row: pd.Series) -> Thumbnail:
        answer = f"{row['label']} → {row['predicted']}, " * bool(row["label"]) + f"{row['confidence']:.1%} sure"
        place = f"{row['shift']}: " * (row["shift"] != "clean") + (row["path"] or f"row {row['row']}")
        return Thumbnail(pictures[row["shift"]].get(row["row"]), answer, place)

    shown = ((title, caption, rows) for title, caption, rows in mistakes.selections() if len(rows))
    sheets = [Sheet(title, caption, [thumbnail(row) for _, row in rows.iterrows()]) for title, caption, rows in shown]
    note = _NOTE.format(mistakes.predictor) + " An arrow leads from the label to the answer."
    return Section("Mistakes", note=note, sheets=sheets)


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
