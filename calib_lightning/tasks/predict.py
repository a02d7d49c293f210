"""`task=predict bundle=DIR input=PATH`: labels for a file or a folder of images."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from omegaconf import DictConfig

from calib_lightning.base.hashing import digest
from calib_lightning.base.settings import Rate, UserPath
from calib_lightning.bundles.bundled import Bundled
from calib_lightning.data.images import Images, to_unit
from calib_lightning.evaluation.inference import InferenceSettings, chunk_size
from calib_lightning.evaluation.predict import count_passes, predict
from calib_lightning.monitoring.assessment import FEWEST_IMAGES, assess
from calib_lightning.monitoring.sample import Sample, random_sample
from calib_lightning.monitoring.scores import required, scores_named
from calib_lightning.predictors.predictor import Predictor
from calib_lightning.runtime.console import log, progress
from calib_lightning.store.bundles import Manifest, read_manifest
from calib_lightning.store.files import csv_bytes
from calib_lightning.store.output import OutputFolder
from calib_lightning.tasks.overrides import own_settings
from calib_lightning.tasks.serving import (
    BundleRequest,
    Reading,
    read_unlabelled,
    threshold_for,
    unknown_threshold,
)


class _Request(BundleRequest):
    out: UserPath | None
    threshold: float | None
    unknown_rate: Rate
    adapt: bool
    data: Reading


def run(config: DictConfig) -> None:
    request = own_settings(_Request, config)
    manifest = read_manifest(request.bundle)
    out, inference = _destination(request, manifest), InferenceSettings(request.data.eval_batch_size)
    folder = OutputFolder(out.parent)
    folder.require_free(out.name)
    images = read_unlabelled(request.input, manifest, request.data, request.trainer.device())
    bundle = request.load_bundle()
    counts: Counter[str] = Counter()
    with folder.locked(), folder.writing(out.name) as partial, partial.open("wb") as file:
        adapted = _adapted(bundle, images, inference) if request.adapt else None
        for place, table in enumerate(_tables(bundle, adapted, images, request, inference)):
            counts.update({name: int(table[name].sum()) for name in ("abstain", "unknown")})
            file.write(csv_bytes(table, header=place == 0))
    unknown = f", and marks {counts['unknown']:,} unknown" * bool(counts["unknown"])
    log.info("%s images, of which it abstains on %s%s: %s", f"{len(images):,}", f"{counts['abstain']:,}", unknown, out)


def _destination(request: _Request, manifest: Manifest) -> Path:
    identity = digest(manifest.digest, str(request.input), *["adapt"] * request.adapt)[:8]
    out = request.out or Path("outputs", f"predict-{identity}").absolute()
    return out if out.suffix.lower() == ".csv" else out / "predictions.csv"


def _adapted(bundle: Bundled, images: Images, inference: InferenceSettings) -> Predictor | None:
    """None if adaptation declines."""
    reference = required(bundle.reference, "adapt=true")
    if len(images) < FEWEST_IMAGES:
        log.warning("adaptation declined: it takes at least %d images to show a shift", FEWEST_IMAGES)
        return None
    sample = replace(images, rows=images.rows[random_sample(len(images), images.preprocessing.shape)])
    chunks = sample.batches(chunk_size(sample))
    found = assess(bundle, reference, Sample.of(bundle, chunks, inference, sample.groups), inference)
    log.info("%s", found.sentence)
    return found.adapted().scored_by(bundle.scores) if found.changes else None


def _tables(
    bundle: Bundled, adapted: Predictor | None, images: Images, request: _Request, inference: InferenceSettings
) -> Iterator[pd.DataFrame]:
    """What is unknown is judged with no adaptation, as its rate was set."""
    threshold = threshold_for(bundle, request.threshold, is_adapted=adapted is not None)
    strange = unknown_threshold(bundle.reference, request.unknown_rate)
    plain = bundle.scored_by({} if strange is None else scores_named(["novelty"], bundle.reference))
    predictors, size = [plain, *filter(None, [adapted])], chunk_size(images)
    with progress(None, "Predicting", total=len(images) * count_passes(predictors), unit="pass") as bar:
        for start, pixels in zip(range(0, len(images), size), images.batches(size), strict=True):
            found = predict(predictors, [to_unit(pixels)], inference, bar)
            probs, uncertainty = (
                found[-1].log_probs.exp().numpy(),
                found[-1].uncertainties[bundle.score].double().numpy(),
            )
            columns = {
                "path": [*map(images.source.name, images.rows[start : start + size])],
                "label": [bundle.classes[label] for label in found[-1].log_probs.argmax(1)],
                "confidence": probs.max(axis=1),
                "uncertainty": uncertainty,
                "abstain": uncertainty > (np.inf if threshold is None else threshold),
                "unknown": np.nan if strange is None else (found[0].uncertainties["novelty"] > strange).numpy(),
            }
            yield pd.DataFrame(columns).join(pd.DataFrame(probs, columns=bundle.classes).add_prefix("prob_"))
