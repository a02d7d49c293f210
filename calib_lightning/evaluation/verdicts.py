"""Scoring a predictor on the worst of the versions of each image that attacks have found."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from calib_lightning._console import progress
from calib_lightning.attacks.attack import Attack, Crafted, distance
from calib_lightning.attacks.plan import Planned
from calib_lightning.data.images import Images, to_unit
from calib_lightning.evaluation.predict import predict
from calib_lightning.predictors.predictor import Prediction, Predictor


def worst(attack: Attack, predictions: Sequence[Prediction], labels: Tensor) -> Tensor:
    """Which of the predictions is worst for each image, [N]: a wrong one if there is any, then by the attack's aim."""
    log_probs = [prediction.log_probs.double() for prediction in predictions]
    wrong = torch.stack([each.argmax(1) != labels for each in log_probs])
    gains = torch.stack([attack.gain(each, labels) for each in log_probs])
    return gains.masked_fill(wrong.any(0) & ~wrong, -torch.inf).argmax(0)


def within_budget(plan: Planned, candidate: Tensor, clean: Tensor) -> Tensor:
    """A minimising attack fails where it needed more than the budget, and the clean image stands."""
    if not plan.attack.minimises:
        return candidate
    return torch.where(
        (distance(candidate, clean, plan.attack.norm) <= plan.budget)[:, None, None, None], candidate, clean
    )


@dataclass(frozen=True)
class Verdict:
    """One predictor on its worst version of each image."""

    prediction: Prediction
    extras: dict[str, Tensor]
    clean: Tensor
    attacked: Tensor


def judge(
    plan: Planned, defenders: list[Predictor], crafted: list[Crafted], images: Images, batch_size: int
) -> Iterator[Verdict]:
    """A verdict for each of `defenders`, which share members. The clean image is in every budget, so it counts."""
    clean, labels = (
        to_unit(torch.cat([batch.cpu() for batch in images.batches(batch_size)])),
        torch.from_numpy(images.labels),
    )
    found = [candidate for each in crafted for candidate in each.candidates]
    rows = torch.arange(len(images))

    def answers(pixels: Tensor) -> list[Prediction]:
        with progress(None, "Scoring", disable=True) as bar:
            return predict(defenders, (batch.to(images.device) for batch in pixels.split(batch_size)), batch_size, bar)

    versions = [clean, *(within_budget(plan, candidate, clean) for candidate in found)]
    by_version = [answers(version) for version in versions]
    extras = {"zero_gradient": torch.stack([each.zero_gradient for each in crafted]).all(0)}
    if plan.attack.minimises:
        fooled = [answers(version)[0].log_probs.argmax(1) != labels for version in found]
        needed = [
            distance(v, clean, plan.attack.norm).where(wrong, torch.inf) for v, wrong in zip(found, fooled, strict=True)
        ]
        extras["smallest_distance"] = torch.stack(needed).amin(0)

    for index in range(len(defenders)):
        predictions = [each[index] for each in by_version]
        choice = worst(plan.attack, predictions, labels)
        attacked = torch.stack([versions[version][row] for row, version in enumerate(choice.tolist())])
        log_probs = torch.stack([each.log_probs for each in predictions])[choice, rows]
        scores = {
            name: torch.stack([p.uncertainties[name] for p in predictions])[choice, rows]
            for name in predictions[0].uncertainties
        }
        own = extras | {
            "distance": distance(attacked, clean, plan.attack.norm),
            "clean_log_probs": predictions[0].log_probs,
        }
        own |= {f"clean_{name}": values for name, values in predictions[0].uncertainties.items()}
        yield Verdict(Prediction(log_probs, scores), own, clean, attacked)
