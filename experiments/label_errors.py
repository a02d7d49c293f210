"""How many of CIFAR-10's confirmed label errors are among the first of label_errors.csv.

    python experiments/label_errors.py LABEL_ERRORS OUT

LABEL_ERRORS is a clone of github.com/cleanlab/label-errors (Northcutt et al. 2021), which has cross-validated
probabilities for the test set, and five people's votes on each of 275 suspects.
"""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd

if __name__ == "__main__":
    root, out = map(Path, sys.argv[1:])
    file = root / "cross_validated_predicted_probabilities/cifar10_test_set_pyx.npy"
    labels = root / "original_test_labels/cifar10_test_set_original_labels.npy"
    command = ["task=score", f"file={file}", f"labels={labels}", f"out={out}"]
    subprocess.run([sys.executable, "-m", "calib_lightning", *command], check=True)
    votes, ranked = json.loads((root / "mturk/cifar10_mturk.json").read_bytes()), pd.read_csv(out / "label_errors.csv")
    confirmed = ranked["row"].isin([each["id"] for each in votes if each["mturk"]["given"] < 3])
    print(f"Of {sum(each['mturk']['given'] < 3 for each in votes)} confirmed errors,")
    for count in (50, 100, len(votes)):
        print(f"{confirmed[:count].sum()} are among the first {count}")
    print(f"{confirmed[ranked['probably_wrong']].sum()} are among the {ranked['probably_wrong'].sum()} probably_wrong")
