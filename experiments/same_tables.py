"""Checks that a change moves no number: python experiments/same_tables.py CHECKOUT_BEFORE CHECKOUT_AFTER OUT

Each checkout runs the same commands, which cover every task, in a folder of its own under OUT. Every table and JSON
file that they write for people must then be the same, byte for byte, but for the folder's name and for timings. A
checkout whose commands have all run is not run again.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

SMALL = "data=folder data.root=../images/old model.widths=[8,16] trainer.max_epochs=5 abstention.risk=0.2"
QUIET = "report.figures=false report.resamples=50"
BUNDLE = "bundle=a/bundles/swagbm+temperature"
COMMANDS = [
    f"task=study {SMALL} {QUIET} method.members=3 method.batch_size=4 attack.limit=20 ood=digits out=a",
    f"task=train {SMALL} method=evidential seed=1 out=b",
    f"task=evaluate run=b {QUIET} corruption=fog attack=fgsm tta=flip adapt=true +test_sets.new=../images/new",
    f"task=explain run=b {QUIET}",
    f"task=distill run=a distill.epochs=2 {QUIET}",
    f"task=ensemble runs=[a,b] members=2 corruption=none attack=none {QUIET} out=both",
    f"task=report runs=[a,b] {QUIET} out=compared",
    f"task=export {BUNDLE} out=alone",
    "task=calibrate bundle=alone input=../images/new out=recalibrated",
    "task=predict bundle=recalibrated input=../images/old out=labels",
    f"task=score file=labels/predictions.csv labels=a/splits.csv score.calibration=0.3 {QUIET} out=scored",
    f"task=monitor {BUNDLE} input=../images/new {QUIET} out=watch",
    "task=dashboard logger=wandb out=board",
    "task=cache",
]


def write_images(folder: Path) -> None:
    """Writes scikit-learn's digits as class folders. The new ones are fainter."""
    digits = load_digits()
    for row, (image, label) in enumerate(zip(digits.images[:1200], digits.target, strict=False)):
        part, white = ("old", 255) if row < 800 else ("new", 160)
        (path := folder / part / str(label) / f"{row}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * white / 16).astype(np.uint8)).resize((16, 16)).save(path)


def tables_of(checkout: Path, folder: Path) -> dict[str, str]:
    folder.mkdir(exist_ok=True)
    environment = os.environ | {"PYTHONPATH": str(checkout), "WANDB_MODE": "offline", "OMP_NUM_THREADS": "1"}
    if not (folder / "done").exists():
        for command in COMMANDS:
            words = [sys.executable, "-m", "calib_lightning", *command.split()]
            subprocess.run(words, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
        (folder / "done").touch()
    paths = [*folder.glob("*/*.csv"), *folder.glob("*/summary.json"), *folder.glob("*/monitor.json")]
    return {
        str(path.relative_to(folder)): path.read_text().replace(str(folder), "")
        for path in paths
        if path.name not in ("timings.csv", "history.csv")
    }


if __name__ == "__main__":
    first, second, out = (Path(argument).absolute() for argument in sys.argv[1:])
    if not (out / "images").exists():
        write_images(out / "images")
    before, after = tables_of(first, out / "before"), tables_of(second, out / "after")
    different = sorted(name for name in before | after if before.get(name) != after.get(name))
    print(
        f"{len(COMMANDS)} commands wrote {len(before)} files, of which {len(different)} differ.", *different, sep="\n"
    )
    sys.exit(bool(different))
