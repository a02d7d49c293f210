"""torch-uncertainty's side of study.py, in a process of its own: `peer_study.py FOLDER`.

It reads `job.pt` there, and writes `peer.json`. Its SWAG has our members, rank and scale, and our learning rates.
"""

import json
import logging
import sys
import time
import warnings
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torch_uncertainty import TUTrainer
from torch_uncertainty.methods import SWAG
from torch_uncertainty.routines import ClassificationRoutine
from torch_uncertainty.transforms.corruption import corruption_transforms
from torchvision import transforms

from calib_lightning.models.convnets import small_cnn


class Pictures(Dataset):
    def __init__(self, pixels, labels, *steps):
        self.pixels, self.labels = pixels.permute(0, 2, 3, 1).contiguous().numpy(), labels
        self.transform = transforms.Compose(steps)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.pixels[index])).float(), self.labels[index]


def main(folder: Path) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    job = torch.load(folder / "job.pt")
    torch.manual_seed(job["seed"])
    to_tensor, normalise = transforms.ToTensor(), transforms.Normalize(job["mean"], job["std"])
    moves = transforms.RandomCrop(32, 4, padding_mode="reflect"), transforms.RandomHorizontalFlip()
    workers = {"num_workers": job["workers"], "pin_memory": torch.cuda.is_available()}
    lasting = workers | {"persistent_workers": job["workers"] > 0}
    training = DataLoader(Pictures(*job["train"], *moves, to_tensor, normalise), 64, True, drop_last=True, **lasting)
    validation = DataLoader(Pictures(*job["validation"], to_tensor, normalise), 128, **lasting)

    rates = job["rates"]
    model = SWAG(small_cnn(10, 3, job["widths"]), len(rates) // 2 - 1, 1, scale=0.5, num_estimators=job["members"])
    optimizer = torch.optim.SGD(model.parameters(), 1.0, 0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: rates[min(epoch, len(rates) - 1)])
    recipe = {"optimizer": optimizer, "lr_scheduler": schedule}
    routine = ClassificationRoutine(model, 10, torch.nn.CrossEntropyLoss(), is_ensemble=True, optim_recipe=recipe)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = TUTrainer(devices=1, max_epochs=len(rates), **quiet)
    trainer.fit(routine, training, validation)

    def nll(*corruption) -> float:
        loader = DataLoader(Pictures(*job["test"], to_tensor, *corruption, normalise), 128, **workers)
        return trainer.test(routine, loader, verbose=False)[0]["test/cls/NLL"]

    clean, began = nll(), time.perf_counter()
    for corruption in corruption_transforms:
        for severity in range(1, 6):
            nll(corruption(severity))
    found = {"nll": clean, "conditions": 5 * len(corruption_transforms), "evaluation": time.perf_counter() - began}
    (folder / "peer.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
