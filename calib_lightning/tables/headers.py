"""What a column's header says that it holds, and what the user's settings say about a table."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

ValueKind = Literal["logits", "probabilities", "percent"]
HeaderRole = tuple[tuple[str, ...], ...]
"""The keys of the headers that name one thing. Those of an earlier group leave less doubt, and beat later ones."""

TRUTH_HEADERS: HeaderRole = (
    ("truelabel", "truelabels", "trueclass", "ytrue", "groundtruth", "truth", "actual"),
    ("label", "labels", "target", "targets", "ytest", "true", "gt"),
    ("y", "class"),
)
ANSWER_HEADERS: HeaderRole = (
    ("predlabel", "predictedlabel", "predclass", "predictedclass", "ypred", "pred", "preds", "predicted", "prediction"),
    ("label",),  # Where the truth is elsewhere.
)
CONFIDENCE_HEADERS: HeaderRole = (("confidence", "conf", "maxprob", "maxprobability", "probmax"),)
# The keys of headers over ids, and of those over the rows' numbers that pandas writes.
ID_HEADERS = ("id", "ids", "imageid", "sampleid", "exampleid", "path", "file", "filename", "image")
ROW_NUMBER_HEADERS = ("", "index", "idx", "unnamed0", "indexlevel0")
UNNAMED_COLUMN = "column"  # The stem that the columns of a file with no header are given.

# A stem is the part of a header that says what its numbers are, as `prob` does in prob_cat.
_KIND_BY_STEM: dict[str, ValueKind] = {
    r"logits?|log_?probs?": "logits",
    r"probabilit(?:y|ies)|prob(?:as?|s)?|softmax|p": "probabilities",
}
_STEM = "|".join([*_KIND_BY_STEM, r"scores?|outputs?|pred(?:ictions?|icted|s)?|class", UNNAMED_COLUMN])
_GAP = r"[\s_.:(\[]"  # What may stand between a stem and a class's name.
# Such as prob_cat, P(cat), y_prob_3, .pred_1, prob_class_3 and logit3, but not plane.
_STEM_FIRST = re.compile(rf"\.?(?:y_?)?((?:{_STEM})(?:{_GAP}(?:{_STEM}))*)(?:{_GAP}+(.+?)[)\]]?|(\d+))?", re.I)
# Such as cat_prob and cat (score).
_STEM_LAST = re.compile(rf"(.+?){_GAP}+({'|'.join(_KIND_BY_STEM)}|score)[)\]]?", re.I)
# After a stem, these name a figure of the whole row, as in logit_max.
_ROW_SUMMARIES = {
    "max",
    "min",
    "mean",
    "avg",
    "sum",
    "total",
    "std",
    "var",
    "entropy",
    "margin",
    "norm",
    "value",
    "top1",
}
_ROW_SUMMARIES |= {
    "argmax",
    "correct",
    *TRUTH_HEADERS[0],
    "label",
    "gt",
    "true",
    *ANSWER_HEADERS[0],
    *CONFIDENCE_HEADERS[0],
}


@dataclass(frozen=True)
class Header:
    """A header that has been split into its stem and the name of a class."""

    stem: str  # `prob` in prob_cat. Empty if there is none.
    name: str  # `cat`: the rest.

    @property
    def kind(self) -> ValueKind | None:
        """What the stem says that the numbers are. None for one such as `score`, which may mean anything."""
        for pattern, kind in _KIND_BY_STEM.items():
            if re.search(rf"(?<![a-z])(?:{pattern})(?![a-z])", self.stem):
                return kind
        return None


@dataclass(frozen=True)
class ReadOptions:
    """What the user's settings say about how to read a table."""

    group: str  # The group of settings that messages name, such as "score".
    columns: Collection[str | None]  # The headers that the user has named.
    sheet: str | None = None
    header: bool | None = None  # Whether a first line of numbers is a header.
    member_axis: int | None = None
    as_text: bool = False  # Whether delimited cells stay as they are typed, as the file name 007 must.
    encoding: str | None = None
    is_data: Callable[[str], bool] = lambda _: False  # Whether a cell, such as a file's name, cannot be a header's.

    def is_header(self, cell: str) -> bool:
        """Tell whether a cell is a column's name, which tells the header from a title above it."""
        return is_known_header(cell) or header_key(cell) in {header_key(name) for name in self.columns if name}


@lru_cache(maxsize=2**17)
def header_key(header: str) -> str:
    """Return a header in lower case with only its letters and digits, so that `True Label` equals `true_label`."""
    return re.sub(r"[\W_]+", "", header.casefold())


def has_role(header: str, role: HeaderRole) -> bool:
    """Tell whether a header is one of those for a role, such as `TRUTH_HEADERS`."""
    return any(header_key(header) in keys for keys in role)


def is_row_summary(name: str) -> bool:
    """Tell whether the word after a stem names a figure of the whole row, as `max` does, and not a class."""
    return header_key(name) in _ROW_SUMMARIES


@lru_cache(maxsize=2**17)
def parse_header(header: str) -> Header:
    """Split a header such as `prob_cat` or `cat_prob`. A stem that comes last is returned with a leading `_`."""
    if match := _STEM_FIRST.fullmatch(header):
        return Header(re.sub(_GAP, "_", match[1].lower()), match[2] or match[3] or "")
    if match := _STEM_LAST.fullmatch(header):
        return Header(f"_{match[2].lower()}", match[1])
    return Header("", header)


def is_known_header(header: str) -> bool:
    """Tell whether a cell is a header with a meaning for us, and so unlikely to be a value or a title."""
    role_keys = {
        name
        for role in (TRUTH_HEADERS, ANSWER_HEADERS, CONFIDENCE_HEADERS, (ID_HEADERS,))
        for group in role
        for name in group
    }
    # "True" and "Class 1" may be labels.
    return header_key(header) in role_keys - {"true"} or parse_header(header).stem not in ("", "class", "_score")


def numbered_families(headers: list[str]) -> list[dict[int, str]]:
    """Return each set of headers that differ in one number alone, as `top1_label` and `top2_label` do, by number."""
    families: dict[tuple[str, str], dict[int, str]] = {}
    for header in headers:
        if match := re.fullmatch(r"(\D*)(\d+)(\D*)", header):
            before, number, after = match.groups()
            families.setdefault((header_key(before), header_key(after)), {})[int(number)] = header
    return [family for family in families.values() if len(family) > 1]
