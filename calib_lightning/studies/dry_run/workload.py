"""What a study still has to do, counted before any of it is done."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from calib_lightning.base import distributed, resolve_precision
from calib_lightning.evaluation import EvaluationPlan, EvaluationSet, count_uncached
from calib_lightning.methods import DeepEnsemble
from calib_lightning.monitoring import count_reference_images
from calib_lightning.posteriors import has_batchnorm
from calib_lightning.studies.plan import PASSES_OF_A_STEP, PASSES_TO_SCORE
from calib_lightning.studies.settings import Request
from calib_lightning.training import Job, Stage

_FLOAT32_SLOWDOWN = 3  # Roughly how many times slower float32 is than bfloat16. Attacks are always in float32.


@dataclass(frozen=True)
class Study:
    """A request with its job and its plan. A pass is one image through one network, forwards."""

    request: Request
    job: Job
    plan: EvaluationPlan

    @property
    def evaluates(self) -> bool:
        return self.request.task != "train"

    def epochs_left(self) -> dict[str, int]:
        """Return the epochs that are left to train, by stage and in the order of training, without finished stages."""
        if not self.request.trains:
            return {}
        left: Counter[str] = Counter()  # Over all folds.
        for job in self.job.folds():
            for stage, epochs in _epochs_left(job, self.request.method.stages(job)).items():
                left[stage] += epochs
        return {name: epochs for name, epochs in left.items() if epochs}

    @property
    def folds(self) -> int:
        """The number of times that each stage is trained."""
        return self.request.data.folds or 1

    @cached_property
    def training_job(self) -> Job:
        """The job, or that of its first fold, which stands for all of them."""
        return next(self.job.folds())

    def members(self) -> list[int]:
        """Return the passes that each predictor takes for an image. A calibrated variant takes none of its own."""
        plain = self._plain_members()
        return plain + [2 * passes for passes in plain] if self.job.tta else plain

    def _plain_members(self) -> list[int]:
        """Return the passes that each predictor takes for an image, without test-time augmentation."""
        method = self.request.method
        job = self.job
        return [1 if job.network.frozen_backbone else method.passes_of(job, name) for name in method.wanted(job)]

    def feature_passes(self) -> int:
        """Return the passes that give a frozen backbone's features of the training and validation images."""
        splits = self.job.splits
        return count_uncached(self.job.network.frozen_backbone, [splits.train, splits.untrained], self.job.inference)

    def fitting_passes(self) -> int:
        """Return the passes that making and tuning the predictors takes, once training is done."""
        if self.job.network.frozen_backbone:
            return 0
        mirrored = 2 * sum(self._plain_members()) * len(self.job.splits.validation) if self.job.tta else 0
        return self.folds * self.request.method.fitting_passes(self.training_job) + mirrored

    def reference_passes(self) -> int:
        """Return the passes behind the statistics for monitoring."""
        if not (self.request.bundles or self.request.needs_reference):
            return 0
        if frozen := self.job.network.frozen_backbone:  # It is the first to need the holdout's features.
            return count_uncached(frozen, [self.job.splits.holdout], self.job.inference)
        members = self.members()
        training, held_out = count_reference_images(self.job.splits)
        # The training images go through one member for their features, and for BatchNorm's moments once more through
        # each network that was trained on its own.
        trained = sum(members) if isinstance(self.request.method, DeepEnsemble) else len(members)
        batchnorm_passes = trained if has_batchnorm(self.job.network) else 0
        return training * (len(members) + batchnorm_passes) + held_out * sum(members)

    def passes_on(self, eval_set: EvaluationSet) -> int:
        """Return the passes that all predictors together take on this set."""
        frozen = self.job.network.frozen_backbone
        if frozen is None:
            is_out_of_fold = self.folds == 1 or eval_set.load().source is self.job.splits.train.source
            models = 1 if is_out_of_fold else self.folds
            return models * eval_set.size * sum(self.members()) * (2 if self.job.adapt else 1)
        mirrored = eval_set.size * sum(passes for passes in self.members() if passes > 1)
        if eval_set.change or mirrored:
            return eval_set.size + mirrored  # Heads share the backbone's pass.
        return 0 if eval_set.condition.is_split else count_uncached(frozen, [eval_set.load()], self.job.inference)

    def attack_steps(self) -> int:
        """Return the gradient steps of all attacks on one predictor, counted for each image."""
        variants = 1 + len(self.request.method.calibrators)
        with_other_labels = 1 + sum(choice != "temperature" for choice in self.request.method.calibrators)
        return sum(
            planned.images
            * planned.attack.iterations
            * (with_other_labels if planned.attack.serves_any_temperature else variants)
            for planned in self.plan.distinct_attacks()
        )

    def attacked_images(self) -> int:
        """Return the number of attacked images, counted once for each attack and threat model."""
        return sum(planned.images for planned in self.plan.attacks) * len(self.plan.attack_settings.threats)

    def total_passes(self) -> float:
        """Return all the work of one rank as a number of passes. It is rough, and needs no stage to have run."""
        job = self.training_job
        if job.network.frozen_backbone:
            training = self.feature_passes()
        else:
            steps = job.options.view_count + (job.options.pgd_steps if job.options.pgd_budget else 0)
            epoch = job.batches_per_epoch * job.data.batch_size * steps * PASSES_OF_A_STEP + len(job.splits.validation)
            training = epoch * sum(self.epochs_left().values())
        if not self.evaluates:
            return training / distributed.size()
        testing = sum(map(self.passes_on, self.plan.eval_sets))
        attacks = PASSES_OF_A_STEP * self.attack_steps() + PASSES_TO_SCORE * self.attacked_images()
        if resolve_precision(job.inference.precision, job.trainers.device) != "32-true":
            attacks *= _FLOAT32_SLOWDOWN
        shared_by_ranks = training + testing + attacks * sum(self.members())
        return shared_by_ranks / distributed.size() + self.fitting_passes() + self.reference_passes()


def _epochs_left(job: Job, stages: list[Stage]) -> dict[str, int]:
    """Return the epochs that are left of these stages and of their parents, in the order of training."""
    left: dict[str, int] = {}
    for stage in stages:
        done = stage.until if job.finished(stage) else job.epochs_done(stage)
        if stage.parent and not done:
            left |= _epochs_left(job, [stage.parent])
            done = stage.parent.until
        left[stage.name] = stage.until - done
    return left
