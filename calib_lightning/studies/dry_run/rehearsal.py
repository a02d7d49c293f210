"""A study shrunk to a few steps and images, with its model, its batch size and its kinds of condition as they are."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from calib_lightning.attacks import AutoAttack, PlannedAttack
from calib_lightning.evaluation import EvaluationSet, tuning_set
from calib_lightning.monitoring import FEWEST_FOR_REFERENCE
from calib_lightning.runs import RunFolder
from calib_lightning.studies.dry_run.workload import Study
from calib_lightning.training import Job, TrainerFactory, TrainerSettings

REHEARSAL_EPOCHS = 2  # The first warms up and the second is timed. A posterior needs two observations too.
_SECONDS_OF_AN_EPOCH = 2  # What a rehearsed epoch should take.
_MOST_BATCHES = 20  # The most in a rehearsed epoch.
_SECONDS_OF_A_SPLIT = 0.1  # What one network should take on a rehearsed split.
_MOST_IMAGES = 100  # The most in a rehearsed split.
_ATTACKED_IMAGES = 2
_LR_FACTOR_WITHOUT_WARMUP = 0.01  # A lower learning rate takes the place of the warm-up.
# The user's callbacks and profiler may write elsewhere. The others would lengthen two short epochs, or not fit them.
_TRAINER_ARGUMENTS_LEFT_OUT = {
    *("callbacks", "profiler", "max_time", "min_epochs", "min_steps"),
    *("limit_val_batches", "val_check_interval", "check_val_every_n_epoch"),
}


def make_rehearsal(study: Study, folder: Path, seconds_per_pass: float) -> Study:
    """Return the shrunken study, in a run folder of its own. The faster a pass is, the more it is given to do."""
    job = study.training_job
    seconds_per_batch = 0 if job.network.frozen_backbone else 3 * seconds_per_pass * job.data.batch_size
    affordable_batches = max(1, int(_SECONDS_OF_AN_EPOCH / (seconds_per_batch + 1e-9)))
    batches = min(job.batches_per_epoch, _MOST_BATCHES, affordable_batches)
    images = min(_MOST_IMAGES, max(FEWEST_FOR_REFERENCE, int(_SECONDS_OF_A_SPLIT / seconds_per_pass)))
    small_job = _shrunken_job(job, RunFolder(folder), batches, images)

    method = study.request.method.for_dry_run(job, small_job.steps_per_epoch)
    task = "study" if study.request.task == "evaluate" else study.request.task  # Its own weights must come first.
    request = study.request.model_copy(update={"method": method, "task": task})
    set_of_each_shift = {
        (eval_set.condition.source, eval_set.condition.shift): eval_set for eval_set in study.plan.eval_sets
    }
    attack_of_each_kind = {
        planned.attack.kind: planned for planned in study.plan.attacks if not isinstance(planned.attack, AutoAttack)
    }
    plan = replace(
        study.plan,
        test=small_job.splits.test,
        eval_sets=[truncate_eval_set(eval_set, images) for eval_set in set_of_each_shift.values()],
        attacks=[_one_step(planned) for planned in attack_of_each_kind.values()],
        compiles=False,
    )
    return Study(request, small_job, plan)


def truncate_eval_set(eval_set: EvaluationSet, count: int) -> EvaluationSet:
    """Return the set with only its first `count` images."""
    return replace(eval_set, size=min(count, eval_set.size), load=lambda: eval_set.load().first(count))


def _shrunken_job(job: Job, run: RunFolder, batches: int, images: int) -> Job:
    """Return the job with two epochs of this many `batches`, and up to this many `images` in each held-out split."""
    train = job.splits.train.first(max(images, batches * job.data.batch_size))
    if job.network.frozen_backbone:  # Each image costs a pass, and its repeats cost none.
        train = replace(train, rows=np.resize(train.rows[:images], len(train)))
    if not job.splits.train.stays_on_device:
        train = replace(train, resident_bytes=0)
    held_out = {name: getattr(job.splits, name).first(images) for name in ("validation", "holdout", "test")}
    splits = replace(job.splits, train=train, **held_out)

    arguments: dict[str, Any] = job.trainers.settings.model_dump(exclude=_TRAINER_ARGUMENTS_LEFT_OUT)
    trainer = TrainerSettings(**arguments | {"max_epochs": REHEARSAL_EPOCHS, "limit_train_batches": 1.0})
    optimizer = job.optimizer
    if job.scheduler.warmup and optimizer.lr:
        optimizer = optimizer.model_copy(update={"lr": _LR_FACTOR_WITHOUT_WARMUP * optimizer.lr})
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


def _one_step(planned: PlannedAttack) -> PlannedAttack:
    """Return the attack with one step and one search, on a few images."""
    single_step: dict[str, int] = {
        name: 1 for name in ("steps", "searches") if name in type(planned.attack).model_fields
    }
    return replace(planned, attack=planned.attack.model_copy(update=single_step), images=_ATTACKED_IMAGES)
