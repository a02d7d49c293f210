"""Ranks the candidates for `+experiment=recommended`. It opens no record of a test image."""

from collections.abc import Iterator

import pandas as pd
from evidence import Folders, Row

from calib_lightning.store.records import VALIDATION
from calib_lightning.store.run import RunFolder, find_runs


def candidates(run: RunFolder) -> Iterator[Row]:
    for each in run.records.variants():
        predictor, _, calibrator = each.name.partition("+")
        yield {
            "run": run.path.name,
            "predictor": predictor,
            "tuned_scale": each.settings.get("scale") == "auto" or predictor == "ensemble",
            "calibrator": calibrator or "none",
            "training_seconds": each.training_seconds,
            "clean_validation_accuracy": run.records.load(each, VALIDATION).correct.mean(),
            "corrupted_validation_nll": each.facts["validation_nll"],
        } | {fact: each.facts.get(fact) for fact in ("scale", "temperature")}


def main() -> None:
    folders = Folders.from_command_line(__doc__)
    rows = [row for run in find_runs(folders.runs / "search") for row in candidates(run)]
    table = folders.write("cifar10_search", sorted(rows, key=lambda row: row["corrupted_validation_nll"]))
    with pd.option_context("display.width", 160):
        print(table.to_string(index=False))


if __name__ == "__main__":
    main()
