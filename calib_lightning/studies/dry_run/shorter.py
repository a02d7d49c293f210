"""A command that does a study's recipe in about an hour, for whoever has typed one that would take days."""

import shlex
from dataclasses import replace

from calib_lightning.base import UserError
from calib_lightning.evaluation import clean_sets
from calib_lightning.runs import RunFolder
from calib_lightning.studies.dry_run.rehearsal import truncate_eval_set
from calib_lightning.studies.dry_run.workload import Study
from calib_lightning.training import TrainerFactory

_TARGET_SECONDS = 3600
_MOST_EPOCHS = 5
_MEMBERS = 3
_FEWEST_BATCHES = 16  # The images outside the test set still fill this many batches.
_FEWEST_TEST_IMAGES = 50
_TEST_IMAGES_FOR_AN_ATTACKED_ONE = 25


def shorter_command(study: Study, seconds_per_pass: float) -> tuple[str, float] | None:
    """Return the typed command with fewer epochs, members and images, and the seconds that it would take.

    The model stays as it is. The result is None if the study cannot be shortened.
    """
    request = study.request
    splits = study.job.splits
    if request.run or not request.trains:
        return None
    training_images = len(splits.train) + len(splits.validation) + len(splits.holdout)
    test_images = len(splits.test)
    fewest_training = min(training_images, _FEWEST_BATCHES * request.data.batch_size)
    while True:
        try:
            shorter = _shortened(study, training_images, test_images)
            shorter.request.method.check_schedule(shorter.job)
        except UserError:  # Such as a collection that would start after the last epoch.
            return None
        seconds = shorter.total_passes() * seconds_per_pass
        smaller = (
            max(fewest_training, training_images * 3 // 4),
            min(test_images, max(_FEWEST_TEST_IMAGES, test_images * 3 // 4)),
        )
        if seconds <= _TARGET_SECONDS or smaller == (training_images, test_images):
            break
        training_images, test_images = smaller

    changes: dict[str, object] = {"trainer.max_epochs": shorter.job.trainers.max_epochs}
    changes |= {"data.limit_train": training_images, "data.limit_test": test_images}
    if shorter.request.method != request.method:
        changes["method.members"] = _MEMBERS
    if study.plan.attacks:
        changes["attack.limit"] = max(attack.images for attack in shorter.plan.attacks)
    if request.out:
        changes["out"] = f"{request.out}-short"
    replaced = {*changes, "dry_run"}
    typed = [word for word in request.command.words if word.partition("=")[0].lstrip("+") not in replaced]
    return shlex.join(["calib", *typed, *(f"{key}={value}" for key, value in changes.items())]), seconds


def _shortened(study: Study, training_images: int, test_images: int) -> Study:
    """Return the study as it would be with these limits, closely enough to count its passes."""
    job = study.job
    plan = study.plan
    parts = {name: getattr(job.splits, name) for name in ("train", "validation", "holdout")}
    share = training_images / sum(map(len, parts.values()))
    splits = replace(
        job.splits,
        test=job.splits.test.first(test_images),
        **{name: part.first(round(share * len(part))) for name, part in parts.items()},
    )
    trainer = job.trainers.settings.model_copy(update={"max_epochs": min(_MOST_EPOCHS, job.trainers.max_epochs)})
    unstarted = RunFolder(job.run.path / "shorter")
    job = replace(job, splits=splits, trainers=TrainerFactory(trainer, try_objects=False), run=unstarted)
    clean = clean_sets(splits)
    eval_sets = [*clean, *(truncate_eval_set(eval_set, test_images) for eval_set in plan.eval_sets[len(clean) :])]
    attacked = max(1, test_images // _TEST_IMAGES_FOR_AN_ATTACKED_ONE)
    attacks = [replace(attack, images=min(attack.images, attacked)) for attack in plan.attacks]
    request = study.request.model_copy(update={"method": study.request.method.with_members(_MEMBERS)})
    return Study(request, job, replace(plan, eval_sets=eval_sets, attacks=attacks))
