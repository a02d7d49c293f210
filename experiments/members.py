"""The test NLL of SWAGBM against the number of its members, for the default CNN on CIFAR-10.

    python experiments/members.py CIFAR10 OUT [seed ...]

A run has 30 members. A point is the mean over 20 random subsets of them, each with a temperature of its own from the
validation images. Corrupted images are those of corruption=quick at severity 3. It writes results/members.csv, and
docs/figures/members.png.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure
from shift.common import RESULTS, publish, study
from torch.nn.functional import cross_entropy

from calib_lightning import load
from calib_lightning.corruptions import corrupt
from calib_lightning.data import to_unit
from calib_lightning.predictors import fit_temperature
from calib_lightning.report.figures import add_legend_above, figure_style

COUNTS, SUBSETS, CORRUPTED = (1, 2, 3, 5, 10, 20, 30), 20, 500
CORRUPTIONS = ("gaussian_noise", "defocus_blur", "fog", "jpeg_compression")


@torch.no_grad()
def measure(root: Path, out: Path, seed: int) -> Iterator[dict[str, object]]:
    settings = "data=cifar10", f"data.root={root}", "method.predictors=swagbm", "method.calibrators=[]", f"seed={seed}"
    splits, members = study(out, *settings), load(out / "bundles/swagbm").members
    sets = {
        name: (part.resident, torch.tensor(part.labels))
        for name, part in (("validation", splits.validation), ("clean", splits.test))
    }
    pixels, labels = (each[:CORRUPTED] for each in sets["clean"])
    sets["corrupted"] = torch.cat([corrupt(pixels, name, 3) for name in CORRUPTIONS]), labels.repeat(len(CORRUPTIONS))
    outputs = {
        name: torch.cat([members(to_unit(x)) for x in own.split(128)], 1).log_softmax(2)
        for name, (own, _) in sets.items()
    }
    generator = torch.Generator().manual_seed(0)
    for count in (each for each in COUNTS for _ in range(SUBSETS)):
        chosen = torch.randperm(len(members), generator=generator)[:count]
        pooled = {name: own[chosen].logsumexp(0) for name, own in outputs.items()}
        fitted = fit_temperature(pooled.pop("validation"), sets["validation"][1])[0]
        for name, logits in pooled.items():
            plain, scaled = (cross_entropy(logits / each, sets[name][1]).item() for each in (1, fitted))
            yield {"seed": seed, "images": name, "members": count, "nll": plain, "nll_with_temperature": scaled}


def draw(table: pd.DataFrame) -> None:
    with figure_style():
        figure, lines = Figure(figsize=(8, 3)), {}
        for axes, (name, rows) in zip(figure.subplots(1, 2), table.groupby("images"), strict=True):
            means = rows.groupby("members").mean(numeric_only=True)
            for label, column, look in (("SWAGBM", "nll", "v-"), ("With a temperature", "nll_with_temperature", "o--")):
                (lines[label],) = axes.plot(means.index, means[column], look, color="#D55E00")
            axes.set(xscale="log", xlabel="Members", ylabel="NLL", title=f"{str(name).capitalize()} images")
            axes.set_xticks(COUNTS, map(str, COUNTS))
            axes.minorticks_off()
            axes.grid(True)
        add_legend_above(figure, lines)
        figure.savefig(RESULTS.parents[1] / "docs/figures/members.png")


def main(root: Path, out: Path, seeds: list[int]) -> None:
    rows = pd.DataFrame(row for seed in seeds for row in measure(root, out / f"members_{seed}", seed))
    publish("members", table := rows.groupby(["seed", "images", "members"]).mean().reset_index())
    draw(table)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), [*map(int, sys.argv[3:])] or [0])
