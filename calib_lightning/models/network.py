"""A classifier of raw pixels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from calib_lightning.base.hashing import digest
from calib_lightning.inputs.resize import Resize
from calib_lightning.models.outputs import as_logits
from calib_lightning.models.resizing import resized
from calib_lightning.runtime import work

if TYPE_CHECKING:
    from calib_lightning.models.frozen import FrozenBackbone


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
        """Of `model=`."""
        return self.recipe.get("model", {}).get("kind", "custom")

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
