"""Timing the few things that a study repeats: a pass, a training step, a step of an attack, and making an image."""

import math
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from calib_lightning.base import copy_model, deterministic_if_possible, is_out_of_memory, seeded
from calib_lightning.evaluation import EvaluationSet, InferenceSettings, chunk_size
from calib_lightning.metrics import Outcomes, summarise_outcomes
from calib_lightning.models import fingerprint_images
from calib_lightning.predictors import run_at_once
from calib_lightning.training import Job, synchronised_time

_LONG_ENOUGH_SECONDS = 0.5  # A batch that takes so long keeps any device busy.
_FIRST_BATCH = 2  # The size of the first batch that is timed.
_GROWTH = 4  # Each batch size is this many times the one before.
_MOST_TRIES = 10  # The most timings at one batch size.
_MOST_IMAGES_MADE = 2048  # The most images that are read and corrupted for one timing.
_RESAMPLES_TIMED = 50  # The time of further bootstrap resamples is extrapolated.


def seconds_per_image(work: Callable[[int], object], most: int, device: torch.device, enough: float = 0) -> float:
    """Return the fewest seconds for an image that `work(count)` takes, on growing batches of up to `most` images.

    The timing stops as soon as an image takes `enough` seconds or fewer.
    """
    count = min(_FIRST_BATCH, most)
    fastest = math.inf
    tries = 0  # This and `seconds_spent` are for the present batch size.
    seconds_spent = 0.0
    while fastest > enough:
        began = synchronised_time(device)
        try:
            work(count)
        except RuntimeError as error:
            if fastest == math.inf or not is_out_of_memory(error):
                raise
            break
        seconds = synchronised_time(device) - began
        fastest = min(fastest, seconds / count)
        tries += 1
        seconds_spent += seconds
        if tries < 2:  # The first try at a size may load kernels and allocate.
            continue
        if count < most and seconds < _LONG_ENOUGH_SECONDS:
            count = min(most, _GROWTH * count)
            tries = 0
            seconds_spent = 0.0
        elif seconds_spent > _LONG_ENOUGH_SECONDS or tries == _MOST_TRIES:
            break
    return fastest


def made_up_pixels(job: Job, count: int) -> Tensor:
    """Return `count` copies of a made-up image of the job's shape, on its device."""
    return fingerprint_images(job.splits.test.preprocessing.shape, job.trainers.device)[0].repeat(count, 1, 1, 1)


@torch.no_grad()
def time_pass(job: Job, member: nn.Module, inference: InferenceSettings, enough: float = 0) -> float:
    """Return the seconds that one image takes through the member in evaluation."""
    images = job.splits.test
    most = min(len(images), inference.batch_for(member, images.preprocessing.shape, images.device))
    pixels = made_up_pixels(job, most)
    return seconds_per_image(lambda count: inference.run(member, pixels[:count]), most, images.device, enough)


def time_untrained_pass(job: Job, enough: float = 0) -> float:
    """Return the seconds that one image takes through the job's network, before any training."""
    with seeded(0):
        network = job.network.frozen_backbone or copy_model(job.network).eval().to(job.trainers.device)
        return time_pass(job, network, job.inference, enough)


def time_gradient(job: Job, member: nn.Module, most: int) -> float:
    """Return the seconds that one image's gradient takes through the member, as in an attack."""
    pixels = made_up_pixels(job, most)

    def gradient(count: int) -> None:
        batch = pixels[:count].clone().requires_grad_()
        deterministic_if_possible(lambda: torch.autograd.grad(run_at_once(member, batch.clone()).sum(), batch))

    return seconds_per_image(gradient, most, pixels.device)


def time_loading_images(eval_set: EvaluationSet) -> float:
    """Return the seconds that it takes to read one of the set's images, and to corrupt it."""
    images = eval_set.load()
    most = min(len(images), chunk_size(images), _MOST_IMAGES_MADE)
    return seconds_per_image(lambda count: list(eval_set.chunks(images.first(count))), most, images.device)


def time_intervals(images: int, classes: int, resamples: int) -> float:
    """Return the seconds that the metrics of one record take, with their intervals."""
    generator = np.random.default_rng(0)
    timed_resamples = min(resamples, _RESAMPLES_TIMED)
    logits = generator.normal(size=(images, classes))
    labels = generator.integers(classes, size=images)
    began = time.perf_counter()
    summarise_outcomes(Outcomes.from_logits(logits, labels), timed_resamples)
    return (time.perf_counter() - began) * (resamples + 1) / (timed_resamples + 1)
