"""`data=csv`: a table with a row for each image file, and columns of labels, splits, groups and slices."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from calib_lightning.base import UserError, format_override, format_path_override, limits, log, quote_names
from calib_lightning.data.folders import PART_WORDS
from calib_lightning.data.listing import FileFinder, is_image_name
from calib_lightning.data.sources import DatasetParts, FileSource, printable_file_name
from calib_lightning.data.twins import cluster_linked_pairs
from calib_lightning.tables import (
    TRUTH_HEADERS,
    GroupColumn,
    HeaderRole,
    ReadOptions,
    Table,
    as_label,
    as_name,
    find_group_column,
    fold_class_name,
    header_key,
    is_integer,
    one_hot_labels,
    read_group_names,
    read_table,
    require_single_labels,
)

_BLANK_SLICE = "(blank)"  # The slice of the rows whose cell is empty.
_GROUP_SETTING = "data.group_column"

# The usual headers of the columns of files and of labels, in tiers, with the surest first.
_IMAGE_HEADERS: HeaderRole = (
    ("path", "filepath", "imagepath", "imgpath"),
    ("file", "filename", "imagefile", "imagename", "image", "img", "photo", "photograph"),
)
_LABEL_HEADERS: HeaderRole = (*TRUTH_HEADERS, ("classname", "category"))
_SPLIT_WORDS = PART_WORDS | {"holdout": "holdout", "calibration": "holdout", "unused": "unused"}
_MOST_LISTED = 50  # How many faults of each kind are logged.
_PROBED_PATHS = 50  # How many of a table's paths are tried, to tell which folder they start from.


@dataclass(frozen=True)
class ImageColumns:
    """The headers of a table's columns, as the user has typed them.

    None means that the column is found by its usual header, and False that it is not looked for.
    """

    image: str | None = None
    label: str | None = None
    split: str | Literal[False] | None = None
    group: GroupColumn = None
    slices: tuple[str, ...] = ()
    are_inherited: bool = False  # Whether they were typed for another table, so that this one may lack some.

    @property
    def named(self) -> list[str]:
        """All the headers that the user has typed."""
        return [header for header in (self.image, self.label, self.split, self.group, *self.slices) if header]

    def among(self, headers: list[str]) -> Self:
        """Return these columns without the inherited ones that a table with these `headers` lacks."""
        if not self.are_inherited:
            return self
        present = {header_key(header) for header in headers}
        absent = {header for header in self.named if header_key(header) not in present}
        cleared: dict[str, Any] = {role: None for role, header in vars(self).items() if header in absent}
        return replace(self, **cleared, slices=tuple(header for header in self.slices if header not in absent))

    def group_in(self, table: Table, *taken: str | None) -> str | None:
        """Return the table's column of groups, if it has one that is neither `taken` nor a slice."""
        return find_group_column(table, self.group, _GROUP_SETTING, [*taken, *self.slices])

    def slices_in(self, table: Table) -> dict[str, np.ndarray]:
        """Return each slice column's values [N], by its header."""
        slices = {}
        for header in self.slices:
            values = table.texts(table.named(header, "data.slice_columns")).replace("", _BLANK_SLICE)
            if (count := values.nunique()) > limits.SLICES:
                raise UserError(
                    f"data.slice_columns: {header!r} has {count:,} different values in {table.path}, and the limit is "
                    f"{limits.SLICES}: put them into ranges"
                )
            slices[header] = values.to_numpy(object)
        return slices


def read_group_column(table: Table, column: str | None) -> np.ndarray | None:
    """Return each row's group, or None if there is no `column` of groups."""
    return None if column is None else read_group_names(table, column, _GROUP_SETTING)


