"""The report's sheets of images: mistakes, and copies."""

import base64

import pandas as pd

from calib_lightning.analysis import Mistakes, duplicates_table
from calib_lightning.report.page import Section, Sheet, Thumbnail
from calib_lightning.runs import Records

_MISTAKES_NOTE = "Of {}. mistakes.csv has them all, and label_errors.csv ranks the labels that may be at fault."


def mistakes_section(records: Records, mistakes: Mistakes, with_images: bool) -> Section:
    """Return the section that shows selected mistakes of one predictor, with thumbnails if `with_images`."""
    jpegs = {
        shift: records.thumbnails(condition) if with_images else {} for shift, condition in mistakes.conditions.items()
    }

    def thumbnail(row: pd.Series) -> Thumbnail:
        answer = f"{row['confidence']:.1%} sure"
        if row["label"]:
            answer = f"{row['label']} → {row['predicted']}, {answer}"
        place = row["path"] or f"row {row['row']}"
        if row["shift"] != "clean":
            place = f"{row['shift']}: {place}"
        return Thumbnail(jpegs[row["shift"]].get(row["row"]), answer, place)

    sheets = [
        Sheet(title, caption, [thumbnail(row) for _, row in rows.iterrows()])
        for title, caption, rows in mistakes.selections()
        if len(rows)
    ]
    note = _MISTAKES_NOTE.format(mistakes.predictor) + " An arrow leads from the label to the answer."
    return Section("Mistakes", note=note, sheets=sheets)


def duplicates_section(records: Records, with_images: bool) -> Section:
    """Return the section that shows pairs of images that are copies of each other, with thumbnails if `with_images`."""
    if (table := duplicates_table(records)) is None:
        return Section("Copies")
    duplicates = records.read("duplicates")

    def thumbnail(place: int) -> Thumbnail:
        row = table.loc[place]
        encoded = duplicates["thumbnails"].get(str(place))
        jpeg = base64.b64decode(encoded) if encoded and with_images else None
        return Thumbnail(jpeg, f"{row['label']}, {row['split']}", str(row["path"]))

    conflicts = int((table.groupby("cluster")["label"].nunique() > 1).sum())
    sheets: dict[str, list[Thumbnail]] = {}
    for pair in duplicates["pairs"]:
        is_conflict = table.loc[pair, "label"].nunique() > 1
        title = f"Pairs whose labels conflict, from {conflicts:,} clusters" if is_conflict else "Pairs with one label"
        sheets.setdefault(title, []).extend(map(thumbnail, pair))
    spans_splits = (table[table["split"] != "unused"].groupby("cluster")["split"].nunique() > 1).any()
    note = (
        f"{len(table):,} images are copies or near copies of each other, in {table['cluster'].nunique():,} clusters. "
        f"{'Some are' if spans_splits else 'No cluster is'} in two splits. duplicates.csv has them all."
    )
    return Section("Copies", note=note, sheets=[Sheet(title, "", thumbnails) for title, thumbnails in sheets.items()])
