"""A predictor's members, of which there may be more than fit in memory."""

import copy
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self, TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call

from calib_lightning.base import copy_model, free_memory
from calib_lightning.models import FrozenBackbone, MethodNetwork, as_logits, networks_in, shared_backbone

RESIDENT_SHARE = 0.5  # Of the device's free memory. The rest is for images and activations.


_M = TypeVar("_M", bound=nn.Module)
Run = Callable[[nn.Module, Tensor], Tensor]
"""Takes pixels through a module, perhaps in batches or with a checkpoint."""


def run_at_once(module: nn.Module, pixels: Tensor) -> Tensor:
    return module(pixels) if isinstance(module, _InputOf) else as_logits(module(pixels))


def by_member(outputs: Tensor) -> Tensor:
    """A module's outputs [N, ·], or [N, M, ·] if it has members of its own → [M, N, ·]."""
    return outputs.movedim(1, 0) if outputs.ndim == 3 else outputs[None]


def _method_network(member: nn.Module) -> MethodNetwork | None:
    network = member.network if isinstance(member, OnDisk) else member
    return network if isinstance(network, MethodNetwork) else None


def passes_of(member: nn.Module) -> int:
    return own.passes if (own := _method_network(member)) else 1


class Members(nn.ModuleList):
    """Pixels [N, C, H, W] → each member's outputs [M, N, ·]. `run` makes each of the `passes` over the pixels."""

    mirrors = False  # Whether a predictor also shows them each image's mirror image.

    @property
    def count(self) -> int:
        """M. It is more than the number of modules if a user's method has members of its own."""
        return sum(own.members if (own := _method_network(member)) else 1 for member in self)

    @property
    def passes(self) -> int:
        return sum(map(passes_of, self))

    def forward(self, pixels: Tensor, run: Run = run_at_once) -> Tensor:
        return torch.cat([by_member(run(member, pixels)) for member in self])

    def first(self) -> "Members":
        return Members([self[0] if self.count == len(self) else _FirstOf(self[0])])

    def mirroring(self) -> Self:
        """The same modules, for a predictor that averages each image with its mirror image."""
        members = copy.copy(self)
        members.mirrors = True
        return members

    def replaced(self, change: Callable[[nn.Module], nn.Module]) -> Self:
        """Members of the same kind, made of other modules."""
        members = copy.copy(self)
        members._modules = {name: change(member) for name, member in self._modules.items()}
        return members


class _FirstOf(nn.Sequential):
    """The first of a module's own members."""

    def forward(self, pixels: Tensor) -> Tensor:
        return super().forward(pixels)[:, 0]

    @property
    def frozen_backbone(self) -> FrozenBackbone | None:
        return shared_backbone(self)


class _InputOf(nn.Module):
    """Pixels → what one layer of a network receives."""

    def __init__(self, network: nn.Module, layer: str) -> None:
        super().__init__()
        self.network, self.layer = network, layer

    def forward(self, pixels: Tensor) -> Tensor:
        seen: list[Tensor] = []
        with self.network.get_submodule(self.layer).register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
            self.network(pixels)
        return seen[-1]


class _SharingFeatures(Members):
    def __init__(self, members: Sequence[nn.Module], head: str) -> None:
        super().__init__(members)
        self.head = head

    @property
    def passes(self) -> int:
        return 1

    def forward(self, pixels: Tensor, run: Run = run_at_once) -> Tensor:
        features = run(_InputOf(self[0], self.head), pixels)
        return torch.stack([member.get_submodule(self.head)(features) for member in self])


@torch.no_grad()
def sharing_features(members: Sequence[nn.Module], head: str, example: Tensor) -> Members:
    """Members that differ in the layer `head` alone, and so need only one pass up to it.

    That holds unless the network goes on to change the layer's output, which the pixels `example` reveal.
    """
    shared, whole = _SharingFeatures(members, head), members[0](example)
    short = shared(example)[0]
    return shared if short.shape == whole.shape and torch.allclose(short, whole, atol=1e-5) else Members(members)


def with_weights(network: _M, weights: dict[str, Tensor]) -> _M:
    """A copy of `network` with these parameters replaced. It shares the others, and has buffers of its own."""
    own = dict(network.named_parameters())
    parameters = {id(parameter): parameter for parameter in own.values()}
    for name, value in weights.items():
        parameters[id(own[name])] = nn.Parameter(torch.empty_like(own[name]).copy_(value), requires_grad=False)
    frozen = (each.frozen_backbone for each in networks_in(network) if each.frozen_backbone)
    return copy_model(network, parameters | {id(each): each for each in frozen})


class OnDisk(nn.Module):
    """A member whose own tensors are in a mapped file, so that the system pages them in as they are used."""

    def __init__(self, network: nn.Module, tensors: dict[str, Tensor], folder: Path) -> None:
        super().__init__()
        self.network = network
        descriptor, name = tempfile.mkstemp(dir=folder, prefix=".member")
        try:
            with os.fdopen(descriptor, "wb") as file:
                torch.save(tensors, file)
            self.tensors = torch.load(name, map_location="cpu", weights_only=True, mmap=True)
        finally:
            # The mapping outlives the file's name, so nothing is left however the process ends. Windows keeps both.
            with suppress(PermissionError):
                Path(name).unlink()

    def forward(self, pixels: Tensor) -> Tensor:
        return functional_call(self.network, {name: t.to(pixels.device) for name, t in self.tensors.items()}, pixels)

    @property
    def frozen_backbone(self) -> FrozenBackbone | None:
        return shared_backbone([self.network])


@contextmanager
def paged_in(member: nn.Module, device: torch.device) -> Iterator[None]:
    """Holds a member that is on disk on the device, so that it is copied there once for many batches."""
    if not isinstance(member, OnDisk):
        yield
        return
    mapped = member.tensors
    member.tensors = {name: tensor.to(device) for name, tensor in mapped.items()}
    try:
        yield
    finally:
        member.tensors = mapped


class Offloader:
    """Keeps members on the device while there is room, and the rest on disk in `folder`."""

    def __init__(self, device: torch.device, folder: Path) -> None:
        self._device, self._folder = device, folder
        self._reserve = (1 - RESIDENT_SHARE) * free_memory(device)

    def place(self, member: nn.Module, network: nn.Module) -> nn.Module:
        """`member` is a `with_weights` copy of `network`."""
        if free_memory(self._device) > self._reserve:
            return member
        shared = {id(parameter) for parameter in network.parameters()}
        tensors = [*member.named_parameters(), *member.named_buffers()]
        return OnDisk(network, {name: t.detach() for name, t in tensors if id(t) not in shared}, self._folder)