@dataclass(frozen=True)
class ImageTable:
    """Where a table is, and how to read it."""

    path: Path
    columns: ImageColumns
    sheet: str | None = None
    folder: Path | None = None  # Where its paths start, if not in the table's own folder.
    classes: Collection[str] = ()  # Those that the user has listed.
    skip_missing: bool = False
    has_labels: bool = True  # If not, all its images get one class with no name.
    encoding: str | None = None
    as_written: bool = True  # Whether every label is a class, even one that looks like several or like a probability.

    def read(self) -> DatasetParts:
        """Return the table's images by part, or refuse it with all its faults at once.

        Rows are taken in the order of their paths, so that sorting the table changes no split.
        """
        table, columns, image_column, root = self._locate_files()
        faults: list[str] = []

        def attempt(read: Callable[[], object], fallback: object) -> Any:
            """Return `read()`, or note its fault and return `fallback`, so that one run names every fault."""
            try:
                return read()
            except UserError as error:
                faults.append(str(error))
                return fallback

        paths = _typed_paths(table, image_column)
        if len(blank_rows := np.flatnonzero(paths == "")):
            faults.append(f"{table.row(blank_rows[0])} has no file in column {image_column!r}")
        find_file = FileFinder(root)
        files = [find_file(path) for path in paths]
        on_disk = {printable_file_name(file): file for file, _ in files}  # pandas cannot hold a name that is not UTF-8.
        rows = pd.DataFrame(
            [(printable_file_name(file), exists) for file, exists in files], table.cells.index, ["file", "exists"]
        )
        label_columns, rows["label"] = attempt(lambda: self._labels(table, columns, image_column), ([], ""))
        split = _split_column(table, columns)
        rows["split"] = attempt(lambda: _split_of_rows(table, split), "train") if split else "train"
        group = attempt(lambda: columns.group_in(table, image_column, split, *label_columns), None)
        rows["group"] = attempt(lambda: read_group_column(table, group), None)
        slices = attempt(lambda: columns.slices_in(table), {})
        rows = rows.assign(place=range(len(rows)))[(rows["split"] != "unused") & (paths != "")]
        if rows.empty or not rows["exists"].any():
            faults.append(
                f"none of the files in column {image_column!r} of {self.path} is in {root}, such as {paths.iloc[0]!r}: "
                "data.image_folder= says where their paths start"
            )
        else:
            rows["group"] = _joined_by_their_files(rows) if rows["group"].notna().all() else None
            attempt(lambda: self._report_faults(rows, root), None)
        if faults:
            raise UserError(". Also, ".join(faults))
        used = {"images": [image_column], "labels": label_columns, "splits": [split], "groups": [group]}
        origins = [f"{role} from {quote_names(headers)}" for role, headers in used.items() if any(headers)]
        log.info("%s: %s.", self.path, ", ".join(origins))

        classes = self._classes(rows["label"])
        rows = rows.drop_duplicates("file").sort_values("file")
        return {
            str(part): FileSource(
                pd.Index(classes).get_indexer(part_rows["label"]),
                classes,
                root,
                [on_disk[file] for file in part_rows["file"]],
                groups=part_rows["group"].to_numpy(object) if group else None,
                slices={name: values[part_rows["place"]] for name, values in slices.items()},
            )
            for part, part_rows in rows.groupby("split")
        }

    def settings(self) -> list[str]:
        """Return the settings, as they are typed, that another command needs in order to read this table alike."""
        _, columns, _, root = self._locate_files()
        values = {
            "image_column": columns.image,
            "label_column": columns.label,
            "group_column": columns.group,
            "sheet": self.sheet,
            "encoding": self.encoding,
        }
        overrides = [format_override(f"data.{name}", value) for name, value in values.items() if value]
        if root != self.path.parent:
            overrides.append(format_path_override("data.image_folder", root))
        if self.as_written:
            overrides.append("data.labels_as_written=true")
        return overrides

    def _locate_files(self) -> tuple[Table, ImageColumns, str, Path]:
        """Return the table, the settings for its columns, its column of files, and the folder that those start from."""
        options = ReadOptions("data", self.columns.named, self.sheet, as_text=True, encoding=self.encoding)
        table = read_table(self.path, replace(options, is_data=is_image_name))
        columns = self.columns.among(table.columns)
        image_column = _image_column(table, columns)
        root = self.folder or self.path.parent
        if columns.are_inherited:  # The folder was typed for another table too, so files beside this one come first.
            find_beside_table = FileFinder(self.path.parent)
            probes = map(find_beside_table, _typed_paths(table, image_column).head(_PROBED_PATHS))
            if any(exists for _, exists in probes):
                root = self.path.parent
        return table, columns, image_column, root

    def _labels(self, table: Table, columns: ImageColumns, image_column: str) -> tuple[list[str], np.ndarray | str]:
        """Return the columns that hold the labels, of which one-hot labels have several, and each row's label."""
        if not self.has_labels:
            return [], ""
        if columns.label:
            column: str | None = table.named(columns.label, "data.label_column")
        elif table.has_header:
            column = table.with_role(_LABEL_HEADERS, "data.label_column", table.columns)
        else:
            others = [header for header in table.columns if header != image_column]
            column = others[0] if len(others) == 1 else None
        if column is None:
            binary = [header for header in table.columns if np.isin(table.sample(header), (0, 1)).all()]
            if one_hot := one_hot_labels(table, [header for header in binary if header not in columns.named]):
                one_hot_columns, names = one_hot
                return one_hot_columns, np.asarray(names, object)
            examples = (f"{header} ({table.cells[header].iloc[0]})" for header in table.columns)
            raise UserError(
                f"set data.label_column to the column of {self.path} with the classes: "
                f"{quote_names(table.columns if table.has_header else examples)}"
            )
        labels = np.asarray(table.names(column, self.classes, as_label), object)
        if not self.as_written:
            require_single_labels(set(labels), self.path, self.classes)
        return [column], labels

    def _classes(self, labels: pd.Series) -> list[str]:
        """Return the distinct labels in order. Refuse two spellings of one, unless the user has listed them."""
        names = sorted(set(labels))
        spellings: dict[str, str] = {}
        for name in names:
            if name in self.classes:
                continue
            if (other := spellings.setdefault(fold_class_name(name), name)) != name:
                raise UserError(
                    f"{self.path} has the labels {other!r} and {name!r}, as in rows {(labels == other).idxmax()} and "
                    f"{(labels == name).idxmax()}: spell them alike, or list both as classes in data.classes"
                )
        return sorted(names, key=int) if all(map(is_integer, names)) else names

    def _report_faults(self, rows: pd.DataFrame, root: Path) -> None:
        """Log the faulty rows, and then refuse the table, unless they only repeat other rows."""
        missing = rows.loc[~rows["exists"], "file"]
        repeated = list(rows[rows.duplicated("file", keep=False)].groupby("file"))
        faults = {
            "missing files": [f"row {row}: {root / file} does not exist" for row, file in missing.items()],
            "conflicting rows": [sentence for file, file_rows in repeated for sentence in _conflicts(file, file_rows)],
            "groups in several splits": list(_divided_groups(rows)),
            "repeated rows": [
                f"rows {_row_numbers(file_rows)} repeat {file}, which counts once"
                for file, file_rows in repeated
                if not any(_conflicts(file, file_rows))
            ],
        }
        if self.skip_missing:  # They are named with the damaged files.
            del faults["missing files"]
        for kind, sentences in faults.items():
            logged = sentences[:_MOST_LISTED]
            if len(sentences) > _MOST_LISTED:
                logged.append(f"{len(sentences) - _MOST_LISTED:,} more {kind}")
            for sentence in logged:
                log.warning("%s, %s", self.path.name, sentence)

        fatal = {kind: sentences for kind, sentences in faults.items() if sentences and kind != "repeated rows"}
        if not fatal:
            return
        summary = "; ".join(f"{kind} ({len(sentences):,}), such as {sentences[0]}" for kind, sentences in fatal.items())
        if "missing files" in fatal:
            summary += ". data.skip_damaged=true leaves missing files out"
        if "groups in several splits" in fatal:
            summary += ". data.group_column=false takes no column for groups"
        raise UserError(f"{self.path} has {summary}")


