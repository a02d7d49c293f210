"""`audit`: a model and a data set that are already in memory, tested with no Hydra."""

import copy
import os
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import yaml
from torch import nn
from torch.utils.data import Dataset

from calib_lightning.attacks.plan import AttackSettings
from calib_lightning.base.errors import UserError
from calib_lightning.base.hashing import digest
from calib_lightning.base.settings import Settings
from calib_lightning.data.catalogue import DataSettings
from calib_lightning.data.datasets import read_dataset
from calib_lightning.data.images import Images, to_unit
from calib_lightning.data.sources import ArraySource
from calib_lightning.data.splits import split
from calib_lightning.evaluation.attacked import evaluate_attacks
from calib_lightning.evaluation.conditions import clean_sets
from calib_lightning.evaluation.corrupted import CorruptionSettings, corrupted_sets
from calib_lightning.evaluation.evaluate import NamedPredictor, evaluate
from calib_lightning.evaluation.inference import InferenceSettings
from calib_lightning.evaluation.predict import predict
from calib_lightning.inputs.resize import Resize
from calib_lightning.models.network import Network, refuse_probabilities, weights_digest
from calib_lightning.predictors.calibrators import Calibration, calibrator_from
from calib_lightning.predictors.predictor import Predictor
from calib_lightning.report.guarantees import AbstentionSettings
from calib_lightning.report.publish import publish
from calib_lightning.report.results import ReportSettings
from calib_lightning.runtime.console import progress
from calib_lightning.store.records import About, PredictorInfo
from calib_lightning.store.run import RunFolder
from calib_lightning.tasks.config import checked

_CONF = resources.files("calib_lightning.conf")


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
) -> pd.DataFrame:
    """Test a copy of `model` on its own device, write a report into `out`, and return the rows of results.csv.

    `dataset` gives (image, label). Its images are of one size and not normalised: `mean` and `std` do that, after
    corruptions and attacks. The share `calibration` of them is kept for a temperature and an abstention threshold.
    """
    data = {"calibration": calibration, "eval_batch_size": batch_size}
    groups = {"data": _group("data", "folder") | data, "corruption": _group("corruption", corruption)}
    groups |= {"attack": _group("attack", attack) | {"budgets": budgets, "batch_size": batch_size}}
    request = checked(_Request, groups | {name: _group(name, ()) for name in ("abstention", "report")})
    if min(std) <= 0:
        raise UserError(f"std must be positive, not {list(std)}")
    device = next(model.parameters(), torch.empty(0)).device
    predictor = Predictor([Network(copy.deepcopy(model), mean, std).float().to(device)])
    source = _source(predictor, dataset, limit, device)
    splits = split({"test": source}, request.data, device, Resize())
    eval_sets = [*clean_sets(splits), *corrupted_sets(request.corruption, request.data, splits)]
    request.attack.chosen(len(splits.test))

    run, title = RunFolder(Path(out).expanduser().absolute()), f"Calibration of {type(model).__name__}"
    with run.claimed("audit", digest(splits.training_fingerprint, calibration), request.model_dump(mode="json")):
        run.records.describe(
            About(title, splits.description, splits.classes, "calibration", splits.test.preprocessing.shape)
        )
        entries = list(_entries(predictor, splits.validation, batch_size))
        evaluate(entries, eval_sets, run.records, InferenceSettings(batch_size))
        evaluate_attacks(entries, request.attack, splits.test, run.records, batch_size, None)
        return publish(run, request.report, request.abstention)


def _group(group: str, options: str | Sequence[str]) -> dict[str, Any]:
    """What `group=[options]` gives on the command line."""
    values = yaml.safe_load(_CONF.joinpath("config.yaml").read_bytes()).get(group, {})
    for option in [options] if isinstance(options, str) else options:
        known = {path.name.removesuffix(".yaml"): path for path in _CONF.joinpath(group).iterdir()}
        if option not in known:
            raise UserError(f"{group}={option!r} is not one of {', '.join(sorted(known))}")
        values |= yaml.safe_load(known[option].read_bytes())
    return values


def _source(predictor: Predictor, dataset: Dataset, limit: int | None, device: torch.device) -> ArraySource:
    pixels, labels = read_dataset(dataset, limit)
    with torch.no_grad():
        logits = predictor.members[0](to_unit(torch.from_numpy(pixels[:1]).to(device)))
    if not isinstance(logits, torch.Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
        raise UserError("the model must return logits [N, classes], for two classes or more")
    refuse_probabilities(logits)
    if len(outside := labels[(labels < 0) | (labels >= logits.shape[1])]):
        raise UserError(f"the data set has the label {outside[0]}, and the model {logits.shape[1]} classes")
    return ArraySource(labels, [str(label) for label in range(logits.shape[1])], pixels)


def _entries(predictor: Predictor, validation: Images, batch_size: int) -> Iterator[NamedPredictor]:
    identity = weights_digest(predictor)
    yield NamedPredictor(PredictorInfo("pretrained", identity, {"members": 1}), predictor)
    if len(validation):
        with progress(None, "Validating", total=len(validation), unit="pass", leave=False) as bar:
            (answers,) = predict(
                [predictor], map(to_unit, validation.batches(batch_size)), InferenceSettings(batch_size), bar
            )
        found = Calibration.fit("temperature", answers.log_probs, torch.from_numpy(validation.labels))
        info = PredictorInfo("pretrained+temperature", digest(identity, found.metadata), found.metadata, found.warnings)
        yield NamedPredictor(info, predictor.calibrated(calibrator_from(found.state).to(validation.device)))
