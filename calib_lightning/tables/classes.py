"""The one rule by which a label names a class, in folders, tables, Parquet, `evaluate` and scored files."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from calib_lightning.base import UserError, error_in_one_line, quote_names
from calib_lightning.tables.headers import TRUTH_HEADERS, has_role, header_key, parse_header
from calib_lightning.tables.table import Table, as_name

# Marks between two letters, or a letter and a digit. Elsewhere they tell `1.5` from `15`, and `A-` from `A`.
_SEPARATORS = re.compile(r"(?<=[^\W\d_])[\s_.'’-]+(?=[^\W_])|(?<=\d)[\s_.'’-]+(?=[^\W\d_])")
_SOFT_LABEL = re.compile(r"\d*[.,]\d+|[\[({].*[,;\s].*[\])}]")  # A fraction, or a list in brackets.
# The accuracy that another order of the classes must add. Less may come from a model that confuses two classes.
_LEAST_GAIN = 0.2


def fold_class_name(name: str) -> str:
    """Return a name in a form that is the same for `Sea lion` and `sea_lion`, and for `042` and `42`."""
    return re.sub(r"[\s_-]+", " ", _SEPARATORS.sub("", as_name(name).casefold()))


def match_names(names: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Return each name's place among the `classes`, or −1 if it fits none or several.

    A name fits as it is spelt; or else in any letter case; or else folded; or else as one of the synonyms of a class
    such as `tench, Tinca tinca`.
    """
    places = [-1] * len(names)
    rules: list[tuple[Callable[[str], str], bool]] = [
        (str, False),
        (str.casefold, False),
        (fold_class_name, False),
        (fold_class_name, True),
    ]
    for spell, by_synonym in rules:
        if -1 not in places:
            break
        places_by_spelling = defaultdict(set)
        for place, name in enumerate(classes):
            synonyms = name.split(", ") if by_synonym else [name]
            for spelling in synonyms:
                places_by_spelling[spell(spelling)].add(place)
        for row, name in enumerate(names):
            if places[row] < 0 and len(fitting := places_by_spelling.get(spell(name), ())) == 1:
                places[row] = min(fitting)
    return places


def require_single_labels(labels: Collection[str], where: object, classes: Iterable[str] = ()) -> None:
    """Refuse labels that seem to be probabilities, or several classes at once, unless they are among the `classes`.

    A label such as `cat|dog` is taken for several if each of its parts also occurs in another label.
    """
    parts = {label: [fold_class_name(part) for part in re.split(r"[,;|]", label) if part.strip()] for label in labels}
    uses = Counter(part for label_parts in parts.values() for part in set(label_parts))
    unlisted = sorted(set(labels).difference(classes))
    # A number from 1 up, such as the grade 1.5, is no probability. Nor is 1,000 two labels.
    soft = [label for label in unlisted if _SOFT_LABEL.fullmatch(label) and not re.fullmatch(r"[1-9]\d*[.,]\d+", label)]
    several = [label for label in unlisted if len(parts[label]) > 1 and all(uses[part] > 1 for part in parts[label])]
    several = [label for label in several if not re.fullmatch(r"[\d,]+000", label)]
    if soft or several:
        kind = "probabilities or lists" if soft else "several in one"
        raise UserError(
            f"{where} has labels such as {quote_names(soft or several, 3)}, which seem to be {kind}. "
            "Give each image one class or, if each of these is a class, set data.labels_as_written=true"
        )