def _typed_paths(table: Table, column: str) -> pd.Series:
    """Return the column's paths as text, with an empty string for a blank cell."""
    return table.cells[column].astype("string").fillna("").str.strip()


def _joined_by_their_files(rows: pd.DataFrame) -> np.ndarray:
    """Return each row's group. Groups that list one file are merged, since dividing them would leak it."""
    group_of_row, names = pd.factorize(rows["group"])
    first_group_of_file = pd.Series(group_of_row).groupby(rows["file"].to_numpy()).transform("first").to_numpy()
    merged = cluster_linked_pairs(len(names), np.stack([group_of_row, first_group_of_file]))
    return pd.Series(names).groupby(merged).transform("min").to_numpy(object)[group_of_row]


def _row_numbers(rows: pd.DataFrame) -> str:
    """List the numbers of the first ten rows, for a message."""
    return ", ".join(map(str, rows.index[:10]))


def _conflicts(file: object, rows: pd.DataFrame) -> Iterator[str]:
    """Yield a sentence if the `rows` that list one `file` disagree on its label, and one if on its split."""
    for column in ("label", "split"):
        if rows[column].nunique() > 1:
            yield f"rows {_row_numbers(rows)} give {file} the {column}s {quote_names(rows[column].unique())}"


def _divided_groups(rows: pd.DataFrame) -> Iterator[str]:
    """Yield a sentence for each group that has rows in more than one split."""
    first_rows = rows.dropna(subset="group").drop_duplicates(["group", "split"])
    for group, group_rows in first_rows[first_rows.duplicated("group", keep=False)].groupby("group"):
        yield f"rows {_row_numbers(group_rows)} put the group {group!r} into {' and '.join(group_rows['split'])}"


