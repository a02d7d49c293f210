"""Peak memory of PGD through a model average, against the number of members, weights aside.

It adds up every tensor that torch allocates and frees during the attack, so the weights and the interpreter are out.
Members keep their activations while there is room, so it is measured with the usual room and with none.
"""

import torch
from torch.profiler import ProfilerActivity, profile

from calib_lightning.attacks import Pgd
from calib_lightning.base import PerSampleRNG
from calib_lightning.models.catalogue import SmallCnn
from calib_lightning.predictors import Predictor, activations

IMAGES = 100


def peak_bytes(members: int) -> int:
    model = SmallCnn(kind="cnn", image_size=None, widths=[24, 48, 96])
    predictor = Predictor(model.network(10, [0.5] * 3, [0.25] * 3) for _ in range(members))
    attack = Pgd(kind="pgd", budgets=[8 / 255], limit=None, steps=2, step_size=0.25)
    pixels, ids = torch.rand(IMAGES, 3, 32, 32), torch.arange(IMAGES)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        attack.craft(predictor, pixels, ids % 10, 8 / 255, PerSampleRNG(0, ids))
    changes = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in changes]).cumsum(0).max())


if __name__ == "__main__":
    for room in (activations._MOST_BYTES, 0):
        activations._MOST_BYTES = room
        few, many = peak_bytes(3) / 1e6, peak_bytes(30) / 1e6
        print(f"With room for {room / 1e9:g} GB, PGD on {IMAGES} images peaks at", end=" ")
        print(f"{few:.0f} MB through 3 members and {many:.0f} MB through 30")
