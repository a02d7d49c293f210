"""The SWAGBM paper's claim of robustness to the C&W attack, on CIFAR-10."""

from evidence import Folders, Study, attacked

BUDGETS = [attacked("cw", budget) for budget in (0.125, 0.25)]
PAIRS = [("swag", "sgd"), ("swagbm", "sgd"), ("swagbm", "swag")]


def main() -> None:
    folders = Folders.from_command_line(__doc__)
    study = Study([folders.runs / "plain"], lambda arm: arm.predictor)
    folders.write("cw_scores", study.levels(BUDGETS))
    folders.write("cw_effects", study.claim(4, PAIRS, BUDGETS, "accuracy"))


if __name__ == "__main__":
    main()
