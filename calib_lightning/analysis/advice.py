"""Whether to ship a predictor. The answer can be no."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from scipy.special import bdtrc

from calib_lightning.analysis.guarantees import AbstentionSettings, Guarantee
from calib_lightning.metrics import independent_rows
from calib_lightning.runs import CLEAN, VALIDATION, PredictorInfo, Record, Records, RunFolder

_SIGNIFICANCE_LEVEL = 0.05
_OPENINGS = {"ship": "Ready to ship", "not_yet": "Not ready to ship yet", "do_not_ship": "Do not ship it"}

_USER_DATA_FORMATS = ("folder", "csv", "parquet")
_LOWEST_SAFE_TEMPERATURE = 0.2
_RUN_AGAIN = "Type its command again with another out=."


@dataclass(frozen=True)
class ConstantModel:
    """The model that looks at no image, and always answers with the class prior. It is scored on the test set."""

    label: int  # The commonest class.
    accuracy: float
    nll: float

    @classmethod
    def of(cls, records: Records, predictor: PredictorInfo) -> Self | None:
        """Score the class prior on the test images. Return None if the predictor has no probability for each class.

        The prior is the training set's or, where that is not known, that of the validation or else the test images.
        """
        test = records.load(predictor, CLEAN)
        if not test.has_every_class:
            return None
        counts = np.array(records.about().training_counts)
        if not counts.any():
            labels = (records.find(predictor, VALIDATION) or test).labels
            counts = np.bincount(labels, minlength=test.log_probs.shape[1])
        with np.errstate(divide="ignore"):  # A class that it has never seen makes the NLL infinite.
            nll = -np.log(counts / counts.sum())[test.labels].mean()
        return cls(int(counts.argmax()), float(np.mean(test.labels == counts.argmax())), float(nll))


@dataclass(frozen=True)
class Advice:
    """Whether to ship a predictor, the reasons, and the constant model that it was compared with."""

    advice: Literal["ship", "not_yet", "do_not_ship"]
    reasons: list[str]
    constant: ConstantModel | None

    @property
    def sentence(self) -> str:
        return f"{_OPENINGS[self.advice]}: {', and '.join(self.reasons)}."


def advise(
    records: Records, predictor: PredictorInfo, guarantee: Guarantee | None, settings: AbstentionSettings
) -> Advice:
    """Advise shipping if the predictor clearly beats a constant, and has a guarantee that the test images uphold."""
    test = records.load(predictor, CLEAN)
    constant = ConstantModel.of(records, predictor)
    risk = f"{100 * settings.risk:.3g}%"
    against = []  # Evidence that it should not be shipped.
    lacking = []  # Evidence that is still missing.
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


def outdated_run_warnings(run: RunFolder, predictor: PredictorInfo) -> Iterator[str]:
    """Yield a sentence, with the remedy, on each known fault that an earlier release left in this run."""
    config = run.read_config()
    if "made_by" in config or not run.has_earlier_defaults():
        return
    if config["data"]["name"] in _USER_DATA_FORMATS and config["data"].get("duplicates", "keep") == "keep":
        yield (
            "An earlier release made these splits, and did not keep copies together. If the images have any, the "
            f"figures are too good and no guarantee holds. {_RUN_AGAIN}"
        )
    was_bfloat16 = run.records.load(predictor, CLEAN).notes.get("precision") == "bf16-mixed"
    if run.first_format() == 1 and config["training"].get("augmix") and was_bfloat16:
        yield f"An earlier release trained it with AugMix in bfloat16, which spoilt the rotated images. {_RUN_AGAIN}"
    if (temperature := predictor.metadata.get("temperature", 1)) < _LOWEST_SAFE_TEMPERATURE:
        yield (
            f"An earlier release gave it a temperature of {temperature:.2g}, which makes a mistake ruinous. "
            f"{_RUN_AGAIN}"
        )


def _clearly_beats(constant: ConstantModel, test: Record, groups: np.ndarray | None) -> bool:
    """Tell whether the predictor is right significantly more often than the constant model.

    This is McNemar's exact test, one-sided, on the images that just one of the two gets right:

        p = P(X ≥ wins),   X ~ Binomial(wins + losses, ½)
    """
    rows = independent_rows(len(test.labels), groups)
    model_right = test.correct[rows]
    constant_right = test.labels[rows] == constant.label
    wins = int(np.sum(model_right & ~constant_right))
    losses = int(np.sum(constant_right & ~model_right))
    return bool(wins and bdtrc(wins - 1, wins + losses, 0.5) <= _SIGNIFICANCE_LEVEL)
