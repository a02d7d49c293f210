"""The columns of several 0/1 labels, what each label is called, and which column holds its predictions."""

import re
from collections import defaultdict
from fnmatch import fnmatchcase
from itertools import combinations
from os.path import commonprefix

import numpy as np
import pandas as pd

from calib_lightning.base import UserError, format_override, quote_names
from calib_lightning.scoring.classes import POLARITY
from calib_lightning.scoring.layouts import Layout
from calib_lightning.scoring.settings import ScoreSettings
from calib_lightning.tables import (
    ID_HEADERS,
    ROW_NUMBER_HEADERS,
    TRUTH_HEADERS,
    Table,
    as_name,
    has_role,
    header_key,
    is_missing,
    parse_header,
)

_SKIPPED = -1  # The label of a row that is left out.
_WORD = re.compile(r"\d+|[^\W\d_]+")  # prob_cat and logit3 each have two.


def select_columns(table: Table, patterns: list[str], setting: str, among: list[str]) -> list[str]:
    """Return the columns that the `patterns` name. Each is a header, or a glob with `*` for some `among` these."""
    columns = []
    for pattern in patterns:
        matches = [
            column
            for column in among
            if "*" in pattern
            and fnmatchcase(column.casefold(), pattern.casefold())
            and header_key(column) not in (*ID_HEADERS, *ROW_NUMBER_HEADERS)
        ]
        columns += matches or [table.named(pattern, setting)]
    if len(set(columns)) < len(columns):
        raise UserError(f"{setting} takes a column twice: {quote_names(columns)}")
    return columns


def read_binary_labels(table: Table, column: str, settings: ScoreSettings) -> np.ndarray:
    """Return a label's column [N] as 0, 1 or −1, which leaves a row out. Refuse a cell that has no stated meaning."""
    codes, cells = pd.factorize(table.cells[column], use_na_sentinel=False)
    labels = []
    for code, cell in enumerate(cells.tolist()):
        word = "" if pd.isna(cell) else as_name(str(cell).replace("−", "-")).casefold()
        meaning: int | str | None
        if is_missing(word):
            meaning = settings.blank
            fault = "is empty"
            remedy = "set score.blank=0 if that means absent, or score.blank=skip to leave such cells out"
        elif word == "-1":
            meaning = settings.uncertain
            fault = "has −1"
            remedy = "set score.uncertain=skip to leave such cells out, or score.uncertain=0 or 1 to count them as that"
        else:
            meaning = POLARITY.get(word)
            fault = f"has {str(cell)!r:.40}"
            remedy = "each of several labels must be 0 or 1. Mend it, or leave the column out of score.label"
        if meaning is None:
            raise UserError(f"{table.row(np.argmax(codes == code))} {fault} in the label {column!r}: {remedy}")
        labels.append(_SKIPPED if meaning == "skip" else meaning)
    return np.array(labels, np.int64)[codes]


def pair_with_predictions(
    labels_table: Table, label_columns: list[str], table: Table, candidates: list[str], are_chosen: bool
) -> tuple[list[str], list[str], bool]:
    """Return each label's name, its column among the `candidates` of `table`, and whether they were paired by name.

    Columns that `are_chosen` by `score.columns` and name no label are taken in order.
    """
    namings = [list(map(_without_truth_stem, label_columns)), _without_shared_words(label_columns)]
    families = _families(candidates)
    for names in namings:
        keys = list(map(header_key, names))
        whole = [[family[key] for key in keys] for family in families if set(keys) <= family.keys()]
        # Beside prob_cat, a column pred_cat of whole numbers has the model's answers.
        whole = [columns for columns in whole if any(map(table.has_fractions, columns))] or whole
        if len(whole) > 1:
            choices = " or ".join(format_override("score.columns", columns) for columns in whole)
            raise UserError(f"{table.path} has several sets of columns that could be the predictions: set {choices}")
        if whole:
            return names, whole[0], True

    names = namings[0]
    likeliest = max(families, key=lambda family: sum(header_key(name) in family for name in names), default={})
    if are_chosen and len(candidates) == len(names):
        if not labels_table.has_header:
            return [parse_header(column).name or column for column in candidates], candidates, False
        for name, column in zip(names, candidates, strict=True):
            if (namesake := likeliest.get(header_key(name), column)) != column:
                raise UserError(
                    f"score.columns has {column!r} in the place of the label {name!r}, and not {namesake!r}: list "
                    "them in the labels' order"
                )
        return names, candidates, False
    unmatched = [name for name in names if header_key(name) not in likeliest]
    likely = list(filter(table.has_fractions, candidates))
    example = f", as in {Layout(likely).setting}" if len(likely) == len(names) else " with score.columns="
    raise UserError(
        f"found no predictions for {quote_names(unmatched, 4)} among the columns {quote_names(candidates)} of "
        f"{table.path}: name one for each of the {len(names)} labels, in their order{example}"
    )


def _families(columns: list[str]) -> list[dict[str, str]]:
    """Return the sets of columns with the same words around a name, as `prob_cat, prob_dog`, by that name's key."""
    families: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for column in columns:
        words = _WORD.findall(column.casefold())
        for start, end in combinations(range(len(words) + 1), 2):
            families["".join(words[:start]), "".join(words[end:])]["".join(words[start:end])] = column
    return list(families.values())


def _without_truth_stem(column: str) -> str:
    """Return `cat` for a header such as `label_cat`, `y_true_cat` or `cat_true`, and any other header as it is."""
    gaps = list(re.finditer(r"[\W_]+", column))
    rests = [column[gap.end() :] for gap in gaps if has_role(column[: gap.start()], TRUTH_HEADERS)]
    rests += [column[: gap.start()] for gap in gaps if has_role(column[gap.end() :], TRUTH_HEADERS)]
    return min(filter(None, rests), key=len, default=column)


def _without_shared_words(columns: list[str]) -> list[str]:
    """Return the headers less the words that all begin or end with: `cat, dog` for `has_cat, has_dog`."""
    words = [_WORD.findall(column) for column in columns]
    start = len(commonprefix(words))  # noqa: RUF071
    from_end = len(commonprefix([header[::-1] for header in words]))  # noqa: RUF071
    return ["_".join(header[start : len(header) - from_end]) for header in words]
