"""Kronecker factors of the Gauss–Newton matrix, from laplace-torch."""

import importlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from calib_lightning.base import copy_model, one_line

# Classes. The exact matrix takes a backward pass for each: through many layers, or through the last alone.
_EXACT_UP_TO, _LAST_LAYER_EXACT_UP_TO = 10, 100
_Factors = dict[str, dict[str, list[Tensor]]]


def library_fault() -> str | None:
    """Why laplace-torch cannot be used, if it cannot. What it depends on needs torch.jit, which torch 2.16 lacks."""
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            importlib.import_module("laplace")
    except (ImportError, AttributeError) as error:
        return f"{one_line(error)}: pip install laplace-torch 'torch==2.14.*'"
    return None


def factor_sizes(layer: nn.Module) -> tuple[int, int]:
    """The sides of a linear or convolutional layer's two factors."""
    weight = layer.get_parameter("weight")
    return len(weight), weight[0].numel()


@dataclass(frozen=True)
class _Loader:
    """What laplace-torch asks of a DataLoader. It iterates once to look at the first batch, and once to fit."""

    batches: Iterable[tuple[Tensor, Tensor]]
    dataset: range

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return iter(self.batches)


def fit_curvature(
    network: nn.Module, layers: Sequence[str], batches: Iterable[tuple[Tensor, Tensor]], images: int, classes: int
) -> _Factors:
    """The `eigenvalues` and `eigenvectors` of a KroneckerGaussian, for the cross-entropy summed over `images`.

    Beyond one layer and ten classes, labels drawn from the model stand in for the sum over classes. That is unbiased.
    """
    wants_closed_form = len(layers) == 1 and (classes > _LAST_LAYER_EXACT_UP_TO or library_fault())
    if wants_closed_form and (found := _of_head(network, layers[0], batches)):
        return found
    if fault := library_fault():
        raise ValueError(fault)
    from laplace import KronLaplace
    from laplace.curvature import CurvlinopsGGN
    from laplace.utils import KronDecomposed

    # It covers the trainable parameters, and flattens them with `view`.
    model = copy_model(network).eval().requires_grad_(False)
    for name in layers:
        for parameter in model.get_submodule(name).parameters(recurse=False):
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
            parameter.requires_grad_()
    sampled = classes > (_EXACT_UP_TO if len(layers) > 1 else _LAST_LAYER_EXACT_UP_TO)
    laplace = KronLaplace(model, "classification", backend=CurvlinopsGGN, backend_kwargs={"stochastic": sampled})
    laplace.fit(cast(DataLoader, _Loader(batches, range(images))))
    assert isinstance(laplace.H, KronDecomposed)
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    return {
        part: {name: [tensor.cpu() for tensor in factors] for name, factors in zip(names, found, strict=True)}
        for part, found in (("eigenvalues", laplace.H.eigenvalues), ("eigenvectors", laplace.H.eigenvectors))
    }


@torch.no_grad()
def _of_head(network: nn.Module, name: str, batches: Iterable[tuple[Tensor, Tensor]]) -> _Factors | None:
    """In closed form, G = Σ diag(p) − p pᵀ and A = mean(x xᵀ). None unless that linear layer's output is the logits."""
    if not isinstance(head := network.get_submodule(name), nn.Linear):
        return None
    at_outputs, at_inputs = (head.weight.new_zeros(side, side) for side in head.weight.shape)
    seen: dict[str, Tensor] = {}
    count = 0
    with head.register_forward_hook(lambda _, inputs, outputs: seen.update(inputs=inputs[0], outputs=outputs.clone())):
        for pixels, _ in batches:
            if not torch.equal(logits := network(pixels), seen["outputs"]):
                return None
            probs, count = logits.softmax(1), count + len(pixels)
            at_outputs.addmm_(probs.T, probs, alpha=-1).diagonal().add_(probs.sum(0))
            at_inputs.addmm_(seen["inputs"].T, seen["inputs"])
    both = [torch.linalg.eigh(each.cpu()) for each in (at_outputs, at_inputs / count)]
    factors = {f"{name}.weight": both} | ({} if head.bias is None else {f"{name}.bias": both[:1]})
    return {
        "eigenvalues": {key: [each.eigenvalues.clamp(min=0) for each in own] for key, own in factors.items()},
        "eigenvectors": {key: [each.eigenvectors for each in own] for key, own in factors.items()},
    }
