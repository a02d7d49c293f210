"""What the studies of monitoring and adaptation share."""

import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from calib_lightning.base import check_settings
from calib_lightning.bundles import ServedPredictor
from calib_lightning.data import Images, Splits, make_splits, to_unit
from calib_lightning.evaluation import InferenceSettings
from calib_lightning.metrics import accuracy, ece, nll, score_detection
from calib_lightning.monitoring import Sample, select_scores
from calib_lightning.monitoring.assessment import Assessment
from calib_lightning.monitoring.sample import split_into_batches
from calib_lightning.predictors import Predictor
from calib_lightning.runs import IMAGES_KEY, RunFolder
from calib_lightning.studies.settings import RunSettings

SEEDS = (0, 1, 2)
RESULTS = Path(__file__).parents[1] / "results"
INFERENCE = InferenceSettings()
SCORES = ("one_minus_confidence", "entropy", "energy", "max_logit", "max_logit_pnorm", "mahalanobis", "novelty")
Row = dict[str, Any]


def study(out: Path, *settings: str) -> Splits:
    """Trains what is not trained yet."""
    untested = ["corruption=none", "attack=none", "report.figures=false", "report.resamples=0"]
    subprocess.run([sys.executable, "-m", "calib_lightning", *settings, *untested, f"out={out}"], check=True)
    stored = RunFolder(out).read_study()
    del stored[IMAGES_KEY]
    own = check_settings(RunSettings, stored)
    return make_splits(own.data, torch.device("cpu"), own.model.input_spec())


def resumed(path: Path, rows: Callable[[], Iterable[Row]]) -> pd.DataFrame:
    if not path.exists():
        with torch.no_grad():
            pd.DataFrame(rows()).to_csv(path, index=False)
    return pd.read_csv(path)


def probabilities(predictor: Predictor, inputs: torch.Tensor) -> np.ndarray:
    return torch.cat([predictor(batch) for batch in split_into_batches(inputs)]).double().exp().numpy()


def measured(prefix: str, probs: np.ndarray, labels: np.ndarray) -> Row:
    return {prefix + metric.__name__: metric(probs, labels) for metric in (accuracy, nll, ece)}


def judged(found: Assessment, sample: Sample, labels: np.ndarray) -> Row:
    """The estimates and the adapted predictor, beside what the labels show."""
    estimate = found.estimate()
    row = {"n": len(labels), "drift": found.drift.found, "images_changed": bool(found.drift.changed)}
    row |= {"strange": found.strange_share, "withheld": estimate is None}
    row |= dict.fromkeys(("estimate", "low", "high", "mean_confidence", "atc"), np.nan)
    if estimate:
        row |= {"estimate": estimate.accuracy, "low": estimate.low, "high": estimate.high}
        row |= {"mean_confidence": found.before.max(axis=1).mean(), "atc": estimate.estimators["atc"]}
    adapted = probabilities(found.adapted(), sample.inputs) if found.changes else found.before
    return row | measured("", found.before, labels) | measured("adapted_", adapted, labels)


def summary(rows: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Means, with each estimator's absolute error in place of its estimate, on the batches that got one."""
    errors = {f"{name}_error": (rows[name] - rows["accuracy"]).abs() for name in ("estimate", "mean_confidence", "atc")}
    covered = rows["accuracy"].between(rows["low"], rows["high"]).astype(float).mask(rows["withheld"])
    interval = {"covered": covered, "width": rows["high"] - rows["low"]}
    rows = rows.assign(**errors, **interval).drop(columns=["estimate", "low", "high", "mean_confidence", "atc"])
    groups = rows.groupby(by, sort=False)
    return groups.size().rename("batches").to_frame().join(groups.mean(numeric_only=True)).reset_index()


def detected(bundle: ServedPredictor, known: Images, unknown: Images) -> Iterable[Row]:
    """A row for each score. That of the novelty also has the shares that `task=predict` would mark as unknown."""
    assert bundle.reference is not None
    scored, scores = bundle.scored_by(select_scores(SCORES, bundle.reference)), []
    for images in (known, unknown):
        parts = [
            scored.predict(to_unit(each)) for each in split_into_batches(Sample.read(bundle, images, INFERENCE).inputs)
        ]
        scores.append({name: torch.cat([each.uncertainties[name] for each in parts]).numpy() for name in SCORES})
    threshold = bundle.reference.unknown_threshold(0.05)
    marked = {
        "known_marked": (scores[0]["novelty"] > threshold).mean(),
        "unknown_marked": (scores[1]["novelty"] > threshold).mean(),
    }
    for name in SCORES:
        yield (
            {"score": name}
            | score_detection(scores[0][name], scores[1][name], 0)
            | (marked if name == "novelty" else {})
        )


def publish(name: str, table: pd.DataFrame, folder: Path = RESULTS) -> None:
    table.to_csv(folder / f"{name}.csv", index=False, float_format="%.4f")
