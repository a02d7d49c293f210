"""`score.*`, and which columns of a table hold what."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

import pandas as pd

from calib_lightning.base.errors import UserError
from calib_lightning.base.settings import CalibratorName, Name, OneOrMore, Settings, Share, UserPath, ZeroOrMore
from calib_lightning.scoring.table import Table, as_name, key, listed

Kind = Literal["logits", "probabilities", "percent"]

# Keys of headers, the likeliest first.
LABEL = (
    *("truelabel", "truelabels", "trueclass", "ytrue", "groundtruth", "truth", "actual", "label", "labels"),
    *("target", "targets", "y", "ytest", "true", "gt", "class"),
)
PREDICTED = ("predlabel", "predictedlabel", "predictedclass", "ypred", "pred", "preds", "predicted", "prediction")
ID = ("id", "ids", "imageid", "sampleid", "exampleid", "path", "file", "filename", "image")
ROW_NUMBER = ("", "index", "idx", "unnamed0", "indexlevel0")
_CONFIDENCE = ("confidence", "conf", "maxprob", "maxprobability")
_STEMS: dict[str, Kind | None] = {
    **dict.fromkeys(("logits", "logit", "logprobs", "logprob"), "logits"),
    **dict.fromkeys(("probabilities", "probability", "probs", "proba", "prob", "softmax", "p"), "probabilities"),
    **dict.fromkeys(("scores", "score", "outputs", "output", "predictions", "preds", "pred", "class", "column")),
}
# Such as prob_cat, P(cat), y_prob_3 and logit3, but not plane.
_STEMMED = re.compile(rf"(?:y_?)?({'|'.join(_STEMS).replace('logp', 'log_?p')})(?:[\s_.:(\[]+(.+?)[)\]]?|(\d+))?", re.I)


class ScoreSettings(Settings):
    values: Kind | Literal["auto"]
    columns: OneOrMore[Name] | None
    label: Name | None
    predicted: Name | None
    confidence: Name | None
    id: Name | None
    classes: list[Name] | UserPath | None
    positive: Name | None
    calibration: Share
    calibrators: ZeroOrMore[CalibratorName]

    def is_header(self, cell: str) -> bool:
        given = {key(name) for name in (self.label, self.predicted, self.confidence, self.id) if name}
        stemmed = (match := _STEMMED.fullmatch(cell)) and (key(match[1]) != "class")  # That may be a label.
        return key(cell) in {*LABEL, *PREDICTED, *ID, *_CONFIDENCE, *given} or bool(stemmed)


@dataclass(frozen=True)
class Values:
    """The columns of numbers: one for each class, the positive class's alone, or the confidence in `predicted`."""

    columns: list[str]
    predicted: str | None = None

    @property
    def named_as(self) -> Kind | None:
        """What their headers say that they hold."""
        return "probabilities" if self.predicted else _STEMS.get(_parts(self.columns[0])[0])

    @property
    def classes(self) -> list[str]:
        """What their headers say of the classes."""
        stems, names = zip(*map(_parts, self.columns), strict=True)
        if set(stems) == {"column"}:  # The file has no header.
            return [str(place) for place in range(len(names))]
        return list(map(as_name, names if len(set(stems)) == 1 else self.columns))


def _parts(column: str) -> tuple[str, str]:
    """`prob_cat` → its stem and its class."""
    match = _STEMMED.fullmatch(column)
    return (key(match[1]), match[2] or match[3] or "") if match else ("", column)


def find_values(table: Table, taken: set[str | None], labels: pd.Categorical, settings: ScoreSettings) -> Values:
    """`taken` are the columns of labels and ids."""
    if settings.columns:
        return Values([column for pattern in settings.columns for column in _matching(table, pattern)])
    table = Table(table.path, table.cells.drop(columns=list(taken - {None})))
    # Where the truth is in another file, a column of labels in this one holds the answers.
    predicted = table.find((*PREDICTED, "label"), settings.predicted, "score.predicted")
    confidence = table.find(_CONFIDENCE, settings.confidence, "score.confidence")
    others = [each for each in table.columns if each not in (predicted, confidence) and key(each) not in ROW_NUMBER]
    families: dict[str, list[str]] = {stem: [] for stem in (*_STEMS, "")}
    for column in others:
        families[_parts(column)[0]].append(column)
    bare = [column for column in families.pop("") if table.is_numeric(column)]
    family = next((each for each in families.values() if len(each) > 1), None)
    single = next((each[0] for each in families.values() if each and table.is_numeric(each[0])), None)

    if family and not (settings.predicted or settings.confidence):
        return Values(family)
    if predicted and confidence:
        return Values([confidence], predicted)
    if len(bare) > 1 and (named := _one_for_each_class(table, bare, labels)):
        return Values(named)
    if single:
        # No binary classifier is less than half sure of its answer, so a lower value is the positive class's.
        of_the_answer = predicted and (len(labels.categories) > 2 or table.numbers([single]).min() >= 0.5)
        return Values([single], predicted if of_the_answer else None)
    raise UserError(
        f"cannot tell which of the columns {listed(table.columns)} of {table.path} hold the predictions: "
        "set score.columns=[…], or score.predicted= and score.confidence="
    )


def _one_for_each_class(table: Table, columns: list[str], labels: pd.Categorical) -> list[str] | None:
    """Those of `columns` that are plainly the classes', though their headers have no stem that says so."""
    names = {name.casefold() for name in labels.categories}
    numbered = [column for column in columns if column.isdigit()]
    if len(numbered) > 1:
        return numbered
    for chosen in (columns, [column for column in columns if as_name(column).casefold() in names]):
        if len(chosen) > 1 and (abs(table.numbers(chosen).sum(axis=1) - 1) < 0.02).mean() > 0.5:
            return chosen
    return columns if len(columns) == len(names) else None


def _matching(table: Table, pattern: str) -> list[str]:
    found = [column for column in table.columns if fnmatchcase(column.casefold(), pattern.casefold())]
    return found if "*" in pattern and found else [table.find((), pattern, "score.columns") or pattern]
