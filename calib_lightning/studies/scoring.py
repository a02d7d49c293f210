"""`task=score file=F`: metrics and a report for predictions that were made elsewhere."""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from scipy.special import entr

from calib_lightning.analysis import AbstentionSettings
from calib_lightning.base import (
    CalibratorName,
    Settings,
    UserError,
    UserPath,
    blocks,
    derive_seed,
    digest,
    log,
    release_memory,
)
from calib_lightning.data import Pool, stratified_order
from calib_lightning.report import ReportSettings, publish
from calib_lightning.runs import (
    CLEAN,
    HOLDOUT,
    VALIDATION,
    About,
    Attributes,
    Condition,
    PredictorInfo,
    Record,
    RunFolder,
)
from calib_lightning.scoring import Predictions, ScoreSettings, read_predictions
from calib_lightning.studies.command import Command, Outcome

_NO_NLL = "the NLL is infinite and is left out: {}. Save logits, or more digits"
_LOWEST_LOG_PROB = -30.0  # A calibrator needs a finite input where a probability was rounded to zero.
_Variant = tuple[PredictorInfo, np.ndarray, dict[str, Any]]  # With its log-probabilities and its calibrator's state.


class _Request(Settings):
    file: UserPath
    labels: UserPath | None
    out: UserPath | None
    seed: int
    score: ScoreSettings
    abstention: AbstentionSettings
    report: ReportSettings


def run_score(command: Command) -> Outcome:
    request = command.own_settings(_Request)
    asked = [key for key in command.typed if key.startswith(("score.calibrators", "abstention."))]
    if asked and not request.score.calibration:
        raise UserError(f"{asked[0]} needs rows to be fitted on: set score.calibration, such as to 0.3")
    with ExitStack() as stack:
        folder = _record_predictions(request, stack, command.typed)  # The file's values are freed before the report.
        publish(folder, request.report, request.abstention)
    return Outcome(folder.path)


def _record_predictions(request: _Request, stack: ExitStack, typed: list[str]) -> RunFolder:
    """Returns their folder, which stays locked until the `stack` closes."""
    found = read_predictions(request.file, request.labels, request.score)
    log.info("%s", found.reading)
    pyarrow.default_memory_pool().release_unused()
    release_memory()

    order = stratified_order(found.strata, derive_seed(request.seed, "score"))
    pool = Pool.of_rows(order, found.strata, found.groups, request.seed)
    parts = zip((CLEAN, VALIDATION, HOLDOUT), pool.set_aside(request.score.calibration, "score"), strict=True)
    splits = {condition: np.sort(rows) for condition, rows in parts if len(rows)}
    inputs = (request.out and _stored_digest(RunFolder(request.out), found)) or digest(found.log_probs, found.labels)
    warnings = found.warnings + ([_NO_NLL.format(found.impossible)] if found.impossible else [])
    info = PredictorInfo("model", digest(inputs, splits[CLEAN]), warnings=warnings)
    variants: list[_Variant] = [(info, found.log_probs, {})]
    if VALIDATION in splits:
        kinds = _calibrators(request.score, found, "score.calibrators" in typed)
        variants += [_calibrated(info, kind, found, splits[VALIDATION]) for kind in kinds]

    default = Path("outputs", f"score-{re.sub(r'[^A-Za-z0-9]+', '_', request.file.stem)}-{inputs[:8]}").absolute()
    folder = RunFolder(request.out or default)
    stack.enter_context(folder.claimed("task=score", inputs, request.model_dump(mode="json", exclude={"out"})))
    for each, log_probs, _ in variants:
        for condition, rows in splits.items():
            own = log_probs if len(rows) == len(log_probs) else log_probs[rows]
            folder.records.save(each, _record(condition, inputs, rows, own, found.labels[rows]))
    folder.records.describe_images(
        {
            condition: None if found.groups is None else Attributes(rows.tolist(), found.groups[rows].tolist())
            for condition, rows in splits.items()
        }
    )
    is_wrong = np.any([log_probs.argmax(axis=1) != found.labels for _, log_probs, _ in variants], axis=0)
    for condition, rows in splits.items():
        names = {} if found.ids is None else {row: str(found.ids[row]) for row in rows[is_wrong[rows]].tolist()}
        folder.records.keep_mistaken(condition, names, {})
    kept = f" {len(order) - len(splits[CLEAN]):,} rows are kept for fitting." if VALIDATION in splits else ""
    about = About(f"Calibration of {request.file.name}", found.reading + kept, found.classes, "score.calibration")
    folder.records.describe(about)
    folder.records.write("calibrators", {each.name: state for each, _, state in variants if state})
    folder.records.register([each for each, _, _ in variants], alone=True)
    return folder


def _stored_digest(folder: RunFolder, found: Predictions) -> str | None:
    """Returns the folder's digest of these predictions, if it has them. Machines differ in a logarithm's last bit."""
    if not folder.has_something_to_lose() or folder.read_config().get("made_by") != "task=score":
        return None
    plain = (each for each in folder.records.predictors() if not each.calibrator)
    parts = [
        part for each in plain for split in (CLEAN, VALIDATION, HOLDOUT) if (part := folder.records.find(each, split))
    ]
    if sum(part.log_probs.size for part in parts) != found.log_probs.size:
        return None
    for part in parts:
        if part.log_probs.shape[1] != found.log_probs.shape[1] or (part.labels != found.labels[part.ids]).any():
            return None
        if not np.allclose(part.log_probs, found.log_probs[part.ids], rtol=1e-12, atol=1e-12):
            return None
    return parts[0].inputs


def _calibrators(settings: ScoreSettings, found: Predictions, are_typed: bool) -> list[CalibratorName]:
    if found.log_probs.shape[1] > 1 and not found.impossible:
        return settings.calibrators
    reason = found.impossible or "the file has only the answer's probability, not every class's"
    if settings.calibrators and are_typed:
        raise UserError(f"score.calibrators cannot be fitted: {reason}")
    log.info("No calibrator is fitted: %s.", reason)
    return []


def _calibrated(info: PredictorInfo, kind: CalibratorName, found: Predictions, rows: np.ndarray) -> _Variant:
    # Imported only now: torch takes seconds, and most scoring does without it.
    import torch

    from calib_lightning.predictors import CALIBRATORS, Calibration

    log_probs = torch.from_numpy(np.nan_to_num(found.log_probs, neginf=_LOWEST_LOG_PROB))
    fitted = Calibration.fit(CALIBRATORS[kind], log_probs[rows], torch.from_numpy(found.labels[rows]))
    info = info.calibrated(kind, digest(info.digest, kind), fitted.metadata, fitted.warnings)
    state = {name: tensor.tolist() for name, tensor in fitted.module.state_dict().items()}
    return info, fitted.module.double()(log_probs).numpy(), state


def _record(condition: Condition, inputs: str, rows: np.ndarray, log_probs: np.ndarray, labels: np.ndarray) -> Record:
    # Rounded, so that ties in the file stay ties.
    scores = {"one_minus_confidence": 1 - np.exp(log_probs.max(axis=1)).round(14)}
    if log_probs.shape[1] > 1:
        scores["entropy"] = np.concatenate([entr(np.exp(log_probs[some])).sum(1) for some in blocks(*log_probs.shape)])
    return Record(condition, inputs, rows, labels, log_probs, scores, {})
