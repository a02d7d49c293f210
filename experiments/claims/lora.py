"""The SWAGBM paper's claims for a pretrained ViT that is good at CIFAR-100: DINOv2-S with LoRA."""

from collections.abc import Iterator
from itertools import product

from evidence import ON_CLEAN, Folders, Row, Study

from calib_lightning.comparison.arms import Arm


def name_of(arm: Arm) -> str:
    """With one snapshot to an observation, SWAGBM is SWAG."""
    return arm.predictor.replace("swagbm_1_every_10", "swag").replace("swagbm_10_every_1", "swagbm")


def comparisons(study: Study) -> Iterator[Row]:
    pairs = [*product(("swag", "swagbm"), ("adam", "swa", "adam+temperature")), ("swagbm", "swag")]
    pairs += [("swagbm+temperature", "adam+temperature")]
    return study.claim(6, pairs, [ON_CLEAN], "accuracy", "ece", "nll")


def main() -> None:
    folders = Folders.from_command_line(__doc__)
    study = Study([folders.runs / "lora"], name_of)
    folders.write("lora_scores", study.levels([ON_CLEAN]))
    folders.write("lora_effects", comparisons(study))


if __name__ == "__main__":
    main()
