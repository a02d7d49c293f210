"""One predictor's mistakes, and the labels that are probably wrong: two tables, and the report's thumbnails."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from calib_lightning.analysis.recommendation import recommend
from calib_lightning.metrics import label_log_probs, probably_mislabelled
from calib_lightning.runs import CLEAN, HOLDOUT, VALIDATION, Condition, PredictorInfo, Record, Records

_IMAGES_SHOWN = 12
_CONFUSIONS_SHOWN = 3
_IMAGES_PER_CONFUSION = 6
_COLUMNS = ["predictor", "shift", "row", "path", "label", "predicted", "confidence", "label_probability"]
_SUSPECTS_CAPTION = (
    "The model finds these labels too unlikely to be among its own mistakes. Check them by eye. Validation and holdout "
    "images are among them; training images cannot be judged."
)


@dataclass(frozen=True)
class Mistakes:
    """One predictor's wrong answers, and the labels that they cast doubt on.

    Each table's `row` counts from 0 in its set's own order.
    """

    predictor: str
    tested: pd.DataFrame  # mistakes.csv: on the test images and the further sets, the most confident first.
    suspects: pd.DataFrame  # label_errors.csv: on the test, validation and holdout images, the likeliest first.
    conditions: dict[str, Condition]  # By `shift`.

    @classmethod
    def of(cls, records: Records, predictor: PredictorInfo) -> Self:
        test_sets = [condition for condition in records.conditions(predictor) if condition.is_test_set]
        splits = [] if records.about().tests_out_of_fold else [VALIDATION, HOLDOUT]
        conditions = [CLEAN, *test_sets, *splits]
        classes = np.array(records.about().label_names, object)
        tables = []
        for condition in conditions:
            record = records.find(predictor, condition)
            if not record:
                continue
            table = _wrong_answers(record, classes).assign(predictor=predictor.name, shift=record.condition.shift)
            names = records.image_names(record.condition)
            tables.append(table.assign(path=[names.get(row, "") for row in table["row"].tolist()]))
        mistakes = pd.concat(tables, ignore_index=True).sort_values(["shift", "row"])
        tested = mistakes[~mistakes["shift"].isin([VALIDATION.shift, HOLDOUT.shift])]
        # Under a shift the model is no judge of labels.
        unshifted = mistakes[mistakes["shift"].isin([CLEAN.shift, VALIDATION.shift, HOLDOUT.shift])]
        suspects = unshifted.assign(margin=unshifted["confidence"] - unshifted["label_probability"]).dropna(
            subset="margin"
        )
        return cls(
            predictor.name,
            tested[_COLUMNS].sort_values("confidence", ascending=False, kind="stable"),
            suspects[[*_COLUMNS, "margin", "probably_wrong"]].sort_values("margin", ascending=False, kind="stable"),
            {condition.shift: condition for condition in conditions},
        )

    def selections(self) -> Iterator[tuple[str, str, pd.DataFrame]]:
        """Yield each gallery that the page shows: its title, its caption and its rows."""
        yield "The most confident mistakes", "", self.tested.head(_IMAGES_SHOWN)
        pairs = self.tested[self.tested["label"] != ""].groupby(["label", "predicted"], sort=False)
        counts = pairs.size().sort_values(ascending=False, kind="stable")
        for (label, answer), count in counts[counts > 1].head(_CONFUSIONS_SHOWN).items():
            title = f"A common confusion: {label} taken for {answer}, {count:,} times"
            yield title, "", pairs.get_group((label, answer)).head(_IMAGES_PER_CONFUSION)
        flagged = self.suspects[self.suspects["probably_wrong"]]
        yield f"Labels that may be wrong: {len(flagged):,}", _SUSPECTS_CAPTION, flagged.head(_IMAGES_SHOWN)

    def pictured(self) -> dict[Condition, list[int]]:
        """Return the ids of the images that the page wants thumbnails of."""
        shown = pd.concat([rows for *_, rows in self.selections()])
        return {
            self.conditions[str(shift)]: sorted(set(rows["row"].tolist())) for shift, rows in shown.groupby("shift")
        }


def wanted_thumbnails(records: Records) -> dict[Condition, list[int]]:
    """Return the ids of the images that a report of these records would show."""
    return Mistakes.of(records, recommend(records).predictor).pictured()


def _wrong_answers(record: Record, classes: np.ndarray) -> pd.DataFrame:
    """Return a row for each image that the predictor gets wrong. `classes` [K] are the labels' names."""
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
