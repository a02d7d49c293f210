"""A classifier of raw pixels: resizing and normalising them, and finding the logits among a model's outputs."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from calib_lightning.base import Resize, UserError, describe, digest, seeded, work
from calib_lightning.models.fingerprint import fixed_images, without_tf32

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


def resized(pixels: Tensor, size: int, interpolation: str) -> Tensor:
    """Resizes images [N, C, H, W] to [N, C, size, size], with antialiasing."""
    if not (pixels.requires_grad and torch.are_deterministic_algorithms_enabled()):
        return functional.interpolate(pixels, (size, size), mode=interpolation, antialias=True)
    # CUDA has no deterministic backward pass for that call. It is linear in each axis, so two products can stand in.
    with torch.autocast(pixels.device.type, enabled=False):
        rows, columns = (_resizing_matrix(side, size, interpolation).to(pixels) for side in pixels.shape[-2:])
        return rows @ pixels @ columns.T


def _resizing_matrix(side: int, size: int, interpolation: str) -> Tensor:
    """Returns the weights [size, side] that each new pixel of a row gives to the old ones."""
    return functional.interpolate(torch.eye(side)[None, None], (size, side), mode=interpolation, antialias=True)[0, 0]


@dataclass(frozen=True)
class InputSpec(Resize):
    """The input that an architecture asks for. None means that it adapts to the data."""

    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None


class Network(nn.Module):
    """Pixels [N, C, H, W] in [0, 1] → logits [N, K].

    Resizing and normalising happen in here, so that corruptions and attack budgets apply to the data's own pixels.
    """

    mean: Tensor
    std: Tensor
    frozen_backbone: "FrozenBackbone | None" = None  # If it has one, it also takes that one's features [N, D].
    freezes_batchnorm = False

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
        self.heads = [name for name in [last_linear(backbone)] if name is not None]  # Until inspection finds others.
        self.recipe: dict[str, Any] = {}  # What builds this architecture again. The catalogue fills it in.
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        return as_logits(self.outputs(pixels), self.classes)

    def inputs(self, pixels: Tensor) -> Tensor:
        """What its trained part takes."""
        return pixels if self.frozen_backbone is None or pixels.ndim == 2 else self.frozen_backbone(pixels)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.modules() if self.freezes_batchnorm else ():
            layer.training &= not isinstance(layer, _BatchNorm)
        return self

    def outputs(self, pixels: Tensor) -> object:
        """Whatever the backbone returns."""
        return self.backbone(self.normalised(pixels))

    def normalised(self, pixels: Tensor) -> Tensor:
        """What the backbone takes. This counts as a pass."""
        if not torch.compiler.is_compiling():  # A compiled graph would be tied to the count.
            work.count(len(pixels), self._parameter_count)
        if self.size is not None and pixels.shape[-2:] != (self.size, self.size):
            pixels = resized(pixels, self.size, self.interpolation)
        # Broadcasting also gives a grey image the three channels that a pretrained model needs.
        return (pixels - self.mean) / self.std

    @property
    def kind(self) -> str:
        """Return its value of `model=`. A module that came as an object counts as `custom`."""
        kind = self.recipe.get("model", {}).get("kind", "custom")
        return "custom" if kind == "python" else kind

    @property
    def is_built_in(self) -> bool:
        """Whether its architecture is ours, and so known to use every parameter in the same way at every step."""
        return self.kind not in ("timm", "transformers", "custom") and not self.recipe.keys() & {"lora", "frozen"}

    def head(self) -> str | None:
        """The name, within the backbone, of the last of the layers that make the logits."""
        return self.heads[-1] if self.heads else None

    def add_dropout(self, rate: float) -> None:
        """Before the head."""
        head = in_network(self.head())
        place = {} if self.head() == last_linear(self.backbone) else {"dropout_before": self.head()}
        self.set_submodule(head, nn.Sequential(nn.Dropout(rate), self.get_submodule(head)))
        self.recipe = self.recipe | {"added_dropout": rate} | place


def in_network(name: str | None) -> str:
    """A Network's name for what its backbone calls `name`. The empty name is the backbone itself."""
    return f"backbone.{name}" if name else "backbone"


def last_linear(model: nn.Module) -> str | None:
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
    """The outermost ones, each once."""
    if isinstance(module, Network):
        return [module]
    return list(dict.fromkeys(network for child in module.children() for network in networks_in(child)))


def device_of(model: nn.Module) -> torch.device:
    return next(chain(model.parameters(), model.buffers()), torch.empty(0)).device


def stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters and lasting buffers themselves. A tied one comes once."""
    lasting = module.state_dict().keys()
    return {name: tensor for name, tensor in (*module.named_parameters(), *module.named_buffers()) if name in lasting}


def weights_digest(module: nn.Module) -> str:
    return tensors_digest(each for each in module.state_dict().values() if isinstance(each, Tensor))


def tensors_digest(tensors: Iterable[Tensor]) -> str:
    return digest(*((each.float() if each.dtype == torch.bfloat16 else each).numpy(force=True) for each in tensors))


class FrozenBackbone(nn.Module):
    """Pixels [N, C, H, W] in [0, 1] → features [N, D]: what the network's own head would receive."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        if not network.heads:
            raise UserError("model.finetune=head needs a model whose logits come from a linear layer or a convolution")
        self.network, self.heads = network.requires_grad_(False).eval(), list(network.heads)
        self._fixed: dict[tuple[int, ...], Tensor] = {}

    def train(self, mode: bool = True) -> "FrozenBackbone":
        return super().train(False)

    def forward(self, pixels: Tensor) -> Tensor:
        seen: dict[nn.Module, Tensor] = {}
        layers = [self.network.get_submodule(in_network(name)) for name in self.heads]
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(lambda own, inputs: seen.update({own: inputs[0]})))
            self.network.outputs(pixels)
        return torch.cat([pooled(seen[layer], layer).float() for layer in layers], 1)

    def tensors(self) -> dict[str, Tensor]:
        """The network's, but for those of its own head, which change no feature."""
        unused = tuple(f"{in_network(name)}." for name in self.heads)
        return {name: each for name, each in stored_tensors(self.network).items() if not name.startswith(unused)}

    @cached_property
    def digest(self) -> str:
        """Of its weights and its architecture."""
        return digest(tensors_digest(self.tensors().values()), self.network.recipe["model"], self.heads)

    @torch.no_grad()
    def fixed_features(self, shape: Sequence[int]) -> Tensor:
        """Those of three images that are the same everywhere. They show how it behaves, and serve to try a head on."""
        if tuple(shape) not in self._fixed:
            with seeded(0), without_tf32():
                self._fixed[tuple(shape)] = self(fixed_images(shape, self.network.mean.device))
        return self._fixed[tuple(shape)]


def pooled(inputs: Tensor, layer: nn.Module) -> Tensor:
    """A head may be applied at every place of a feature map, or to every token."""
    by_channel = inputs.movedim(-1, 1) if isinstance(layer, nn.Linear) else inputs
    return by_channel.flatten(2).mean(2) if inputs.ndim > 2 else inputs
