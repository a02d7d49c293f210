"""The layouts that a file of predictions can have, each with what proves it. The fullest one counts."""

from collections.abc import Iterator
from dataclasses import dataclass
from os.path import commonprefix

import numpy as np

from calib_lightning.base import UserError, as_typed, listed
from calib_lightning.scoring.columns import Columns
from calib_lightning.tables import ANSWER, UNNAMED, Table, is_integer, key, numbered_families, parse

_MOST_TO_TYPE = 12  # Columns. More are suggested as a pattern.

_ENOUGH_ROWS = 20  # To take what all of them do for no accident.
_ROUNDING, _EXACTLY = 0.02, 1e-4  # How nearly probabilities add up to 1.


@dataclass(frozen=True)
class Layout:
    """Columns of numbers: one for each class, the positive class's alone, or one for each of the `answers`."""

    columns: list[str]
    answers: tuple[str, ...] = ()  # Columns that name a class in each row: the predicted one, or those of a ranking.

    @property
    def setting(self) -> str:
        """What chooses it."""
        stem = commonprefix(self.columns) or "[0-9]" * all(map(is_integer, self.columns))  # noqa: RUF071
        return as_typed("score.columns", f"{stem}*" if stem and len(self.columns) > _MOST_TO_TYPE else self.columns)


def with_ranking(table: Table, columns: list[str], others: list[str]) -> Layout:
    """With those of the `others` that name a class for each of the `columns`, as `torch.topk`'s indices do."""
    for own in (each for each in numbered_families(columns) if len(each) == len(columns)):
        ranked = [own[number] for number in sorted(own)]
        for family in numbered_families(sorted({*others} - {*columns})):
            named = [family[number] for number in sorted(family)]
            # Two such columns may be one-hot labels instead.
            if (
                family.keys() == own.keys()
                and _name_classes(table, named)
                and (ranked[2:] or are_sorted(table, ranked))
            ):
                return Layout(ranked, tuple(named))
    return Layout(columns)


def are_sorted(table: Table, columns: list[str]) -> bool:
    """Whether the values fall in every row."""
    values = table.samples(columns)
    return bool((values[:, 1:] <= values[:, :-1]).all())


def _name_classes(table: Table, columns: list[str]) -> bool:
    """Whether each row has a different class in each."""
    if any(map(table.has_fractions, columns)):
        return False
    return bool((table.cells[columns].head(20).nunique(axis=1) == len(columns)).all())


def find_layouts(columns: Columns) -> list[Layout]:
    """All those of the fullest kind. There is at least one."""
    table, settings = columns.table, columns.settings
    if settings.columns:
        return [with_ranking(table, columns.matching(settings.columns), columns.all)]
    kinds = [_stem_for_each_class, _name_for_each_class, _answer_and_confidence, _one_column, _classes_in_order]
    for kind in (_answer_and_confidence, _one_column) if settings.predicted or settings.confidence else kinds:
        if found := list(kind(columns)):
            return found
    likely = [each for each in columns.numeric if table.has_fractions(each)]
    raise UserError(
        f"cannot tell which of the columns {listed(columns.all)} of {table.path} hold the predictions: name one for "
        f"each class, or the positive class's, as in {Layout(likely).setting if likely else 'score.columns=[…]'}"
        ". For answers alone, set score.predicted and score.confidence"
    )


def _stem_for_each_class(columns: Columns) -> Iterator[Layout]:
    """`prob_cat, prob_dog`. A stem that may mean anything, such as `score`, must go on with numbers or the labels."""
    table, families = columns.table, columns.families
    families = [f for f in families if parse(f[0]).kind or len(_numbered(f)) > 1 or columns.share_named_by(f) == 1]
    for family in [f for f in families if parse(f[0]).kind or any(map(table.has_fractions, f))] or families:
        if strays := _strays(columns, family):
            rest = [each for each in family if each not in strays]
            raise UserError(
                f"cannot tell whether {listed(strays)} in {table.path} is a class, like {listed(rest, 3)}: "
                f"set {Layout(rest).setting} if it is not, and {Layout(family).setting} if it is"
            )
        layout = with_ranking(table, family, columns.all)
        is_telling = numbered_families(family) and len(table) >= _ENOUGH_ROWS and len(columns.labels.distinct) > 1
        if is_telling and not layout.answers and are_sorted(table, family):
            raise UserError(
                f"the columns {listed(family, 3)} fall in every row, as a ranking's do, and no others name its "
                f"classes. If each is one class's after all, set {layout.setting}"
            )
        yield layout


