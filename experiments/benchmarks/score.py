"""The wall time and peak memory of `task=score`, from start-up to the report, on many rows and on many classes."""

import os
import subprocess
import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

SHAPES = (1_000_000, 10), (2_000, 10_000)


def write(folder: Path, rows: int, classes: int) -> None:
    import numpy as np
    import pandas as pd

    generator = np.random.default_rng(0)
    logits = 3 * generator.normal(size=(rows, classes)).astype(np.float32)
    labels = (logits / 1.5 + generator.gumbel(size=logits.shape)).argmax(1)
    table = pd.DataFrame(logits).add_prefix("logit_").assign(label=labels)
    table.to_csv(folder / "a.csv", index=False)
    table.to_csv(folder / "decimal_commas.csv", index=False, sep=";", decimal=",")
    table.to_parquet(folder / "a.parquet")
    np.savez(folder / "a.npz", logits=logits, labels=labels)


def main() -> None:
    for shape in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            # In another process, since a child's peak starts from its parent's.
            (writer := get_context("spawn").Process(target=write, args=(Path(folder), *shape))).start()
            writer.join()
            for file in sorted(Path(folder).iterdir()):
                start = time.perf_counter()
                command = [sys.executable, "-m", "calib_lightning", "task=score", f"file={file}", f"out={file}.out"]
                child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
                _, status, usage = os.wait4(child.pid, 0)
                assert status == 0, command
                seconds, megabytes = time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6
                print(f"{shape[0]:,} × {shape[1]:,}, {file.name}: {seconds:.1f} s, {megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
