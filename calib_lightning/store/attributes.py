"""records/attributes.json: what a table says about a set's images. It can change with no new evaluation."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Attributes:
    ids: list[int] = field(default_factory=list)
    groups: list[int] | None = None  # For each of the ids, its group's number.
    slices: dict[str, list[str]] = field(default_factory=dict)  # By column, a value for each of the ids.
    warnings: list[str] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)  # Those that another command needs to read the set, as typed.
    inputs: str = ""  # Of the records that it describes.

    def groups_of(self, ids: np.ndarray) -> np.ndarray | None:
        return None if self.groups is None else np.array(self.groups)[self._places(ids)]

    def slices_of(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        return {name: np.array(values, object)[self._places(ids)] for name, values in self.slices.items()}

    def _places(self, ids: np.ndarray) -> np.ndarray:
        return pd.Index(self.ids).get_indexer(ids)
