"""Whether to ship a predictor. The answer can be no."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from scipy.special import bdtrc

from calib_lightning.analysis.guarantees import AbstentionSettings, Guarantee
from calib_lightning.metrics import independent_rows
from calib_lightning.runs import CLEAN, VALIDATION, PredictorInfo, Record, Records, RunFolder

_LEVEL = 0.05
_OPENINGS = {"ship": "Ready to ship", "not_yet": "Not ready to ship yet", "do_not_ship": "Do not ship it"}

_USERS_DATA = ("folder", "csv", "parquet")
_COLDEST = 0.2  # A temperature.
_AGAIN = "Type its command again with another out=."


@dataclass(frozen=True)
class Constant:
    """The model that looks at no image, and always answers with the same class shares. It is scored on the test set."""

    label: int  # The commonest class.
    accuracy: float
    nll: float

    @classmethod
    def of(cls, records: Records, predictor: PredictorInfo) -> Self | None:
        """Takes the training set's shares or, where those are not known, the validation or else the test images'."""
        test = records.load(predictor, CLEAN)
        if not test.has_every_class:
            return None
        counts = np.array(records.about().training_counts)
        if not counts.any():
            labels = (records.find(predictor, VALIDATION) or test).labels
            counts = np.bincount(labels, minlength=test.log_probs.shape[1])
        with np.errstate(divide="ignore"):  # A class that it has never seen costs it without end.
            nll = -np.log(counts / counts.sum())[test.labels].mean()
        return cls(int(counts.argmax()), float(np.mean(test.labels == counts.argmax())), float(nll))


@dataclass(frozen=True)
class Advice:
    advice: Literal["ship", "not_yet", "do_not_ship"]
    reasons: list[str]
    constant: Constant | None

    @property
    def sentence(self) -> str:
        return f"{_OPENINGS[self.advice]}: {', and '.join(self.reasons)}."


def advise(
    records: Records, predictor: PredictorInfo, guarantee: Guarantee | None, settings: AbstentionSettings
) -> Advice:
    """A predictor is shipped if it clearly beats a constant, and has a guarantee that the test images do not refute."""
    test, constant = records.load(predictor, CLEAN), Constant.of(records, predictor)
    risk, against, lacking = f"{100 * settings.risk:.3g}%", [], []
    if constant:
        always = f"always answering {records.about().classes[constant.label]!r}"
        nll = -test.log_probs[np.arange(len(test.labels)), test.labels].mean(dtype=np.float64)
        if test.correct.mean() <= constant.accuracy:
            against.append(f"it is right no more often than {always}, which gets {constant.accuracy:.1%}")
        elif nll >= constant.nll:
            against.append(
                f"its probabilities are no better than the class shares (NLL {nll:.3f} against {constant.nll:.3f})"
            )
        elif not _clearly_beats(constant, test, records.groups(test)):
            lacking.append(
                f"there are too few test images to tell it from {always}, which gets {constant.accuracy:.1%}"
            )
    if guarantee and guarantee.is_refuted:
        against.append(f"the test images refute its promise to get at most {risk} of its answers wrong")
    elif guarantee is None or guarantee.threshold is None:
        lacking.append(f"it cannot yet promise to get at most {risk} of its answers wrong")

    if against:
        return Advice("do_not_ship", against, constant)
    if lacking:
        return Advice("not_yet", lacking, constant)
    reasons = [f"it clearly beats a constant answer ({constant.accuracy:.1%} right)"] if constant else []
    return Advice("ship", [*reasons, "the test images do not refute its guarantee"], constant)


def _clearly_beats(constant: Constant, test: Record, groups: np.ndarray | None) -> bool:
    """McNemar's exact test, one-sided, on the images that just one of the two gets right."""
    rows = independent_rows(len(test.labels), groups)
    ours, theirs = test.correct[rows], test.labels[rows] == constant.label
    wins, losses = int(np.sum(ours & ~theirs)), int(np.sum(theirs & ~ours))
    return bool(wins and bdtrc(wins - 1, wins + losses, 0.5) <= _LEVEL)


def outdated(run: RunFolder, predictor: PredictorInfo) -> Iterator[str]:
    """Yields a sentence on each such thing, with what to type."""
    config = run.read_config()
    if "made_by" in config or not run.has_earlier_defaults():
        return
    if config["data"]["name"] in _USERS_DATA and config["data"].get("duplicates", "keep") == "keep":
        yield (
            "An earlier release made these splits, and did not keep copies together. If the images have any, the "
            f"figures are too good and no guarantee holds. {_AGAIN}"
        )
    was_half = run.records.load(predictor, CLEAN).notes.get("precision") == "bf16-mixed"
    if run.first_format() == 1 and config["training"].get("augmix") and was_half:
        yield f"An earlier release trained it with AugMix in bfloat16, which spoilt the rotated images. {_AGAIN}"
    if (temperature := predictor.metadata.get("temperature", 1)) < _COLDEST:
        yield f"An earlier release gave it a temperature of {temperature:.2g}, which makes a mistake ruinous. {_AGAIN}"
