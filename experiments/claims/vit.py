"""The SWAGBM paper's claims for the pretrained ViT-B/16 on CIFAR-100, and what its own learning rate does."""

from collections.abc import Iterator
from itertools import product

from evidence import ON_CLEAN, Folders, Row, Study

from calib_lightning.comparison.arms import Arm


def name_of(arm: Arm) -> str:
    return arm.predictor + " (literal)" * (arm.recipe["optimizer.lr"] == 0.01)


def comparisons(study: Study) -> Iterator[Row]:
    pairs = [*product(("swag", "swagbm"), ("adam", "swa", "adam+temperature")), ("swagbm", "swag")]
    pairs.append(("adam", "adam (literal)"))
    return study.claim(6, pairs, [ON_CLEAN], "accuracy", "ece", "nll")


def main() -> None:
    folders = Folders.from_command_line(__doc__)
    study = Study([folders.runs / "vit"], name_of)
    folders.write("vit_scores", study.levels([ON_CLEAN]))
    folders.write("vit_effects", comparisons(study))


if __name__ == "__main__":
    main()
