"""From a request to all that its predictors are tested under."""

from calib_lightning.attacks import AttackSettings
from calib_lightning.base import UserError, distributed
from calib_lightning.evaluation import (
    CorruptionSettings,
    EvaluationPlan,
    TransferSource,
    clean_sets,
    corrupted_sets,
    further_test_sets,
    outlier_sets,
)
from calib_lightning.models import RANDOM_MODEL_ATTACK_ERROR
from calib_lightning.monitoring import FEWEST_FOR_REFERENCE
from calib_lightning.runs import RunFolder
from calib_lightning.studies.assembly import reopen_run
from calib_lightning.studies.settings import Request
from calib_lightning.training import Job

_AUTO_SHARE = 1 / 3  # What `limit=auto` may spend, in forward passes for each image of the data.
_FEWEST_IMAGES = 4  # The lowest limit that `auto` gives.
PASSES_OF_A_STEP = 3  # A step of training or of an attack takes about as long as three forward passes.
PASSES_TO_SCORE = 2  # An attacked image is scored, and so is its clean version.


def make_plan(request: Request, job: Job) -> EvaluationPlan:
    """Return the images and attacks that the predictors are tested under. Their files are checked now."""
    test = job.splits.test
    corruption, attack = _with_limits(request, job)
    if request.task == "train":
        return EvaluationPlan(test, [], [], attack, job.inference)
    test_sets = request.test_sets | request.given_test_sets
    eval_sets = [*clean_sets(job.splits), *further_test_sets(test_sets, request.data, job.splits)]
    eval_sets += corrupted_sets(corruption, request.data, job.splits)
    eval_sets += outlier_sets(request.ood, request.data, job.splits)
    if request.needs_reference and len(job.splits.validation) < FEWEST_FOR_REFERENCE:
        setting = "data.calibration, such as to 0.3" if request.data.is_audit else "data.validation"
        raise UserError(
            f"{request.needs_reference} needs {FEWEST_FOR_REFERENCE} or more validation images: raise {setting}"
        )
    attacks = attack.chosen(len(test))
    if attacks and job.is_random:
        raise UserError(f"{RANDOM_MODEL_ATTACK_ERROR}, or set attack=none")
    source = _transfer_source(request, job) if attacks else None
    return EvaluationPlan(
        test,
        eval_sets,
        attacks,
        attack,
        job.inference,
        transfer_source=source,
        compiles=request.speed.compile_evaluation,
    )


def _with_limits(request: Request, job: Job) -> tuple[CorruptionSettings, AttackSettings]:
    """Return the corruption and attack settings, with a number of images in place of `limit=auto`.

    Each may then take a fixed share of the forward passes that the data's own images take.
    """
    corruption = request.corruption
    attack = request.attack
    splits = job.splits
    affordable_passes = _AUTO_SHARE * splits.count

    def limit(passes_per_image: int) -> dict[str, int]:
        return {"limit": max(_FEWEST_IMAGES, int(affordable_passes / max(passes_per_image, 1)))}

    if corruption.limit == "auto":
        corruption = corruption.model_copy(update=limit(len(corruption.chosen())))
    if attack.limit == "auto":
        predictors = len(request.method.wanted(job)) * (1 + len(request.method.calibrators)) * (3 if request.tta else 1)
        cost = sum(PASSES_OF_A_STEP * planned.attack.iterations + PASSES_TO_SCORE for planned in attack.chosen(1))
        attack = attack.model_copy(update=limit(predictors * cost))
    return corruption, attack


def _transfer_source(request: Request, job: Job) -> TransferSource | None:
    """Return the other run's predictor on which transfer attacks are made.

    It is None if there is no transfer attack, or if that is made on this run's baseline, which is not trained yet.
    """
    attack = request.attack
    if "transfer" not in attack.threats:
        if attack.transfer_from:
            raise UserError("attack.transfer_from needs transfer among attack.threats")
    elif attack.transfer_from:
        return _predictor_of(RunFolder(attack.transfer_from), request, job)
    elif job.baseline not in request.method.predictor_names(job.baseline):
        raise UserError("transfer attacks need attack.transfer_from=, since this method trains no baseline")
    elif job.baseline not in request.method.wanted(job):
        raise UserError(f"transfer attacks need {job.baseline} among method.predictors, or attack.transfer_from=")
    return None


def _predictor_of(other: RunFolder, request: Request, job: Job) -> TransferSource:
    """Return another run's first predictor, which is its baseline if it has one, on this job's device."""
    settings, other_job = reopen_run(other, request, {})
    has_same_shape = other_job.splits.test.preprocessing.shape == job.splits.test.preprocessing.shape
    if other_job.splits.classes != job.splits.classes or not has_same_shape:
        raise UserError(f"attack.transfer_from={other.path} has other classes or another image size than this run")
    with other.locked():
        entry = distributed.rank_zero_first(
            lambda: settings.method.entry(other_job, settings.method.wanted(other_job)[0])
        )
    return TransferSource(entry.info.digest, entry.predictor)