def _numbered(family: list[str]) -> list[str]:
    return [each for each in family if is_integer(parse(each).name)]


def _strays(columns: Columns, family: list[str]) -> list[str]:
    """Words among numbers that no label explains or, under bare numbers, what looks like labels or ids."""
    table, numbered = columns.table, set(_numbered(family))
    if parse(family[0]).stem in ("", UNNAMED):
        whole = [each for each in family if not table.has_fractions(each) and table.sample(each).any()]
        is_mixed = len(whole) < len(family) and len(table) >= _ENOUGH_ROWS
        return whole if whole and is_mixed and _gap(table, family) > _ROUNDING else []
    words = [each for each in family if each not in numbered] if len(numbered) > 1 else []
    return words if words and not columns.share_named_by(words) and _gap(table, family) > _EXACTLY else []


def _gap(table: Table, columns: list[str], whole: float = 1) -> float:
    """How far a usual row is from adding up to the `whole`, as a share of it."""
    return round(float(np.median(abs(np.nansum(table.samples(columns), axis=1) / whole - 1))), 9)


def _name_for_each_class(columns: Columns) -> Iterator[Layout]:
    """`cat, dog`: if they add up to 1, or if the labels name them and no other column could be a class."""
    table, named, classes = columns.table, columns.named_as_classes, len(columns.given or columns.labels.distinct)
    proved = [
        each
        for each in columns.other_families
        if min(_gap(table, each), _gap(table, each, 100)) < _ROUNDING
        or (columns.share_named_by(each) == 1 and not numbered_families(each))
    ]
    options = [each for each in (columns.possible_classes, named, columns.plain) if len(each) > 1]
    best = min(options, key=lambda each: _gap(table, each), default=[])
    if proved:
        yield from (with_ranking(table, each, columns.all) for each in proved)
    elif best and _gap(table, best) < (_ROUNDING if len(best) == classes or set(named) & set(best) else _EXACTLY):
        yield Layout(best)
    elif named[1:] and len(named) in (len(columns.possible_classes), len(columns.given)):
        yield Layout(named)


def _answer_and_confidence(columns: Columns) -> Iterator[Layout]:
    if columns.answer and columns.confidence:
        yield Layout([columns.confidence], (columns.answer,))


def _one_column(columns: Columns) -> Iterator[Layout]:
    """`prob`, `logit` or `score`: the positive class's. Beside the answers, it may be their probability instead."""
    table, answer = columns.table, columns.answer
    stemmed = [each for each in columns.numeric if parse(each).stem not in ("", "class") and key(each) not in ANSWER[0]]
    stemmed = [each for each in stemmed if each != answer]
    clear = [each for each in columns.without_summaries(stemmed) if parse(each).kind]
    for column in clear or filter(table.has_fractions, columns.without_summaries(stemmed)):
        # Of two classes, the answer's probability is never under a half.
        is_high = not parse(column).name and table.numbers([column]).min() >= 0.5
        if not answer and is_high and len(table) >= _ENOUGH_ROWS and table.numbers([column]).max() <= 1:
            return
        yield Layout([column], (answer,) if answer and (len(columns.labels.distinct) > 2 or is_high) else ())


def _classes_in_order(columns: Columns) -> Iterator[Layout]:
    """`cat, dog` over logits, for labels that are numbers: as many as there are classes, and nothing else."""
    possible, classes = columns.possible_classes, len(columns.given or columns.labels.distinct)
    if len(possible) == classes > 1 and not numbered_families(possible):
        are_logits = np.nanmin(columns.table.samples(possible)) < 0 or columns.settings.values != "auto"
        if are_logits or _gap(columns.table, possible, 100) < _ROUNDING:
            yield Layout(possible)
