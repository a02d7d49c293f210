"""Whether deferring pays for the ten networks of binary evidential learning, as an attack's budget rises."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product

import numpy as np
import pandas as pd
from evidence import RESAMPLES, Folders, Row, over_images_and_seeds

from calib_lightning.analysis import Arm, group_runs
from calib_lightning.runs import VALIDATION, find_runs, load_checkpoint
from experiments.paper.deferral import THRESHOLDS, selective_gain, uncertainty

NO_EVIDENCE = 0.99  # A vacuity.


def deferrals(arm: Arm) -> Iterator[tuple[Row, np.ndarray]]:
    """Yield the figures and the gain of each seed, condition and threshold."""
    for seed, replicate in sorted(arm.seeds.items()):
        records = replicate.run.records
        validation = records.load(replicate.info, VALIDATION)
        for condition, (rule, choose) in product(records.conditions(replicate.info), THRESHOLDS.items()):
            record = records.load(replicate.info, condition)
            deferred = uncertainty(record) > choose(validation)
            name = "clean" if condition.attack == "none" else f"{condition.attack} {condition.epsilon:g}"
            row = {"predictor": arm.predictor, "condition": name, "threshold": rule, "seed": seed}
            row |= {"accuracy": record.correct.mean(), "deferred": deferred.mean()}
            row |= {"median_uncertainty": np.median(uncertainty(record))}
            row |= {"selective_accuracy": (record.correct != deferred).mean()}
            yield row, selective_gain(record.correct, deferred, RESAMPLES)


def gains(results: list[tuple[Row, np.ndarray]]) -> Iterator[Row]:
    """Yield the gain over seeds under each attack."""
    by_seed = defaultdict(list)
    for row, gain in results:
        by_seed[row["predictor"], row["condition"], row["threshold"]].append(gain)
    for (predictor, condition, rule), seeds in by_seed.items():
        if condition != "clean":
            row = {"claim": 5, "predictor": predictor, "condition": condition, "threshold": rule}
            yield row | {"metric": "selective minus plain accuracy"} | over_images_and_seeds(seeds, "higher")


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
    results = [result for arm in group.arms for result in deferrals(arm)]
    folders.write("binary_scores", (row for row, _ in results))
    folders.write("binary_effects", gains(results))
    folders.write("binary_collapses", (row for arm in group.arms for row in collapses(arm)))
    folders.write("binary_epochs", (row for arm in group.arms for row in epochs(arm)))


if __name__ == "__main__":
    main()
