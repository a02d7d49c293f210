"""`data=csv`: a table with a row for each image file, and columns of labels, splits, groups and slices."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from calib_lightning.base import UserError, as_typed, limits, listed, log, typed_path
from calib_lightning.data.folders import PART_WORDS
from calib_lightning.data.listing import FileFinder, is_image_name
from calib_lightning.data.sources import DatasetParts, FileSource, printable
from calib_lightning.data.twins import linked
from calib_lightning.tables import (
    TRUTH,
    GroupColumn,
    ReadOptions,
    Role,
    Table,
    as_label,
    as_name,
    folded,
    group_column,
    group_names,
    is_integer,
    key,
    one_hot_labels,
    read_table,
    require_single_labels,
)

_BLANK, _GROUP_SETTING = "(blank)", "data.group_column"

_IMAGE: Role = (
    ("path", "filepath", "imagepath", "imgpath"),
    ("file", "filename", "imagefile", "imagename", "image", "img", "photo", "photograph"),
)
_LABEL: Role = (*TRUTH, ("classname", "category"))
_SPLITS = PART_WORDS | {"holdout": "holdout", "calibration": "holdout", "unused": "unused"}
_MOST_LISTED = 50  # Of each kind of fault.


@dataclass(frozen=True)
class Columns:
    """Headers as the user has typed them. None is found by its header, and False is not looked for."""

    image: str | None = None
    label: str | None = None
    split: str | Literal[False] | None = None
    group: GroupColumn = None
    slices: tuple[str, ...] = ()
    are_inherited: bool = False  # Whether they were typed for another table, so that this one may lack some.

    @property
    def named(self) -> list[str]:
        return [each for each in (self.image, self.label, self.split, self.group, *self.slices) if each]

    def among(self, headers: list[str]) -> Self:
        """Without the inherited ones that a table lacks."""
        lacking = {each for each in self.named if self.are_inherited and key(each) not in map(key, headers)}
        single: dict[str, Any] = {name: None for name, each in vars(self).items() if each in lacking}
        return replace(self, **single, slices=tuple(each for each in self.slices if each not in lacking))

    def group_in(self, table: Table, *taken: str | None) -> str | None:
        """Returns the column of groups, which is none of those that are `taken`."""
        return group_column(table, self.group, _GROUP_SETTING, [*taken, *self.slices])

    def slices_in(self, table: Table) -> dict[str, np.ndarray]:
        found = {}
        for given in self.slices:
            values = table.texts(table.named(given, "data.slice_columns")).replace("", _BLANK)
            if (count := values.nunique()) > limits.SLICES:
                raise UserError(
                    f"data.slice_columns: {given!r} has {count:,} different values in {table.path}, and the limit is "
                    f"{limits.SLICES}: put them into ranges"
                )
            found[given] = values.to_numpy(object)
        return found


def groups_in(table: Table, column: str | None) -> np.ndarray | None:
    return None if column is None else group_names(table, column, _GROUP_SETTING)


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
    encoding: str | None = None
    as_written: bool = True  # Whether every label is a class, even one that looks like several or like a probability.

    def read(self) -> DatasetParts:
        """Rows are taken in the order of their paths, so that sorting the table changes no split."""
        table, columns, image, root = self._located()
        faults: list[str] = []

        def attempt(read: Callable[[], object], fallback: object) -> Any:
            """Goes on after a fault, so that one run names them all."""
            try:
                return read()
            except UserError as error:
                faults.append(str(error))
                return fallback

        typed = _paths(table, image)
        if len(blank := np.flatnonzero(typed == "")):
            faults.append(f"{table.row(blank[0])} has no file in column {image!r}")
        found = list(map(FileFinder(root), typed))
        on_disk = {printable(file): file for file, _ in found}  # pandas cannot hold a name that is not UTF-8.
        rows = pd.DataFrame(
            [(printable(file), exists) for file, exists in found], table.cells.index, ["file", "exists"]
        )
        label_columns, rows["label"] = attempt(lambda: self._labels(table, columns, image), ([], ""))
        split = _split_column(table, columns)
        rows["split"] = attempt(lambda: _parts(table, split), "train") if split else "train"
        group = attempt(lambda: columns.group_in(table, image, split, *label_columns), None)
        rows["group"] = attempt(lambda: groups_in(table, group), None)
        slices = attempt(lambda: columns.slices_in(table), {})
        rows = rows.assign(place=range(len(rows)))[(rows["split"] != "unused") & (typed != "")]
        if rows.empty or not rows["exists"].any():
            faults.append(
                f"none of the files in column {image!r} of {self.path} is in {root}, such as {typed.iloc[0]!r}: "
                "data.image_folder= says where their paths start"
            )
        else:
            rows["group"] = _joined_by_their_files(rows) if rows["group"].notna().all() else None
            attempt(lambda: self._report_faults(rows, root), None)
        if faults:
            raise UserError(". Also, ".join(faults))
        used = {"images": [image], "labels": label_columns, "splits": [split], "groups": [group]}
        log.info(
            "%s: %s.",
            self.path,
            ", ".join(f"{what} from {listed(names)}" for what, names in used.items() if any(names)),
        )

        rows, classes = rows.drop_duplicates("file").sort_values("file"), self._classes(rows["label"])
        return {
            str(part): FileSource(
                pd.Index(classes).get_indexer(own["label"]),
                classes,
                root,
                [on_disk[file] for file in own["file"]],
                groups=own["group"].to_numpy(object) if group else None,
                slices={name: values[own["place"]] for name, values in slices.items()},
            )
            for part, own in rows.groupby("split")
        }

    def settings(self) -> list[str]:
        """Returns those, as they are typed, that another command needs in order to read this table alike."""
        _, columns, _, root = self._located()
        named = {"image_column": columns.image, "label_column": columns.label, "group_column": columns.group}
        named |= {"sheet": self.sheet, "encoding": self.encoding}
        typed = [as_typed(f"data.{name}", value) for name, value in named.items() if value]
        if root != self.path.parent:
            typed.append(typed_path("data.image_folder", root))
        return typed + (["data.labels_as_written=true"] if self.as_written else [])

    def _located(self) -> tuple[Table, Columns, str, Path]:
        """Returns the table, the settings for its columns, the column of files, and the folder that they start from."""
        options = ReadOptions("data", self.columns.named, self.sheet, as_text=True, encoding=self.encoding)
        table = read_table(self.path, replace(options, is_data=is_image_name))
        columns = self.columns.among(table.columns)
        image, root = _image_column(table, columns), self.folder or self.path.parent
        beside_it = FileFinder(self.path.parent)
        if columns.are_inherited and any(beside_it(typed)[1] for typed in _paths(table, image).head(_MOST_LISTED)):
            root = self.path.parent
        return table, columns, image, root

    def _labels(self, table: Table, columns: Columns, image: str) -> tuple[list[str], np.ndarray | str]:
        """Returns the columns that have them, and each row's."""
        if not self.has_labels:
            return [], ""
        if columns.label:
            column: str | None = table.named(columns.label, "data.label_column")
        elif table.has_header:
            column = table.with_role(_LABEL, "data.label_column", table.columns)
        else:
            others = [each for each in table.columns if each != image]
            column = others[0] if len(others) == 1 else None
        if column is None:
            binary = [each for each in table.columns if np.isin(table.sample(each), (0, 1)).all()]
            if one_hot := one_hot_labels(table, [each for each in binary if each not in columns.named]):
                return one_hot[0], np.asarray(one_hot[1], object)
            examples = (f"{each} ({table.cells[each].iloc[0]})" for each in table.columns)
            raise UserError(
                f"set data.label_column to the column of {self.path} with the classes: "
                f"{listed(table.columns if table.has_header else examples)}"
            )
        labels = np.asarray(table.names(column, self.classes, as_label), object)
        if not self.as_written:
            require_single_labels(set(labels), self.path, self.classes)
        return [column], labels

    def _classes(self, labels: pd.Series) -> list[str]:
        names, spellings = sorted(set(labels)), {}  # type: ignore[var-annotated]
        for name in (each for each in names if each not in self.classes):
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


def _paths(table: Table, column: str) -> pd.Series:
    return table.cells[column].astype("string").fillna("").str.strip()


def _joined_by_their_files(rows: pd.DataFrame) -> np.ndarray:
    """Returns each row's group. Those that list the same file are one, since dividing them would leak that image."""
    codes, names = pd.factorize(rows["group"])
    first_of_file = pd.Series(codes).groupby(rows["file"].to_numpy()).transform("first").to_numpy()
    joined = linked(len(names), np.stack([codes, first_of_file]))
    return pd.Series(names).groupby(joined).transform("min").to_numpy(object)[codes]


def _numbers(rows: pd.DataFrame) -> str:
    return ", ".join(map(str, rows.index[:10]))


def _conflicts(file: object, rows: pd.DataFrame) -> Iterator[str]:
    for column in ("label", "split"):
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
