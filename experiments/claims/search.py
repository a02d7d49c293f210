"""Ranks the candidates for `+experiment=corruption_robust`, on images that are all from CIFAR-10's training set."""

from collections.abc import Iterator

from evidence import ON_CLEAN, Folders, Row, Study, Where

from calib_lightning.corruptions import EXTRA_CORRUPTIONS
from calib_lightning.runs import RunFolder, find_runs

PLACES = [ON_CLEAN, Where("corrupted", lambda condition: condition.shift in EXTRA_CORRUPTIONS)]


def candidates(run: RunFolder) -> Iterator[Row]:
    study = Study([run.path], lambda arm: arm.predictor)
    for name, arm in study.arms.items():
        row = {"run": run.path.name, "predictor": name, "training_seconds": arm.info.training_seconds}
        for where in PLACES:
            (scores,) = study.scores(name, where).values()
            row |= {f"{where.name}_{metric}": values[0] for metric, values in scores.items()}
        yield row


def main() -> None:
    folders = Folders.from_command_line(__doc__)
    rows = [row for run in find_runs(folders.runs / "search") for row in candidates(run)]
    folders.write("search", sorted(rows, key=lambda row: row["corrupted_nll"]))


if __name__ == "__main__":
    main()
