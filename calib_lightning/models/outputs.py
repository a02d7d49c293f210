"""From whatever a model returns to its logits."""

from collections.abc import Mapping

import torch
from torch import Tensor

from calib_lightning.base.errors import UserError, describe

_NAMES = ("logits", "logit", "out", "output")


def as_logits(output: object, classes: int | None = None) -> Tensor:
    """[N, K] from a tensor, an object or a dict with `logits`, or a tuple. A single logit z becomes the two (0, z)."""
    logits = main_output(output, classes)
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.ndim == 2 and logits.shape[1] == 1 else logits


def main_output(output: object, classes: int | None = None) -> Tensor:
    """Among several, the first with a column for each of the `classes`. Auxiliary outputs are left out."""
    if isinstance(output, Tensor):
        if output.ndim == 1:
            return output[:, None]
        return output.flatten(1) if output.ndim == 4 and output.shape[2:] == (1, 1) else output
    for name in _NAMES:
        named = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
        if isinstance(named, Tensor):
            return main_output(named)
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else ()
    tensors = [main_output(each) for each in parts if isinstance(each, Tensor) and each.is_floating_point()]
    if not (tables := [each for each in tensors if each.ndim == 2]):
        raise UserError(
            f"the model must return logits, alone, in a tuple or under the name logits, not {describe(output)}"
        )
    widths = [each.shape[1] for each in tables]
    if classes in widths:
        return tables[widths.index(classes)]
    if classes == 2 and 1 in widths:
        return tables[widths.index(1)]
    if any(1 < width < widths[0] for width in widths) or widths[0] == 1 < max(widths):
        raise UserError(
            f"the model returns outputs of the widths {widths}: return the logits under that name, in a dict"
        )
    return tables[0]


def refuse_probabilities(outputs: Tensor) -> None:
    """A second softmax would make any model look underconfident."""
    if outputs.shape[-1] > 1 and (outputs >= 0).all() and (outputs.double().sum(-1) - 1).abs().max() < 1e-4:
        raise UserError("the model returns probabilities, and must return logits: take its softmax off")
