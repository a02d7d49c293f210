"""The tables of docs/published.md: other people's checkpoints through `calib`, beside what was published of them.

    python -m experiments.published.reproduce CLONES [--cifar10 my_copy] [--mnist my_copy]

It prints each command, and goes on from where it was stopped.
"""

import argparse
import shlex
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from calib_lightning import Results, study
from calib_lightning.runs import RunFolder
from experiments.published.checkpoints import HARDENED, MNIST_BUDGET, RESNETS, RESULTS

ATTACKS = ["pgd", "apgd", "autoattack"]
ATTACKED_IMAGES = {"fast": 200, "trades": 60}
RESAMPLES = 10_000


def run_once(words: list[str], attack: str, folder: Path) -> float:
    """Add one attack to the run, unless that has been done, and return the CPU seconds that the command took."""
    stamp = folder.with_name(f"{folder.name}-{attack}.seconds")
    if not stamp.exists():
        words = [*words, f"attack={attack}", "report.figures=false", "report.resamples=0", "bundles=false"]
        print(shlex.join(["calib", *words, f"out={folder}"]), flush=True)
        started = time.process_time()
        study(*words, out=folder)
        stamp.write_text(f"{time.process_time() - started:.1f}")
    return float(stamp.read_text())


def share_of_gap_closed(folder: Path) -> dict[str, float]:
    """Return (PGD − APGD) / (PGD − AutoAttack) of the accuracies, with a 95% paired bootstrap interval over images."""
    records = RunFolder(folder).records
    (predictor,) = records.predictors()
    correct = {
        condition.attack: records.load(predictor, condition).correct for condition in records.conditions(predictor)
    }
    count = len(correct["pgd"])
    resamples = np.random.default_rng(0).integers(count, size=(RESAMPLES, count))
    samples = np.vstack([np.arange(count), resamples])  # The images themselves come first.
    pgd, apgd, autoattack = (correct[attack][samples].sum(1) for attack in ATTACKS)
    shares = (pgd - apgd) / np.maximum(pgd - autoattack, 1)  # A resample may have no gap.
    low, high = np.quantile(shares[1:], [0.025, 0.975])
    return {"gap_closed": shares[0], "gap_closed_low": low, "gap_closed_high": high}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clones", type=Path, help="the folder that holds the clones of docs/published.md")
    for data in ("cifar10", "mnist"):
        parser.add_argument(f"--{data}", type=Path, help="a copy of the data, which is otherwise downloaded")
    parser.add_argument("--out", type=Path, default=Path("outputs/published"), help="where the runs go")
    arguments = parser.parse_args()
    checkpoints = RESNETS | HARDENED
    for checkpoint in checkpoints.values():
        if not (arguments.clones / checkpoint.file).is_file():
            parser.error(f"{arguments.clones / checkpoint.file} is missing: get it as docs/published.md says")

    rows = []
    for name, checkpoint in checkpoints.items():
        folder = arguments.out / name
        words = checkpoint.words(arguments.clones)
        if root := getattr(arguments, checkpoint.data):
            words.append(f"data.root={root}")
        seconds = {"none": run_once(words, "none", folder)}  # First, so that no attack's time includes it.
        if name in HARDENED:
            words += [f"attack.budgets={MNIST_BUDGET}", f"attack.limit={ATTACKED_IMAGES[name]}"]
            seconds |= {attack: run_once(words, attack, folder) for attack in ATTACKS}
        table = Results(folder).table.set_index("attack")
        for attack, cpu_seconds in seconds.items():
            n, accuracy = table.loc[attack, ["n", "accuracy"]]
            low, high = binomtest(round(accuracy * n), int(n)).proportion_ci()  # Clopper and Pearson's.
            row = {"model": name, "attack": attack, "n": int(n), "published": checkpoint.published.get(attack)}
            row |= {"accuracy": accuracy, "accuracy_low": low, "accuracy_high": high, "cpu_seconds": cpu_seconds}
            if attack == "apgd":
                row |= share_of_gap_closed(folder)
            rows.append(row)
    published = pd.DataFrame(rows).round(4)
    published.to_csv(RESULTS / "published.csv", index=False)
    print(published.to_string(index=False, na_rep=""))


if __name__ == "__main__":
    main()
