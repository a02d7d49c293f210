"""The one rule by which a label names a class, in folders, tables, Parquet, `evaluate` and scored files."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from calib_lightning.base import UserError, listed, one_line
from calib_lightning.tables.headers import TRUTH, has_role, key, parse
from calib_lightning.tables.table import Table, as_name

# Between two letters, or a letter and a digit. Elsewhere they tell `1.5` from `15`, and `A-` from `A`.
_SEPARATORS = re.compile(r"(?<=[^\W\d_])[\s_.'’-]+(?=[^\W_])|(?<=\d)[\s_.'’-]+(?=[^\W\d_])")
_SOFT = re.compile(r"\d*[.,]\d+|[\[({].*[,;\s].*[\])}]")

_GAIN = 0.2  # In accuracy. A smaller one may come from a model that confuses two classes.


def folded(name: str) -> str:
    """Returns the same for `Sea lion` and `sea_lion`, and for `042` and `42`."""
    return re.sub(r"[\s_-]+", " ", _SEPARATORS.sub("", as_name(name).casefold()))


def match_names(names: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Returns each name's place among the `classes`, or −1 if it fits none or several.

    A name fits as it is spelt; or else in any letter case; or else `folded`; or else as one of the synonyms of a class
    such as `tench, Tinca tinca`.
    """
    places = [-1] * len(names)
    rules: list[tuple[Callable[[str], str], bool]] = [
        (str, False),
        (str.casefold, False),
        (folded, False),
        (folded, True),
    ]
    for spell, by_synonym in rules:
        if -1 not in places:
            break
        index = defaultdict(set)
        for place, name in enumerate(classes):
            for spelling in name.split(", ") if by_synonym else [name]:
                index[spell(spelling)].add(place)
        for row, name in enumerate(names):
            if places[row] < 0 and len(fitting := index.get(spell(name), ())) == 1:
                places[row] = min(fitting)
    return places


def require_single_labels(labels: Collection[str], where: object, classes: Iterable[str] = ()) -> None:
    """Asks about labels that seem to be probabilities, or several at once. Those among the `classes` are meant."""
    parts = {label: [folded(part) for part in re.split(r"[,;|]", label) if part.strip()] for label in labels}
    uses: dict[str, int] = defaultdict(int)
    for part in (each for own in parts.values() for each in set(own)):
        uses[part] += 1
    unlisted = sorted(set(labels).difference(classes))
    soft = [label for label in unlisted if _SOFT.fullmatch(label) and not re.fullmatch(r"[1-9]\d*[.,]\d+", label)]
    several = [label for label in unlisted if len(parts[label]) > 1 and all(uses[part] > 1 for part in parts[label])]
    several = [label for label in several if not re.fullmatch(r"[\d,]+000", label)]
    if odd := soft or several:
        kind = "probabilities or lists" if soft else "several in one"
        raise UserError(
            f"{where} has labels such as {listed(odd, 3)}, which seem to be {kind}. "
            "Give each image one class or, if each of these is a class, set data.labels_as_written=true"
        )


def one_hot_labels(table: Table, unnamed: list[str]) -> tuple[list[str], pd.Categorical] | None:
    """Returns the columns and each row's class: of those such as `label_cat`, or else of the `unnamed` ones."""
    families: dict[str, dict[str, str]] = {}
    for column in table.columns:
        cuts = [gap.end() for gap in re.finditer(r"[_. ]", column) if has_role(column[: gap.end()], TRUTH)]
        if cuts and table.is_numeric(column):
            families.setdefault(key(column[: cuts[-1]]), {})[column] = column[cuts[-1] :]
    for family in (*families.values(), {each: parse(each).name or each for each in unnamed}):
        columns = list(family)
        if len(columns) < 2 or not all(np.isin(np.nan_to_num(table.sample(each)), (0, 1)).all() for each in columns):
            continue
        values = table.numbers(columns)
        if len(bad := np.flatnonzero((values.max(axis=1) != 1) | (np.count_nonzero(values, axis=1) != 1))):
            raise UserError(f"{table.row(bad[0])} must have a single 1 among the labels {listed(columns, 3)}")
        return columns, pd.Categorical(np.array([*map(as_name, family.values())])[values.argmax(axis=1)])
    return None


def read_classes(given: list[str] | Path, setting: str) -> list[str]:
    """From a list, or from a text file with a name on each line."""
    try:
        lines = given if isinstance(given, list) else given.read_text(encoding="utf-8-sig").strip().splitlines()
    except (OSError, UnicodeError) as error:
        raise UserError(f"{setting} must be a list or a UTF-8 text file: {one_line(error)}") from error
    names = [unicodedata.normalize("NFC", line.strip()) for line in lines]
    if bad := [name for name, count in Counter(names).items() if count > 1 or not name]:
        raise UserError(f"{setting} has {f'{bad[0]!r} twice' if bad[0] else 'an empty line'}")
    return names


def better_order(answers: np.ndarray, labels: np.ndarray, classes: int) -> tuple[np.ndarray, float] | None:
    """The label that each output seems to mean, with the accuracy that this gives, if it is far above the present one.

    It tries the usual slips, and an order that is learnt on one half of the rows and tried on the other.
    """
    places = np.arange(classes)
    as_text = np.array(sorted(places, key=str))
    slips = [np.roll(places, 1), np.roll(places, -1), places[::-1], as_text, np.argsort(as_text)]
    tried = [(order, order[answers] == labels) for order in slips]
    half = np.random.default_rng(0).random(len(labels)) < 0.5
    learnt = [_learnt(answers[rows], labels[rows], classes)[answers] == labels for rows in (half, ~half)]
    tried.append((_learnt(answers, labels, classes), np.where(half, learnt[1], learnt[0])))

    (order, right), before = max(tried, key=lambda each: each[1].sum()), answers == labels
    gained, changed = right.sum() - before.sum(), (right != before).sum()
    if gained < max(_GAIN * len(labels), 3 * np.sqrt(changed), 1):  # Three deviations of McNemar's test.
        return None
    return order, float((order[answers] == labels).mean())


def _learnt(answers: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Pairs outputs with labels, the commonest pair first."""
    pairs, counts = np.unique(answers * classes + labels, return_counts=True)
    order, free = np.full(classes, -1), np.ones(classes, bool)
    commonest = pairs[np.argsort(-counts, kind="stable")[: 4 * classes]]
    for output, label in zip(*np.divmod([*commonest, *(np.arange(classes) * (classes + 1))], classes), strict=True):
        if order[output] < 0 and free[label]:
            order[output], free[label] = label, False
    order[order < 0] = np.flatnonzero(free)
    return order
