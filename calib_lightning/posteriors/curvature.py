"""Kronecker factors of the Gauss–Newton matrix, from laplace-torch."""

import importlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from calib_lightning.base import copy_model, error_in_one_line

# The most classes for which the exact matrix is computed. It takes a backward pass for each class.
_EXACT_UP_TO = 10  # Through many layers.
_LAST_LAYER_EXACT_UP_TO = 100  # Through the last layer alone.

_Factors = dict[str, dict[str, list[Tensor]]]
"""The "eigenvalues" and the "eigenvectors" of each parameter's Kronecker factors, by the parameter's name."""


def laplace_import_fault() -> str | None:
    """Return why laplace-torch cannot be used, or None if it can.

    What it depends on needs torch.jit, which torch 2.16 lacks.
    """
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            importlib.import_module("laplace")
    except (ImportError, AttributeError) as error:
        return f"{error_in_one_line(error)}: pip install laplace-torch 'torch==2.14.*'"
    return None


def kronecker_factor_sizes(layer: nn.Module) -> tuple[int, int]:
    """Return the sides of a linear or convolutional layer's Kronecker factors: at its outputs, and at its inputs."""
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
    """Return a KroneckerGaussian's `eigenvalues` and `eigenvectors`, for the cross-entropy summed over `images`.

    Beyond one layer and ten classes, labels drawn from the model stand in for the sum over classes. That is unbiased.
    """
    wants_closed_form = len(layers) == 1 and (classes > _LAST_LAYER_EXACT_UP_TO or laplace_import_fault())
    if wants_closed_form and (head_factors := _closed_form_of_head(network, layers[0], batches)):
        return head_factors
    if fault := laplace_import_fault():
        raise ValueError(fault)
    from laplace import KronLaplace
    from laplace.curvature import CurvlinopsGGN
    from laplace.utils import KronDecomposed

    # laplace-torch covers the trainable parameters, and flattens them with `view`.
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

    def by_name(blocks: Iterable[Iterable[Tensor]]) -> dict[str, list[Tensor]]:
        return {name: [factor.cpu() for factor in block] for name, block in zip(names, blocks, strict=True)}

    return {"eigenvalues": by_name(laplace.H.eigenvalues), "eigenvectors": by_name(laplace.H.eigenvectors)}


@torch.no_grad()
def _closed_form_of_head(network: nn.Module, name: str, batches: Iterable[tuple[Tensor, Tensor]]) -> _Factors | None:
    """Return the factors of the layer `name`, or None unless it is a linear layer whose output is the logits.

        G = Σ (diag p − p pᵀ)        A = mean(x xᵀ)

    Here x is the layer's input for an image, and p the probabilities.
    """
    head = network.get_submodule(name)
    if not isinstance(head, nn.Linear):
        return None
    at_outputs, at_inputs = (head.weight.new_zeros(side, side) for side in head.weight.shape)  # G and Σ x xᵀ
    latest: dict[str, Tensor] = {}

    def keep_latest(_head: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> None:
        latest.update(inputs=inputs[0], outputs=outputs.clone())

    images = 0
    with head.register_forward_hook(keep_latest):
        for pixels, _ in batches:
            logits = network(pixels)
            if not torch.equal(logits, latest["outputs"]):
                return None
            probs = logits.softmax(1)
            images += len(pixels)
            at_outputs.addmm_(probs.T, probs, alpha=-1).diagonal().add_(probs.sum(0))
            at_inputs.addmm_(latest["inputs"].T, latest["inputs"])
    output_factor = torch.linalg.eigh(at_outputs.cpu())
    input_factor = torch.linalg.eigh((at_inputs / images).cpu())
    blocks = {f"{name}.weight": [output_factor, input_factor]}
    if head.bias is not None:
        blocks[f"{name}.bias"] = [output_factor]
    return {
        "eigenvalues": {key: [factor.eigenvalues.clamp(min=0) for factor in block] for key, block in blocks.items()},
        "eigenvectors": {key: [factor.eigenvectors for factor in block] for key, block in blocks.items()},
    }
