"""SWAGBM where a small CNN underfits, and plain SGD is already calibrated."""

from evidence import BY_SEVERITY, ON_CORRUPTED, Folders, Study


def main() -> None:
    folders = Folders.from_command_line(__doc__)
    study = Study([folders.runs / "plain"], lambda arm: arm.predictor)
    folders.write("underfit_scores", study.levels([*BY_SEVERITY, ON_CORRUPTED]))


if __name__ == "__main__":
    main()
