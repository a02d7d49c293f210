"""`+experiment=corruption_robust` against plain SWAGBM and its goals, under 15 corruptions that it was not tuned on."""

from collections.abc import Iterator
from functools import reduce

import numpy as np
from cifar10 import ODD_SEVERITIES
from evidence import ON_CLEAN, ON_CORRUPTED, Claimed, Folders, Row, Study, Where, over_images_and_seeds, over_seeds

from calib_lightning.analysis import Arm
from calib_lightning.analysis.arms import Replicate
from calib_lightning.metrics.calibration import equal_width_bins

PLAIN, SHIPPED, ADAPTED = "swagbm", "robust sgd+flip+temperature", "robust sgd+flip+adapt"
PAIRS = [(SHIPPED, PLAIN), (ADAPTED, PLAIN), (SHIPPED, "robust sgd+temperature"), (ADAPTED, SHIPPED)]


def name_of(arm: Arm) -> str:
    return f"robust {arm.predictor}" if arm.recipe.get("training.prime") else arm.predictor


def calibrated_ece(confidence: np.ndarray) -> float:
    """The expected ECE of answers that are each right with just the chance of their `confidence` [N]."""
    bins, total = equal_width_bins(confidence), 0.0
    for chances in (confidence[bins == each] for each in np.unique(bins)):
        by_count = reduce(np.convolve, np.column_stack([1 - chances, chances]))  # The chance of so many right answers.
        total += by_count @ np.abs(np.arange(len(by_count)) - chances.sum())
    return total / len(confidence)


def ece_floor(replicate: Replicate) -> float:
    """What a perfectly calibrated model with these confidences would show, as a mean over the corrupted sets."""
    records, info = replicate.run.records, replicate.info
    corrupted = (records.load(info, each) for each in records.conditions(info) if ON_CORRUPTED.includes(each))
    return float(np.mean([calibrated_ece(np.exp(each.log_probs.max(axis=1), dtype=float)) for each in corrupted]))


def goal(name: str, metric: str, measured: np.ndarray, claimed: Claimed, target: float) -> Row:
    """From a figure for each seed [S], or for each seed and resample [S, 1 + B]. The effect is it minus the target."""
    found = (over_seeds if measured.ndim == 1 else over_images_and_seeds)(list(measured - target), claimed)
    return {"predictor": name, "metric": metric, "measured": found["effect"] + target, "goal": target} | found


def goals(study: Study) -> Iterator[Row]:
    def scores(name: str, metric: str, where: Where = ON_CORRUPTED) -> np.ndarray:
        return np.stack([each[metric] for each in study.scores(name, where).values()])

    def seconds(name: str) -> np.ndarray:
        return np.array([each.info.training_seconds for each in study.arms[name].seeds.values()])

    yield goal(SHIPPED, "training time over swagbm's", seconds(SHIPPED) / seconds(PLAIN), "lower", 2)
    gain = scores(SHIPPED, "accuracy", ON_CLEAN) - scores(PLAIN, "accuracy", ON_CLEAN)
    yield goal(SHIPPED, "clean accuracy minus swagbm's", gain, "higher", 0)
    for name, fall in ((SHIPPED, 0.25), (ADAPTED, 0.45)):
        yield goal(name, "fall in corrupted nll", 1 - scores(name, "nll") / scores(PLAIN, "nll"), "higher", fall)
        floors = [ece_floor(each) for each in study.arms[name].seeds.values()]
        yield goal(name, "corrupted ece above its floor", scores(name, "ece")[:, 0] - floors, "lower", 0.01)
    yield goal(ADAPTED, "corrupted accuracy", scores(ADAPTED, "accuracy"), "higher", 0.85)


def main() -> None:
    folders = Folders.from_command_line(__doc__)
    study = Study([folders.runs / "robust"], name_of)
    folders.write("robust_scores", study.levels([*ODD_SEVERITIES, ON_CORRUPTED]))
    folders.write("robust_times", (row for row in study.times() if row["predictor"] in (PLAIN, SHIPPED)))
    folders.write("robust_effects", study.claim("robust", PAIRS, [ON_CLEAN, ON_CORRUPTED], "accuracy", "nll", "ece"))
    folders.write("robust_goals", goals(study))


if __name__ == "__main__":
    main()
