"""The layouts that a file of predictions can have, each with what proves it. The fullest one counts."""

from collections.abc import Iterator
from dataclasses import dataclass
from os.path import commonprefix

import numpy as np

from calib_lightning.base import UserError, format_override, quote_names
from calib_lightning.scoring.columns import Columns
from calib_lightning.tables import (
    ANSWER_HEADERS,
    UNNAMED_COLUMN,
    Table,
    header_key,
    is_integer,
    numbered_families,
    parse_header,
)

_MOST_COLUMNS_TO_TYPE = 12  # In a setting that a message suggests. More are given as a pattern.
_ENOUGH_ROWS = 20  # What holds in each of so many rows is no accident.
_ROUNDED_SUM_ERROR = 0.02  # How far from 1 rounded probabilities may add up.
_EXACT_SUM_ERROR = 1e-4  # How far from 1 they may add up if they are not rounded.


@dataclass(frozen=True)
class Layout:
    """Columns of numbers: one for each class, the positive class's alone, or one for each of the `answers`."""

    columns: list[str]
    answers: tuple[str, ...] = ()  # Columns that name a class in each row: the predicted one, or those of a ranking.

    @property
    def setting(self) -> str:
        """The override that chooses these columns."""
        prefix = commonprefix(self.columns)  # noqa: RUF071
        if not prefix and all(map(is_integer, self.columns)):
            prefix = "[0-9]"
        if prefix and len(self.columns) > _MOST_COLUMNS_TO_TYPE:
            return format_override("score.columns", f"{prefix}*")
        return format_override("score.columns", self.columns)


def find_layouts(columns: Columns) -> list[Layout]:
    """Return every layout of the fullest kind that the columns have. Refuse a file that has none."""
    table = columns.table
    settings = columns.settings
    if settings.columns:
        return [_with_ranking(table, columns.matching(settings.columns), columns.all)]
    if settings.predicted or settings.confidence:
        finders = [_answer_and_confidence, _one_column]
    else:
        finders = [_stem_for_each_class, _name_for_each_class, _answer_and_confidence, _one_column, _classes_in_order]
    for find in finders:
        if layouts := list(find(columns)):
            return layouts
    likely = [column for column in columns.numeric if table.has_fractions(column)]
    example = Layout(likely).setting if likely else "score.columns=[…]"
    raise UserError(
        f"cannot tell which of the columns {quote_names(columns.all)} of {table.path} hold the predictions: name one "
        f"for each class, or the positive class's, as in {example}. For answers alone, set score.predicted and "
        "score.confidence"
    )


def _stem_for_each_class(columns: Columns) -> Iterator[Layout]:
    """Yield the layouts with a stem before each class, such as `prob_cat, prob_dog`.

    A stem that may mean anything, such as `score`, must go on with numbers or the labels.
    """
    table = columns.table
    families = [
        family
        for family in columns.families
        if parse_header(family[0]).kind or len(_numbered(family)) > 1 or columns.share_named_by(family) == 1
    ]
    # Whole numbers under such a stem count only if there is nothing else.
    likely = [family for family in families if parse_header(family[0]).kind or any(map(table.has_fractions, family))]
    for family in likely or families:
        if strays := _stray_columns(columns, family):
            rest = [column for column in family if column not in strays]
            raise UserError(
                f"cannot tell whether {quote_names(strays)} in {table.path} is a class, like {quote_names(rest, 3)}: "
                f"set {Layout(rest).setting} if it is not, and {Layout(family).setting} if it is"
            )
        layout = _with_ranking(table, family, columns.all)
        may_be_ranks = numbered_families(family) and len(table) >= _ENOUGH_ROWS and len(columns.labels.distinct) > 1
        if may_be_ranks and not layout.answers and _are_descending(table, family):
            raise UserError(
                f"the columns {quote_names(family, 3)} fall in every row, as a ranking's do, and no others name its "
                f"classes. If each is one class's after all, set {layout.setting}"
            )
        yield layout


def _name_for_each_class(columns: Columns) -> Iterator[Layout]:
    """Yield the layouts with no stem that we know, such as `cat, dog` or `resnet_cat, resnet_dog`.

    The columns must add up to 1, or else the labels must name them and no other column could be a class.
    """
    table = columns.table
    named = columns.named_as_classes
    class_count = len(columns.given or columns.labels.distinct)
    proved = [
        family
        for family in columns.other_families
        if min(_sum_error(table, family), _sum_error(table, family, 100)) < _ROUNDED_SUM_ERROR
        or (columns.share_named_by(family) == 1 and not numbered_families(family))
    ]
    options = [option for option in (columns.possible_classes, named, columns.plain) if len(option) > 1]
    best = min(options, key=lambda option: _sum_error(table, option), default=[])
    fits_labels = len(best) == class_count or set(named) & set(best)
    tolerance = _ROUNDED_SUM_ERROR if fits_labels else _EXACT_SUM_ERROR
    if proved:
        yield from (_with_ranking(table, family, columns.all) for family in proved)
    elif best and _sum_error(table, best) < tolerance:
        yield Layout(best)
    elif len(named) > 1 and len(named) in (len(columns.possible_classes), len(columns.given)):
        yield Layout(named)


