"""What a column's header says that it holds, and what the user's settings say about a table."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

Kind = Literal["logits", "probabilities", "percent"]
Role = tuple[tuple[str, ...], ...]
"""The keys of the headers that name one thing. Those of an earlier group leave less doubt, and beat later ones."""

TRUTH: Role = (
    ("truelabel", "truelabels", "trueclass", "ytrue", "groundtruth", "truth", "actual"),
    ("label", "labels", "target", "targets", "ytest", "true", "gt"),
    ("y", "class"),
)
ANSWER: Role = (
    ("predlabel", "predictedlabel", "predclass", "predictedclass", "ypred", "pred", "preds", "predicted", "prediction"),
    ("label",),  # Where the truth is elsewhere.
)
CONFIDENCE: Role = (("confidence", "conf", "maxprob", "maxprobability", "probmax"),)
ID = ("id", "ids", "imageid", "sampleid", "exampleid", "path", "file", "filename", "image")
ROW_NUMBER = ("", "index", "idx", "unnamed0", "indexlevel0")
UNNAMED = "column"  # The stem that the columns of a file with no header are given.

_KINDS: dict[str, Kind] = {
    r"logits?|log_?probs?": "logits",
    r"probabilit(?:y|ies)|prob(?:as?|s)?|softmax|p": "probabilities",
}
_STEM = "|".join([*_KINDS, r"scores?|outputs?|pred(?:ictions?|icted|s)?|class", UNNAMED])
_GAP = r"[\s_.:(\[]"
# Such as prob_cat, P(cat), y_prob_3, .pred_1, prob_class_3 and logit3, but not plane.
_STEM_FIRST = re.compile(rf"\.?(?:y_?)?((?:{_STEM})(?:{_GAP}(?:{_STEM}))*)(?:{_GAP}+(.+?)[)\]]?|(\d+))?", re.I)
_STEM_LAST = re.compile(rf"(.+?){_GAP}+({'|'.join(_KINDS)}|score)[)\]]?", re.I)
# After a stem, these name a figure of the whole row, as in logit_max.
_SUMMARIES = {"max", "min", "mean", "avg", "sum", "total", "std", "var", "entropy", "margin", "norm", "value", "top1"}


_SUMMARIES |= {"argmax", "correct", *TRUTH[0], "label", "gt", "true", *ANSWER[0], *CONFIDENCE[0]}


@lru_cache(maxsize=2**17)
def key(header: str) -> str:
    """The same for `True Label` and `true_label`."""
    return re.sub(r"[\W_]+", "", header.casefold())


@dataclass(frozen=True)
class Header:
    stem: str  # `prob` in prob_cat. Empty if there is none.
    name: str  # `cat`: the rest.

    @property
    def kind(self) -> Kind | None:
        for pattern, kind in _KINDS.items():
            if re.search(rf"(?<![a-z])(?:{pattern})(?![a-z])", self.stem):
                return kind
        return None


def has_role(header: str, role: Role) -> bool:
    return any(key(header) in keys for keys in role)


def is_summary(name: str) -> bool:
    return key(name) in _SUMMARIES


@lru_cache(maxsize=2**17)
def parse(header: str) -> Header:
    if match := _STEM_FIRST.fullmatch(header):
        return Header(re.sub(_GAP, "_", match[1].lower()), match[2] or match[3] or "")
    if match := _STEM_LAST.fullmatch(header):
        return Header(f"_{match[2].lower()}", match[1])
    return Header("", header)


def is_known(header: str) -> bool:
    named = {name for role in (TRUTH, ANSWER, CONFIDENCE, (ID,)) for group in role for name in group}
    # "True" and "Class 1" may be labels.
    return key(header) in named - {"true"} or parse(header).stem not in ("", "class", "_score")


def numbered_families(headers: list[str]) -> list[dict[int, str]]:
    """Headers that differ in one number alone, as `top1_label` and `top2_label` do, by that number."""
    families: dict[tuple[str, str], dict[int, str]] = {}
    for header in headers:
        if match := re.fullmatch(r"(\D*)(\d+)(\D*)", header):
            families.setdefault((key(match[1]), key(match[3])), {})[int(match[2])] = header
    return [family for family in families.values() if len(family) > 1]


@dataclass(frozen=True)
class ReadOptions:
    group: str  # Of the settings that messages name.
    columns: Collection[str | None]  # The headers that the user has named.
    sheet: str | None = None
    header: bool | None = None  # Whether a first line of numbers is one.
    member_axis: int | None = None
    as_text: bool = False  # Whether delimited cells stay as they are typed, as the file name 007 must.
    encoding: str | None = None
    is_data: Callable[[str], bool] = lambda _: False  # Whether a cell, such as a file's name, cannot be a header's.

    def is_header(self, cell: str) -> bool:
        """Whether a cell is a column's name, which tells the header from a title above it."""
        return is_known(cell) or key(cell) in {key(name) for name in self.columns if name}
