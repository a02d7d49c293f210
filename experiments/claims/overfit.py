"""The SWAGBM paper's claims about calibration again, where a small CNN overfits and plain SGD is overconfident."""

from collections.abc import Iterator
from itertools import product

from evidence import BY_SEVERITY, ON_CLEAN, ON_CORRUPTED, Folders, Row, Study

from calib_lightning.analysis import Arm

SAMPLED = ("swag", "swagbm")


def name_of(arm: Arm) -> str:
    return arm.predictor + " (tuned)" * (arm.settings.get("method.scale") == "auto")


def comparisons(study: Study) -> Iterator[Row]:
    everywhere, overall = [*BY_SEVERITY, ON_CORRUPTED], [ON_CLEAN, ON_CORRUPTED]
    yield from study.claim(1, product(SAMPLED, ("sgd", "swa", "sgd+temperature")), everywhere, "ece", "nll")
    yield from study.claim(1, [(f"{name}+temperature", "sgd+temperature") for name in SAMPLED], overall, "ece", "nll")
    yield from study.claim(1, [(f"{name} (tuned)", "sgd+temperature") for name in SAMPLED], [ON_CLEAN], "ece", "nll")
    yield from study.claim(2, [("swagbm", "swag")], overall, "accuracy", "ece", "nll")
    yield from study.claim(2, [("swagbm (tuned)", "swag (tuned)")], [ON_CLEAN], "accuracy", "ece", "nll")
    yield from study.claim(3, product(SAMPLED, ("sgd", "swa")), everywhere, "accuracy")


def main() -> None:
    folders = Folders.from_command_line(__doc__)
    study = Study([folders.runs / "overfit"], name_of)
    folders.write("overfit_scores", study.levels([*BY_SEVERITY, ON_CORRUPTED]))
    folders.write("overfit_fits", study.fits())
    folders.write("overfit_effects", comparisons(study))


if __name__ == "__main__":
    main()
