"""Seconds that `task=report` takes to compare 10 predictors × 120 conditions × 5 seeds, on made-up records.

python experiments/benchmarks/comparison.py [IMAGES] [FOLDER]
"""

import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

from calib_lightning.corruptions import ALL_CORRUPTIONS, SEVERITIES
from calib_lightning.runs import CLEAN, IMAGES_KEY, Condition, PredictorInfo, Record, ReportSubject, RunFolder

CLASSES, SEEDS = 10, 5
NAMES = [
    method + variant for method in ("sgd", "swa", "swag_diag", "swag", "swagbm") for variant in ("", "+temperature")
]
CONDITIONS = [
    CLEAN,
    *(
        Condition(name, level, source="generated", constants="cifar")
        for name, level in product(ALL_CORRUPTIONS, SEVERITIES)
    ),
    *(
        Condition(attack=attack, epsilon=budget / 255, threat=threat, steps=steps)
        for (attack, steps), budget, threat in product(
            [("fgsm", 1), ("pgd", 50)], [1, 2, 4, 8], ["white_box", "transfer", "one_member"]
        )
    ),
]


def write_run(run: RunFolder, seed: int, images: int) -> None:
    run.write_config({"seed": seed, "data": {"name": "made-up records"}, IMAGES_KEY: ""})
    run.records.describe(ReportSubject("", "", list(map(str, range(CLASSES))), "", (3, 32, 32)))
    infos, labels = (
        [PredictorInfo.from_stored({"name": name, "digest": str(seed), "passes": 1}) for name in NAMES],
        np.arange(images) % CLASSES,
    )
    noise = np.random.default_rng(seed).standard_normal((images, CLASSES), np.float32)
    for (place, info), condition in product(enumerate(infos), CONDITIONS):
        margin = 3 - 0.3 * condition.severity - 60 * condition.epsilon
        logits = (3 - place / 10) * (noise + margin * np.eye(CLASSES, dtype=np.float32)[labels])
        outputs = np.arange(images), labels, log_softmax(logits, axis=1)
        run.records.save(info, Record(condition, "images", *outputs, {}, {"norm": "linf"}))
    run.records.register(infos)
    run.results.touch()
    run.report.touch()


def main(images: int, folder: Path) -> None:
    for seed in range(SEEDS):
        write_run(RunFolder(folder / str(seed)), seed, images)
    began = time.perf_counter()
    command = [sys.executable, "-m", "calib_lightning", "task=report", f"runs={folder}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)  # Its tables are made up too.
    sizes = f"{len(NAMES)} predictors × {len(CONDITIONS)} conditions × {SEEDS} seeds × {images:,} images"
    print(f"{sizes}: {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]) if sys.argv[1:] else 10_000, Path(sys.argv[2] if sys.argv[2:] else scratch))
