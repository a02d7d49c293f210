"""What it costs to refresh BatchNorm on 1,000 images and not on all, in the job of study.py, over three seeds.

Each seed trains once. The same members then get their statistics both ways, and are tested on 2,000 clean images in
float32. The interval is Student's, over the seeds' differences.
"""

import io
import tempfile
from contextlib import redirect_stdout

import numpy as np
from harness import start
from scipy.stats import t
from study import JOB

from calib_lightning import study

SEEDS = 3
TESTING = ["corruption=none", "data.limit_test=2000", "trainer.precision=32-true", "bundles=false"]
TESTING += ["report.figures=false", "report.resamples=0"]
METRICS = ["nll", "accuracy", "ece"]


def main() -> None:
    settings = [*start(__doc__), *JOB, *TESTING]
    differences = []
    for seed in range(SEEDS):
        with tempfile.TemporaryDirectory() as run, redirect_stdout(io.StringIO()):  # Without the verdicts.
            few, every = (
                study(*settings, f"seed={seed}", f"method.batchnorm_images={images}", out=run).table[METRICS].iloc[0]
                for images in (1000, "null")
            )
        print(f"Seed {seed}: NLL {few['nll']:.4f} from 1,000 images, {every['nll']:.4f} from all", flush=True)
        differences.append(few - every)
    margins = t.ppf(0.975, SEEDS - 1) * np.std(differences, axis=0, ddof=1) / np.sqrt(SEEDS)
    for metric, mean, margin in zip(METRICS, np.mean(differences, axis=0), margins, strict=True):
        print(f"{metric}, 1,000 images minus all: {mean:+.4f} ± {margin:.4f}")


if __name__ == "__main__":
    main()
