"""Files that name classes in their cells: each row's answer, or its ranking of the classes."""

import numpy as np
import pandas as pd

from calib_lightning.base import UserError, as_typed, listed
from calib_lightning.scoring.classes import Classes, Labels
from calib_lightning.scoring.layouts import Layout
from calib_lightning.scoring.settings import ScoreSettings
from calib_lightning.tables import Table, better_order, is_integer


def named_classes(table: Table, layout: Layout, classes: set[str], given: list[str] | None) -> np.ndarray:
    """The class that each of the layout's columns is about in each row, [N, columns]."""
    return np.stack([np.asarray(_by_name(table.names(each, classes), given)) for each in layout.answers], axis=1)


def _by_name(names: pd.Categorical, given: list[str] | None) -> pd.Categorical:
    """Numbers become the names that `score.classes` has in those places."""
    if not given or any(map(is_integer, given)) or not set(names.categories) <= set(map(str, range(len(given)))):
        return names
    return names.rename_categories([given[int(name)] for name in names.categories])


def unranked(named: np.ndarray, given: list[str] | None) -> tuple[np.ndarray, Classes] | None:
    """For a ranking of all the classes, the rank of each in each row, [N, K]. None if it leaves some out."""
    names = sorted(set(named.ravel()), key=lambda name: (len(name) * is_integer(name), name))
    places = pd.Index(names).get_indexer(named.ravel()).reshape(named.shape)
    if not 1 < len(names) == named.shape[1] or (np.sort(places) != np.arange(len(names))).any():
        return None
    by_number = {number: names.index(name) for number, name in enumerate(given or ()) if name in names}
    return places.argsort(), Classes(names, by_number, [])


def judge(
    table: Table, answers: np.ndarray, labels: Labels, given: list[str] | None, settings: ScoreSettings
) -> tuple[np.ndarray, list[str]]:
    """Whether each answer is the true label, and any warnings."""
    said, true = pd.Categorical(answers), _by_name(labels.names, given)
    if settings.label_offset is None and labels.are_numbers and all(map(is_integer, said.categories)):
        _check_offset(np.asarray(said, np.int64), np.asarray(labels.names, np.int64))
    both = set(said.categories) & set(true.categories)
    if len(true.categories) > 1 and not both:
        raise UserError(
            f"none of the answers ({listed(said.categories, 3)}) is among the true labels "
            f"({listed(true.categories, 3)}): write both in the same way, or name the numbers with score.classes"
        )
    folded = {name.casefold() for name in both}
    for source, names in ((labels.table, true), (table, said)):
        for name in set(names.categories) - both:
            if name.casefold() in folded or name == "-1":
                fault = "which is no class" if name == "-1" else "which is spelt in another case elsewhere"
                raise UserError(f"{source.row(np.argmax(names == name))} has the label {name!r}, {fault}")

    classes, warnings = true.categories.union(said.categories), []
    ours, theirs = (each.set_categories(classes).codes.astype(np.int64) for each in (said, true))
    if (strange := ~said.isin(both)).mean() > 0.2:
        warnings.append(f"{strange.sum():,} answers are no row's true label, such as {said[strange.argmax()]!r}")
    if better := better_order(ours, theirs, len(classes)):
        warnings.append(
            f"the accuracy would be {better[1]:.3f} if the answers named the classes in another order: "
            "check that they and the true labels are numbered alike"
        )
    return ours == theirs, warnings


def _check_offset(said: np.ndarray, true: np.ndarray) -> None:
    for offset in (1, -1):
        now, then = (said == true).mean(), (said == true - offset).mean()
        if then > 2 * now and (true.min() - said.min() == offset or true.max() - said.max() == offset):
            raise UserError(
                f"the true labels run from {true.min()} to {true.max()}, and the answers from {said.min()} to "
                f"{said.max()}. If their offset is {offset}, set score.label_offset={offset} for an accuracy of "
                f"{then:.3f}; an offset of 0 keeps it at {now:.3f}"
            )


def check_confidence(table: Table, column: str, confidence: np.ndarray, classes: int, is_given: bool) -> list[str]:
    """The best of K classes has a probability of 1/K or more. If the user has named the column, less is a warning."""
    if classes < 2 or not len(low := np.flatnonzero(confidence < 1 / classes - 0.005)):
        return []
    fault = (
        f"{table.row(low[0])} has a confidence of {confidence[low[0]]:.3g}, too low for the best of {classes} classes"
    )
    if is_given:
        return [fault]
    other = f"{as_typed('score.columns', column)} if it is the positive class's probability, or " * (classes == 2)
    raise UserError(f"{fault}: set {other}{as_typed('score.confidence', column)} if there are more classes than occur")
