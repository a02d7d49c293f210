"""`audit`: the whole report on one model, with the command line's presets."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
from torch import nn
from torch.utils.data import Dataset

from calib_lightning.analysis import AbstentionSettings
from calib_lightning.attacks import AttackSettings
from calib_lightning.base import Resize, Settings, check_settings, digest, load_preset
from calib_lightning.data import DataSettings, Images, split_dataset
from calib_lightning.evaluation import (
    CorruptionSettings,
    EvaluationPlan,
    InferenceSettings,
    NamedPredictor,
    clean_sets,
    corrupted_sets,
    function_digest,
    record_plan,
)
from calib_lightning.models import device_of, weights_digest
from calib_lightning.predictors import CALIBRATORS, Predictor
from calib_lightning.report import ReportSettings
from calib_lightning.runs import PredictorInfo, ReportSubject, RunFolder
from calib_lightning.studies.calibrating import fit_calibrator_on_images
from calib_lightning.studies.finishing import report_with_images
from calib_lightning.studies.subjects import inspect_predictor, read_images, with_normalisation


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
    """Test one model as `task=evaluate` does, with abstention, and write a report.

    Args:
        model: A module from pixels in [0, 1] to logits. A copy is tested, on the model's device.
        dataset: Pairs of an image and a label. The images are of one size, not normalised, and rounded to 8 bits.
        out: The report's folder. Called again with the same data and model, it computes only what is missing there.
        mean: The channel means of the model's normalisation, which comes after corruptions and attacks.
        std: The standard deviations of that normalisation.
        corruption: One value of the command line's `corruption=`, or several.
        attack: One value of its `attack=`, or several.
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
        "data": load_preset("data", "folder") | data,
        "corruption": load_preset("corruption", corruption),
        "attack": load_preset("attack", attack) | {"budgets": budgets, "batch_size": batch_size},
        "abstention": load_preset("abstention"),
        "report": load_preset("report") | {"images": images},
    }
    request = check_settings(_Request, groups)
    device = device_of(model)
    predictor = Predictor([with_normalisation(model, mean, std)]).float().to(device)
    source = read_images(dataset, limit, device, {"the model": predictor}, rounded=True).source
    splits = split_dataset({"test": source}, request.data, device, Resize())
    eval_sets = [*clean_sets(splits), *corrupted_sets(request.corruption, request.data, splits)]
    attacks = request.attack.chosen(len(splits.test))
    plan = EvaluationPlan(splits.test, eval_sets, attacks, request.attack, InferenceSettings(batch_size))
    warnings = inspect_predictor(predictor, splits.test, bool(attacks))

    title = f"Calibration of {type(model).__name__}"
    with run.claimed("audit", digest(splits.training_fingerprint, calibration), request.model_dump(mode="json")):
        about = ReportSubject(title, splits.description, splits.classes, "calibration", splits.test.preprocessing.shape)
        run.records.describe(replace(about, warnings=warnings, classes_setting="labels"))
        identity = function_digest(predictor, weights_digest(predictor), run.records, splits.test)
        record_plan(list(_variants(predictor, identity, splits.validation, batch_size)), plan, run.records)
        return report_with_images(run, splits, plan, request.report, request.abstention)


def _variants(predictor: Predictor, identity: str, validation: Images, batch_size: int) -> Iterator[NamedPredictor]:
    """Yield the predictor as it is and, if there are validation images, with a temperature fitted on them."""
    info = PredictorInfo("pretrained", identity, {"members": 1})
    yield NamedPredictor(info, predictor)
    if len(validation):
        fitted = fit_calibrator_on_images(predictor, validation, CALIBRATORS["temperature"], batch_size)
        info = info.calibrated("temperature", digest(info.digest, fitted.metadata), fitted.metadata, fitted.warnings)
        yield NamedPredictor(info, predictor.calibrated(fitted.module.to(validation.device)))
