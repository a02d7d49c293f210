"""The SWAGBM paper's claims for the pretrained ViT-B/16 on CIFAR-100, and what its own learning rate does."""

from collections.abc import Callable
from itertools import product

from evidence import ON_CLEAN, Folders, Study

from calib_lightning.analysis import Arm

PAIRS = [*product(("swag", "swagbm"), ("adam", "swa", "adam+temperature")), ("swagbm", "swag")]


def name_of(arm: Arm) -> str:
    return arm.predictor + " (literal)" * (arm.recipe["optimizer.lr"] == 0.01)


def write_tables(folders: Folders, name: str, name_of: Callable[[Arm], str], pairs: list[tuple[str, str]]) -> None:
    """Writes the scores of the study of this name on clean images, and the effect within each pair."""
    study = Study([folders.runs / name], name_of)
    folders.write(f"{name}_scores", study.levels([ON_CLEAN]))
    folders.write(f"{name}_effects", study.claim(6, pairs, [ON_CLEAN], "accuracy", "ece", "nll"))


def main() -> None:
    write_tables(Folders.from_command_line(__doc__), "vit", name_of, [*PAIRS, ("adam", "adam (literal)")])


if __name__ == "__main__":
    main()
