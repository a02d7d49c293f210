"""From draws of a LightningModule's weights to a predictor."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from pytorch_lightning import LightningModule
from torch import Tensor

from calib_lightning.base import UserError, copy_model, progress, seeded
from calib_lightning.posteriors import frozen_batchnorm_layers, refresh_batchnorm
from calib_lightning.predictors import Members, Predictor, copy_with_weights


def predictor_from_draws(
    module: LightningModule,
    submodule: str,
    draws: Iterable[dict[str, Tensor]],
    loader: Iterable[Any],
    count: int,
    seed: int,
    frozen: Collection[str] | None,
) -> Predictor:
    """Build a predictor with a member for each draw. Members share the weights that the draws leave out.

    Args:
        module: The module that was trained. It stays as it is.
        submodule: The attribute of `module` that the names in `draws` start from.
        draws: Each member's weights, by parameter name.
        loader: Training batches, which give each member its BatchNorm statistics.
        count: The number of draws.
        seed: Decides any shuffling and augmentation in `loader`.
        frozen: The names of the BatchNorm layers whose statistics training did not move, and which keep them. None
            takes those that the module's `train()` leaves at rest.
    """
    if count < 1:
        raise UserError(f"members must be at least 1; got {count}")
    network_name = _network_name(module, submodule)
    template = copy_model(module)
    if frozen is None:
        frozen = frozen_batchnorm_layers(copy_model(module).train())
    network_prefix = f"{network_name}." if network_name else ""
    frozen_in_network = [name.removeprefix(network_prefix) for name in frozen if name.startswith(network_prefix)]
    if isinstance(loader, Iterator):
        loader = list(loader)  # Every member needs all of it.
    draw_prefix = f"{submodule}." if submodule else ""
    members = Members()
    for weights in progress(draws, "Drawing members", total=count, unit="member"):
        drawn = copy_with_weights(template, {draw_prefix + name: value for name, value in weights.items()})
        member = drawn.get_submodule(network_name)
        with seeded(seed):  # A loader that shuffles or augments gives each member the same images.
            refresh_batchnorm(member, _inputs(loader, module), frozen_in_network)
        members.append(member)
    return Predictor(members)


def _inputs(loader: Iterable[Any], module: LightningModule) -> Iterator[Tensor]:
    """Yield each batch's inputs, without any labels, on the module's device."""
    for batch in loader:
        inputs = batch[0] if isinstance(batch, tuple | list) else batch
        yield inputs.to(module.device)


def _network_name(module: LightningModule, submodule: str) -> str:
    """Return the name of the module's part that gives logits. The empty name is the module itself."""
    if type(module).forward is not LightningModule.forward:
        return ""
    if submodule:
        return submodule
    networks = [name for name, child in module.named_children() if list(child.parameters())]
    if len(networks) != 1:
        raise UserError(f"{type(module).__name__} needs a `forward` that gives logits, or the callback a submodule=")
    return networks[0]
