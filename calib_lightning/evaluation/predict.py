"""Many predictors over one stream of images."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from tqdm import tqdm

from calib_lightning.evaluation.inference import InferenceSettings
from calib_lightning.predictors.members import passes_of
from calib_lightning.predictors.predictor import Predictor
from calib_lightning.predictors.readouts import Prediction


def count_passes(predictors: Iterable[Predictor]) -> int:
    """The forward passes that one image takes."""
    once = {each.frozen_backbone.digest if each.frozen_backbone else each.members: each.passes for each in predictors}
    return sum(once.values())


@torch.no_grad()
def predict(
    predictors: Sequence[Predictor],
    chunks: Iterable[Tensor],
    inference: InferenceSettings,
    bar: tqdm,
    per_class: bool = False,
) -> list[Prediction]:
    """Each predictor's answers, on the CPU, for `chunks` of pixels [N, C, H, W] in [0, 1]. `bar` counts forward passes.

    A chunk is made once for all predictors, and a calibrated variant reuses the outputs of the predictor before it.
    Heads on one frozen backbone share its pass, or the chunks may be its features.
    Uncertainties `per_class` are as large as the probabilities, so they are kept only if asked for.
    """

    def run(member: nn.Module, pixels: Tensor) -> Tensor:
        return inference.run(
            member, pixels, lambda batch: bar.update(len(batch) * passes_of(member) * (batch.ndim > 2))
        )

    parts: list[list[Prediction]] = [[] for _ in predictors]
    with_features = any(each.needs_features for each in predictors)
    for pixels in chunks:
        members, features = None, {}
        bar.update(len(pixels) * (pixels.ndim == 2))
        for predictor, so_far in zip(predictors, parts, strict=True):
            if predictor.members is not members:
                members, inputs = predictor.members, pixels
                if (frozen := predictor.frozen_backbone) and pixels.ndim > 2:
                    if frozen.digest not in features:
                        features[frozen.digest] = run(frozen, pixels)
                    inputs = features[frozen.digest]
                outputs = predictor.run_members(inputs, run, with_features)
            part = predictor.read_out(outputs)
            kept = _on_cpu(part.per_class) if per_class else {}
            so_far.append(Prediction(part.log_probs.cpu(), _on_cpu(part.uncertainties), kept))
    return [joined(each) for each in parts]


def _on_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def joined(parts: list[Prediction]) -> Prediction:
    return Prediction(
        torch.cat([part.log_probs for part in parts]),
        {name: torch.cat([part.uncertainties[name] for part in parts]) for name in parts[0].uncertainties},
        {name: torch.cat([part.per_class[name] for part in parts]) for name in parts[0].per_class},
    )
