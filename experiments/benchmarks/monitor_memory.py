"""The peak memory of `task=monitor`, for ten times the images.

The model is the default CNN, after one epoch on the digits. The images are PNG files of 32×32 noise. Memory is the
peak resident size of the whole command.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import command, start
from PIL import Image

COUNTS = 10_000, 100_000
STUDY = ["method=sgd", "trainer.max_epochs=1", "corruption=none", "attack=none", "report.figures=false"]


def write_noise(folder: Path, count: int) -> None:
    generator = np.random.default_rng(count)
    for row in range(count):
        (path := folder / str(row // 1000) / f"{row}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(256, size=(32, 32), dtype=np.uint8)).save(path)


def peak_megabytes(*settings: str) -> float:
    process = subprocess.Popen([sys.executable, "-m", "calib_lightning", *settings], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(settings)} failed")
    return usage.ru_maxrss * 1024 / 1e6  # Linux counts in kibibytes.


def main(folder: Path) -> None:
    command("-m", "calib_lightning", *STUDY, f"out={folder}/run")
    peaks = []
    for count in COUNTS:
        write_noise(images := folder / str(count), count)
        settings = f"bundle={folder}/run/bundles/sgd", f"input={images}", f"out={folder}/watch_{count}"
        peaks.append(peak_megabytes("task=monitor", *settings))
        print(f"{count:,} images: {peaks[-1]:,.0f} MB, {peaks[-1] / peaks[0]:.2f}×", flush=True)


if __name__ == "__main__":
    start(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
