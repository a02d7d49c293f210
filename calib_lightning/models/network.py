"""A classifier of raw pixels: resizing and normalising them, and finding the logits among a model's outputs."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from calib_lightning.base import Resize, UserError, describe_value, digest, seeded, work
from calib_lightning.models.fingerprint import fingerprint_images, without_tf32

_LOGIT_NAMES = ("logits", "logit", "out", "output")  # The keys and attributes under which models return logits.


def as_logits(output: object, classes: int | None = None) -> Tensor:
    """Return the logits [N, K] in a model's output: a tensor, a tuple, or an object or a dict with `logits`.

    A single logit z becomes the two (0, z).
    """
    logits = main_output(output, classes)
    if logits.ndim == 2 and logits.shape[1] == 1:
        return torch.cat([torch.zeros_like(logits), logits], 1)
    return logits


def main_output(output: object, classes: int | None = None) -> Tensor:
    """Return the tensor that holds the logits in a model's output, and leave out any auxiliary outputs.

    Among several without a telling name, that is the first with a column for each of the `classes`.
    """
    if isinstance(output, Tensor):
        if output.ndim == 1:
            return output[:, None]
        return output.flatten(1) if output.ndim == 4 and output.shape[2:] == (1, 1) else output
    for name in _LOGIT_NAMES:
        named = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
        if isinstance(named, Tensor):
            return main_output(named)
    parts: Iterable[object] = ()
    if isinstance(output, Mapping):
        parts = output.values()
    elif isinstance(output, tuple | list):
        parts = output
    tensors = [main_output(part) for part in parts if isinstance(part, Tensor) and part.is_floating_point()]
    matrices = [tensor for tensor in tensors if tensor.ndim == 2]
    if not matrices:
        raise UserError(
            f"the model must return logits, alone, in a tuple or under the name logits, not {describe_value(output)}"
        )
    widths = [matrix.shape[1] for matrix in matrices]
    if classes in widths:
        return matrices[widths.index(classes)]
    if classes == 2 and 1 in widths:
        return matrices[widths.index(1)]
    first_may_be_features = any(1 < width < widths[0] for width in widths)
    first_may_be_a_score = widths[0] == 1 and max(widths) > 1
    if first_may_be_features or first_may_be_a_score:
        raise UserError(
            f"the model returns outputs of the widths {widths}: return the logits under that name, in a dict"
        )
    return matrices[0]


def refuse_probabilities(outputs: Tensor) -> None:
    """Refuse outputs [N, K] that are probabilities. A second softmax would make any model look underconfident."""
    if outputs.shape[-1] > 1 and (outputs >= 0).all() and (outputs.double().sum(-1) - 1).abs().max() < 1e-4:
        raise UserError("the model returns probabilities, and must return logits: take its softmax off")


def resize_pixels(pixels: Tensor, size: int, interpolation: str) -> Tensor:
    """Resize images [N, C, H, W] to [N, C, size, size], with antialiasing."""
    if not (pixels.requires_grad and torch.are_deterministic_algorithms_enabled()):
        return functional.interpolate(pixels, (size, size), mode=interpolation, antialias=True)
    # CUDA has no deterministic backward pass for that call. It is linear in each axis, so two products can stand in.
    with torch.autocast(pixels.device.type, enabled=False):
        rows, columns = (_resizing_matrix(side, size, interpolation).to(pixels) for side in pixels.shape[-2:])
        return rows @ pixels @ columns.T


def _resizing_matrix(side: int, size: int, interpolation: str) -> Tensor:
    """Return the weights [size, side] that each new pixel of a row gives to the old ones."""
    return functional.interpolate(torch.eye(side)[None, None], (size, side), mode=interpolation, antialias=True)[0, 0]


@dataclass(frozen=True)
class InputSpec(Resize):
    """The input that an architecture asks for. None means that it adapts to the data."""

    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None


class Network(nn.Module):
    """A classifier from pixels [N, C, H, W] in [0, 1] to logits [N, K].

    Resizing and normalising happen in here, so that corruptions and attack budgets apply to the data's own pixels.
    """

    mean: Tensor
    std: Tensor
    frozen_backbone: "FrozenBackbone | None" = None  # If it has one, it also takes that one's features [N, D].
    freezes_batchnorm = False  # If so, its BatchNorm layers stay in evaluation mode while it trains.

    def __init__(
        self,
        backbone: nn.Module,
        mean: Sequence[float],
        std: Sequence[float],
        size: int | None = None,
        interpolation: str = "bilinear",
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.size = size
        self.interpolation = interpolation
        self._parameter_count = sum(parameter.numel() for parameter in backbone.parameters())
        self.classes: int | None = None  # If known, it tells the logits from the backbone's other outputs.
        head = last_linear(backbone)
        self.heads = [] if head is None else [head]  # The layers that make the logits, until inspection finds others.
        self.recipe: dict[str, Any] = {}  # What builds this architecture again. The catalogue fills it in.
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        return as_logits(self.outputs(pixels), self.classes)

    def inputs(self, pixels: Tensor) -> Tensor:
        """Return what the trained part takes: the pixels, or a frozen backbone's features [N, D] of them."""
        return pixels if self.frozen_backbone is None or are_features(pixels) else self.frozen_backbone(pixels)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.freezes_batchnorm:
            for layer in self.modules():
                if isinstance(layer, _BatchNorm):
                    layer.training = False
        return self

    def outputs(self, pixels: Tensor) -> object:
        """Return the backbone's output for raw pixels, in whatever form it has."""
        return self.backbone(self.normalised(pixels))

    def normalised(self, pixels: Tensor) -> Tensor:
        """Resize and normalise pixels for the backbone, and count them as one forward pass of work."""
        if not torch.compiler.is_compiling():  # A compiled graph would be tied to the count.
            work.count(len(pixels), self._parameter_count)
        if self.size is not None and pixels.shape[-2:] != (self.size, self.size):
            pixels = resize_pixels(pixels, self.size, self.interpolation)
        # Broadcasting also gives a grey image the three channels that a pretrained model needs.
        return (pixels - self.mean) / self.std

    @property
    def kind(self) -> str:
        """Its value of `model=`. A module that came as an object counts as `custom`."""
        kind = self.recipe.get("model", {}).get("kind", "custom")
        return "custom" if kind == "python" else kind

    @property
    def is_built_in(self) -> bool:
        """Whether its architecture is ours, and so known to use every parameter in the same way at every step."""
        return self.kind not in ("timm", "transformers", "custom") and not self.recipe.keys() & {"lora", "frozen"}

    def head(self) -> str | None:
        """Return the name, within the backbone, of the last of the layers that make the logits."""
        return self.heads[-1] if self.heads else None

    def add_dropout(self, rate: float) -> None:
        """Put dropout before the head, and note that in the recipe."""
        head = name_in_network(self.head())
        position = {} if self.head() == last_linear(self.backbone) else {"dropout_before": self.head()}
        self.set_submodule(head, nn.Sequential(nn.Dropout(rate), self.get_submodule(head)))
        self.recipe = self.recipe | {"added_dropout": rate} | position


