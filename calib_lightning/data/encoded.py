"""The encoded images in a column of Parquet files. They are read only once one of them is asked for."""

import io
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet as pq
from filelock import FileLock
from PIL import Image

from calib_lightning.base.errors import UserError, one_line, storage_error
from calib_lightning.base.hashing import digest
from calib_lightning.data.contents import content_digests
from calib_lightning.data.sources import Source
from calib_lightning.runtime.cache import cache_folder, mark_used, trim_cache
from calib_lightning.runtime.console import progress

_LARGEST_IN_MEMORY = 2**30  # Bytes of Parquet.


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
