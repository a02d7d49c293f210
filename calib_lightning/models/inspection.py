"""Looking at what somebody else's model does, before any work: its outputs, its head, and whether it is random."""

import pickle
import random
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from calib_lightning.base import UserError, copy_model, describe, expecting, seeded
from calib_lightning.models.network import Network, last_linear, main_output, refuse_probabilities

_SQUASHES = {"Sigmoid": 0, "Hardsigmoid": 0, "Softmax": 0, "Tanh": -1}  # With the least that each gives. The most is 1.
RANDOM = "the model is random in evaluation mode, so another test would give other figures"
RANDOM_UNDER_ATTACK = (
    "the model is random in evaluation mode, and an attack's worst case would count its bad luck: fix its random "
    "numbers, as method=mc_dropout does"
)
_TRIES = 20  # Calls of a model that draws random numbers, before they count as having no effect.


@dataclass(frozen=True)
class Inspection:
    heads: list[str]  # The layers that make the logits, by their names in the backbone.
    squash: str | None  # What its outputs have been through, if they are no logits.

    @property
    def warnings(self) -> list[str]:
        return [f"the model ends in a {self.squash}, so as logits its outputs can never be sure"] * bool(self.squash)

    def require_logits(self) -> None:
        """Of a model that is tested as it is. One that we train learns its outputs as logits, whatever they are."""
        if self.squash and _SQUASHES[self.squash.capitalize()] == 0:
            raise UserError(f"the model returns probabilities, and must return logits: take its {self.squash} off")


def inspect_model(model: nn.Module, pixels: Tensor) -> Inspection:
    """One pass in evaluation mode, which is then followed backwards from the outputs."""
    backbone = model.backbone if isinstance(model, Network) else model
    layers: dict[Any, str] = {}  # By the node that makes their output in autograd's graph.
    with ExitStack() as hooks, seeded(0), torch.enable_grad():
        for name, layer in backbone.named_modules():
            if _weight_of(layer) is not None and not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(_noting(layers, name)))
        given = pixels.clone().requires_grad_().clone()  # A model may change its input in place.
        outputs = (
            main_output(model.outputs(given), model.classes)
            if isinstance(model, Network)
            else main_output(model(given))
        )
    refuse_probabilities(outputs)

    last, steps = _walk_back(outputs.grad_fn, layers)
    fitting = [name for name in last if len(_weight_of(backbone.get_submodule(name))) == outputs.shape[-1]]  # type: ignore[arg-type]
    heads = fitting or [name for name in last if isinstance(backbone.get_submodule(name), nn.Linear)][-1:]
    if not last and (usual := last_linear(backbone)) is not None:  # It hides its graph.
        heads = [usual]
    low, high = outputs.detach().aminmax()
    squash = next((name for name, least in _SQUASHES.items() if name in steps and least <= low <= high <= 1), None)
    return Inspection(heads, squash and squash.lower())


def _weight_of(layer: nn.Module) -> Tensor | None:
    """Of a linear or convolutional layer, or one like them."""
    weight = getattr(layer, "weight", None)
    return weight if isinstance(weight, Tensor) and weight.ndim > 1 else None


def _noting(layers: dict[Any, str], name: str) -> Callable[..., None]:
    return lambda _layer, _inputs, output: layers.update({getattr(output, "grad_fn", None): name})


def _walk_back(start: Any, layers: dict[Any, str]) -> tuple[list[str], set[str]]:
    """The first of the `layers` on each way back, in the order of their calls, and the steps before those."""
    seen, waiting = set(), [start]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [] if node in layers else [before for before, _ in node.next_functions]
    steps = {node.name().partition("Backward")[0] for node in seen if node not in layers}
    return list(dict.fromkeys(name for node, name in layers.items() if node in seen)), steps


@torch.no_grad()
def is_random(model: Callable[[Tensor], Tensor], pixels: Tensor) -> bool:
    """Whether it answers the same images differently from call to call."""

    def generators() -> object:
        own = torch.cuda.get_rng_state(pixels.device) if pixels.is_cuda else torch.get_rng_state()
        return own.tolist(), torch.get_rng_state().tolist(), pickle.dumps(np.random.get_state()), random.getstate()

    with seeded(0):
        before, first = generators(), model(pixels.clone())
        tries = 1 if generators() == before else _TRIES
        return not all(torch.allclose(model(pixels.clone()), first, 1e-4, 1e-4, equal_nan=True) for _ in range(tries))


@torch.no_grad()
def check_training_mode(network: Network, pixels: Tensor, outputs: int) -> None:
    with expecting(f"in training mode the model must take {len(pixels)} images to logits too"), seeded(0):
        if (logits := copy_model(network).train()(pixels.clone())).shape != (len(pixels), outputs):
            raise UserError(f"it gave {describe(logits)}")
