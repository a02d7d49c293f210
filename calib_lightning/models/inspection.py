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

from calib_lightning.base import UserError, copy_model, describe_value, expecting_of_user_code, seeded
from calib_lightning.models.network import Network, last_linear, main_output, refuse_probabilities

RANDOM_MODEL_WARNING = "the model is random in evaluation mode, so another test would give other figures"
RANDOM_MODEL_ATTACK_ERROR = (
    "the model is random in evaluation mode, and an attack's worst case would count its bad luck: fix its random "
    "numbers, as method=mc_dropout does"
)
# Functions that squash logits, by autograd's names, with the lowest value that each gives. The highest is always 1.
_SQUASH_MINIMA = {"Sigmoid": 0, "Hardsigmoid": 0, "Softmax": 0, "Tanh": -1}
_RANDOMNESS_TRIES = 20  # Calls of a model that draws random numbers, before they count as having no effect.


@dataclass(frozen=True)
class Inspection:
    """What one forward pass shows of a model's last layers."""

    heads: list[str]  # The layers that make the logits, by their names in the backbone.
    squash: str | None  # The function that its outputs have been through, such as "sigmoid", if they are not logits.

    @property
    def warnings(self) -> list[str]:
        if not self.squash:
            return []
        return [f"the model ends in a {self.squash}, so as logits its outputs can never be sure"]

    def require_logits(self) -> None:
        """Refuse a model that returns probabilities.

        This is for a model that is tested as it is. One that we train can learn a sigmoid's outputs as logits.
        """
        if self.squash and _SQUASH_MINIMA[self.squash.capitalize()] == 0:
            raise UserError(f"the model returns probabilities, and must return logits: take its {self.squash} off")


def inspect_model(model: nn.Module, pixels: Tensor) -> Inspection:
    """Find a model's heads, and any function that squashes its outputs. The model must be in evaluation mode.

    It makes one forward pass, and follows autograd's graph backwards from the outputs.
    """
    backbone = model.backbone if isinstance(model, Network) else model
    layer_names: dict[Any, str] = {}  # By the node that makes the layer's output in autograd's graph.
    with ExitStack() as hooks, seeded(0), torch.enable_grad():
        for name, layer in backbone.named_modules():
            if _weight_of(layer) is not None and not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(_node_recorder(layer_names, name)))
        inputs = pixels.clone().requires_grad_().clone()  # A model may change its input in place.
        if isinstance(model, Network):
            outputs = main_output(model.outputs(inputs), model.classes)
        else:
            outputs = main_output(model(inputs))
    refuse_probabilities(outputs)
    last_layers, final_operations = _walk_back(outputs.grad_fn, layer_names)
    classes = outputs.numel() // len(pixels)  # A model that ends in squeeze() gives one image no batch axis.
    return Inspection(_choose_heads(backbone, last_layers, classes), _find_squash(outputs, final_operations))


@torch.no_grad()
def is_random(model: Callable[[Tensor], Tensor], pixels: Tensor) -> bool:
    """Return whether the model answers the same images differently from call to call."""

    def generator_states() -> object:
        on_device = torch.cuda.get_rng_state(pixels.device) if pixels.is_cuda else torch.get_rng_state()
        on_cpu = torch.get_rng_state()
        return on_device.tolist(), on_cpu.tolist(), pickle.dumps(np.random.get_state()), random.getstate()

    with seeded(0):
        states_before = generator_states()
        first_outputs = model(pixels.clone())
        tries = 1 if generator_states() == states_before else _RANDOMNESS_TRIES
        return not all(
            torch.allclose(model(pixels.clone()), first_outputs, rtol=1e-4, atol=1e-4, equal_nan=True)
            for _ in range(tries)
        )


@torch.no_grad()
def check_training_mode(network: Network, pixels: Tensor, outputs: int) -> None:
    """Refuse a network that, in training mode, does not take the `pixels` to logits [N, outputs]."""
    with expecting_of_user_code(f"in training mode the model must take {len(pixels)} images to logits too"), seeded(0):
        logits = copy_model(network).train()(pixels.clone())
        if logits.shape != (len(pixels), outputs):
            raise UserError(f"it gave {describe_value(logits)}")


def _weight_of(layer: nn.Module) -> Tensor | None:
    """Return the weight of a linear or convolutional layer, or of one like them. Any other layer gives None."""
    weight = getattr(layer, "weight", None)
    return weight if isinstance(weight, Tensor) and weight.ndim > 1 else None


def _node_recorder(layer_names: dict[Any, str], name: str) -> Callable[..., None]:
    """Return a forward hook that enters `name` in `layer_names`, under the autograd node of the layer's output."""
    return lambda _layer, _inputs, output: layer_names.update({getattr(output, "grad_fn", None): name})


def _walk_back(start: Any, layer_names: dict[Any, str]) -> tuple[list[str], set[str]]:
    """Follow autograd's graph back from the node `start`, and stop each path at the first layer that it meets.

    Return the names of those layers, in the order of their calls, and of the operations between them and `start`.
    """
    visited = set()
    waiting = [start]
    while waiting:
        node = waiting.pop()
        if node is None or node in visited:
            continue
        visited.add(node)
        if node not in layer_names:
            waiting.extend(earlier for earlier, _ in node.next_functions)
    operations = {node.name().partition("Backward")[0] for node in visited if node not in layer_names}
    return list(dict.fromkeys(name for node, name in layer_names.items() if node in visited)), operations


def _choose_heads(backbone: nn.Module, last_layers: list[str], classes: int) -> list[str]:
    """Return those of the `last_layers` that have an output for each class, or else the last linear one."""
    if not last_layers:  # The model hides its graph.
        usual_head = last_linear(backbone)
        return [] if usual_head is None else [usual_head]
    layers = {name: backbone.get_submodule(name) for name in last_layers}
    heads = [name for name, layer in layers.items() if len(_weight_of(layer)) == classes]  # type: ignore[arg-type]
    return heads or [name for name, layer in layers.items() if isinstance(layer, nn.Linear)][-1:]


def _find_squash(outputs: Tensor, operations: set[str]) -> str | None:
    """Return the name of a squashing function that is among the `operations`, if the outputs lie in its range."""
    low, high = outputs.detach().aminmax()
    for name, minimum in _SQUASH_MINIMA.items():
        if name in operations and minimum <= low <= high <= 1:
            return name.lower()
    return None


@torch.no_grad()
def strides_over_one_pixel(network: nn.Module, inputs: Tensor) -> bool:
    """Tell whether a strided convolution that is wider than one pixel meets a feature map of one row or column."""
    sides: list[int] = []
    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d) and max(layer.stride) > 1 and max(layer.kernel_size) > 1:
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, maps: sides.extend(maps[0].shape[-2:])))
        network(inputs)
    return 1 in sides
