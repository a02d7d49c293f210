"""Whether deferring pays for the ten networks of binary evidential learning, as an attack's budget rises."""

from collections.abc import Iterator

import pandas as pd
from evidence import Folders, Row
from mnist import deferrals, gains

from calib_lightning.analysis import Arm, group_runs
from calib_lightning.runs import VALIDATION, find_runs, load_checkpoint

NO_EVIDENCE = 0.99  # A vacuity.


def epochs(arm: Arm) -> Iterator[Row]:
    """They show how near training came to converging."""
    for seed, replicate in sorted(arm.seeds.items()):
        for each in load_checkpoint(replicate.run.checkpoints / "binary_evidential.ckpt")["history"]:
            yield {"predictor": arm.predictor, "seed": seed} | {
                key: each[key] for key in ("epoch", "val_nll", "val_accuracy")
            }


def collapses(arm: Arm) -> Iterator[Row]:
    """A class's network has collapsed if it has no evidence for most of the validation images that it wins."""
    for seed, replicate in sorted(arm.seeds.items()):
        record = replicate.run.records.load(replicate.info, VALIDATION)
        vacuity = pd.Series(record.uncertainties["vacuity"]).groupby(record.log_probs.argmax(axis=1)).median()
        yield {"predictor": arm.predictor, "seed": seed, "collapsed_networks": (vacuity > NO_EVIDENCE).sum()}


def main() -> None:
    folders = Folders.from_command_line(__doc__)
    (group,) = group_runs(find_runs(folders.runs / "binary"))
    found = [each for arm in group.arms for each in deferrals(arm)]
    folders.write("binary_scores", (row for row, _ in found))
    folders.write("binary_effects", gains(found))
    folders.write("binary_collapses", (row for arm in group.arms for row in collapses(arm)))
    folders.write("binary_epochs", (row for arm in group.arms for row in epochs(arm)))


if __name__ == "__main__":
    main()
