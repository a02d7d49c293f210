"""After AugMix, should members refresh BatchNorm on plain or on augmented images? It reads validation images only."""

from collections.abc import Iterator

import numpy as np
import torch
from evidence import RESAMPLES, Folders, Row
from sklearn.model_selection import KFold
from torch import Tensor
from torch.nn.functional import nll_loss

from calib_lightning.metrics import HEADLINE_METRICS, image_metric_terms, paired_difference, resample_headline_metrics
from calib_lightning.metrics.paired import bootstrap_image_weights
from calib_lightning.predictors import CALIBRATORS
from calib_lightning.runs import VALIDATION, PredictorInfo, RunFolder, load_checkpoint


def nll_with_temperature(log_probs: Tensor, labels: Tensor) -> float:
    """Cross-validated, since the NLL that a temperature was fitted to flatters it."""
    total = 0.0
    for seen, unseen in KFold(5, shuffle=True, random_state=0).split(labels):
        calibrated = CALIBRATORS["temperature"].fit(log_probs[seen], labels[seen])(log_probs[unseen])
        total += nll_loss(calibrated, labels[unseen], reduction="sum").item()
    return total / len(labels)


def on_corrupted_validation(run: RunFolder, predictor: PredictorInfo, labels: Tensor) -> Tensor:
    """Its log-probabilities. A run caches those of each variant, and the NLL tells them apart."""
    cached = (load_checkpoint(path) for path in (run.checkpoints / "fitted").glob(f"{predictor.name}-*.pt"))
    outputs = (each["validation"] for each in cached if "validation" in each)
    return next(each for each in outputs if abs(nll_loss(each, labels) - predictor.metadata["validation_nll"]) < 1e-5)


def rows(run: RunFolder) -> Iterator[Row]:
    """A row with augmented images also has its NLL minus that with plain ones, and half of its 95% interval."""
    with_plain_images: dict[tuple[str, str], np.ndarray] = {}
    for predictor in run.records.variants():
        record, is_augmented = run.records.load(predictor, VALIDATION), "batchnorm_augment" in predictor.settings
        labels, weights = torch.from_numpy(record.labels), bootstrap_image_weights(len(record.labels), RESAMPLES)
        corrupted = on_corrupted_validation(run, predictor, labels)
        for condition, log_probs in (("clean", torch.from_numpy(record.log_probs)), ("corrupted", corrupted)):
            (scores,) = resample_headline_metrics([image_metric_terms(log_probs.numpy(), record.labels)], weights)
            row = {"predictor": predictor.name, "batchnorm_augment": is_augmented, "condition": condition}
            row |= dict(zip(HEADLINE_METRICS, scores[:, 0], strict=True))
            row["nll_with_temperature"] = nll_with_temperature(log_probs, labels)
            if is_augmented:
                found, nll = (
                    paired_difference([scores], [with_plain_images[predictor.name, condition]]),
                    HEADLINE_METRICS.index("nll"),
                )
                row |= {"nll_change": found.mean[nll], "nll_change_margin": found.margin[nll]}
            else:
                with_plain_images[predictor.name, condition] = scores
            yield row


def main() -> None:
    folders = Folders.from_command_line(__doc__)
    folders.write("batchnorm", rows(RunFolder(folders.runs / "batchnorm/augmix-0")))


if __name__ == "__main__":
    main()
