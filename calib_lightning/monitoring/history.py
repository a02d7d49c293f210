"""The batches that `task=monitor` has seen in one folder, as history.json holds them."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from pydantic import TypeAdapter, ValidationError

from calib_lightning.analysis import LabelledAccuracy, StreamState
from calib_lightning.base import UserError, derive_seed, digest, newest_format_of, read_json
from calib_lightning.data import Images
from calib_lightning.monitoring.drift import Histograms
from calib_lightning.monitoring.labels import measure_accuracy
from calib_lightning.monitoring.stream import Tally, run_stream_test

_LABELLED_COLUMNS = {
    "labels": "labels",
    "accuracy": "labelled_accuracy",
    "low": "labelled_accuracy_low",
    "high": "labelled_accuracy_high",
}


@dataclass
class Batch:
    """What is kept of one batch."""

    time: str  # When it was first monitored.
    input: str = ""
    images: int = 0
    findings: dict[str, bool | float | None] = field(default_factory=dict)  # Some keys of its monitor.json.
    first_seen: list[int] = field(default_factory=list)  # Digests of the files and groups that no earlier batch had.
    tally: Tally | None = None  # Of the images that are new in both ways, if there are any.
    answers: dict[str, int] = field(default_factory=dict)  # For the images to label, by `path_key` and in their order.
    labelled: LabelledAccuracy | None = None


@dataclass
class History:
    """One bundle's batches by their ids, in the order in which they came."""

    batches: dict[str, Batch] = field(default_factory=dict)

    def find_new(self, batch_id: str, images: Images) -> tuple[np.ndarray, list[int]]:
        """Return a mask [N] of the images whose file and group are in no batch before this one, and the new digests."""
        earlier = list(self.batches.values())[: self.number_of(batch_id) - 1]
        seen = np.array([key for batch in earlier for key in batch.first_seen], np.int64)
        keys = images.contents[None]  # [1 or 2, N]
        if images.groups is not None:
            keys = np.vstack([keys, [derive_seed(0, "group", name) for name in images.groups]])
        is_seen = np.isin(keys, seen)
        return np.logical_not(is_seen.any(axis=0)), np.unique(keys[~is_seen]).tolist()

    def number_of(self, batch_id: str) -> int:
        """Return a batch's number, counting from 1. One that is not here yet has the next number."""
        return [*self.batches, batch_id].index(batch_id) + 1

    def count_labels(self, labels: Mapping[str, Mapping[str, int]]) -> None:
        """Measure the accuracy of each batch that has `labels`. One whose table is gone keeps what it had."""
        for batch_id, batch in self.batches.items():
            if batch_id in labels:
                batch.labelled = measure_accuracy(batch.answers, labels[batch_id], batch.images)

    def review(self, batch_id: str, histograms: Histograms, rate: float) -> tuple[StreamState, pd.DataFrame]:
        """Test the whole stream at this false-alarm `rate`. Return its state, and history.csv."""
        tallies = [batch.tally for batch in self.batches.values()]
        test = run_stream_test(histograms, tallies, rate)
        counted = [tally.images if tally else 0 for tally in tallies]
        alarm_batch = None if test.alarm_index is None else test.alarm_index + 1
        table = pd.DataFrame([_table_row(batch) for batch in self.batches.values()])
        table.insert(0, "number", range(1, len(table) + 1))
        table.insert(1, "batch", list(self.batches))
        table["counted"] = counted
        table["log10_evidence"] = test.log_evidence / math.log(10)
        table["stream_alarm"] = table["number"] >= (alarm_batch or math.inf)
        number = self.number_of(batch_id)
        state = StreamState(
            batches=len(table),
            number=number,
            counted=counted[number - 1],
            counted_in_all=sum(counted),
            batches_with_drift=int(table["drift"].sum()),
            alarm=alarm_batch is not None,
            alarm_batch=alarm_batch,
            change=test.change,
            log10_evidence=float(table["log10_evidence"].iloc[-1]),
            log10_threshold=test.log_threshold / math.log(10),
        )
        return state, table


@dataclass
class Histories:
    """The content of history.json. Each bundle has its own history, since batches are judged by its reference."""

    by_bundle: dict[str, History] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the file, or begin anew if there is none."""
        if not path.exists():
            return cls()
        try:
            return TypeAdapter(cls).validate_python(read_json(path, "history"))
        except ValidationError as error:
            raise UserError(f"{path} is damaged: restore it, or delete it to begin a new history") from error

    def as_json(self) -> str:
        """Return the text of history.json."""
        return json.dumps({"format": newest_format_of("history"), "history": asdict(self)}, ensure_ascii=False)


def identify_batch(images: Images) -> str:
    """Return an id that depends only on the files' bytes. Its prefix keeps a spreadsheet from reading a number."""
    return f"id-{digest(np.sort(images.contents))[:12]}"


def _table_row(batch: Batch) -> dict[str, object]:
    labelled = {column: getattr(batch.labelled, name, None) for name, column in _LABELLED_COLUMNS.items()}
    return {"time": batch.time, "input": batch.input, "images": batch.images, **batch.findings, **labelled}
