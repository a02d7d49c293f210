"""Prints what `make gpu` has measured, as a Markdown table: python experiments/gpu_table.py outputs/gpu"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import torch

PUBLISHED_NLL = {"sgd": 0.33, "swa": 0.26, "swag": 0.20, "swag_diag": 0.22}  # Maddox et al. 2019, VGG16 on CIFAR-10.


def last_line(path: Path, pattern: str) -> str:
    return [line.strip() for line in path.read_text().splitlines() if re.search(pattern, line)][-1]


def clean_results(run: Path) -> pd.DataFrame:
    return pd.read_csv(run / "results.csv").query("shift == 'clean' and attack == 'none'").set_index("predictor")


def training_minutes(run: Path) -> float:
    timings = pd.read_csv(run / "timings.csv")
    return timings[timings["stage"].str.startswith("train")]["seconds"].sum() / 60


def rows(folder: Path) -> Iterator[tuple[str, str]]:
    yield "GPU tests", last_line(folder / "tests.txt", r"passed|skipped")
    _, time, memory, disk = re.split(r"\s{2,}", last_line(folder / "dry_run.txt", r"^\s+in all"))
    yield "The signature command's dry run", f"expects {time}, {memory} of memory and {disk} of disk"
    for name, row in clean_results(folder / "signature").loc[["adam", "swagbm"]].iterrows():
        yield f"Two epochs of it, `{name}`", f"accuracy {row.accuracy:.3f} and NLL {row.nll:.3f} on {row.n:,} images"
    yield "VGG16's training", f"{training_minutes(folder / 'vgg16'):.1f} minutes"
    for name, row in clean_results(folder / "vgg16").iterrows():
        published = f"; published {PUBLISHED_NLL[name]:.2f}" if name in PUBLISHED_NLL else ""
        nll = f"NLL {row.nll:.3f} ({row.nll_low:.3f} to {row.nll_high:.3f}){published}"
        yield f"VGG16, `{name}`", f"accuracy {row.accuracy:.3f}, ECE {row.ece:.3f}, {nll}"
    for benchmark in ("training", "signature"):
        for line in (folder / f"benchmark_{benchmark}.txt").read_text().splitlines():
            if re.search(r"\d m?s\b", line):
                yield f"`{benchmark}.py`", line


if __name__ == "__main__":
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
    print(f"| Step | {device}, torch {torch.__version__} |\n|---|---|")
    for step, result in rows(Path(sys.argv[1])):
        print(f"| {step} | {result} |")
