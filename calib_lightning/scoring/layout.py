"""The columns that hold a file's predictions."""

from dataclasses import dataclass
from os.path import commonprefix

from calib_lightning.base.errors import as_typed
from calib_lightning.tables.headers import numbered_families
from calib_lightning.tables.table import Table, is_integer

_MOST_TO_TYPE = 12  # Columns. More are suggested as a pattern.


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
