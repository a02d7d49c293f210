"""Turning a caller's models and data into predictors and images, and trying them on each other before any work."""

from collections.abc import Sequence
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from calib_lightning.base import UserError, copy_model, describe_value, expecting_of_user_code, quote_names
from calib_lightning.bundles import ServedPredictor
from calib_lightning.data import (
    ArraySource,
    Images,
    Preprocessing,
    TorchData,
    declared_class_names,
    order_for_testing,
    original_files,
    read_dataset,
    to_unit,
)
from calib_lightning.models import (
    RANDOM_MODEL_ATTACK_ERROR,
    RANDOM_MODEL_WARNING,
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

ChannelStatistic = (
    float | Sequence[float] | Tensor
)  # A mean or a standard deviation: one number, or one for each channel.
_RESIDENT_BYTES = 2e9  # Images stay on the device if they take no more than this.


def with_normalisation(model: nn.Module, mean: ChannelStatistic | None, std: ChannelStatistic | None) -> Network:
    """Return a network that normalises its pixels, (x - mean) / std, and then runs the model."""
    means = torch.as_tensor(0.0 if mean is None else mean).flatten().tolist()
    stds = torch.as_tensor(1.0 if std is None else std).flatten().tolist()
    if min(stds) <= 0:
        raise UserError(f"std must be positive, not {stds}")
    return Network(model, means, stds)


def as_predictor(
    model: nn.Module, mean: ChannelStatistic | None, std: ChannelStatistic | None, device: str | torch.device | None
) -> Predictor:
    """Return the model as a `Predictor` in float32 on the device, and leave the caller's own unchanged.

    `mean` and `std` go before every member that does not already contain a `Network`, which normalises for itself.
    """
    if not isinstance(model, nn.Module):
        raise UserError(f"expected an nn.Module, not {describe_value(model)}: Predictor(models) averages several")
    device = torch.empty(0, device=device or device_of(model)).device
    normalises = mean is not None or std is not None
    if not isinstance(model, Predictor) or type(model).forward not in (Predictor.forward, ServedPredictor.forward):
        # A Predictor with a forward of its own is wrapped, so that it counts as one plain member.
        model = Predictor([nn.Sequential(model) if isinstance(model, Predictor) else model])
        normalises = True
    elif normalises or not all(
        _needs_no_conversion(tensor, device) for tensor in chain(model.parameters(), model.buffers())
    ):
        model = copy_model(model)
    if normalises:
        for members in _outermost_members(model):
            for index, member in enumerate(members):
                if not isinstance(member, Predictor) and not networks_in(member):
                    members[index] = with_normalisation(member, mean, std)
    return model.float().to(device).eval()


def read_images(
    data: TorchData,
    limit: int | None,
    device: torch.device,
    predictors: dict[str, Predictor],
    rounded: bool = False,
    classes: Sequence[str] = (),
) -> Images:
    """Read the images, in an order whose every prefix is stratified. Each predictor must take them and their labels.

    If `classes` are given and the data names its own, labels are matched by name. `rounded` rounds pixels to 8 bits.
    """
    pixels, labels = read_dataset(data, limit, rounded)
    if classes and (names := declared_class_names(data)) and labels.max() < len(names):
        class_numbers = np.array(match_names(names, classes))
        if len(unmatched := labels[class_numbers[labels] < 0]):
            raise UserError(
                f"it has the class {names[unmatched[0]]!r}, and the first data set has {quote_names(classes, 4)}"
            )
        labels = class_numbers[labels]
    sample = to_unit(torch.from_numpy(pixels[:3]).to(device))
    for predictor in predictors.values():
        for network in networks_in(predictor):
            network.classes = network.classes or int(labels.max()) + 1
    counts = {name: count_classes(name, predictor, sample) for name, predictor in predictors.items()}
    if len(set(counts.values())) > 1:
        raise UserError(f"the models differ in their number of classes: {counts}")
    (count,) = set(counts.values())
    if len(out_of_range := labels[(labels < 0) | (labels >= count)]):
        raise UserError(f"the data set has the label {out_of_range[0]}, and the model {count} classes")
    originals = original_files(data, len(labels))
    source = ArraySource(labels, [str(label) for label in range(count)], pixels, originals=originals)
    rows = order_for_testing(source, 0)
    return Images(source, rows, Preprocessing(*pixels.shape[1:]), device, _RESIDENT_BYTES / pixels.itemsize, 0)


@torch.no_grad()
def count_classes(name: str, predictor: Predictor, pixels: Tensor) -> int:
    """Return the predictor's number of classes. Refuse it if a member does not give logits for these pixels."""
    with expecting_of_user_code(
        f"{name} must take pixels {list(pixels.shape)} to logits [N, classes], for two classes or more"
    ):
        for member, _ in predictor.leaves():
            logits = run_at_once(member, pixels.clone())
            allowed_ndims = (2, 3) if any(isinstance(module, MethodNetwork) for module in member.modules()) else (2,)
            is_batch = isinstance(logits, Tensor) and logits.ndim in allowed_ndims and len(logits) == len(pixels)
            if not is_batch or logits.shape[-1] < 2:
                raise UserError(f"it gave {describe_value(logits)}")
            refuse_probabilities(logits)
        return predictor(pixels.clone()).shape[1]


def inspect_predictor(predictor: Predictor, test: Images, is_attacked: bool) -> list[str]:
    """Refuse a predictor that cannot be tested soundly, and return warnings. Draws of one model are tried once."""
    pixels = to_unit(test.first(3).at_once())
    one_of_each_architecture = {repr(member): member for member, _ in predictor.leaves()}
    warnings: list[str] = []
    for member in one_of_each_architecture.values():
        if not isinstance(member, MethodNetwork) and not (isinstance(member, Network) and member.is_built_in):
            inspection = inspect_model(member, pixels)
            inspection.require_logits()
            warnings += inspection.warnings
            if is_random(partial(run_at_once, member), pixels):
                warnings.append(RANDOM_MODEL_WARNING)
    if is_attacked and RANDOM_MODEL_WARNING in warnings:
        raise UserError(f"{RANDOM_MODEL_ATTACK_ERROR}, or leave the attacks out")
    return list(dict.fromkeys(warnings))


def _outermost_members(predictor: Predictor) -> list[Members]:
    """Return the predictor's container of members, and those of the predictors nested directly in it, at any depth."""
    containers = [predictor.members]
    for member in predictor.members:
        if isinstance(member, Predictor):
            containers += _outermost_members(member)
    return containers


def _needs_no_conversion(tensor: Tensor, device: torch.device) -> bool:
    """Return whether the tensor is on the device and needs no cast to float32."""
    return tensor.device == device and (tensor.dtype == torch.float32 or not tensor.is_floating_point())