def are_features(inputs: Tensor) -> bool:
    """Tell a frozen backbone's features [N, D] from pixels [N, C, H, W]. A head on that backbone takes either."""
    return inputs.ndim == 2


def name_in_network(name: str | None) -> str:
    """Return a Network's name for what its backbone calls `name`. The empty name is the backbone itself."""
    return f"backbone.{name}" if name else "backbone"


def last_linear(model: nn.Module) -> str | None:
    """Return the name of the model's last linear layer, in the order of definition, if it has one."""
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    return names[-1] if names else None


class SideBySide(nn.ModuleList):
    """Networks that see the same pixels. Their outputs are joined end to end."""

    def forward(self, pixels: Tensor) -> Tensor:
        return torch.cat([network(pixels) for network in self], dim=1)

    @property
    def frozen_backbone(self) -> "FrozenBackbone | None":
        return self[0].frozen_backbone  # type: ignore[return-value]


def networks_in(module: nn.Module) -> list[Network]:
    """Return the outermost `Network`s in a module, each once."""
    if isinstance(module, Network):
        return [module]
    return list(dict.fromkeys(network for child in module.children() for network in networks_in(child)))


def device_of(model: nn.Module) -> torch.device:
    """Return the device of the model's first tensor, or the default device if it has none."""
    return next(chain(model.parameters(), model.buffers()), torch.empty(0)).device


def stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's parameters and persistent buffers by name, not copied. A tied one comes once."""
    stored_names = module.state_dict().keys()
    tensors = chain(module.named_parameters(), module.named_buffers())
    return {name: tensor for name, tensor in tensors if name in stored_names}


def weights_digest(module: nn.Module) -> str:
    """Return a digest of the tensors in the module's state dict."""
    return tensors_digest(value for value in module.state_dict().values() if isinstance(value, Tensor))


def tensors_digest(tensors: Iterable[Tensor]) -> str:
    """Return a digest of the tensors' values. NumPy has no bfloat16, so that counts as float32."""
    convertible = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor for tensor in tensors)
    return digest(*(tensor.numpy(force=True) for tensor in convertible))


class FrozenBackbone(nn.Module):
    """A fixed network from pixels [N, C, H, W] in [0, 1] to features [N, D]: what its own head would receive."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        if not network.heads:
            raise UserError("model.finetune=head needs a model whose logits come from a linear layer or a convolution")
        self.network = network.requires_grad_(False).eval()
        self.heads = list(network.heads)
        self._fixed_features: dict[tuple[int, ...], Tensor] = {}  # By the images' shape.

    def train(self, mode: bool = True) -> "FrozenBackbone":
        return super().train(False)

    def forward(self, pixels: Tensor) -> Tensor:
        features: dict[str, Tensor] = {}  # By name, since torch.export hands a hook a stand-in for a shared layer.

        def keep_input(name: str, head: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            features[name] = pool_head_inputs(inputs[0], head).float()

        with ExitStack() as hooks:
            for name in self.heads:
                head = self.network.get_submodule(name_in_network(name))
                hooks.enter_context(head.register_forward_pre_hook(partial(keep_input, name)))
            self.network.outputs(pixels)
        return torch.cat([features[name] for name in self.heads], 1)

    def tensors(self) -> dict[str, Tensor]:
        """Return the network's tensors by name, except those of its own head, which change no feature."""
        head_prefixes = tuple(f"{name_in_network(name)}." for name in self.heads)
        tensors = stored_tensors(self.network)
        return {name: tensor for name, tensor in tensors.items() if not name.startswith(head_prefixes)}

    @cached_property
    def digest(self) -> str:
        """A digest of its weights and its architecture."""
        return digest(tensors_digest(self.tensors().values()), self.network.recipe["model"], self.heads)

    @torch.no_grad()
    def fixed_features(self, shape: Sequence[int]) -> Tensor:
        """Return the features [3, D] of three images of this `shape` that are the same everywhere.

        They show how the backbone behaves, and serve to try a head on.
        """
        key = tuple(shape)
        if key not in self._fixed_features:
            with seeded(0), without_tf32():
                self._fixed_features[key] = self(fingerprint_images(shape, self.network.mean.device))
        return self._fixed_features[key]


def pool_head_inputs(inputs: Tensor, layer: nn.Module) -> Tensor:
    """Average a head's `inputs` to features [N, D]. It may be applied at every place of a map, or to every token."""
    by_channel = inputs.movedim(-1, 1) if isinstance(layer, nn.Linear) else inputs
    return by_channel.flatten(2).mean(2) if inputs.ndim > 2 else inputs
