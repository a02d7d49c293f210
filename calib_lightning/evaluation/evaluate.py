"""Making the records that are missing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from tqdm import tqdm

from calib_lightning import _ranks
from calib_lightning._console import progress
from calib_lightning._errors import UserError
from calib_lightning._precision import resolved
from calib_lightning._work import Stopwatch
from calib_lightning.data.images import to_unit
from calib_lightning.evaluation.conditions import Trial
from calib_lightning.evaluation.pace import Pace
from calib_lightning.evaluation.predict import count_passes, predict
from calib_lightning.evaluation.shares import save_joined
from calib_lightning.predictors.predictor import Predictor
from calib_lightning.store.records import CLEAN, Condition, PredictorInfo, Record, Records
from calib_lightning.store.timings import add_timing


@dataclass(frozen=True)
class Entry:
    """A predictor that is ready to be tested."""

    info: PredictorInfo
    predictor: Predictor
    redraw: Callable[[], Predictor] | None = None  # Other members from the same posterior, if it has one.


def evaluate(entries: Sequence[Entry], trials: Sequence[Trial], records: Records, pace: Pace) -> None:
    """Each condition is saved as it finishes, and only one is in memory at a time. The first must be the clean one."""
    done = _ranks.agreed([[records.has(entry.info, t.condition, t.inputs) for entry in entries] for t in trials])
    work = [
        (t, [e for e, has in zip(entries, row, strict=True) if not has]) for t, row in zip(trials, done, strict=True)
    ]
    passes = sum(
        len(range(trial.size)[_ranks.share(trial.size)]) * count_passes(entry.predictor for entry in waiting)
        for trial, waiting in work
    )
    stopwatch = Stopwatch()
    with progress(None, "Evaluating", total=passes, unit="pass", unit_scale=True) as bar:
        for trial, waiting in work:
            if waiting:
                bar.set_postfix_str(trial.condition.key, refresh=False)
                shares = list(_evaluate_share(waiting, trial, records, pace, bar))
                save_joined(records, [entry.info for entry in waiting], shares)
                add_timing(records, _stage(trial.condition), stopwatch.lap())
            if trial is trials[0]:  # From here on, a report can be made of an evaluation that was cut short.
                records.register([entry.info for entry in entries])


def _stage(condition: Condition) -> str:
    return "outliers" if condition.is_outlier else "corruptions" if condition.severity else "clean"


def _evaluate_share(
    entries: Sequence[Entry], trial: Trial, records: Records, pace: Pace, bar: tqdm
) -> Iterator[Record]:
    if not len(images := trial.load().share()):
        return

    def chunks() -> Iterator[Tensor]:
        for index, chunk in enumerate(trial.chunks(images)):
            if index == 0 and not trial.condition.is_split:
                records.save_example(trial.condition, chunk[0].cpu().numpy())
            yield to_unit(chunk)

    labels = np.full(len(images), -1) if trial.condition.is_outlier else images.labels
    notes = trial.notes | {"precision": resolved(pace.precision, images.device)}
    predictions = predict([entry.predictor for entry in entries], chunks(), pace, bar, trial.condition == CLEAN)
    for entry, prediction in zip(entries, predictions, strict=True):
        if not prediction.log_probs.isfinite().all():
            raise UserError(f"{entry.info.name} gave outputs that are not finite under {trial.condition.key}")
        outputs = prediction.log_probs.numpy(), {name: u.numpy() for name, u in prediction.uncertainties.items()}
        extras = {f"per_class.{name}": values.numpy() for name, values in prediction.per_class.items()}
        yield Record(trial.condition, trial.inputs, images.rows, labels, *outputs, notes, extras)
