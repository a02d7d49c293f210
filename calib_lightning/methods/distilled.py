"""Students: single networks that were trained on a predictor's probabilities, and are tested beside it from then on."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from pydantic import NonNegativeFloat, PositiveInt

from calib_lightning.base import Name, Settings, as_typed, copy_model, derive_seed, digest, distributed, log, typed_path
from calib_lightning.evaluation import NamedPredictor
from calib_lightning.methods.fitted import Fitted, validated
from calib_lightning.predictors import Members, Predictor
from calib_lightning.runs import PredictorInfo
from calib_lightning.training import Job, Learner, Schedule, Stage, Student, TrainingOptions

SUFFIX = "+distill"
_TIMES_THE_EPOCHS = 3


class DistillSettings(Settings):
    predictor: Name | None
    epochs: PositiveInt | None
    mixup_alpha: NonNegativeFloat


class _Distillation(Settings):
    """An entry of records/students.json."""

    teacher: PredictorInfo
    epochs: PositiveInt
    mixup_alpha: NonNegativeFloat

    def stage(self, job: Job, learner: Learner | None = None) -> Stage:
        name = f"student_{digest(self.teacher.digest, self.epochs, self.mixup_alpha)[:8]}"
        return Stage(name, Schedule(job.scheduler, self.epochs), self.epochs, learner=learner)


def distill(job: Job, teacher: NamedPredictor, settings: DistillSettings) -> None:
    """Does what is left of a student's training. It then takes the place of any earlier one of that teacher."""
    epochs = settings.epochs or _TIMES_THE_EPOCHS * job.trainers.max_epochs
    distillation = _Distillation(teacher=teacher.info, epochs=epochs, mixup_alpha=settings.mixup_alpha)
    module = partial(Student, teacher=teacher.predictor, mixup_alpha=settings.mixup_alpha)
    _plain(job).train(
        distillation.stage(job, Learner(partial(copy_model, job.network), derive_seed(job.seed, "student"), module))
    )
    records = job.run.records
    records.write(
        "students", (records.read("students") or {}) | {teacher.info.file_name: distillation.model_dump(mode="json")}
    )
    distributed.broadcast(None)  # The other ranks read that file next.


def students(job: Job, names: dict[str, str]) -> Iterator[Fitted]:
    """`names` has what the run's predictors are called now, by their file names."""
    job = _plain(job)
    for key, stored in (job.run.records.read("students") or {}).items():
        distillation = _Distillation.model_validate(stored)
        stage, teacher = distillation.stage(job), distillation.teacher
        if not job.finished(stage):
            again = [typed_path("run", job.run.path), as_typed("distill.predictor", names.get(key, teacher.name))]
            again += [f"distill.epochs={distillation.epochs}", f"distill.mixup_alpha={distillation.mixup_alpha:g}"]
            log.warning("the student's checkpoint is gone. To train it again: calib task=distill %s", " ".join(again))
            continue
        trained = job.trained(stage)
        own = {"distill.epochs": distillation.epochs, "distill.mixup_alpha": distillation.mixup_alpha}
        info = PredictorInfo(
            names.get(key, teacher.name) + SUFFIX,
            trained.digest,
            {"members": 1},
            settings=teacher.settings | own,
            passes=1,
            training_seconds=trained.seconds + (teacher.training_seconds or 0),
            method="distill",
            key=key + SUFFIX,
        )
        yield validated(job, info, Predictor(Members([trained.network])))


def _plain(job: Job) -> Job:
    """A student is the run's network alone. Of the method and `training.*`, it keeps only the transform."""
    return replace(job, custom=None, options=TrainingOptions(transform=job.options.transform))
