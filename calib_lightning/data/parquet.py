"""Parquet as the Hugging Face Hub lays it out: `train-00000-of-00002.parquet`, with encoded images in a column."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from calib_lightning.base.errors import UserError, one_line
from calib_lightning.data.columns import Columns, groups_in
from calib_lightning.data.encoded import EncodedSource
from calib_lightning.data.folders import PART_NAMES
from calib_lightning.data.sources import DatasetParts
from calib_lightning.runtime.console import log
from calib_lightning.tables.groups import may_hold_groups
from calib_lightning.tables.table import Table

_LABEL_COLUMNS = ("label", "labels", "fine_label")


def read_parquet(root: Path, columns: Columns, key: str) -> DatasetParts | None:
    shards = _find_shards(root)
    if not shards:
        return None
    try:
        schema = pq.read_schema(next(iter(shards.values()))[0])
        columns = columns.among(schema.names)
        image_column = _choose(
            schema, f"{key}.image_column", columns.image, [f.name for f in schema if _holds_bytes(f.type)]
        )
        label_column = _choose(
            schema, f"{key}.label_column", columns.label, [n for n in schema.names if n in _LABEL_COLUMNS]
        )
        labels = {
            part: pa.chunked_array([c for f in files for c in pq.read_table(f, columns=[label_column])[0].chunks])
            for part, files in shards.items()
        }
        values = {part: column.to_pylist() for part, column in labels.items()}
        # The Hub marks a test set whose labels are secret with −1.
        values = {part: column for part, column in values.items() if set(column) - {-1}}
        index = _class_index(schema, label_column, {value for column in values.values() for value in column})
        described = _described(shards, schema, columns, label_column)
        dataset: DatasetParts = {}
        for part, column in values.items():
            origin = f"the {part} files in {root}"
            if unknown := [row for row, value in enumerate(column) if value not in index]:
                raise UserError(f"row {unknown[0]} of {origin} has the label {column[unknown[0]]}, which is no class")
            numbers = {value: number for number, value in enumerate(index)}
            numbered = np.array([numbers[value] for value in column])
            dataset[part] = EncodedSource(
                numbered, list(index.values()), shards[part], image_column, origin, **described[part]
            )
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"could not read the Parquet files in {root}: {one_line(error)}") from error
    return dataset


def holds_images(path: Path) -> bool:
    """Whether it is a Parquet file with a column of bytes."""
    with suppress(pa.ArrowException, OSError):
        return path.suffix == ".parquet" and any(_holds_bytes(field.type) for field in pq.read_schema(path))
    return False


def _described(
    shards: dict[str, list[Path]], schema: pa.Schema, columns: Columns, label_column: str
) -> dict[str, dict[str, Any]]:
    """Returns each part's groups and slices."""
    plain = [field.name for field in schema if not _holds_bytes(field.type)]
    if not (columns.group or columns.slices or (columns.group is None and any(map(may_hold_groups, plain)))):
        return {part: {} for part in shards}
    tables = {}
    for part, files in shards.items():
        cells = pa.concat_tables(pq.read_table(file, columns=plain) for file in files).to_pandas()
        tables[part] = Table(files[0], cells.set_axis(range(1, len(cells) + 1)))
    whole = replace(next(iter(tables.values())), cells=pd.concat(each.cells for each in tables.values()))
    if group := columns.group_in(whole, label_column):
        log.info("%s: groups from %r.", whole.path, group)
    return {
        part: {"groups": groups_in(each, group), "slices": columns.slices_in(each)} for part, each in tables.items()
    }


def _find_shards(root: Path) -> dict[str, list[Path]]:
    """Files by the part that their name or folder states. Files that state none are one set, to be split."""
    if root.is_file():
        return {"train": [root]} if root.suffix == ".parquet" else {}
    shards: dict[str, list[Path]] = {}
    for depth in range(3):
        found = sorted(root.glob("*/" * depth + "*.parquet"))
        if files := [path for path in found if not any(part[0] == "." for part in path.relative_to(root).parts)]:
            break
    for path in files:
        words = re.split(r"[^a-z]+", path.relative_to(root).as_posix().lower())
        shards.setdefault(next((PART_NAMES[w] for w in reversed(words) if w in PART_NAMES), ""), []).append(path)
    for paths in shards.values():
        if len(folders := sorted({str(path.parent) for path in paths})) > 1:
            raise UserError(f"{root} holds several sets of Parquet files; point the root at one: {', '.join(folders)}")
        if (total := re.search(r"-of-(\d+)", paths[0].name)) and int(total[1]) != len(paths):
            raise UserError(f"{paths[0]} is one of {int(total[1])} files, but its folder has {len(paths)} of them")
    unnamed = shards.pop("", None)
    return shards or ({"train": unnamed} if unnamed else {})


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _choose(schema: pa.Schema, setting: str, given: str | None, candidates: list[str]) -> str:
    if given in schema.names or (given is None and len(candidates) == 1):
        return given or candidates[0]
    raise UserError(f"set {setting} to one of the Parquet columns: {', '.join(schema.names)}")


def _class_index(schema: pa.Schema, column: str, values: set[object]) -> dict[object, str]:
    """Each label's class name, in the classes' order."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    if names := metadata.get("info", {}).get("features", {}).get(column, {}).get("names"):
        return dict(enumerate(names))
    return {value: str(value) for value in sorted(v for v in values if isinstance(v, int | str) and v not in (-1, ""))}
