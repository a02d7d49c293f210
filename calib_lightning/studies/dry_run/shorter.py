"""A command that does a study's recipe in about an hour, for whoever has typed one that would take days."""

import shlex
from dataclasses import replace

from calib_lightning.base import UserError
from calib_lightning.evaluation import clean_sets
from calib_lightning.runs import RunFolder
from calib_lightning.studies.dry_run.rehearsal import first_images
from calib_lightning.studies.dry_run.workload import Study
from calib_lightning.training import TrainerFactory

_SECONDS = 3600
_EPOCHS, _MEMBERS = 5, 3
_FEWEST_BATCHES, _FEWEST_TEST_IMAGES = 16, 50
_TEST_IMAGES_FOR_AN_ATTACKED_ONE = 25


def shorter_command(study: Study, seconds_per_pass: float) -> tuple[str, float] | None:
    """Returns the typed command with fewer epochs, members and images, and its seconds. The model stays as it is."""
    request, splits = study.request, study.job.splits
    if request.run or not request.trains:
        return None
    training = len(splits.train) + len(splits.validation) + len(splits.holdout)
    test, fewest = len(splits.test), min(training, _FEWEST_BATCHES * request.data.batch_size)
    while True:
        try:
            shorter = _shortened(study, training, test)
            shorter.request.method.check_schedule(shorter.job)
        except UserError:  # Such as a collection that would start after the last epoch.
            return None
        seconds = shorter.total_passes() * seconds_per_pass
        smaller = max(fewest, training * 3 // 4), min(test, max(_FEWEST_TEST_IMAGES, test * 3 // 4))
        if seconds <= _SECONDS or smaller == (training, test):
            break
        training, test = smaller

    changes: dict[str, object] = {"trainer.max_epochs": shorter.job.trainers.max_epochs}
    changes |= {"data.limit_train": training, "data.limit_test": test}
    if shorter.request.method != request.method:
        changes["method.members"] = _MEMBERS
    if study.plan.attacks:
        changes["attack.limit"] = max(each.images for each in shorter.plan.attacks)
    if request.out:
        changes["out"] = f"{request.out}-short"
    replaced = {*changes, "dry_run"}
    typed = [word for word in request.command.words if word.partition("=")[0].lstrip("+") not in replaced]
    return shlex.join(["calib", *typed, *(f"{key}={value}" for key, value in changes.items())]), seconds


def _shortened(study: Study, training: int, test: int) -> Study:
    """Returns the study as it would be with these limits, closely enough to count its passes."""
    job, plan = study.job, study.plan
    parts = {name: getattr(job.splits, name) for name in ("train", "validation", "holdout")}
    share = training / sum(map(len, parts.values()))
    splits = replace(
        job.splits,
        test=job.splits.test.first(test),
        **{name: part.first(round(share * len(part))) for name, part in parts.items()},
    )
    trainer = job.trainers.settings.model_copy(update={"max_epochs": min(_EPOCHS, job.trainers.max_epochs)})
    unstarted = RunFolder(job.run.path / "shorter")
    job = replace(job, splits=splits, trainers=TrainerFactory(trainer, try_objects=False), run=unstarted)
    own_sets = clean_sets(splits)
    eval_sets = [*own_sets, *(first_images(each, test) for each in plan.eval_sets[len(own_sets) :])]
    attacked = max(1, test // _TEST_IMAGES_FOR_AN_ATTACKED_ONE)
    attacks = [replace(each, images=min(each.images, attacked)) for each in plan.attacks]
    request = study.request.model_copy(update={"method": study.request.method.with_members(_MEMBERS)})
    return Study(request, job, replace(plan, eval_sets=eval_sets, attacks=attacks))
