"""The wall time of `task=score` on a million rows of ten classes, from start-up to the report, with intervals."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

ROWS, CLASSES = 1_000_000, 10


def main() -> None:
    generator = np.random.default_rng(0)
    logits = 3 * generator.normal(size=(ROWS, CLASSES)).astype(np.float32)
    labels = (logits / 1.5 + generator.gumbel(size=logits.shape)).argmax(1)
    table = pd.DataFrame(logits).add_prefix("logit_").assign(label=labels)
    writers = {
        "a.csv": lambda path: table.to_csv(path, index=False),
        "decimal_commas.csv": lambda path: table.to_csv(path, index=False, sep=";", decimal=","),
        "a.parquet": table.to_parquet,
        "a.npz": lambda path: np.savez(path, logits=logits, labels=labels),
    }
    for name, write in writers.items():
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder, name))
            start = time.perf_counter()
            command = [sys.executable, "-m", "calib_lightning", "task=score", f"file={name}"]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            print(f"{name}: {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main()
