"""Students: single networks that were trained on a predictor's probabilities, and are tested beside it from then on."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from pydantic import NonNegativeFloat, PositiveInt

from calib_lightning import training
from calib_lightning.base import (
    Name,
    Settings,
    copy_model,
    derive_seed,
    digest,
    distributed,
    format_override,
    format_path_override,
    log,
)
from calib_lightning.evaluation import NamedPredictor
from calib_lightning.methods.fitted import FittedPredictor, attach_validation_outputs
from calib_lightning.predictors import Members, Predictor
from calib_lightning.runs import PredictorInfo
from calib_lightning.training import Job, Learner, LearningRateSchedule, Stage, TrainingOptions

_STUDENT_SUFFIX = "+distill"  # Added to the teacher's name.
_STUDENT_EPOCHS_FACTOR = 3  # By default a student trains this many times as long as the run did.


class DistillSettings(Settings):
    """The settings `distill.*`."""

    predictor: Name | None
    epochs: PositiveInt | None
    mixup_alpha: NonNegativeFloat


class _Distillation(Settings):
    """An entry of records/students.json."""

    teacher: PredictorInfo
    epochs: PositiveInt
    mixup_alpha: NonNegativeFloat

    def stage(self, job: Job, learner: Learner | None = None) -> Stage:
        """Return the student's stage, whose name changes with the teacher and the settings."""
        name = f"student_{digest(self.teacher.digest, self.epochs, self.mixup_alpha)[:8]}"
        return Stage(name, LearningRateSchedule(job.scheduler, self.epochs), self.epochs, learner=learner)


def train_student(job: Job, teacher: NamedPredictor, settings: DistillSettings) -> None:
    """Do what is left of a student's training. It then takes the place of any earlier one of that teacher."""
    epochs = settings.epochs or _STUDENT_EPOCHS_FACTOR * job.trainers.max_epochs
    distillation = _Distillation(teacher=teacher.info, epochs=epochs, mixup_alpha=settings.mixup_alpha)
    module = partial(training.Student, teacher=teacher.predictor, mixup_alpha=settings.mixup_alpha)
    learner = Learner(partial(copy_model, job.network), derive_seed(job.seed, "student"), module)
    _student_job(job).train(distillation.stage(job, learner))
    records = job.run.records
    earlier_students = records.read("students") or {}
    records.write("students", earlier_students | {teacher.info.file_name: distillation.model_dump(mode="json")})
    distributed.broadcast(None)  # The other ranks read that file next.


def load_students(job: Job, names: dict[str, str]) -> Iterator[FittedPredictor]:
    """Yield the run's trained students. `names` has what its predictors are called now, by their file names."""
    job = _student_job(job)
    for key, stored in (job.run.records.read("students") or {}).items():
        distillation = _Distillation.model_validate(stored)
        stage = distillation.stage(job)
        teacher = distillation.teacher
        teacher_name = names.get(key, teacher.name)
        if not job.finished(stage):
            arguments = [
                format_path_override("run", job.run.path),
                format_override("distill.predictor", teacher_name),
                f"distill.epochs={distillation.epochs}",
                f"distill.mixup_alpha={distillation.mixup_alpha:g}",
            ]
            log.warning(
                "the student's checkpoint is gone. To train it again: calib task=distill %s", " ".join(arguments)
            )
            continue
        trained = job.trained(stage)
        student_settings = {"distill.epochs": distillation.epochs, "distill.mixup_alpha": distillation.mixup_alpha}
        info = PredictorInfo(
            teacher_name + _STUDENT_SUFFIX,
            trained.digest,
            {"members": 1},
            settings=teacher.settings | student_settings,
            passes=1,
            training_seconds=trained.seconds + (teacher.training_seconds or 0),
            method="distill",
            key=key + _STUDENT_SUFFIX,
        )
        yield attach_validation_outputs(job, info, Predictor(Members([trained.network])))


def _student_job(job: Job) -> Job:
    """Return the job that trains a student: with no class of the user's, and only the transform of `training.*`."""
    return replace(job, custom=None, options=TrainingOptions(transform=job.options.transform))