def _image_column(table: Table, columns: ImageColumns) -> str:
    """Return the column of files: the user's, or the one with a usual header, or the only one with images' names."""
    if columns.image:
        return table.named(columns.image, "data.image_column")
    with_files = [header for header in table.columns if table.cells[header].head(20).map(str).map(is_image_name).any()]
    candidates = with_files
    for usual_headers in _IMAGE_HEADERS:
        if matches := [header for header in with_files or table.columns if header_key(header) in usual_headers]:
            candidates = matches
            break
    # Any two columns of files pair off row by row, so that is no sign that they say the same.
    if len(candidates) != 1:
        raise UserError(
            f"set data.image_column to the column of {table.path} with the files: {quote_names(table.columns)}"
        )
    return candidates[0]


def _split_column(table: Table, columns: ImageColumns) -> str | None:
    """Return the column of splits, if there is one: the user's, or one that is headed "split" in any case."""
    if columns.split is None:
        return next((header for header in table.columns if header_key(header) == "split"), None)
    return table.named(columns.split, "data.split_column") if columns.split else None


def _split_of_rows(table: Table, column: str) -> np.ndarray:
    """Return each row's split: train, validation, holdout, test or unused."""
    cells = table.cells[column].astype("string").fillna("")
    splits = cells.map(lambda cell: _SPLIT_WORDS.get(header_key(as_name(cell)))).to_numpy(object)
    if len(invalid_rows := np.flatnonzero(pd.isna(splits))):
        row = invalid_rows[0]
        raise UserError(
            f"{table.row(row)} has {cells.iloc[row]!r:.40} in column {column!r}, and a split is train, "
            "validation, holdout, test or unused. data.split_column=false passes over that column"
        )
    if "holdout" in splits and "test" not in splits:
        raise UserError(
            f"column {column!r} of {table.path} has no test rows: if its holdout rows are those, call them so"
        )
    return splits