def one_hot_labels(table: Table, unnamed: list[str]) -> tuple[list[str], pd.Categorical] | None:
    """Return the columns of one-hot labels and each row's class, or None if the table has no such columns.

    Headers with a common stem, such as `label_cat` and `label_dog`, are tried first. Then come the `unnamed` columns,
    whose headers do not say that they hold labels.
    """
    families: dict[str, dict[str, str]] = {}  # By stem, the class that each column is about.
    for column in table.columns:
        cuts = [gap.end() for gap in re.finditer(r"[_. ]", column) if has_role(column[: gap.end()], TRUTH_HEADERS)]
        if cuts and table.is_numeric(column):
            stem, class_name = column[: cuts[-1]], column[cuts[-1] :]
            families.setdefault(header_key(stem), {})[column] = class_name
    unnamed_family = {column: parse_header(column).name or column for column in unnamed}
    for family in (*families.values(), unnamed_family):
        columns = list(family)
        if len(columns) < 2 or not all(
            np.isin(np.nan_to_num(table.sample(column)), (0, 1)).all() for column in columns
        ):
            continue
        values = table.numbers(columns)
        bad_rows = np.flatnonzero((values.max(axis=1) != 1) | (np.count_nonzero(values, axis=1) != 1))
        if len(bad_rows):
            raise UserError(f"{table.row(bad_rows[0])} must have a single 1 among the labels {quote_names(columns, 3)}")
        classes = np.array([as_name(name) for name in family.values()])
        return columns, pd.Categorical(classes[values.argmax(axis=1)])
    return None


def read_classes(source: list[str] | Path, setting: str) -> list[str]:
    """Return the classes' names from a list, or from a text file with one on each line. Refuse blanks and repeats."""
    try:
        lines = source if isinstance(source, list) else source.read_text(encoding="utf-8-sig").strip().splitlines()
    except (OSError, UnicodeError) as error:
        raise UserError(f"{setting} must be a list or a UTF-8 text file: {error_in_one_line(error)}") from error
    names = [unicodedata.normalize("NFC", line.strip()) for line in lines]
    if bad_names := [name for name, count in Counter(names).items() if count > 1 or not name]:
        fault = f"{bad_names[0]!r} twice" if bad_names[0] else "an empty line"
        raise UserError(f"{setting} has {fault}")
    return names


def find_better_class_order(answers: np.ndarray, labels: np.ndarray, classes: int) -> tuple[np.ndarray, float] | None:
    """Look for an order of the classes under which the `answers` [N] match the `labels` [N] far more often.

    It tries the usual slips (off by one, reversed, sorted as text), and an order that is learnt from the rows.

    Returns:
        The label that each output seems to mean, [K], and the accuracy that this gives. None if no order is far better.
    """
    places = np.arange(classes)
    text_order = np.array(sorted(places, key=str))
    slips = [np.roll(places, 1), np.roll(places, -1), places[::-1], text_order, np.argsort(text_order)]
    candidates = [(order, order[answers] == labels) for order in slips]  # Each with the rows that it gets right.

    # The learnt order is cross-validated: each half of the rows is judged by what the other half teaches.
    in_first_half = np.random.default_rng(0).random(len(labels)) < 0.5
    right_by_first, right_by_second = (
        _learn_order(answers[rows], labels[rows], classes)[answers] == labels
        for rows in (in_first_half, ~in_first_half)
    )
    right_held_out = np.where(in_first_half, right_by_second, right_by_first)
    candidates.append((_learn_order(answers, labels, classes), right_held_out))

    order, right_after = max(candidates, key=lambda candidate: candidate[1].sum())
    right_before = answers == labels
    # McNemar's test: with b rows put right and c put wrong, z = (b − c) / √(b + c). It must reach 3.
    gained = right_after.sum() - right_before.sum()
    changed = (right_after != right_before).sum()
    if gained < max(_LEAST_GAIN * len(labels), 3 * np.sqrt(changed), 1):
        return None
    return order, float((order[answers] == labels).mean())


def _learn_order(answers: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Return a different label for each output, [K], by pairing them greedily with the commonest pair first."""
    pairs, counts = np.unique(answers * classes + labels, return_counts=True)  # A pair is output · K + label.
    commonest = pairs[np.argsort(-counts, kind="stable")[: 4 * classes]]
    unchanged = np.arange(classes) * (classes + 1)  # An output that is left over keeps its own label if it can.
    order = np.full(classes, -1)
    is_free = np.ones(classes, bool)
    for output, label in zip(*np.divmod([*commonest, *unchanged], classes), strict=True):
        if order[output] < 0 and is_free[label]:
            order[output] = label
            is_free[label] = False
    order[order < 0] = np.flatnonzero(is_free)
    return order
