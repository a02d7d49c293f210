"""A bundle as one graph from pixels to answers, which other runtimes can run."""

import json
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from calib_lightning.base.errors import UserError, one_line
from calib_lightning.base.rng import PerSampleRNG
from calib_lightning.bundles.bundled import Bundled
from calib_lightning.models.behaviour import fixed_images

OUTPUTS = ("probabilities", "uncertainty", "abstain")
TOLERANCE = 1e-4
Runner = Callable[[Tensor], Sequence[Tensor]]
_FORMAT = 1


class Decider(nn.Module):
    """Pixels [N, C, H, W] in [0, 1] → probabilities [N, K], an uncertainty [N], and whether to abstain [N]."""

    def __init__(self, predictor: Bundled, threshold: float | None) -> None:
        super().__init__()
        largest = torch.finfo(torch.float32).max
        self.predictor, self.threshold = predictor, largest if threshold is None else min(threshold, largest)
        self._is_guaranteed = threshold is not None and threshold == getattr(predictor.abstention, "threshold", None)
        self.eval()

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        prediction = self.predictor.predict(pixels)
        uncertainty = prediction.uncertainties[self.predictor.score]
        return prediction.log_probs.exp(), uncertainty, uncertainty > self.threshold

    def metadata(self) -> dict[str, str]:
        """Each value is JSON."""
        preprocessing, guarantee = self.predictor.preprocessing, self.predictor.abstention
        values = {
            "format": _FORMAT,
            "classes": self.predictor.classes,
            "resize": {"pixel_range": None} | preprocessing.stored() | {"resized": preprocessing.resized},
            "score": self.predictor.score,
            "threshold": self.threshold,
            "guarantee": guarantee.model_dump(include={"risk", "confidence"})
            if guarantee and self._is_guaranteed
            else None,
        }
        return {name: json.dumps(value) for name, value in values.items()}

    def examples(self, count: int) -> Tensor:
        """Smooth and noisy images in turn."""
        shape = self.predictor.preprocessing.shape
        fixed = fixed_images(shape, torch.device("cpu")).roll(-1, 0)[torch.arange(count) % 3]
        return fixed.lerp(PerSampleRNG(1, torch.arange(count)).uniform(0, 1, *shape), 0.02 * count).contiguous()


@torch.no_grad()
def trace(decider: Decider) -> ExportedProgram:
    """For any number of images."""
    decider(pixels := decider.examples(2))  # Whatever a layer makes on its first call is then a constant.
    try:
        return torch.export.export(decider, (pixels,), dynamic_shapes=({0: Dim.DYNAMIC},))  # type: ignore[attr-defined]
    except Exception as error:  # A stranger's code can meet a symbolic size with any error.
        raise UserError(
            "the model cannot be traced for any number of images, as happens if its code branches on values or calls "
            f"len() of a batch. An out= with no suffix gives a bundle, which can hold it ({one_line(error):.200})"
        ) from error


@torch.no_grad()
def largest_gap(decider: Decider, run: Runner) -> float:
    """Between the exported file's answers and the bundle's, at two batch sizes that it was not traced with."""
    gaps = []
    for pixels in map(decider.examples, (1, 5)):
        (probs, scores, abstains), expected = run(pixels), decider(pixels)
        if probs.shape != expected[0].shape:
            return math.inf
        scale = expected[1].abs().clamp(min=1)
        is_clear = (expected[1] - decider.threshold).abs() > TOLERANCE * scale
        gaps += [(probs - expected[0]).abs().max(), ((scores - expected[1]).abs() / scale).max()]
        gaps.append(((abstains != expected[2]) & is_clear).float().max())
    return torch.stack(gaps).nan_to_num(math.inf).max().item()
