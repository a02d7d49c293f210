"""From draws of a LightningModule's weights to a predictor."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from pytorch_lightning import LightningModule
from torch import Tensor

from calib_lightning.base import UserError, copy_model, progress, seeded
from calib_lightning.posteriors import refresh_batchnorm, resting_layers
from calib_lightning.predictors import Members, Predictor, with_weights


def predictor_from(
    module: LightningModule,
    submodule: str,
    draws: Iterable[dict[str, Tensor]],
    loader: Iterable[Any],
    count: int,
    seed: int,
    frozen: Collection[str] | None,
) -> Predictor:
    """The names in `draws` start from `submodule`. Members share the weights that the draws leave out.

    `frozen` are the module's BatchNorm layers that rested in training. None takes those that its `train()` leaves.
    """
    if count < 1:
        raise UserError(f"members must be at least 1; got {count}")
    network, template, members = _network_in(module, submodule), copy_model(module), Members()
    frozen = resting_layers(copy_model(module).train()) if frozen is None else frozen
    frozen = [name.removeprefix(f"{network}.") for name in frozen if name.startswith(f"{network}.".lstrip("."))]
    loader = list(loader) if isinstance(loader, Iterator) else loader  # Every member needs all of it.
    for weights in progress(draws, "Drawing members", total=count, unit="member"):
        drawn = with_weights(template, {f"{submodule}.{name}".lstrip("."): value for name, value in weights.items()})
        members.append(drawn.get_submodule(network))
        with seeded(seed):  # A loader that shuffles or augments gives each member the same images.
            refresh_batchnorm(members[-1], _inputs(loader, module), frozen)
    return Predictor(members)


def _inputs(loader: Iterable[Any], module: LightningModule) -> Iterator[Tensor]:
    for batch in loader:
        yield (batch[0] if isinstance(batch, tuple | list) else batch).to(module.device)


def _network_in(module: LightningModule, submodule: str) -> str:
    """The name of the part that gives logits."""
    if type(module).forward is not LightningModule.forward:
        return ""
    if submodule:
        return submodule
    if len(networks := [name for name, child in module.named_children() if list(child.parameters())]) != 1:
        raise UserError(f"{type(module).__name__} needs a `forward` that gives logits, or the callback a submodule=")
    return networks[0]
