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
    error_in_one_line,
    log,
    mark_used,
    progress,
    quote_names,
    storage_error,
    trim_cache,
)
from calib_lightning.data.folders import PART_NAMES
from calib_lightning.data.image_table import ImageColumns, read_group_column
from calib_lightning.data.sources import DatasetParts, Source, content_digests
from calib_lightning.tables import Table, may_hold_groups

_LARGEST_IN_MEMORY = 2**30  # Bytes of Parquet. A larger set is unpacked into a file, which is mapped.
_LABEL_COLUMNS = ("label", "labels", "fine_label")  # The usual names of the column of labels.
# The part that each word in the name of a file on the Hub stands for.
_HUB_PARTS = PART_NAMES | {"eval": "test", "evaluation": "test", "dev": "validation"}


@dataclass
class EncodedSource(Source):
    """Images that lie, encoded as files are, in a column of Parquet files."""

    files: list[Path]
    column: str
    origin: str  # What messages call these files.
    is_mapped: bool = False  # Whether even a small set is read from an unpacked file.

    @property
    def has_jpeg(self) -> bool:
        return self._bytes(0).startswith(b"\xff\xd8")

    def open(self, row: int) -> Image.Image:
        return Image.open(io.BytesIO(self._bytes(row)))

    def fingerprint(self, rows: np.ndarray) -> str:
        return digest(pa.compute.binary_length(self.images).to_numpy()[rows])

    def contents(self, rows: np.ndarray) -> np.ndarray:
        _ = self.images  # Loaded here, before several threads could each load it.
        return content_digests(self._identity, rows, rows + 1, self._bytes)

    def name(self, row: int) -> str:
        return f"row {row} of {self.origin}"

    def __getstate__(self) -> dict[str, Any]:
        """Leave the images out of a pickle, so that spawned workers all map one unpacked file and copy nothing."""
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
            raise storage_error(error) or UserError(
                f"could not read {self.origin}: {error_in_one_line(error)}"
            ) from error

    @cached_property
    def _identity(self) -> str:
        """A digest of the files' paths, sizes and times, under which work on them is cached."""
        stats = ((str(path.resolve()), path.stat()) for path in self.files)
        return digest([(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats], self.column)

    def _bytes(self, row: int) -> bytes:
        return self.images[row].as_py() or b""

    def _chunks(self, path: Path) -> list[pa.Array]:
        """Read one file's encoded images. The Hub wraps each in a struct of `bytes` and `path`."""
        images = pq.read_table(path, columns=[self.column])[0]
        chunks = [chunk.field("bytes") if pa.types.is_struct(chunk.type) else chunk for chunk in images.chunks]
        return [chunk.cast(pa.large_binary()) for chunk in chunks]

    def _unpacked(self) -> Path:
        """Return the path of a cached Arrow file of the images, and write it first if need be.

        Parquet cannot give one row without decoding thousands, whereas an Arrow file can be mapped.
        """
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


def read_parquet(root: Path, columns: ImageColumns, key: str, is_plain: bool = False) -> DatasetParts | None:
    """Return the parts in the Parquet files at `root`, or None if there are none.

    `key` is the group of settings that messages name. With `is_plain`, the Hub's further words for a part, such as
    `eval`, do not count.
    """
    shards = _find_shards(root, PART_NAMES if is_plain else _HUB_PARTS)
    if not shards:
        return None
    try:
        all_files = [file for files in shards.values() for file in files]
        schema = pq.read_schema(all_files[0])
        columns = columns.among(schema.names)
        image_candidates = [field.name for field in schema if _holds_bytes(field.type)]
        image_column = _choose_column(schema, f"{key}.image_column", columns.image, image_candidates)
        label_candidates = [name for name in schema.names if name in _LABEL_COLUMNS]
        label_column = _choose_column(schema, f"{key}.label_column", columns.label, label_candidates)

        declared_classes: list[str] = []
        labels_by_part: dict[str, list[Any]] = {}
        for part, files in shards.items():
            labels = []
            for file in files:
                file_classes, file_labels = _read_labels(file, label_column)
                declared_classes += file_classes
                labels += file_labels
            if set(labels) - {-1}:  # The Hub marks a test set whose labels are secret with −1.
                labels_by_part[part] = labels
        used_classes = {label for labels in labels_by_part.values() for label in labels} - {-1, "", None}
        classes = dict.fromkeys([*declared_classes, *sorted(used_classes, key=_label_sort_key)])
        number_of = {label: number for number, label in enumerate(classes)}

        groups_and_slices = _groups_and_slices(shards, schema, columns, label_column)
        dataset: DatasetParts = {}
        for part, labels in labels_by_part.items():
            origin = f"the {part} files in {root}"
            if unknown := [row for row, label in enumerate(labels) if label not in number_of]:
                raise UserError(f"row {unknown[0]} of {origin} has the label {labels[unknown[0]]}, which is no class")
            dataset[part] = EncodedSource(
                np.array([number_of[label] for label in labels]),
                [str(label) for label in classes],
                shards[part],
                image_column,
                origin,
                **groups_and_slices[part],
            )
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"could not read the Parquet files in {root}: {error_in_one_line(error)}") from error
    return dataset


