"""Records that stay in memory until they are asked for on disk."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from calib_lightning.runs.conditions import Condition
from calib_lightning.runs.predictors import PredictorInfo
from calib_lightning.runs.records import Record, Records


@dataclass(frozen=True)
class MemoryRecords(Records):
    """The records of `evaluate`, which writes nothing unless it is asked for a report."""

    path: Path = Path()
    outlast_the_process: ClassVar[bool] = False
    _documents: dict[str, Any] = field(default_factory=dict)
    _records: dict[Path, dict[Condition, Record]] = field(default_factory=lambda: defaultdict(dict))
    _examples: list[tuple[Condition, np.ndarray, PredictorInfo | None]] = field(default_factory=list)

    def read(self, name: str) -> Any:
        return self._documents.get(name)

    def write(self, name: str, content: Any) -> None:
        self._documents[name] = content

    def has(self, predictor: PredictorInfo, condition: Condition, inputs: str, scores: Collection[str] = ()) -> bool:
        return False  # Nothing in memory is from an earlier evaluation.

    def save(self, predictor: PredictorInfo, record: Record) -> None:
        in_order = dict(sorted(record.uncertainties.items()))  # As they come back from a file.
        self._records[self._folder(predictor)][record.condition] = replace(record, uncertainties=in_order)

    def load(self, predictor: PredictorInfo, condition: Condition) -> Record:
        return self._records[self._folder(predictor)][condition]

    def find(self, predictor: PredictorInfo, condition: Condition) -> Record | None:
        return self._records[self._folder(predictor)].get(condition)

    def save_example(self, condition: Condition, image: np.ndarray, predictor: PredictorInfo | None = None) -> None:
        self._examples.append((condition, image.copy(), predictor))

    def copy_to(self, other: Records) -> None:
        """Add everything to `other`, which keeps its other predictors and their custom metrics."""
        for predictor in self.predictors():
            for record in self._records[self._folder(predictor)].values():
                other.save(predictor, record)
        for example in self._examples:
            other.save_example(*example)
        for name, content in self._documents.items():
            if name == "custom_metrics" and (earlier := other.read(name)):
                names = list(dict.fromkeys([*earlier["names"], *content["names"]]))
                merged = {part: earlier.get(part, {}) | content[part] for part in ("values", "resampled")}
                content = {"names": names} | merged
            if name == "sources":
                content = (other.read(name) or {}) | content
            if name not in ("predictors", "variants"):  # `register` merges those.
                other.write(name, content)
        other.register(self.predictors())

    def _conditions(self, predictor: PredictorInfo) -> Iterable[Condition]:
        return self._records[self._folder(predictor)]
