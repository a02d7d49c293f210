"""`data=csv`: a table with a row for each image file."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from calib_lightning.base.errors import UserError, listed
from calib_lightning.data.classes import folded
from calib_lightning.data.columns import Columns, groups_in
from calib_lightning.data.folders import PART_WORDS
from calib_lightning.data.listing import FileFinder, is_image_name
from calib_lightning.data.sources import DatasetParts, FileSource
from calib_lightning.runtime.console import log
from calib_lightning.tables.files import read_table
from calib_lightning.tables.headers import TRUTH, Role, key
from calib_lightning.tables.options import ReadOptions
from calib_lightning.tables.table import Table, as_name, is_integer

_IMAGE: Role = (
    ("path", "filepath", "imagepath", "imgpath"),
    ("file", "filename", "imagefile", "imagename", "image", "img", "photo", "photograph"),
)
_LABEL: Role = (*TRUTH, ("classname", "category"))
_SPLITS = PART_WORDS | {"holdout": "holdout", "calibration": "holdout", "unused": "unused"}
_MOST_LISTED = 50  # Of each kind of fault.


@dataclass(frozen=True)
class ImageTable:
    """Where a table is, and how to read it."""

    path: Path
    columns: Columns
    sheet: str | None = None
    folder: Path | None = None  # That its paths start from, if not its own.
    classes: Collection[str] = ()  # Those that the user has listed.
    skip_missing: bool = False
    has_labels: bool = True  # If not, all its images get one class with no name.

    def read(self) -> DatasetParts:
        """Rows are taken in the order of their paths, so that sorting the table changes no split."""
        table = read_table(self.path, ReadOptions("data", self.columns.named, self.sheet, as_text=True))
        if not table.has_header or any(map(is_image_name, table.columns)):
            raise UserError(f"{self.path} has no header: add a first row that names its columns, such as path,label")
        columns, root = self.columns.among(table.columns), self.folder or self.path.parent
        image = _image_column(table, columns)
        label = _label_column(table, columns) if self.has_labels else None
        split = _split_column(table, columns)
        typed, find = table.cells[image].astype("string").fillna("").str.strip(), FileFinder(root)
        if len(blank := np.flatnonzero(typed == "")):
            raise UserError(f"{table.row(blank[0])} has no file in column {image!r}")
        rows = pd.DataFrame([*map(find, typed)], table.cells.index, ["file", "exists"])
        rows["label"] = np.asarray(table.names(label, self.classes), object) if label else ""
        rows["split"] = _parts(table, split) if split else "train"
        group = columns.group_in(table, image, label, split)
        rows["group"], slices = groups_in(table, group), columns.slices_in(table)
        rows = rows.assign(place=range(len(rows)))[rows["split"] != "unused"]
        if rows.empty or not rows["exists"].any():
            raise UserError(
                f"none of the files in column {image!r} of {self.path} is in {root}, such as {typed.iloc[0]!r}: "
                "data.image_folder= says where their paths start"
            )
        self._report_faults(rows, root)
        used = {"images": image, "labels": label, "splits": split, "groups": group}
        log.info("%s: %s.", self.path, ", ".join(f"{what} from {name!r}" for what, name in used.items() if name))

        rows, classes = rows.drop_duplicates("file").sort_values("file"), self._classes(rows["label"])
        return {
            str(part): FileSource(
                pd.Index(classes).get_indexer(own["label"]),
                classes,
                root,
                own["file"].tolist(),
                groups=own["group"].to_numpy(object) if group else None,
                slices={name: values[own["place"]] for name, values in slices.items()},
            )
            for part, own in rows.groupby("split")
        }

    def _classes(self, labels: pd.Series) -> list[str]:
        names, spellings = sorted(set(labels)), {}  # type: ignore[var-annotated]
        for name in (each for each in names if each not in self.classes and not is_integer(each)):
            if (other := spellings.setdefault(folded(name), name)) != name:
                raise UserError(
                    f"{self.path} has the labels {other!r} and {name!r}, as in rows {(labels == other).idxmax()} and "
                    f"{(labels == name).idxmax()}: spell them alike, or list both as classes in data.classes"
                )
        return sorted(names, key=int) if all(map(is_integer, names)) else names

    def _report_faults(self, rows: pd.DataFrame, root: Path) -> None:
        """Lists them all. A row that only repeats another counts once, and the others stop the run."""
        missing = rows.loc[~rows["exists"], "file"]
        again = [(file, own) for file, own in rows[rows.duplicated("file", keep=False)].groupby("file")]
        kinds = {
            "missing files": [f"row {row}: {root / file} does not exist" for row, file in missing.items()],
            "conflicting rows": [sentence for file, own in again for sentence in _conflicts(file, own)],
            "groups in several splits": list(_straddling(rows)),
            "repeated rows": [
                f"rows {_numbers(own)} repeat {file}, which counts once"
                for file, own in again
                if not any(_conflicts(file, own))
            ],
        }
        if self.skip_missing:  # They are named with the damaged files.
            del kinds["missing files"]
        for kind, sentences in kinds.items():
            more = [f"{len(sentences) - _MOST_LISTED:,} more {kind}"] * (len(sentences) > _MOST_LISTED)
            for sentence in (*sentences[:_MOST_LISTED], *more):
                log.warning("%s, %s", self.path.name, sentence)
        if fatal := {kind: each for kind, each in kinds.items() if each and kind != "repeated rows"}:
            found = "; ".join(f"{kind} ({len(each):,}), such as {each[0]}" for kind, each in fatal.items())
            hint = ". data.skip_damaged=true leaves missing files out" * ("missing files" in fatal)
            hint += ". data.group_column=false takes no column for groups" * ("groups in several splits" in fatal)
            raise UserError(f"{self.path} has {found}{hint}")


def _numbers(rows: pd.DataFrame) -> str:
    return ", ".join(map(str, rows.index[:10]))


def _conflicts(file: object, rows: pd.DataFrame) -> Iterator[str]:
    for column in ("label", "split", "group"):
        if rows[column].nunique() > 1:
            yield f"rows {_numbers(rows)} give {file} the {column}s {listed(rows[column].unique())}"


def _straddling(rows: pd.DataFrame) -> Iterator[str]:
    firsts = rows.dropna(subset="group").drop_duplicates(["group", "split"])
    for group, own in firsts[firsts.duplicated("group", keep=False)].groupby("group"):
        yield f"rows {_numbers(own)} put the group {group!r} into {' and '.join(own['split'])}"


def _image_column(table: Table, columns: Columns) -> str:
    if columns.image:
        return table.named(columns.image, "data.image_column")
    with_files = [each for each in table.columns if table.cells[each].head(20).map(str).map(is_image_name).any()]
    # Any two columns of files pair off row by row, so that is no sign that they say the same.
    named = ([each for each in with_files or table.columns if key(each) in keys] for keys in _IMAGE)
    if len(found := next(filter(None, named), with_files)) != 1:
        raise UserError(f"set data.image_column to the column of {table.path} with the files: {listed(table.columns)}")
    return found[0]


def _label_column(table: Table, columns: Columns) -> str:
    if columns.label:
        return table.named(columns.label, "data.label_column")
    if (found := table.with_role(_LABEL, "data.label_column", table.columns)) is None:
        raise UserError(
            f"set data.label_column to the column of {table.path} with the classes: {listed(table.columns)}"
        )
    return found


def _split_column(table: Table, columns: Columns) -> str | None:
    if columns.split is None:
        return next((each for each in table.columns if key(each) == "split"), None)
    return table.named(columns.split, "data.split_column") if columns.split else None


def _parts(table: Table, column: str) -> np.ndarray:
    cells = table.cells[column].astype("string").fillna("")
    parts = cells.map(lambda cell: _SPLITS.get(key(as_name(cell)))).to_numpy(object)
    if len(odd := np.flatnonzero(pd.isna(parts))):
        raise UserError(
            f"{table.row(odd[0])} has {cells.iloc[odd[0]]!r:.40} in column {column!r}, and a split is train, "
            "validation, holdout, test or unused. data.split_column=false passes over that column"
        )
    if "holdout" in parts and "test" not in parts:
        raise UserError(
            f"column {column!r} of {table.path} has no test rows: if its holdout rows are those, call them so"
        )
    return parts
