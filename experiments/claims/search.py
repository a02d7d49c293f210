"""Ranks the candidates for `+experiment=recommended`. It opens no record of a test image."""

from collections.abc import Iterator
from typing import get_args

import torch
from evidence import Folders, Row
from sklearn.model_selection import KFold
from torch import Tensor, nn
from torch.nn.functional import nll_loss

from calib_lightning.base.settings import CalibratorName
from calib_lightning.predictors.calibrators import CALIBRATORS
from calib_lightning.store.checkpoints import load_checkpoint
from calib_lightning.store.conditions import VALIDATION
from calib_lightning.store.predictors import PredictorInfo
from calib_lightning.store.run import RunFolder, find_runs


def calibrator(kind: CalibratorName | None, log_probs: Tensor, labels: Tensor) -> nn.Module:
    return CALIBRATORS[kind].fit(log_probs, labels) if kind else torch.nn.Identity()


def held_out_nll(kind: CalibratorName | None, log_probs: Tensor, labels: Tensor) -> float:
    """Cross-validated, since the NLL that a calibrator was fitted to flatters the one with the most parameters."""
    total = 0.0
    for seen, unseen in KFold(5, shuffle=True, random_state=0).split(labels):
        calibrated = calibrator(kind, log_probs[seen], labels[seen])(log_probs[unseen])
        total += nll_loss(calibrated, labels[unseen], reduction="sum").item()
    return total / len(labels)


def on_corrupted_validation(run: RunFolder, predictor: PredictorInfo, labels: Tensor) -> Tensor:
    """Its log-probabilities. A run caches those of each scale that it tried, and the NLL tells them apart."""
    cached = (load_checkpoint(path) for path in (run.checkpoints / "fitted").glob(f"{predictor.name}-*.pt"))
    outputs = (each["validation"] for each in cached if "validation" in each)
    return next(each for each in outputs if abs(nll_loss(each, labels) - predictor.metadata["validation_nll"]) < 1e-5)


def candidates(run: RunFolder) -> Iterator[Row]:
    for predictor in (each for each in run.records.variants() if "+" not in each.name):
        clean = run.records.load(predictor, VALIDATION)
        labels = torch.from_numpy(clean.labels).long()
        corrupted = on_corrupted_validation(run, predictor, labels)
        for kind in (None, *get_args(CalibratorName)):
            answers = calibrator(kind, corrupted, labels)(torch.from_numpy(clean.log_probs)).argmax(1)
            yield {
                "run": run.path.name,
                "predictor": predictor.name,
                "scale": predictor.metadata.get("scale"),
                "calibrator": kind or "none",
                "training_seconds": predictor.training_seconds,
                "clean_validation_accuracy": (answers == labels).double().mean().item(),
                "corrupted_validation_nll": held_out_nll(kind, corrupted, labels),
            }


def main() -> None:
    folders = Folders.from_command_line(__doc__)
    rows = [row for run in find_runs(folders.runs / "search") for row in candidates(run)]
    folders.write("search", sorted(rows, key=lambda row: row["corrupted_validation_nll"]))


if __name__ == "__main__":
    main()
