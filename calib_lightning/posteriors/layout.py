"""Which parameters a posterior covers, and where each lies in one flat vector."""

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn

from calib_lightning.base.errors import UserError

Layout = dict[str, list[int]]
"""Each parameter's shape by name, in the order of the flat vector."""


def select_parameters(model: nn.Module, patterns: str | Sequence[str] | None = None) -> dict[str, nn.Parameter]:
    """The trainable parameters, or those that the patterns name: `head`, `blocks.1[01]`, `*.bias`."""
    named = dict(model.named_parameters())
    if patterns is None:
        chosen = {name for name, parameter in named.items() if parameter.requires_grad}
    else:
        chosen = set()
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            matches = {name for name in named if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
            if not matches:
                parts = ", ".join(dict.fromkeys(name.split(".")[0] for name in named))
                raise UserError(f"no parameter matches '{pattern}'; the model's names begin with {parts}")
            chosen |= matches
    if not chosen:
        raise UserError("the posterior would cover no parameter: the model has none that is trainable")
    return {name: parameter for name, parameter in named.items() if name in chosen}


def unflatten(vector: Tensor, layout: Layout) -> dict[str, Tensor]:
    """Views of `vector` [P] in the parameters' shapes."""
    pieces = vector.split([math.prod(shape) for shape in layout.values()])
    return {name: piece.view(shape) for (name, shape), piece in zip(layout.items(), pieces, strict=True)}


def positions(layout: Layout, name: str) -> slice:
    """The part of the flat vector that holds one parameter."""
    sizes = [math.prod(shape) for shape in layout.values()]
    index = list(layout).index(name)
    return slice(sum(sizes[:index]), sum(sizes[: index + 1]))
