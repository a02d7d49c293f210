"""`audit`: the whole report on one model, with the command line's presets."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
from torch import nn
from torch.utils.data import Dataset

from calib_lightning.analysis import AbstentionSettings, wanted_thumbnails
from calib_lightning.attacks import AttackSettings
from calib_lightning.base import Resize, Settings, checked, digest, preset
from calib_lightning.data import DataSettings, Images, split
from calib_lightning.evaluation import (
    CorruptionSettings,
    InferenceSettings,
    NamedPredictor,
    Plan,
    clean_sets,
    corrupted_sets,
    function_digest,
    keep_duplicates,
    keep_mistaken,
    record,
)
from calib_lightning.models import device_of, weights_digest
from calib_lightning.predictors import CALIBRATORS, Predictor
from calib_lightning.report import ReportSettings, publish
from calib_lightning.runs import About, PredictorInfo, RunFolder
from calib_lightning.studies.calibrating import fit_on
from calib_lightning.studies.subjects import look_at, normalised, read_images


class _Request(Settings):
    data: DataSettings
    corruption: CorruptionSettings
    attack: AttackSettings
    abstention: AbstentionSettings
    report: ReportSettings


def audit(
    model: nn.Module,
    dataset: Dataset,
    out: str | os.PathLike[str],
    *,
    mean: Sequence[float] = (0.0,),
    std: Sequence[float] = (1.0,),
    corruption: str | Sequence[str] = "quick",
    attack: str | Sequence[str] = "quick",
    budgets: Sequence[float] | None = None,
    calibration: float = 0.0,
    limit: int | None = None,
    batch_size: int = 128,
    images: bool = True,
) -> pd.DataFrame:
    """Test one model as `task=evaluate` does, with abstention, and writes a report.

    Args:
        model: A module from pixels in [0, 1] to logits. A copy is tested, on the model's device.
        dataset: Pairs of an image and a label. The images are of one size, not normalised, and rounded to 8 bits.
        out: The report's folder. Called again with the same data and model, it computes only what is missing there.
        mean, std: The model's normalisation, which comes after corruptions and attacks.
        corruption, attack: One value of the command line's, or several.
        budgets: In pixel units of [0, 1]. By default, each attack's own.
        calibration: The share of the images that is kept for a temperature and an abstention threshold.
        limit: The size of a seeded sample.
        batch_size: Images in a forward pass.
        images: False leaves every image of the data out of the report.

    Returns:
        The rows of results.csv.

    Example:
        ```python
        table = audit(model, dataset, "my_audit", mean=[0.5] * 3, std=[0.25] * 3, corruption="fog")
        print(table[["shift", "severity", "attack", "accuracy", "ece"]])
        ```
    """
    run = RunFolder(Path(out).expanduser().absolute())
    duplicates = "keep" if run.has_earlier_defaults() else "group"
    data = {"calibration": calibration, "eval_batch_size": batch_size, "duplicates": duplicates}
    groups = {
        "data": preset("data", "folder") | data,
        "corruption": preset("corruption", corruption),
        "attack": preset("attack", attack) | {"budgets": budgets, "batch_size": batch_size},
        "abstention": preset("abstention"),
        "report": preset("report") | {"images": images},
    }
    request = checked(_Request, groups)
    device = device_of(model)
    predictor = Predictor([normalised(model, mean, std)]).float().to(device)
    source = read_images(dataset, limit, device, {"the model": predictor}, rounded=True).source
    splits = split({"test": source}, request.data, device, Resize())
    eval_sets = [*clean_sets(splits), *corrupted_sets(request.corruption, request.data, splits)]
    attacks = request.attack.chosen(len(splits.test))
    plan = Plan(splits.test, eval_sets, attacks, request.attack, InferenceSettings(batch_size))
    warnings = look_at(predictor, splits.test, bool(attacks))

    title = f"Calibration of {type(model).__name__}"
    with run.claimed("audit", digest(splits.training_fingerprint, calibration), request.model_dump(mode="json")):
        about = About(title, splits.description, splits.classes, "calibration", splits.test.preprocessing.shape)
        run.records.describe(replace(about, warnings=warnings, classes_setting="labels"))
        identity = function_digest(predictor, weights_digest(predictor), run.records, splits.test)
        record(list(_variants(predictor, identity, splits.validation, batch_size)), plan, run.records)
        keep_mistaken(run.records, eval_sets, wanted_thumbnails(run.records) if images else {})
        keep_duplicates(run.records, splits, request.report.images)
        return publish(run, request.report, request.abstention)


def _variants(predictor: Predictor, identity: str, validation: Images, batch_size: int) -> Iterator[NamedPredictor]:
    """Yield the predictor as it is and, if there are validation images, with a temperature fitted on them."""
    info = PredictorInfo("pretrained", identity, {"members": 1})
    yield NamedPredictor(info, predictor)
    if len(validation):
        fitted = fit_on(predictor, validation, CALIBRATORS["temperature"], batch_size)
        info = info.calibrated("temperature", digest(info.digest, fitted.metadata), fitted.metadata, fitted.warnings)
        yield NamedPredictor(info, predictor.calibrated(fitted.module.to(validation.device)))
