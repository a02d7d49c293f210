"""Collecting a rank-20 SWAG posterior of ResNet-18 and drawing from it, against torch-uncertainty.

On one thread, with the buffer of deviations full. torch-uncertainty is told to draw no member at an update, so that
only its moments are timed. Both sides deliver 30 whole networks. Times are medians: of 5, and of 3 for the draws.
"""

import statistics
from collections.abc import Callable
from functools import partial

import torch
from harness import DEVICE, seconds, start
from torch.profiler import ProfilerActivity, profile
from torch_uncertainty.methods import SWAG
from torchvision.models import resnet18

from calib_lightning.posteriors import SwagMoments
from calib_lightning.predictors import copy_with_weights

RANK, MEMBERS = 20, 30


def median(work: Callable[[], object], repeats: int) -> float:
    return statistics.median(seconds(work) for _ in range(repeats))


def bytes_held(moments: SwagMoments, device: str) -> int:
    values = [value for name, value in vars(moments).items() if name != "_parameters"]
    tensors = [each for value in values for each in (value if isinstance(value, list) else [value])]
    return sum(each.nbytes for each in tensors if isinstance(each, torch.Tensor) and each.device.type == device)


def largest_allocation(work: Callable[[], object]) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    return max(max(event.cpu_memory_usage, event.device_memory_usage) for event in profiler.events())


def compare(what: str, ours: float, theirs: float) -> None:
    print(f"{what}: {ours:.4f} s against {theirs:.3f} s, {theirs / ours:.1f}×", flush=True)


def main() -> None:
    torch.set_num_threads(1)
    start(__doc__)
    model = resnet18().to(DEVICE).requires_grad_(False)
    ours = SwagMoments(model, RANK, parameters="*")
    theirs = SWAG(model, cycle_start=0, cycle_length=1, max_num_models=RANK, num_estimators=0)
    for _ in range(RANK):
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.01)
        ours.update()
        theirs.update_wrapper(1)

    compare("One collection", median(ours.update, 5), median(lambda: theirs.update_wrapper(1), 5))
    flat = torch.cat([each.flatten() for each in model.parameters()])
    copy = partial(flat.clone().copy_, flat)
    ratios = [seconds(ours.update) / seconds(copy) for _ in range(21)]
    print(f"That is {statistics.median(ratios):.1f} times one copy_ of the weights")
    print(f"Its largest allocation: {largest_allocation(ours.update)} bytes")
    compare(
        f"{MEMBERS} draws",
        median(lambda: [copy_with_weights(model, weights) for weights in ours.samples(0.5, range(MEMBERS))], 3),
        median(lambda: [theirs.sample(0.5).to(DEVICE) for _ in range(MEMBERS)], 3),
    )
    weights = sum(parameter.nbytes for parameter in model.parameters())
    for options in ({}, {"batch_size": 10}, {"half_precision": True}, {"offload": True})[: 3 + (DEVICE.type == "cuda")]:
        held = bytes_held(SwagMoments(model, RANK, parameters="*", **options), DEVICE.type)
        print(f"Memory on the device with {options or 'the defaults'}: {held / weights:.2f} × the weights")


if __name__ == "__main__":
    main()
