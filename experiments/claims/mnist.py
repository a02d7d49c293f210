"""The claims of Pautsch et al. on MNIST: deferring pays under attack, and evidential learning costs a tenth."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from evidence import RESAMPLES, Folders, Row, over_images_and_seeds, over_seeds

from calib_lightning.analysis import Arm, group_runs
from calib_lightning.analysis.arms import Replicate
from calib_lightning.report.selective import attach_threshold, selective_figure
from calib_lightning.report.style import Styles
from calib_lightning.runs import VALIDATION, Record, find_runs
from experiments.paper.deferral import THRESHOLDS, selective_gain, uncertainty

METHODS = ("ensemble", "evidential", "binary_evidential")


def tested(replicate: Replicate) -> dict[str, Record]:
    records = replicate.run.records
    return {
        "clean" if each.attack == "none" else f"{each.attack} {each.epsilon:g}": records.load(replicate.info, each)
        for each in records.conditions(replicate.info)
    }


def deferrals(arm: Arm) -> Iterator[tuple[Row, np.ndarray]]:
    """For each seed, condition and threshold: its figures, and the gain."""
    for seed, replicate in sorted(arm.seeds.items()):
        validation = replicate.run.records.load(replicate.info, VALIDATION)
        for condition, record in tested(replicate).items():
            for rule, choose in THRESHOLDS.items():
                deferred = uncertainty(record) > choose(validation)
                row = {"predictor": arm.predictor, "condition": condition, "threshold": rule, "seed": seed}
                row |= {"accuracy": record.correct.mean(), "deferred": deferred.mean()}
                row |= {"median_uncertainty": np.median(uncertainty(record))}
                row |= {"selective_accuracy": (record.correct != deferred).mean()}
                yield row, selective_gain(record.correct, deferred, RESAMPLES)


def gains(found: list[tuple[Row, np.ndarray]]) -> Iterator[Row]:
    by_seed = defaultdict(list)
    for row, gain in found:
        by_seed[row["predictor"], row["condition"], row["threshold"]].append(gain)
    for (predictor, condition, rule), each in by_seed.items():
        if condition != "clean":
            row = {"claim": 5, "predictor": predictor, "condition": condition, "threshold": rule}
            yield row | {"metric": "selective minus plain accuracy"} | over_images_and_seeds(each, "higher")


def costs(arms: dict[str, Arm]) -> Iterator[Row]:
    """The share of the ensemble's training time. "About a tenth" is taken as less than 0.15."""
    for name in METHODS[1:]:
        ours, theirs = arms[name].seeds, arms["ensemble"].seeds
        shares = [ours[seed].info.training_seconds / theirs[seed].info.training_seconds for seed in ours]
        row = {"claim": 5, "predictor": name, "metric": "share of the ensemble's training time, minus 0.15"}
        yield row | over_seeds([share - 0.15 for share in shares], "lower")


def main() -> None:
    folders = Folders.from_command_line(__doc__)
    (group,) = group_runs(find_runs(folders.runs / "mnist"))
    arms = {arm.predictor: arm for arm in group.arms}
    found = [each for name in METHODS for each in deferrals(arms[name])]
    folders.write("mnist_scores", (row for row, _ in found))
    folders.write("mnist_effects", [*gains(found), *costs(arms)])
    first = {name: arms[name].seeds[min(arms[name].seeds)] for name in METHODS}
    columns = {
        name: attach_threshold(each.run.records, each.info, tested(each)["pgd 0.1"]) for name, each in first.items()
    }
    folders.draw(
        "mnist_selective", lambda: selective_figure(columns, Styles({name: each.info for name, each in first.items()}))
    )


if __name__ == "__main__":
    main()