def _answer_and_confidence(columns: Columns) -> Iterator[Layout]:
    """Yield the layout with only the predicted class and its probability, such as `pred, confidence`."""
    if columns.answer and columns.confidence:
        yield Layout([columns.confidence], (columns.answer,))


def _one_column(columns: Columns) -> Iterator[Layout]:
    """Yield the layouts of one column such as `prob`, `logit` or `score`, which is the positive class's.

    Beside a column of answers, it may be their probability instead.
    """
    table = columns.table
    answer = columns.answer
    with_stem = [
        column
        for column in columns.numeric
        if parse_header(column).stem not in ("", "class")
        and header_key(column) not in ANSWER_HEADERS[0]
        and column != answer
    ]
    candidates = columns.without_summaries(with_stem)
    of_known_kind = [column for column in candidates if parse_header(column).kind]
    for column in of_known_kind or [column for column in candidates if table.has_fractions(column)]:
        # Of two classes, the answer's probability is never under a half.
        is_high = not parse_header(column).name and table.numbers([column]).min() >= 0.5
        if not answer and is_high and len(table) >= _ENOUGH_ROWS and table.numbers([column]).max() <= 1:
            return  # It seems to be the confidence of answers that the file does not name.
        if answer and (len(columns.labels.distinct) > 2 or is_high):
            yield Layout([column], (answer,))
        else:
            yield Layout([column])


def _classes_in_order(columns: Columns) -> Iterator[Layout]:
    """Yield the layout with names such as `cat, dog` over logits or percentages, for labels that are numbers.

    There must be as many such columns as classes, and no other that could be one.
    """
    possible = columns.possible_classes
    class_count = len(columns.given or columns.labels.distinct)
    if len(possible) == class_count > 1 and not numbered_families(possible):
        are_logits = np.nanmin(columns.table.samples(possible)) < 0 or columns.settings.values != "auto"
        if are_logits or _sum_error(columns.table, possible, 100) < _ROUNDED_SUM_ERROR:
            yield Layout(possible)


def _with_ranking(table: Table, columns: list[str], others: list[str]) -> Layout:
    """Return the layout of the `columns`, with any `others` that name their classes, as `torch.topk`'s indices do."""
    for value_family in numbered_families(columns):
        if len(value_family) != len(columns):
            continue
        value_columns = [value_family[number] for number in sorted(value_family)]
        for class_family in numbered_families(sorted(set(others) - set(columns))):
            class_columns = [class_family[number] for number in sorted(class_family)]
            # Only two such columns may be one-hot labels instead, so their values must fall too.
            if (
                class_family.keys() == value_family.keys()
                and _are_ranked_classes(table, class_columns)
                and (len(value_columns) > 2 or _are_descending(table, value_columns))
            ):
                return Layout(value_columns, tuple(class_columns))
    return Layout(columns)


def _are_descending(table: Table, columns: list[str]) -> bool:
    """Tell whether the values never rise from one column to the next, in any sampled row."""
    values = table.samples(columns)
    return bool((values[:, 1:] <= values[:, :-1]).all())


def _are_ranked_classes(table: Table, columns: list[str]) -> bool:
    """Tell whether each of the first rows has a different class in each of the columns."""
    if any(map(table.has_fractions, columns)):
        return False
    return bool((table.cells[columns].head(20).nunique(axis=1) == len(columns)).all())


def _numbered(family: list[str]) -> list[str]:
    """Return the columns that name their class by a number, such as `prob_3`."""
    return [column for column in family if is_integer(parse_header(column).name)]


def _stray_columns(columns: Columns, family: list[str]) -> list[str]:
    """Return the columns of a family that may be no class, if its rows do not add up to 1.

    Under bare numbers or no header, those are whole numbers among fractions, which look like labels or ids. Under a
    stem, they are words among numbers that no label explains.
    """
    table = columns.table
    if parse_header(family[0]).stem in ("", UNNAMED_COLUMN):
        integers = [column for column in family if not table.has_fractions(column) and table.sample(column).any()]
        is_mixed = 0 < len(integers) < len(family) and len(table) >= _ENOUGH_ROWS
        return integers if is_mixed and _sum_error(table, family) > _ROUNDED_SUM_ERROR else []
    numbered = set(_numbered(family))
    words = [column for column in family if column not in numbered] if len(numbered) > 1 else []
    return words if words and not columns.share_named_by(words) and _sum_error(table, family) > _EXACT_SUM_ERROR else []


def _sum_error(table: Table, columns: list[str], total: float = 1) -> float:
    """Return how far the columns are from adding up to the `total`: the median over rows of |sum / total − 1|."""
    return round(float(np.median(abs(np.nansum(table.samples(columns), axis=1) / total - 1))), 9)
