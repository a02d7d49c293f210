"""From a caller's models and data to predictors and images, with each tried on the other before any work."""

from collections.abc import Sequence
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from calib_lightning.base import UserError, copy_model, describe, expecting, listed
from calib_lightning.bundles import ServedPredictor
from calib_lightning.data import (
    ArraySource,
    Data,
    Images,
    Preprocessing,
    class_names_of,
    order_for_testing,
    read_dataset,
    to_unit,
)
from calib_lightning.models import (
    RANDOM,
    RANDOM_UNDER_ATTACK,
    MethodNetwork,
    Network,
    device_of,
    inspect_model,
    is_random,
    networks_in,
    refuse_probabilities,
)
from calib_lightning.predictors import Members, Predictor, run_at_once
from calib_lightning.tables import match_names

Statistics = float | Sequence[float] | Tensor
_RESIDENT_BYTES = 2e9


def normalised(model: nn.Module, mean: Statistics | None, std: Statistics | None) -> Network:
    """The model behind its normalisation."""
    means = torch.as_tensor(0.0 if mean is None else mean).flatten().tolist()
    stds = torch.as_tensor(1.0 if std is None else std).flatten().tolist()
    if min(stds) <= 0:
        raise UserError(f"std must be positive, not {stds}")
    return Network(model, means, stds)


def as_predictor(
    model: nn.Module, mean: Statistics | None, std: Statistics | None, device: str | torch.device | None
) -> Predictor:
    """In float32 on the device. `mean` and `std` go before every member that does not have ours inside already."""
    if not isinstance(model, nn.Module):
        raise UserError(f"expected an nn.Module, not {describe(model)}: Predictor(models) averages several")
    device = torch.empty(0, device=device or device_of(model)).device
    normalises = mean is not None or std is not None
    if not isinstance(model, Predictor) or type(model).forward not in (Predictor.forward, ServedPredictor.forward):
        model, normalises = Predictor([nn.Sequential(model) if isinstance(model, Predictor) else model]), True
    elif normalises or not all(_is_ready(tensor, device) for tensor in chain(model.parameters(), model.buffers())):
        model = copy_model(model)
    for members in _outermost_members(model) if normalises else ():
        for index, member in enumerate(members):
            if not isinstance(member, Predictor) and not networks_in(member):
                members[index] = normalised(member, mean, std)
    return model.float().to(device).eval()


def _outermost_members(predictor: Predictor) -> list[Members]:
    """Its own, and those of the predictors among them."""
    inner = (
        each for member in predictor.members if isinstance(member, Predictor) for each in _outermost_members(member)
    )
    return [predictor.members, *inner]


def _is_ready(tensor: Tensor, device: torch.device) -> bool:
    return tensor.device == device and (tensor.dtype == torch.float32 or not tensor.is_floating_point())


def read_images(
    data: Data,
    limit: int | None,
    device: torch.device,
    predictors: dict[str, Predictor],
    rounded: bool = False,
    classes: Sequence[str] = (),
) -> Images:
    """The images, in an order whose every prefix is stratified. Each predictor must take them, and their labels.

    If both the data and the predictors have names for their `classes`, labels are matched by those.
    """
    pixels, labels = read_dataset(data, limit, rounded)
    if classes and (names := class_names_of(data)) and labels.max() < len(names):
        places = np.array(match_names(names, classes))
        if len(unknown := labels[places[labels] < 0]):
            raise UserError(f"it has the class {names[unknown[0]]!r}, and the first data set has {listed(classes, 4)}")
        labels = places[labels]
    few = to_unit(torch.from_numpy(pixels[:3]).to(device))
    for network in (each for predictor in predictors.values() for each in networks_in(predictor)):
        network.classes = network.classes or int(labels.max()) + 1
    counts = {name: count_classes(name, predictor, few) for name, predictor in predictors.items()}
    if len(set(counts.values())) > 1:
        raise UserError(f"the models differ in their number of classes: {counts}")
    (count,) = set(counts.values())
    if len(outside := labels[(labels < 0) | (labels >= count)]):
        raise UserError(f"the data set has the label {outside[0]}, and the model {count} classes")
    source = ArraySource(labels, [str(label) for label in range(count)], pixels)
    rows = order_for_testing(source, 0)
    return Images(source, rows, Preprocessing(*pixels.shape[1:]), device, _RESIDENT_BYTES / pixels.itemsize, 0)


@torch.no_grad()
def count_classes(name: str, predictor: Predictor, pixels: Tensor) -> int:
    """Refuses a predictor whose members do not give logits for these pixels."""
    with expecting(f"{name} must take pixels {list(pixels.shape)} to logits [N, classes], for two classes or more"):
        for member, _ in predictor.leaves():
            logits = run_at_once(member, pixels.clone())
            axes = (2, 3) if any(isinstance(each, MethodNetwork) for each in member.modules()) else (2,)
            is_batch = isinstance(logits, Tensor) and logits.ndim in axes and len(logits) == len(pixels)
            if not is_batch or logits.shape[-1] < 2:
                raise UserError(f"it gave {describe(logits)}")
            refuse_probabilities(logits)
        return predictor(pixels.clone()).shape[1]


def look_at(predictor: Predictor, test: Images, is_attacked: bool) -> list[str]:
    """Refuses a predictor that cannot be tested soundly, and returns warnings. Draws of one model are tried once."""
    pixels, warnings = to_unit(test.first(3).at_once()), []
    for member in {repr(member): member for member, _ in predictor.leaves()}.values():
        if not isinstance(member, MethodNetwork) and not (isinstance(member, Network) and member.is_built_in):
            (found := inspect_model(member, pixels)).require_logits()
            warnings += found.warnings + [RANDOM] * is_random(partial(run_at_once, member), pixels)
    if is_attacked and RANDOM in warnings:
        raise UserError(f"{RANDOM_UNDER_ATTACK}, or leave the attacks out")
    return list(dict.fromkeys(warnings))
