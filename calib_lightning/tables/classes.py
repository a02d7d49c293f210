"""The one rule by which a label names a class, in folders, tables, Parquet, `evaluate` and scored files."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from calib_lightning.base.errors import UserError, listed
from calib_lightning.tables.table import as_name

# Between two letters, or a letter and a digit. Elsewhere they tell `1.5` from `15`, and `A-` from `A`.
_SEPARATORS = re.compile(r"(?<=[^\W\d_])[\s_.'’-]+(?=[^\W_])|(?<=\d)[\s_.'’-]+(?=[^\W\d_])")
_SOFT = re.compile(r"\d*[.,]\d+|[\[({].*[,;\s].*[\])}]")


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
