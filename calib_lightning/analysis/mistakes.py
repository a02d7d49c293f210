"""One predictor's mistakes, and the labels that are probably wrong: two tables, and the report's thumbnails."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from calib_lightning.analysis.recommendation import recommend
from calib_lightning.metrics import label_log_probs, probably_mislabelled
from calib_lightning.runs import CLEAN, HOLDOUT, VALIDATION, Condition, PredictorInfo, Record, Records

_SHOWN, _CONFUSIONS, _OF_A_CONFUSION = 12, 3, 6
_COLUMNS = ["predictor", "shift", "row", "path", "label", "predicted", "confidence", "label_probability"]
_SUSPECTS = (
    "The model finds these labels too unlikely to be among its own mistakes. Check them by eye. Validation and holdout "
    "images are among them; training images cannot be judged."
)


@dataclass(frozen=True)
class Mistakes:
    """Each table's `row` counts from 0 in its set's own order."""

    predictor: str
    tested: pd.DataFrame  # mistakes.csv: on the test images and the further sets, the most confident first.
    suspects: pd.DataFrame  # label_errors.csv: on the data's own images but for training's, the likeliest fault first.
    conditions: dict[str, Condition]  # By `shift`.

    @classmethod
    def of(cls, records: Records, predictor: PredictorInfo) -> Self:
        sets = [CLEAN, *(each for each in records.conditions(predictor) if each.is_test_set), VALIDATION, HOLDOUT]
        classes, tables = np.array(records.about().label_names, object), []
        for record in filter(None, (records.find(predictor, each) for each in sets)):
            table = _wrong_answers(record, classes).assign(predictor=predictor.name, shift=record.condition.shift)
            names = records.image_names(record.condition)
            tables.append(table.assign(path=[names.get(row, "") for row in table["row"].tolist()]))
        every = pd.concat(tables, ignore_index=True).sort_values(["shift", "row"])
        tested = every[~every["shift"].isin([VALIDATION.shift, HOLDOUT.shift])]
        # Under a shift the model is no judge of labels.
        own = every[every["shift"].isin([CLEAN.shift, VALIDATION.shift, HOLDOUT.shift])]
        suspects = own.assign(margin=own["confidence"] - own["label_probability"]).dropna(subset="margin")
        return cls(
            predictor.name,
            tested[_COLUMNS].sort_values("confidence", ascending=False, kind="stable"),
            suspects[[*_COLUMNS, "margin", "probably_wrong"]].sort_values("margin", ascending=False, kind="stable"),
            {each.shift: each for each in sets},
        )

    def selections(self) -> Iterator[tuple[str, str, pd.DataFrame]]:
        """What the page shows: a title, a caption and rows."""
        yield "The most confident mistakes", "", self.tested.head(_SHOWN)
        pairs = self.tested[self.tested["label"] != ""].groupby(["label", "predicted"], sort=False)
        counts = pairs.size().sort_values(ascending=False, kind="stable")
        for (label, answer), count in counts[counts > 1].head(_CONFUSIONS).items():
            title = f"A common confusion: {label} taken for {answer}, {count:,} times"
            yield title, "", pairs.get_group((label, answer)).head(_OF_A_CONFUSION)
        flagged = self.suspects[self.suspects["probably_wrong"]]
        yield f"Labels that may be wrong: {len(flagged):,}", _SUSPECTS, flagged.head(_SHOWN)

    def pictured(self) -> dict[Condition, list[int]]:
        """The images that the page wants thumbnails of."""
        shown = pd.concat([rows for *_, rows in self.selections()])
        return {
            self.conditions[str(shift)]: sorted(set(rows["row"].tolist())) for shift, rows in shown.groupby("shift")
        }


def _wrong_answers(record: Record, classes: np.ndarray) -> pd.DataFrame:
    wrong = np.flatnonzero(~record.correct)
    table = pd.DataFrame(
        {"row": record.ids[wrong], "confidence": np.exp(record.log_probs.max(axis=1)[wrong], dtype=float)}
    )
    if not record.has_every_class:
        return table.assign(label="", predicted="", label_probability=np.nan, probably_wrong=False)
    return table.assign(
        label=classes[record.labels[wrong]],
        predicted=classes[record.log_probs.argmax(axis=1)[wrong]],
        label_probability=np.exp(label_log_probs(record.log_probs, record.labels)[wrong], dtype=float),
        probably_wrong=probably_mislabelled(record.log_probs, record.labels)[wrong],
    )


def wanted_thumbnails(records: Records) -> dict[Condition, list[int]]:
    """The ids of the images that a report of these records would show."""
    return Mistakes.of(records, recommend(records).predictor).pictured()
