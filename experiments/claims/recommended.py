"""`+experiment=recommended` against plain SWAGBM and SGD, under the 15 corruptions that it was not tuned on."""

from evidence import BY_SEVERITY, ON_CLEAN, ON_CORRUPTED, Folders, Study

from calib_lightning.comparison.arms import Arm

RECOMMENDED = "augmix sgd+vector"
PAIRS = [(RECOMMENDED, rival) for rival in ("swagbm", "sgd+temperature", "augmix sgd")]


def name_of(arm: Arm) -> str:
    return "augmix " * bool(arm.recipe.get("training.augmix")) + arm.predictor


def main() -> None:
    folders = Folders.from_command_line(__doc__)
    study = Study([folders.runs / "plain", folders.runs / "recommended"], name_of)
    overall = [ON_CLEAN, ON_CORRUPTED]
    folders.write("recommended_scores", study.levels([*BY_SEVERITY, ON_CORRUPTED]))
    folders.write("recommended_times", study.times())
    folders.write("recommended_effects", study.claim("recommended", PAIRS, overall, "accuracy", "nll", "ece"))


if __name__ == "__main__":
    main()
