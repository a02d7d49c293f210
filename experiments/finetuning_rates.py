"""Compares learning rates for pretrained weights: python experiments/finetuning_rates.py IMAGES OUT

IMAGES has class folders; the manual's figures are of PACS's cartoons. Each run has five epochs of 300 images at 64
pixels. Rates are judged by the last epoch's accuracy on 300 validation images. Test images play no part.
"""

import subprocess
import sys
from pathlib import Path

from calib_lightning.runs import RunFolder

MODELS = {
    "resnet18": ["model=timm", "model.name=resnet18.a1_in1k"],
    "dinov2": ["model=transformers", "model.name=facebook/dinov2-small"],
}
RATES = {"sgd": [(0.05, 1), (1e-3, 10)], "adam": [(1e-3, 1), (1e-4, 10)]}  # Each with its head's factor.
SMALL = ["data.limit_train=600", "data.validation=0.5", "data.holdout=0", "data.limit_test=10", "data.batch_size=16"]
SMALL += ["model.image_size=64", "trainer.max_epochs=5", "dry_run=false"]


def accuracy_of(command: list[str], run: Path) -> str:
    finished = subprocess.run([*command, f"out={run}"], capture_output=True, text=True)
    if "the loss turned NaN" in finished.stderr:
        return "diverged"
    finished.check_returncode()
    (history,) = RunFolder(run).records.read("training").values()
    return f"{history[-1]['val_accuracy']:.3f}"


if __name__ == "__main__":
    images, out = map(Path, sys.argv[1:])
    for model, settings in MODELS.items():
        for optimizer, rates in RATES.items():
            for rate, factor in rates:
                run = out / f"{model}_{optimizer}_{rate:g}"
                recipe = [f"method={optimizer}", f"optimizer.lr={rate}", f"optimizer.head_lr_factor={factor}"]
                data = ["data=folder", f"data.root={images}", *SMALL]
                command = [sys.executable, "-m", "calib_lightning", "task=train", *data, *settings, *recipe]
                print(f"{model}, {optimizer} at {rate:g}, head ×{factor}: {accuracy_of(command, run)}", flush=True)
