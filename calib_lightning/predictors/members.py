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

MEMBERS_MEMORY_SHARE = 0.5  # The members' share of the device's free memory. The rest is for images and activations.

_M = TypeVar("_M", bound=nn.Module)
ModuleRunner = Callable[[nn.Module, Tensor], Tensor]
"""A function that takes pixels through a module, perhaps in batches or with a checkpoint."""


def run_at_once(module: nn.Module, pixels: Tensor) -> Tensor:
    """Return the module's logits for the whole batch, or its features if it is an `_InputOf`."""
    return module(pixels) if isinstance(module, _InputOf) else as_logits(module(pixels))


def move_members_first(outputs: Tensor) -> Tensor:
    """Reshape a module's outputs [N, ·], or [N, M, ·] if it has members of its own, to [M, N, ·]."""
    return outputs.movedim(1, 0) if outputs.ndim == 3 else outputs[None]


def _method_network(member: nn.Module) -> MethodNetwork | None:
    """Return the member's network if it predicts through a user's own method, and otherwise None."""
    network = member.network if isinstance(member, OnDiskMember) else member
    return network if isinstance(network, MethodNetwork) else None


def count_member_passes(member: nn.Module) -> int:
    """Return how many forward passes one image takes in this member."""
    network = _method_network(member)
    return network.passes if network else 1


class Members(nn.ModuleList):
    """A predictor's modules, from pixels [N, C, H, W] to each member's outputs [M, N, ·]."""

    mirrors = False  # Whether a predictor also shows them each image's mirror image.

    @property
    def count(self) -> int:
        """The number of members, M. It exceeds the number of modules if a user's method has members of its own."""
        networks = [_method_network(member) for member in self]
        return sum(network.members if network else 1 for network in networks)

    @property
    def passes(self) -> int:
        """The forward passes that one image takes through them all."""
        return sum(count_member_passes(member) for member in self)

    def forward(self, pixels: Tensor, run: ModuleRunner = run_at_once) -> Tensor:
        """Return each member's outputs [M, N, ·]. `run` makes each pass over the pixels."""
        return torch.cat([move_members_first(run(member, pixels)) for member in self])

    def first(self) -> "Members":
        """Return the first member alone."""
        return Members([self[0] if self.count == len(self) else _FirstOf(self[0])])

    def mirroring(self) -> Self:
        """Return the same modules, for a predictor that averages each image with its mirror image."""
        members = copy.copy(self)
        members.mirrors = True
        return members

    def replaced(self, change: Callable[[nn.Module], nn.Module]) -> Self:
        """Return members of the same kind, with `change(module)` in place of each module."""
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
    """A module from pixels to what one layer of a network receives."""

    def __init__(self, network: nn.Module, layer: str) -> None:
        super().__init__()
        self.network = network
        self.layer = layer

    def forward(self, pixels: Tensor) -> Tensor:
        layer = self.network.get_submodule(self.layer)
        layer_inputs: list[Tensor] = []
        with layer.register_forward_pre_hook(lambda _, inputs: layer_inputs.extend(inputs)):
            self.network(pixels)
        return layer_inputs[-1]


class _SharingFeatures(Members):
    """Members that differ in the layer `head` alone. The first computes that layer's input for them all."""

    def __init__(self, members: Sequence[nn.Module], head: str) -> None:
        super().__init__(members)
        self.head = head

    @property
    def passes(self) -> int:
        return 1

    def forward(self, pixels: Tensor, run: ModuleRunner = run_at_once) -> Tensor:
        features = run(_InputOf(self[0], self.head), pixels)
        return torch.stack([member.get_submodule(self.head)(features) for member in self])


@torch.no_grad()
def share_member_features(members: Sequence[nn.Module], head: str, example: Tensor) -> Members:
    """Group members that differ in the layer `head` alone, so that they share one pass up to it.

    If the network goes on to change that layer's output, which the pixels `example` reveal, each keeps its own pass.
    """
    shared = _SharingFeatures(members, head)
    logits = members[0](example)
    head_outputs = shared(example)[0]
    if head_outputs.shape == logits.shape and torch.allclose(head_outputs, logits, atol=1e-5):
        return shared
    return Members(members)


def copy_with_weights(network: _M, weights: dict[str, Tensor]) -> _M:
    """Return a copy of `network` with these parameters replaced. It shares the others, and has its own buffers."""
    parameters = dict(network.named_parameters())
    # What the copy holds in place of each object, by that object's id. An object that stands for itself is shared.
    replacements: dict[int, object] = {id(parameter): parameter for parameter in parameters.values()}
    for name, value in weights.items():
        original = parameters[name]
        replacements[id(original)] = nn.Parameter(torch.empty_like(original).copy_(value), requires_grad=False)
    for inner in networks_in(network):
        if inner.frozen_backbone:
            replacements[id(inner.frozen_backbone)] = inner.frozen_backbone
    return copy_model(network, replacements)


class OnDiskMember(nn.Module):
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
        on_device = {name: tensor.to(pixels.device) for name, tensor in self.tensors.items()}
        return functional_call(self.network, on_device, pixels)

    @property
    def frozen_backbone(self) -> FrozenBackbone | None:
        return shared_backbone([self.network])


@contextmanager
def paged_in(member: nn.Module, device: torch.device) -> Iterator[None]:
    """Hold an `OnDiskMember`'s tensors on the device within the block, so that many batches need only one copy."""
    if not isinstance(member, OnDiskMember):
        yield
        return
    mapped = member.tensors
    member.tensors = {name: tensor.to(device) for name, tensor in mapped.items()}
    try:
        yield
    finally:
        member.tensors = mapped


class Offloader:
    """A store that keeps members on the device while there is room, and the rest on disk in `folder`."""

    def __init__(self, device: torch.device, folder: Path) -> None:
        self._device = device
        self._folder = folder
        self._reserve = (1 - MEMBERS_MEMORY_SHARE) * free_memory(device)

    def place(self, member: nn.Module, network: nn.Module) -> nn.Module:
        """Return `member` if there is room for it, and otherwise its `OnDiskMember` form.

        `member` must be a copy of `network` that shares the parameters in which the two do not differ.
        """
        if free_memory(self._device) > self._reserve:
            return member
        shared = {id(parameter) for parameter in network.parameters()}
        tensors = [*member.named_parameters(), *member.named_buffers()]
        unshared = {name: tensor.detach() for name, tensor in tensors if id(tensor) not in shared}
        return OnDiskMember(network, unshared, self._folder)
