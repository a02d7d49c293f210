"""Whether adaptation harms a weak model: python experiments/shift/weak_models.py OUT

Small CNNs train on scikit-learn's digits for more and more epochs. Each then adapts to 600 other digits of all classes
that are fainter, brighter or noisier. Adaptation may take that for label shift, and run away to a few classes.
`LEAST_ACCURACY_FOR_PRIOR` lies above the accuracies at which it does so here, where that guard is switched off.
"""

import sys
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

from calib_lightning import study
from calib_lightning.monitoring import assessment

SETTINGS = ["method=sgd", "method.calibrators=[]", "model.widths=[8,16]", "data.validation=0.2", "data.duplicates=keep"]
SETTINGS += ["corruption=none", "attack=none", "report.figures=false", "report.resamples=0"]

if __name__ == "__main__":
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    pixels = torch.tensor(digits.images[order, None] / 20).float().repeat_interleave(2, 2).repeat_interleave(2, 3)
    labels = torch.tensor(digits.target[order])
    new, truth = pixels[:600], labels[:600]
    noise = torch.randn(new.shape, generator=torch.Generator().manual_seed(0))
    shifted = [factor * new for factor in (0.5, 0.7, 0.85, 1.2)] + [new + deviation * noise for deviation in (0.1, 0.2)]
    guards = {"off": 0, "on": assessment.LEAST_ACCURACY_FOR_PRIOR}

    lines = []
    for epochs in (2, 3, 4, 5, 6, 8, 12):
        for seed in (0, 1):
            data, out = TensorDataset(pixels[600:], labels[600:]), Path(sys.argv[1], f"{epochs}_{seed}")
            bundle = study(*SETTINGS, f"trainer.max_epochs={epochs}", f"seed={seed}", data=data, out=out).bundle()
            line = f"validation accuracy {bundle.reference.validated.accuracy:.2f}"
            for guard, assessment.LEAST_ACCURACY_FOR_PRIOR in guards.items():
                gains = []
                for images in (each.clamp(0, 1) for each in shifted):
                    before, after = (predictor(images).argmax(1) for predictor in (bundle, bundle.adapted(images)))
                    gains.append(((after == truth).sum() - (before == truth).sum()).item() / len(truth))
                line += f"; guard {guard}: gains from {min(gains):+.2f} to {max(gains):+.2f}"
            lines.append(line)
    print(*sorted(lines), sep="\n")
