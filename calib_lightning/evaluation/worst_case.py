"""Scoring a predictor on the worst of the versions of each image that attacks have found."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from calib_lightning.attacks.attack import AttackResult, distance
from calib_lightning.attacks.plan import Planned
from calib_lightning.data.images import Images, to_unit
from calib_lightning.evaluation.inference import InferenceSettings, chunk_size
from calib_lightning.evaluation.predict import count_passes, predict
from calib_lightning.predictors.predictor import Predictor
from calib_lightning.predictors.readouts import Prediction
from calib_lightning.runtime.console import progress


@dataclass(frozen=True)
class WorstCase:
    """One predictor on its worst version of each image."""

    prediction: Prediction
    extras: dict[str, Tensor]
    clean: Tensor
    attacked: Tensor


def worst_cases(
    plan: Planned, defenders: list[Predictor], found: list[AttackResult], images: Images, batch_size: int | None
) -> Iterator[WorstCase]:
    """The worst case of each of `defenders`, which share members. The clean image is in every budget, so it counts."""
    attack, labels, rows = plan.attack, torch.from_numpy(images.labels), torch.arange(len(images))
    size, inference = chunk_size(images), InferenceSettings(batch_size)
    clean = to_unit(torch.cat([chunk.cpu() for chunk in images.batches(size)]))
    versions = [clean, *(candidate for each in found for candidate in attack.candidates_at(each, clean, plan.budget))]
    with progress(None, "Scoring", total=len(versions) * len(clean) * count_passes(defenders), leave=False) as bar:
        on_device = ((chunk.to(images.device) for chunk in version.split(size)) for version in versions)
        answers = [predict(defenders, chunks, inference, bar) for chunks in on_device]
    distances = torch.stack([distance(version, clean, attack.norm) for version in versions])  # [V, N]
    # Other attacks were checked against the budget as they ran. A minimising one fails where it needed more.
    allowed = distances <= (plan.budget if attack.minimises else torch.inf)
    zero_gradient = torch.stack([each.zero_gradient for each in found]).all(0)

    for predictions in zip(*answers, strict=True):
        log_probs = torch.stack([each.log_probs for each in predictions])  # [V, N, K]
        wrong = log_probs.argmax(2) != labels
        gains = torch.stack([attack.gain(each.double(), labels) for each in log_probs])
        # The worst version is a wrong one if there is any. Among those, the attack's own aim decides.
        eligible = allowed & (wrong | ~(wrong & allowed).any(0))
        worst = gains.masked_fill(~eligible, -torch.inf).argmax(0)

        scores, extras = {}, {"distance": distances[worst, rows], "zero_gradient": zero_gradient}
        for name, when_clean in predictions[0].uncertainties.items():
            scores[name] = torch.stack([each.uncertainties[name] for each in predictions])[worst, rows]
            extras[f"clean_{name}"] = when_clean
        extras["clean_log_probs"] = log_probs[0]
        if attack.minimises:
            extras["smallest_distance"] = distances.where(wrong, torch.inf).amin(0)
        attacked = torch.stack([versions[version][row] for row, version in enumerate(worst.tolist())])
        yield WorstCase(Prediction(log_probs[worst, rows], scores), extras, clean, attacked)
