"""Making the records that are missing."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor
from tqdm import tqdm

from calib_lightning._console import progress
from calib_lightning._errors import UserError
from calib_lightning.evaluation.conditions import Trial
from calib_lightning.evaluation.predict import predict
from calib_lightning.predictors.predictor import Predictor
from calib_lightning.store.records import PredictorInfo, Record, Records


@dataclass(frozen=True)
class Entry:
    """A predictor that is ready to be tested."""

    info: PredictorInfo
    predictor: Predictor


def evaluate(entries: Sequence[Entry], trials: Sequence[Trial], records: Records, batch_size: int) -> None:
    """Each condition is saved as it finishes, and only one is in memory at a time."""
    work = [(t, [entry for entry in entries if not records.has(entry.info, t.condition, t.inputs)]) for t in trials]
    work = [(trial, waiting) for trial, waiting in work if waiting]
    with progress(None, "Evaluating", total=sum(len(trial.images) for trial, _ in work), unit="image") as bar:
        for trial, waiting in work:
            bar.set_postfix_str(trial.condition.key, refresh=False)
            predictions = predict([entry.predictor for entry in waiting], _counted(trial.chunks(), bar), batch_size)
            for entry, prediction in zip(waiting, predictions, strict=True):
                if not prediction.log_probs.isfinite().all():
                    raise UserError(f"{entry.info.name} gave outputs that are not finite under {trial.condition.key}")
                uncertainties = {name: values.numpy() for name, values in prediction.uncertainties.items()}
                examples = trial.images.rows, trial.images.labels
                record = Record(trial.condition, trial.inputs, *examples, prediction.log_probs.numpy(), uncertainties)
                records.save(entry.info, record)
    records.register([entry.info for entry in entries])


def _counted(chunks: Iterable[Tensor], bar: tqdm) -> Iterator[Tensor]:
    for chunk in chunks:
        yield chunk
        bar.update(len(chunk))
