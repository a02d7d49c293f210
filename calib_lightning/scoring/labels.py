"""The true labels: finding them, in a second file too, and matching them to the classes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from calib_lightning.base.errors import UserError
from calib_lightning.runtime.console import log
from calib_lightning.scoring.columns import ID, LABEL, ROW_NUMBER, ScoreSettings
from calib_lightning.scoring.table import Table, as_name, listed

_NEGATIVE_AND_POSITIVE = [("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes"), ("negative", "positive")]


@dataclass(frozen=True)
class Labels:
    table: Table  # In the order of the predictions.
    column: str
    names: pd.Categorical
    origin: str  # For the user.

    def numbered(self, classes: list[str]) -> np.ndarray:
        """Indices into `classes`. A label is a class's name or, if those names are not numbers, its place."""
        folded = {name.casefold(): place for place, name in enumerate(classes)}
        index = (folded if len(folded) == len(classes) else {}) | {name: place for place, name in enumerate(classes)}
        if not any(name.isdigit() for name in classes):
            index |= {str(place): place for place in range(len(classes))}
        places = [index.get(name, index.get(name.casefold(), -1)) for name in self.names.categories]
        if len(bad := np.flatnonzero((labels := np.array(places)[self.names.codes]) < 0)):
            raise UserError(
                f"{self.table.row(bad[0])} has the label {self.names[bad[0]]!r}, and the {len(classes)} classes are "
                f"{listed(classes)}: mend it, or name the classes in the columns' order with score.classes"
            )
        return labels

    def two_classes(self, positive: str | None, header: str) -> list[str]:
        """The negative and the positive one. `header` is the class in the name of the column of values, if any."""
        counts = self.names.value_counts().sort_values(ascending=False, kind="stable")
        common = {name.casefold(): name for name in reversed(counts.index[:2])}  # Any third is a fault, named later.
        wanted = as_name(positive or header).casefold()
        for pair in _NEGATIVE_AND_POSITIVE:
            if common.keys() <= set(pair) and (wanted in pair or not positive):
                return list(reversed(pair) if wanted == pair[0] else pair)
        if wanted in common:
            name = common.pop(wanted)
            return [next(iter(common.values()), f"not {name}"), name]
        raise UserError(
            f"one column of values is the positive class's: set score.positive to one of {listed(counts.index)}"
        )

    def agree_with(self, predictions: Table, column: str) -> np.ndarray:
        """Whether each predicted label is the true one, [N]."""
        said, true = predictions.names(column), self.names
        if len(true.categories) > 1 and not set(said.categories) & set(true.categories):
            raise UserError(
                f"no label in column {column!r} ({listed(said.categories, 3)}) is among the true ones "
                f"({listed(true.categories, 3)}): write both in the same way"
            )
        both = set(said.categories) & set(true.categories)
        folded = {name.casefold() for name in both}
        for table, names in ((self.table, true), (predictions, said)):
            for name in set(names.categories) - both:
                if name.casefold() in folded or name == "-1":
                    fault = "which is no class" if name == "-1" else "which is spelt in another case elsewhere"
                    raise UserError(f"{table.row(np.argmax(names == name))} has the label {name!r}, {fault}")
        codes = said.set_categories(true.categories).codes
        if (strange := codes < 0).mean() > 0.2:
            log.warning("%d answers are no row's true label, such as %r", strange.sum(), said[strange.argmax()])
        return codes == true.codes


def find_labels(predictions: Table, second: Table | None, settings: ScoreSettings) -> Labels:
    table, origin = _joined(predictions, second, settings) if second else (predictions, "")
    column = table.find(LABEL, settings.label, "score.label")
    if column is None and second:
        ids = table.find(ID, settings.id, "score.id"), table.find(ROW_NUMBER)
        others = [each for each in table.columns if each not in ids]
        column = others[0] if len(others) == 1 else None
    if column is None:
        raise UserError(
            f"found no true labels among the columns {listed(table.columns)} of {table.path}: name their column with "
            "score.label=, or their file with labels=. There must be one label for each row"
        )
    return Labels(table, column, table.names(column), f"column {column!r}{origin}")


def _joined(predictions: Table, labels: Table, settings: ScoreSettings) -> tuple[Table, str]:
    """`labels` in the order of `predictions`, and how that came about."""
    shared = [
        name for name in (*ID, *ROW_NUMBER) if all(each.find([name]) is not None for each in (predictions, labels))
    ]
    usual = [name for name in shared if name in ID] or (ID if predictions.find(ID) and labels.find(ID) else shared)
    ours, theirs = (table.find(usual, settings.id, "score.id") for table in (predictions, labels))
    if ours is None or theirs is None:
        if len(labels.cells) != len(predictions.cells):
            raise UserError(
                f"{predictions.path} has {len(predictions.cells):,} rows and {labels.path} {len(labels.cells):,}, "
                "and they have no column of ids to be joined by (score.id)"
            )
        return labels, f" of {labels.path.name}, row by row, as the files share no ids"
    wanted, offered = _ids(predictions, ours), _ids(labels, theirs)
    for table, ids, other, known in ((predictions, wanted, labels, offered), (labels, offered, predictions, wanted)):
        if len(bad := np.flatnonzero(~ids.isin(known))):
            raise UserError(
                f"the ids do not match: {table.row(bad[0])} has {ids[bad[0]]!r}, which {other.path} has not "
                f"({len(bad):,} such in all)"
            )
    in_order = Table(labels.path, labels.cells.iloc[offered.get_indexer(wanted)])
    return in_order, f" of {labels.path.name}, joined by {ours!r}"


def _ids(table: Table, column: str) -> pd.Index:
    ids = pd.Index(np.asarray(table.names(column)))
    if len(twice := np.flatnonzero(ids.duplicated())):
        raise UserError(f"{table.row(twice[0])} repeats the id {ids[twice[0]]!r}")
    return ids
