"""A study shrunk to a few steps and images, with its model, its batch size and its kinds of condition as they are."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from calib_lightning.attacks import AutoAttack, Planned
from calib_lightning.evaluation import EvaluationSet, tuning_set
from calib_lightning.monitoring import FEWEST_TO_FIT
from calib_lightning.runs import RunFolder
from calib_lightning.studies.dry_run.workload import Study
from calib_lightning.training import Job, TrainerFactory, TrainerSettings

EPOCHS = 2  # The first warms up and the second is timed. A posterior needs two observations too.
_SECONDS_OF_AN_EPOCH, _MOST_BATCHES = 2, 20
_SECONDS_OF_A_SPLIT, _MOST_IMAGES = 0.1, 100  # For one network.
_ATTACKED_IMAGES = 2
_GENTLER = 0.01  # Times the learning rate, in place of a warm-up.
# The user's callbacks and profiler may write elsewhere. The others would lengthen two short epochs, or not fit them.
_TRAINER_ARGUMENTS_LEFT_OUT = {
    *("callbacks", "profiler", "max_time", "min_epochs", "min_steps"),
    *("limit_val_batches", "val_check_interval", "check_val_every_n_epoch"),
}


def rehearsal_of(study: Study, folder: Path, seconds_per_pass: float) -> Study:
    """Returns the shrunken study, in a run folder of its own. The faster a pass is, the more it is given to do."""
    job = study.job
    seconds_per_batch = 0 if job.network.frozen_backbone else 3 * seconds_per_pass * job.data.batch_size
    batches = min(job.batches_per_epoch, _MOST_BATCHES, max(1, int(_SECONDS_OF_AN_EPOCH / (seconds_per_batch + 1e-9))))
    images = min(_MOST_IMAGES, max(FEWEST_TO_FIT, int(_SECONDS_OF_A_SPLIT / seconds_per_pass)))
    small = _shrunken_job(job, RunFolder(folder), batches, images)

    method = study.request.method.for_dry_run(job, small.steps_per_epoch)
    task = "study" if study.request.task == "evaluate" else study.request.task  # Its own weights must come first.
    request = study.request.model_copy(update={"method": method, "task": task})
    one_of_each_kind = {(each.condition.source, each.condition.shift): each for each in study.plan.eval_sets}
    attacks = {each.attack.kind: each for each in study.plan.attacks if not isinstance(each.attack, AutoAttack)}
    plan = replace(
        study.plan,
        test=small.splits.test,
        eval_sets=[first_images(each, images) for each in one_of_each_kind.values()],
        attacks=[_one_step(each) for each in attacks.values()],
        compiles=False,
    )
    return Study(request, small, plan)


def _shrunken_job(job: Job, run: RunFolder, batches: int, images: int) -> Job:
    train = job.splits.train.first(max(images, batches * job.data.batch_size))
    if job.network.frozen_backbone:  # Each image costs a pass, and its repeats cost none.
        train = replace(train, rows=np.resize(train.rows[:images], len(train)))
    if not job.splits.train.stays_on_device:
        train = replace(train, resident_bytes=0)
    held_out = {name: getattr(job.splits, name).first(images) for name in ("validation", "holdout", "test")}
    splits = replace(job.splits, train=train, **held_out)

    arguments: dict[str, Any] = job.trainers.settings.model_dump(exclude=_TRAINER_ARGUMENTS_LEFT_OUT)
    trainer = TrainerSettings(**arguments | {"max_epochs": EPOCHS, "limit_train_batches": 1.0})
    optimizer = job.optimizer
    if job.scheduler.warmup and optimizer.lr:
        optimizer = optimizer.model_copy(update={"lr": _GENTLER * optimizer.lr})
    return replace(
        job,
        run=run,
        splits=splits,
        trainers=TrainerFactory(trainer),
        optimizer=optimizer,
        scheduler=job.scheduler.model_copy(update={"warmup": 0}),
        tuning=replace(tuning_set(splits.validation, "clean"), change=job.tuning.change),
        on_epoch=lambda stage, history: None,
    )


def first_images(eval_set: EvaluationSet, count: int) -> EvaluationSet:
    return replace(eval_set, size=min(count, eval_set.size), load=lambda: eval_set.load().first(count))


def _one_step(planned: Planned) -> Planned:
    once: dict[str, int] = {name: 1 for name in ("steps", "searches") if name in type(planned.attack).model_fields}
    return replace(planned, attack=planned.attack.model_copy(update=once), images=_ATTACKED_IMAGES)
