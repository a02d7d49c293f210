"""`+experiment=probe` on PACS (Li et al. 2017), with each domain held out in turn.

    python experiments/pacs.py PACS OUT [setting=value ...]

PACS has the layout <domain>/<class>/. All images of the other three domains make the run's data, of which a twentieth
is its own test set, and the held-out domain is a further test set. With no settings, it writes results/pacs.csv.
"""

import subprocess
import sys
from pathlib import Path

import pandas as pd

SEEDS = (0, 1, 2)  # Each has other splits too.
METRICS = ["accuracy", "balanced_accuracy", "nll", "ece"]


def main(root: Path, out: Path, settings: list[str]) -> None:
    files = sorted(root.absolute().glob("*/*/*.*"))
    images = pd.DataFrame([(path, *path.parts[-3:-1]) for path in files], columns=["path", "domain", "label"])
    out.mkdir(parents=True, exist_ok=True)
    rows = []
    for domain in images["domain"].unique():
        images[images["domain"] != domain].to_csv(table := out / f"without_{domain}.csv", index=False)
        for seed in SEEDS:
            study = [
                "+experiment=probe",
                "data=csv",
                f"data.root={table}",
                "data.test=0.05",
                "data.slice_columns=domain",
                *("data.flip=true", "data.resize=crop", "data.duplicates=keep"),
            ]
            study += [f"+test_sets.held_out={root / domain}", f"seed={seed}", f"data.split_seed={seed}"]
            study += ["corruption=none", "attack=none", "bundles=false", f"out={out}/{domain}_{seed}"]
            subprocess.run([sys.executable, "-m", "calib_lightning", *study, *settings], check=True)
            rows.append(pd.read_csv(out / f"{domain}_{seed}/results.csv").assign(domain=domain, seed=seed))
    found = pd.concat(rows)[["domain", "seed", "predictor", "shift", "n", *METRICS]]
    if not settings:
        found.to_csv(Path(__file__).parent / "results/pacs.csv", index=False, float_format="%.4f")
    means = found.pivot_table(METRICS, ["shift", "predictor"], "domain")
    for metric in METRICS:
        print(metric, means[metric].assign(mean=means[metric].mean(axis=1)).round(3), sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