def is_parquet_of_images(path: Path) -> bool:
    """Tell whether it is a Parquet file with a column of bytes."""
    with suppress(pa.ArrowException, OSError):
        return path.suffix == ".parquet" and any(_holds_bytes(field.type) for field in pq.read_schema(path))
    return False


def _groups_and_slices(
    shards: dict[str, list[Path]], schema: pa.Schema, columns: ImageColumns, label_column: str
) -> dict[str, dict[str, Any]]:
    """Return each part's groups and slices, as keyword arguments for its source."""
    other_columns = [field.name for field in schema if not _holds_bytes(field.type)]
    may_find_groups = columns.group is None and any(map(may_hold_groups, other_columns))
    if not (columns.group or columns.slices or may_find_groups):
        return {part: {} for part in shards}
    tables = {}
    for part, files in shards.items():
        cells = pa.concat_tables(pq.read_table(file, columns=other_columns) for file in files).to_pandas()
        tables[part] = Table(files[0], cells.set_axis(range(1, len(cells) + 1)))
    first_table, *_ = tables.values()
    whole = replace(first_table, cells=pd.concat(table.cells for table in tables.values()))
    if group := columns.group_in(whole, label_column):
        log.info("%s: groups from %r.", whole.path, group)
    return {
        part: {"groups": read_group_column(table, group), "slices": columns.slices_in(table)}
        for part, table in tables.items()
    }


def _find_shards(root: Path, part_words: dict[str, str]) -> dict[str, list[Path]]:
    """Return the files by the part that their name or folder states. If none states one, all are one set.

    `part_words` has the part that each word stands for.
    """
    if root.is_file():
        return {"train": [root]} if root.suffix == ".parquet" else {}
    shards: dict[str, list[Path]] = {}
    for depth in range(3):
        matches = sorted(root.glob("*/" * depth + "*.parquet"))
        if files := [path for path in matches if not any(name[0] == "." for name in path.relative_to(root).parts)]:
            break
    for path in files:
        words = re.split(r"[^a-z]+", path.relative_to(root).as_posix().lower())
        stated_parts = [part_words[word] for word in words if word in part_words]
        shards.setdefault(stated_parts[-1] if stated_parts else "", []).append(path)
    for paths in shards.values():
        if len(folders := sorted({str(path.parent) for path in paths})) > 1:
            raise UserError(f"{root} holds several sets of Parquet files; point the root at one: {', '.join(folders)}")
        if (total := re.search(r"-of-(\d+)", paths[0].name)) and int(total[1]) != len(paths):
            raise UserError(f"{paths[0]} is one of {int(total[1])} files, but its folder has {len(paths)} of them")
    if (unnamed := shards.pop("", None)) and shards:
        log.warning("%s in %s left out, as named for no part", quote_names(file.name for file in unnamed), root)
    return shards or ({"train": unnamed} if unnamed else {})


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _choose_column(schema: pa.Schema, setting: str, typed: str | None, candidates: list[str]) -> str:
    """Return the column that the user has typed for `setting`, or else the only one of the `candidates`."""
    if typed in schema.names or (typed is None and len(candidates) == 1):
        return typed or candidates[0]
    raise UserError(f"set {setting} to one of the Parquet columns: {', '.join(schema.names)}")


def _read_labels(file: Path, column: str) -> tuple[list[str], list[Any]]:
    """Return the class names that the file declares, and its labels: as those names, if it has any."""
    table = pq.read_table(file, columns=[column])
    kind = table[0].type
    if pa.types.is_nested(kind) or pa.types.is_floating(kind):
        raise UserError(
            f"the column {column!r} of {file} holds {kind}, and each image needs one class's number or name"
        )
    metadata = json.loads((pq.read_schema(file).metadata or {}).get(b"huggingface", "{}"))
    names = metadata.get("info", {}).get("features", {}).get(column, {}).get("names") or []
    names = [f"{name} ({place})" if name in names[:place] else name for place, name in enumerate(names)]
    by_number = dict(enumerate(names))
    labels = table[0].to_pylist()
    if names and (unknown := [row for row, label in enumerate(labels) if label not in by_number and label != -1]):
        raise UserError(f"row {unknown[0]} of {file} has the label {labels[unknown[0]]}, which is no class")
    return names, [by_number.get(label, label) for label in labels]


def _label_sort_key(label: int | str) -> tuple[bool, int | str]:
    """Return a key that sorts numbers before names."""
    return isinstance(label, str), label
