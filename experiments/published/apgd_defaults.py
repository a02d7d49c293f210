"""How best to spend 500 steps of `attack=apgd`, tried on the two hardened models and MNIST's training images.

    python -m experiments.published.apgd_defaults CLONES [--mnist my_copy]

Few images are near enough to the boundary to tell attacks apart. So of the first 1,000, it takes those that PGD-50
left right by the least, and counts how many of them each schedule turns wrong.
"""

import argparse
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor, nn

from calib_lightning.attacks import Pgd
from calib_lightning.attacks.attack import Attack
from calib_lightning.attacks.auto_pgd import AutoPgd
from calib_lightning.base import PerSampleRNG
from calib_lightning.data import DataLocation, find_images
from experiments.published import networks
from experiments.published.checkpoints import HARDENED, MNIST_BUDGET, RESULTS

POOL = 1000
CLOSEST = {"fast": 200, "trades": 50}
# Steps, restarts and targets.
SCHEDULES = [(100, 5, 0), (100, 3, 2), (50, 10, 0), (50, 7, 3), (50, 1, 9), (25, 20, 0), (25, 17, 3), (25, 11, 9)]


def attacked_logits(attack: Attack, model: nn.Module, pixels: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
    """Return the model's logits for these rows of the images, after the attack."""
    results = (
        attack.craft(model, pixels[batch], labels[batch], MNIST_BUDGET, PerSampleRNG(0, batch))
        for batch in rows.split(100)
    )
    return torch.cat([model(result.candidates[0]) for result in results])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clones", type=Path, help="the folder that holds the clones of docs/published.md")
    parser.add_argument("--mnist", type=Path, help="a copy of MNIST, which is otherwise downloaded")
    arguments = parser.parse_args()
    train = find_images(DataLocation(name="mnist", root=arguments.mnist))["train"]
    pixels = torch.tensor(train.pixels[:POOL]) / 255
    labels = torch.tensor(train.labels[:POOL]).long()
    common = {"budgets": [MNIST_BUDGET], "limit": None}
    pgd = Pgd(kind="pgd", steps=50, step_size=0.25, **common)

    table = pd.DataFrame(SCHEDULES, columns=["steps", "restarts", "targets"])
    schedules = [AutoPgd(kind="apgd", **schedule, **common) for schedule in table.to_dict("records")]
    for name, checkpoint in HARDENED.items():
        model = getattr(networks, checkpoint.network)().eval().requires_grad_(False)
        model.load_state_dict(torch.load(arguments.clones / checkpoint.file, map_location="cpu"))
        model.to(memory_format=torch.channels_last)
        logits = attacked_logits(pgd, model, pixels, labels, torch.arange(POOL))
        closeness = pgd.gain(logits, labels).masked_fill(logits.argmax(1) != labels, -torch.inf)
        rows = closeness.topk(CLOSEST[name]).indices
        answers = (attacked_logits(attack, model, pixels, labels, rows).argmax(1) for attack in schedules)
        table[f"{name}_of_{len(rows)}"] = [int((answer != labels[rows]).sum()) for answer in answers]
    table.to_csv(RESULTS / "apgd_defaults.csv", index=False)
    print(table.to_string(index=False))


if __name__ == "__main__":
    main()
