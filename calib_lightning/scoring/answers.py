"""Files that name classes in their cells: each row's answer, or its ranking of the classes."""

import numpy as np
import pandas as pd

from calib_lightning.base import UserError, format_override, quote_names
from calib_lightning.scoring.classes import Classes, Labels
from calib_lightning.scoring.layouts import Layout
from calib_lightning.scoring.settings import ScoreSettings
from calib_lightning.tables import Table, find_better_class_order, is_integer


def read_rankings(table: Table, layout: Layout, classes: set[str], class_list: list[str] | None) -> np.ndarray:
    """Return the class that each of the layout's columns is about in each row, [N, columns].

    `classes` are the true labels, which may include a word such as NA. `class_list` is `score.classes`.
    """
    columns = [np.asarray(_numbers_to_names(table.names(column, classes), class_list)) for column in layout.answers]
    return np.stack(columns, axis=1)


def ranks_of_classes(rankings: np.ndarray, class_list: list[str] | None) -> tuple[np.ndarray, Classes] | None:
    """Return each class's rank in each row, [N, K], and the classes. None if the rankings leave some classes out.

    `rankings` [N, columns] holds the classes' names, and `class_list` is `score.classes`.
    """
    # Whole numbers sort by their length first, so that 9 comes before 10.
    names = sorted(set(rankings.ravel()), key=lambda name: (len(name) if is_integer(name) else 0, name))
    places = pd.Index(names).get_indexer(rankings.ravel()).reshape(rankings.shape)
    if not 1 < len(names) == rankings.shape[1] or (np.sort(places) != np.arange(len(names))).any():
        return None
    by_number = {number: names.index(name) for number, name in enumerate(class_list or ()) if name in names}
    return places.argsort(), Classes(names, by_number, [])


def judge_answers(
    table: Table, answers: np.ndarray, labels: Labels, class_list: list[str] | None, settings: ScoreSettings
) -> tuple[np.ndarray, list[str]]:
    """Return whether each of the `answers` [N] is the true label, and any warnings.

    Refuse answers and labels that seem to name the classes in different ways. `class_list` is `score.classes`.
    """
    predicted = pd.Categorical(answers)
    true = _numbers_to_names(labels.names, class_list)
    if settings.label_offset is None and labels.are_numbers and all(map(is_integer, predicted.categories)):
        _check_offset(np.asarray(predicted, np.int64), np.asarray(labels.names, np.int64))
    shared = set(predicted.categories) & set(true.categories)
    if len(true.categories) > 1 and not shared:
        raise UserError(
            f"none of the answers ({quote_names(predicted.categories, 3)}) is among the true labels "
            f"({quote_names(true.categories, 3)}): write both in the same way, or name the numbers with score.classes"
        )
    shared_casefolded = {name.casefold() for name in shared}
    for source, names in ((labels.table, true), (table, predicted)):
        for name in set(names.categories) - shared:
            if name.casefold() in shared_casefolded or name == "-1":
                fault = "which is no class" if name == "-1" else "which is spelt in another case elsewhere"
                raise UserError(f"{source.row(np.argmax(names == name))} has the label {name!r}, {fault}")

    classes = true.categories.union(predicted.categories)
    predicted_codes = predicted.set_categories(classes).codes.astype(np.int64)
    true_codes = true.set_categories(classes).codes.astype(np.int64)
    warnings = []
    unmatched = ~predicted.isin(shared)
    if unmatched.mean() > 0.2:
        example = predicted[unmatched.argmax()]
        warnings.append(f"{unmatched.sum():,} answers are no row's true label, such as {example!r}")
    if better := find_better_class_order(predicted_codes, true_codes, len(classes)):
        _, accuracy = better
        warnings.append(
            f"the accuracy would be {accuracy:.3f} if the answers named the classes in another order: "
            "check that they and the true labels are numbered alike"
        )
    return predicted_codes == true_codes, warnings


def check_confidence(table: Table, column: str, confidence: np.ndarray, classes: int, is_chosen: bool) -> list[str]:
    """Refuse a confidence under 1/K, which the best of K classes cannot have.

    If the column `is_chosen` by the user, return a warning instead.
    """
    if classes < 2:
        return []
    low_rows = np.flatnonzero(confidence < 1 / classes - 0.005)  # It may be rounded to two decimals.
    if not len(low_rows):
        return []
    row = low_rows[0]
    fault = f"{table.row(row)} has a confidence of {confidence[row]:.3g}, too low for the best of {classes} classes"
    if is_chosen:
        return [fault]
    remedy = f"{format_override('score.confidence', column)} if there are more classes than occur"
    if classes == 2:
        remedy = f"{format_override('score.columns', column)} if it is the positive class's probability, or {remedy}"
    raise UserError(f"{fault}: set {remedy}")


def _numbers_to_names(names: pd.Categorical, class_list: list[str] | None) -> pd.Categorical:
    """Replace class numbers by the names that `score.classes` has in those places. Leave other names as they are."""
    if not class_list or any(map(is_integer, class_list)):
        return names
    if not set(names.categories) <= {str(number) for number in range(len(class_list))}:
        return names
    return names.rename_categories([class_list[int(name)] for name in names.categories])


def _check_offset(predicted: np.ndarray, true: np.ndarray) -> None:
    """Refuse class numbers that seem to be off by one: their ranges show it, and a shift would double the accuracy."""
    accuracy = (predicted == true).mean()
    for offset in (1, -1):
        shifted_accuracy = (predicted == true - offset).mean()
        is_range_shifted = true.min() - predicted.min() == offset or true.max() - predicted.max() == offset
        if shifted_accuracy > 2 * accuracy and is_range_shifted:
            raise UserError(
                f"the true labels run from {true.min()} to {true.max()}, and the answers from {predicted.min()} to "
                f"{predicted.max()}. If their offset is {offset}, set score.label_offset={offset} for an accuracy of "
                f"{shifted_accuracy:.3f}; an offset of 0 keeps it at {accuracy:.3f}"
            )
