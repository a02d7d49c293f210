"""`task=predict bundle=DIR input=PATH`: labels for a file or a folder of images."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from omegaconf import DictConfig

from calib_lightning.base.errors import UserError, one_line
from calib_lightning.base.hashing import digest
from calib_lightning.base.settings import Settings, UserPath
from calib_lightning.bundles.bundled import Bundled
from calib_lightning.bundles.load import load
from calib_lightning.data.framing import losses
from calib_lightning.data.images import Images, to_unit
from calib_lightning.data.listing import images_under
from calib_lightning.data.scan import report_damage, scan
from calib_lightning.data.sources import FileSource
from calib_lightning.evaluation.inference import InferenceSettings, chunk_size
from calib_lightning.evaluation.predict import predict
from calib_lightning.runtime.console import log, progress
from calib_lightning.store.bundles import read_manifest
from calib_lightning.store.files import write_table
from calib_lightning.tasks.overrides import own_settings
from calib_lightning.tasks.serving import Hardware, Reading, threshold_for

_COLUMNS = ["path", "label", "confidence", "uncertainty", "abstain"]


class _Request(Settings):
    bundle: UserPath
    input: UserPath
    out: UserPath | None
    threshold: float | None
    trust_code: bool
    data: Reading
    trainer: Hardware


def run(config: DictConfig) -> None:
    request = own_settings(_Request, config)
    out, source, device = _destination(request), _files(request.input), request.trainer.device()
    rows = np.arange(len(source.files))
    found = scan(source, rows)
    report_damage(list(found.damaged.values()), request.data.skip_damaged and len(found.damaged) < len(rows))

    predictor = load(request.bundle, device=device, trust_code=request.trust_code)
    preprocessing, asked = predictor.preprocessing, request.data.pixel_range
    preprocessing = replace(preprocessing, pixel_range=asked) if isinstance(asked, tuple) else preprocessing
    for warning in losses(preprocessing, found):
        log.warning("%s", warning)
    images = Images(source, found.readable(rows), preprocessing, device, 0, request.data.workers)
    table = _label(predictor, images, request)
    write_table(out, table)
    log.info("%s images, of which it abstains on %s: %s", f"{len(table):,}", f"{table['abstain'].sum():,}", out)


def _destination(request: _Request) -> Path:
    identity = digest(read_manifest(request.bundle).digest, str(request.input))[:8]
    out = request.out or Path("outputs", f"predict-{identity}").absolute()
    out = out if out.suffix.lower() == ".csv" else out / "predictions.csv"
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        if out.exists() and out.read_bytes().partition(b"\n")[0] != ",".join(_COLUMNS).encode():
            raise UserError(f"{out} exists and was not written by task=predict: choose another out=")
    except OSError as error:
        raise UserError(f"cannot write to {out}: {one_line(error)}") from error
    return out


def _files(path: Path) -> FileSource:
    if not path.exists():
        raise UserError(f"input={path} does not exist")
    root, files = (path, images_under(path)) if path.is_dir() else (path.parent, [path.name])
    if not files:
        raise UserError(f"found no images in {path}")
    return FileSource(np.zeros(len(files), np.int64), [], root, files)


def _label(predictor: Bundled, images: Images, request: _Request) -> pd.DataFrame:
    score, threshold = predictor.score, threshold_for(predictor, request.threshold)
    parts = []
    with progress(None, "Predicting", total=len(images) * predictor.passes, unit="pass") as bar:
        for pixels in images.batches(chunk_size(images)):
            (answers,) = predict([predictor], [to_unit(pixels)], InferenceSettings(request.data.eval_batch_size), bar)
            parts.append([*answers.log_probs.max(1), answers.uncertainties[score].double()])
    log_confidence, labels, uncertainty = (torch.cat(column).numpy() for column in zip(*parts, strict=True))
    paths, names = list(map(images.source.name, images.rows)), [predictor.classes[label] for label in labels]
    abstain = uncertainty > (np.inf if threshold is None else threshold)
    return pd.DataFrame(dict(zip(_COLUMNS, (paths, names, np.exp(log_confidence), uncertainty, abstain), strict=True)))
