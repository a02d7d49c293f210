"""Parquet as the Hugging Face Hub lays it out: `train-00000-of-00002.parquet`, with encoded images in a column."""

import io
import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet as pq
from filelock import FileLock
from PIL import Image

from calib_lightning.base import (
    UserError,
    cache_folder,
    digest,
    listed,
    log,
    mark_used,
    one_line,
    progress,
    storage_error,
    trim_cache,
)
from calib_lightning.data.folders import PART_NAMES
from calib_lightning.data.image_table import Columns, groups_in
from calib_lightning.data.sources import DatasetParts, Source, content_digests
from calib_lightning.tables import Table, may_hold_groups

_LARGEST_IN_MEMORY = 2**30  # Bytes of Parquet.

_LABEL_COLUMNS = ("label", "labels", "fine_label")
_HUB_PARTS = PART_NAMES | {"eval": "test", "evaluation": "test", "dev": "validation"}


@dataclass
class EncodedSource(Source):
    files: list[Path]
    column: str
    origin: str  # For messages.
    is_mapped: bool = False  # Whether even a small set is read from an unpacked file.

    def open(self, row: int) -> Image.Image:
        return Image.open(io.BytesIO(self._bytes(row)))

    def fingerprint(self, rows: np.ndarray) -> str:
        return digest(pa.compute.binary_length(self.images).to_numpy()[rows])

    def contents(self, rows: np.ndarray) -> np.ndarray:
        _ = self.images  # Before there are threads.
        return content_digests(self._identity, rows, rows + 1, self._bytes)

    def name(self, row: int) -> str:
        return f"row {row} of {self.origin}"

    def __getstate__(self) -> dict[str, Any]:
        """Spawned workers each map one unpacked file, instead of each getting a copy of the images."""
        self._unpacked()
        return {name: value for name, value in vars(self).items() if name != "images"} | {"is_mapped": True}

    @cached_property
    def images(self) -> pa.ChunkedArray:
        """The bytes of an image file for each row."""
        try:
            if self.is_mapped or sum(path.stat().st_size for path in self.files) > _LARGEST_IN_MEMORY:
                return pa.ipc.open_file(pa.memory_map(str(self._unpacked()))).read_all()[0]
            return pa.chunked_array([chunk for path in self.files for chunk in self._chunks(path)])
        except (pa.ArrowException, OSError) as error:
            raise storage_error(error) or UserError(f"could not read {self.origin}: {one_line(error)}") from error

    @cached_property
    def _identity(self) -> str:
        stats = ((str(path.resolve()), path.stat()) for path in self.files)
        return digest([(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats], self.column)

    def _bytes(self, row: int) -> bytes:
        return self.images[row].as_py() or b""

    def _chunks(self, path: Path) -> list[pa.Array]:
        images = pq.read_table(path, columns=[self.column])[0]
        return [(c.field("bytes") if pa.types.is_struct(c.type) else c).cast(pa.large_binary()) for c in images.chunks]

    def _unpacked(self) -> Path:
        """Parquet cannot give one row without decoding thousands, so it is unpacked once into a file to be mapped."""
        unpacked = cache_folder() / "parquet" / f"{self._identity}.arrow"
        unpacked.parent.mkdir(parents=True, exist_ok=True)
        mark_used(unpacked)
        trim_cache(cache_folder())
        with FileLock(unpacked.with_suffix(".lock")):
            if not unpacked.exists():
                partial = unpacked.with_suffix(".partial")
                with pa.ipc.new_file(str(partial), pa.schema({"image": pa.large_binary()})) as writer:
                    for path in progress(self.files, f"Unpacking into {unpacked.parent}", unit="file"):
                        writer.write_table(pa.table({"image": pa.chunked_array(self._chunks(path))}))
                partial.replace(unpacked)
        return unpacked


def read_parquet(root: Path, columns: Columns, key: str, is_plain: bool = False) -> DatasetParts | None:
    """If it `is_plain`, the Hub's further words for a part, such as `eval`, are not known."""
    shards = _find_shards(root, PART_NAMES if is_plain else _HUB_PARTS)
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
        by_file = {file: _read_labels(file, label_column) for files in shards.values() for file in files}
        labels = {part: [label for file in files for label in by_file[file][1]] for part, files in shards.items()}
        # The Hub marks a test set whose labels are secret with −1.
        labels = {part: column for part, column in labels.items() if set(column) - {-1}}
        declared = [name for names, _ in by_file.values() for name in names]
        used = sorted({label for column in labels.values() for label in column} - {-1, "", None}, key=_in_order)
        numbers = {label: number for number, label in enumerate(dict.fromkeys([*declared, *used]))}
        described = _described(shards, schema, columns, label_column)
        dataset: DatasetParts = {}
        for part, column in labels.items():
            origin = f"the {part} files in {root}"
            if unknown := [row for row, label in enumerate(column) if label not in numbers]:
                raise UserError(f"row {unknown[0]} of {origin} has the label {column[unknown[0]]}, which is no class")
            numbered, classes = np.array([numbers[label] for label in column]), list(map(str, numbers))
            dataset[part] = EncodedSource(numbered, classes, shards[part], image_column, origin, **described[part])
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


def _find_shards(root: Path, parts: dict[str, str]) -> dict[str, list[Path]]:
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
        shards.setdefault(next((parts[w] for w in reversed(words) if w in parts), ""), []).append(path)
    for paths in shards.values():
        if len(folders := sorted({str(path.parent) for path in paths})) > 1:
            raise UserError(f"{root} holds several sets of Parquet files; point the root at one: {', '.join(folders)}")
        if (total := re.search(r"-of-(\d+)", paths[0].name)) and int(total[1]) != len(paths):
            raise UserError(f"{paths[0]} is one of {int(total[1])} files, but its folder has {len(paths)} of them")
    if (unnamed := shards.pop("", None)) and shards:
        log.warning("%s in %s left out, as named for no part", listed(each.name for each in unnamed), root)
    return shards or ({"train": unnamed} if unnamed else {})


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _choose(schema: pa.Schema, setting: str, given: str | None, candidates: list[str]) -> str:
    if given in schema.names or (given is None and len(candidates) == 1):
        return given or candidates[0]
    raise UserError(f"set {setting} to one of the Parquet columns: {', '.join(schema.names)}")


def _read_labels(file: Path, column: str) -> tuple[list[str], list[Any]]:
    """Returns the class names that the file declares, and its labels: by those names, if it has any."""
    table = pq.read_table(file, columns=[column])
    if pa.types.is_nested(kind := table[0].type) or pa.types.is_floating(kind):
        raise UserError(
            f"the column {column!r} of {file} holds {kind}, and each image needs one class's number or name"
        )
    metadata = json.loads((pq.read_schema(file).metadata or {}).get(b"huggingface", "{}"))
    names = metadata.get("info", {}).get("features", {}).get(column, {}).get("names") or []
    names = [f"{name} ({place})" if name in names[:place] else name for place, name in enumerate(names)]
    by_number, labels = dict(enumerate(names)), table[0].to_pylist()
    if names and (odd := [row for row, label in enumerate(labels) if label not in by_number and label != -1]):
        raise UserError(f"row {odd[0]} of {file} has the label {labels[odd[0]]}, which is no class")
    return names, [by_number.get(label, label) for label in labels]


def _in_order(label: int | str) -> tuple[bool, int | str]:
    return isinstance(label, str), label
