"""Kronecker factors of the Gauss–Newton matrix, from laplace-torch."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

_EXACT_UP_TO = 10  # Classes. The exact matrix takes a backward pass for each.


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
) -> dict[str, dict[str, list[Tensor]]]:
    """The `eigenvalues` and `eigenvectors` of a KroneckerGaussian, for the cross-entropy summed over `images`.

    Beyond one layer and ten classes, labels drawn from the model stand in for the sum over classes. That is unbiased.
    """
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # About its own use of torch.jit.
        from laplace import KronLaplace
        from laplace.curvature import CurvlinopsGGN
        from laplace.utils import KronDecomposed

    # It covers the trainable parameters, and flattens them with `view`.
    model = copy.deepcopy(network).eval().requires_grad_(False)
    for name in layers:
        for parameter in model.get_submodule(name).parameters(recurse=False):
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
            parameter.requires_grad_()
    sampled = len(layers) > 1 and classes > _EXACT_UP_TO
    laplace = KronLaplace(model, "classification", backend=CurvlinopsGGN, backend_kwargs={"stochastic": sampled})
    laplace.fit(cast(DataLoader, _Loader(batches, range(images))))
    assert isinstance(laplace.H, KronDecomposed)
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    return {
        part: {name: [tensor.cpu() for tensor in factors] for name, factors in zip(names, found, strict=True)}
        for part, found in (("eigenvalues", laplace.H.eigenvalues), ("eigenvectors", laplace.H.eigenvectors))
    }
