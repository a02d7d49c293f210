"""How far the classes move a CNN's early layers: python experiments/shift/class_signal.py CIFAR10_RUN OUT

Adapting BatchNorm to a batch of one class helps the network of cifar10.py, and ruins one whose classes are tints.
`MOST_CLASS_SIGNAL` lies between the two kinds.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from common import study
from PIL import Image

from calib_lightning import load


def write_tints(folder: Path) -> None:
    generator = np.random.default_rng(0)
    for row in range(600):
        blotches = generator.normal(120, 30, (4, 4, 3)) + generator.normal(0, 10, 3) + 35 * np.eye(3)[row % 3]
        (path := folder / str(row % 3) / f"{row}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(blotches.clip(0, 255).astype(np.uint8)).resize((16, 16)).save(path)


if __name__ == "__main__":
    cifar10, out = map(Path, sys.argv[1:])
    write_tints(out / "images")
    study(out / "tints", "method=sgd", "trainer.max_epochs=6", "data=folder", f"data.root={out / 'images'}")
    study(out / "digits", "method=sgd", "trainer.max_epochs=6")
    for run in (cifar10, out / "digits", out / "tints"):
        reference = (bundle := load(run / "bundles/sgd")).reference
        shares = torch.from_numpy(reference.by_group(reference.validated.shares))
        print(f"{run.name}: {reference.moments.early_class_signal(bundle, shares):.3f}")
