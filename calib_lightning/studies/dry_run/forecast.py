"""Running a rehearsal stage by stage. A stage's forecast is what it took there, plus what was left out of it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from calib_lightning import training
from calib_lightning.analysis import summary_threads
from calib_lightning.base import PeakMemory, Stopwatch, distributed, fit_batch_size, memory_in_use
from calib_lightning.evaluation import EvaluationSet, NamedPredictor, timing_stage
from calib_lightning.predictors import activation_bytes, room_for_activations
from calib_lightning.studies import evaluating
from calib_lightning.studies.dry_run import rates
from calib_lightning.studies.dry_run.rehearsal import REHEARSAL_EPOCHS
from calib_lightning.studies.dry_run.workload import Study
from calib_lightning.studies.plan import PASSES_TO_SCORE
from calib_lightning.training import Stage


@dataclass
class Cost:
    """What a stage takes: its time, its peak memory on the device, and the bytes that it adds to the run folder."""

    seconds: float = 0
    memory: float = 0
    disk: float = 0
    passes: int = 0


class Forecaster:
    """The forecast of a study, made by running its rehearsal. Stages have the names that `timings.csv` gives them."""

    def __init__(self, study: Study, rehearsal: Study, seconds_per_pass: float) -> None:
        self._study = study
        self._rehearsal = rehearsal
        self._seconds_per_pass = seconds_per_pass
        self._device = study.job.trainers.device
        full = study.request.method.footprint(study.job)
        small = rehearsal.request.method.footprint(rehearsal.job)
        # The bytes that the study holds, and the rehearsal does not.
        self._more_posterior = full.posterior - small.posterior
        self._more_posterior_on_device = full.posterior_on(self._device) - small.posterior_on(self._device)
        full = replace(full, members=study.folds * full.members)
        self._more_members = full.resident_members(self._device) - small.resident_members(self._device)
        self._paged_members = full.paged_members(self._device)
        # Stored members, unlike drawn ones, each add their weights to the bundles.
        self._more_in_bundles = self._more_posterior or full.members / study.folds - small.members

    def costs(self) -> Iterator[tuple[str, Cost]]:
        """Rehearse each stage, and yield its name with its forecast cost in the whole study."""
        yield from self._training()
        if not self._study.evaluates:
            return
        for name, cost in self._evaluation():
            cost.memory += self._more_members
            yield name, cost

    @contextmanager
    def _measuring(self) -> Iterator[Cost]:
        """Yield a `Cost` that holds what the block took, once the block has ended."""
        gc.collect()
        cost = Cost()
        folder = self._rehearsal.job.run.path
        bytes_before = _bytes_in(folder)
        stopwatch = Stopwatch()
        with PeakMemory(self._device) as peak:
            yield cost
        work = stopwatch.lap()
        cost.seconds = work.seconds
        cost.passes = work.images
        cost.memory = peak.bytes
        cost.disk = _bytes_in(folder) - bytes_before

    def _with_passes(self, cost: Cost, passes: float, ranks: int = 1) -> Cost:
        """Return the cost plus the time of those of the study's `passes` that the rehearsal did not make."""
        return replace(cost, seconds=cost.seconds + max(0, passes - cost.passes) * self._seconds_per_pass / ranks)

    def _training(self) -> Iterator[tuple[str, Cost]]:
        """Yield the cost of a frozen backbone's features, and of each training stage that has epochs left."""
        study = self._study
        rehearsal = self._rehearsal
        epochs_left = study.epochs_left()
        if study.job.network.frozen_backbone:
            passes = study.feature_passes()
            with self._measuring() as cost:
                rehearsal.job.compute_features()
            cost = self._with_passes(cost, passes, distributed.size())
            cost.seconds += passes * rates.time_loading_images(study.job.tuning) / distributed.size()
            yield "features", cost
        rehearsed = {}
        for stage in rehearsal.request.method.stages(rehearsal.job):
            clock = training.TrainingClock()
            with self._measuring() as cost:
                rehearsal.job.train(stage, lambda clock=clock: [clock])  # type: ignore[misc]
            rehearsed[stage.name] = stage, cost, clock
        for name, epochs in epochs_left.items():
            # A trunk, or a further member of an ensemble, trains as the first stage does.
            stage, cost, clock = rehearsed.get(name) or next(iter(rehearsed.values()))
            collects = name == stage.name and stage.collectors is not None
            yield f"train {name}", self._stage_cost(stage, cost, clock, epochs, collects)

    def _stage_cost(
        self, stage: Stage, cost: Cost, clock: "training.TrainingClock", epochs: int, collects: bool
    ) -> Cost:
        """Scale a rehearsed stage's `cost` to this many full `epochs`. If it `collects`, it holds a posterior too."""
        job = self._study.training_job
        folds = self._study.folds
        small_job = self._rehearsal.job
        validation_images = 0 if job.network.frozen_backbone else len(job.splits.validation) / distributed.size()
        stepping = epochs * (
            job.batches_per_epoch * clock.seconds_per_batch + validation_images * self._seconds_per_pass
        )
        rehearsed_bytes = small_job.checkpoint(stage).stat().st_size
        checkpoint_bytes = rehearsed_bytes + (self._more_posterior if collects else 0)
        seconds_per_save = clock.seconds_to_save * checkpoint_bytes / rehearsed_bytes
        # A checkpoint is saved at most once an epoch, and only after WORK_PER_SAVE times as long a stretch of work.
        saving = seconds_per_save * min(epochs, 2 + stepping / (training.WORK_PER_SAVE * seconds_per_save + 1e-9))
        starting = cost.seconds - REHEARSAL_EPOCHS * (
            small_job.batches_per_epoch * clock.seconds_per_batch + clock.seconds_to_save
        )
        memory = cost.memory + (self._more_posterior_on_device if collects else 0)
        return Cost(folds * max(0, starting) + stepping + saving, memory, folds * checkpoint_bytes)

    def _evaluation(self) -> Iterator[tuple[str, Cost]]:
        """Yield the cost of each stage after training, from fitting the predictors to writing the report."""
        study = self._study
        request = self._rehearsal.request
        job = self._rehearsal.job
        plan = self._rehearsal.plan
        with self._measuring() as fitting:
            entries = request.method.entries(job)
        member = _typical_member(entries)
        with PeakMemory(self._device) as full_batch:
            self._seconds_per_pass = rates.time_pass(study.job, job.network.frozen_backbone or member, job.inference)
        # Apart from its passes, fitting is mostly making members.
        member_ratio = study.folds * sum(study.members()) / sum(self._rehearsal.members())
        making = max(0, fitting.seconds - fitting.passes * self._seconds_per_pass) * member_ratio
        seconds = making + study.fitting_passes() * self._seconds_per_pass
        yield "fit", Cost(seconds, max(fitting.memory, full_batch.bytes), fitting.disk + self._paged_members)

        with self._measuring() as cost:
            entries, references = evaluating.with_monitoring_references(request, job, entries)
        if references:
            yield "reference", self._with_passes(cost, study.reference_passes())
        if request.bundles:
            with self._measuring() as cost:
                evaluating.save_predictors(request, job, entries, references)
            models = 1 if job.network.frozen_backbone else study.folds
            growth = models * (1 + self._more_in_bundles / max(cost.disk, 1))
            yield "bundles", Cost(cost.seconds * growth, cost.memory, cost.disk * growth)

        for stage in dict.fromkeys(timing_stage(eval_set.condition) for eval_set in plan.eval_sets):
            full_sets = [eval_set for eval_set in study.plan.eval_sets if timing_stage(eval_set.condition) == stage]
            rehearsed_sets = [eval_set for eval_set in plan.eval_sets if timing_stage(eval_set.condition) == stage]
            passes = sum(map(study.passes_on, full_sets))
            with self._measuring() as cost:
                evaluating.record_predictors(job, entries, replace(plan, eval_sets=rehearsed_sets, attacks=[]))
            cost = self._with_passes(cost, passes, distributed.size())
            cost.seconds += _seconds_to_make(full_sets) / distributed.size()
            cost.disk = self._record_bytes(entries, sum(eval_set.size for eval_set in full_sets))
            yield stage, replace(cost, memory=max(cost.memory, full_batch.bytes))
        if study.plan.attacks:
            with self._measuring() as cost:
                evaluating.record_predictors(job, entries, replace(plan, eval_sets=plan.eval_sets[:1]))
            yield "attacks", self._attack_cost(cost, member, 2 * self._record_bytes(entries, study.attacked_images()))

        with self._measuring() as cost:
            evaluating.write_run_report(request, job, plan)
        yield "report", replace(cost, seconds=cost.seconds + self._seconds_of_intervals(entries))

    def _attack_cost(self, rehearsed: Cost, member: nn.Module, disk: float) -> Cost:
        """Return the cost of all the study's attacks, from the timings of one `member` at their batch size."""
        study = self._study
        job = study.job
        bytes_per_image = activation_bytes(member, rates.made_up_pixels(job, 1)[0])
        largest_batch = min(study.plan.attack_settings.batch_size, max(attack.images for attack in study.plan.attacks))
        batch = fit_batch_size(largest_batch, bytes_per_image, self._device)
        # The members whose activations fit in memory. The others run twice, to compute theirs again.
        kept_members = room_for_activations(self._device) // max(1, batch * bytes_per_image)
        memory_before = memory_in_use(self._device)
        gradient_seconds = rates.time_gradient(job, member, batch)
        forward_seconds = rates.time_pass(job, member, replace(job.inference, batch_size=batch, precision="32-true"))
        step_seconds = sum(
            members * gradient_seconds + max(0, members - kept_members) * forward_seconds for members in study.members()
        )
        scoring = PASSES_TO_SCORE * study.attacked_images() * sum(study.members()) * forward_seconds
        seconds = rehearsed.seconds + (study.attack_steps() * step_seconds + scoring) / distributed.size()
        activations = batch * bytes_per_image * min(max(study.members()), kept_members + 1)
        return Cost(seconds, max(rehearsed.memory, memory_before + activations), disk)

    def _record_bytes(self, entries: list[NamedPredictor], images: int) -> float:
        """Return the bytes of all predictors' float32 log-probabilities for this many images."""
        return 4 * len(self._study.job.splits.classes) * images * self._predictor_count(entries)

    def _predictor_count(self, entries: list[NamedPredictor]) -> float:
        """Return the study's number of predictors, with their variants, from the rehearsal's `entries`.

        The rehearsal has one SWAGBM where the study may have several.
        """
        return len(entries) * len(self._study.members()) / len(self._rehearsal.members())

    def _seconds_of_intervals(self, entries: list[NamedPredictor]) -> float:
        """Return the seconds that the bootstrap intervals of all the study's records take."""
        plan = self._study.plan
        classes = len(self._study.job.splits.classes)
        sizes = [eval_set.size for eval_set in plan.eval_sets if not eval_set.condition.is_split]
        sizes += [attack.images for attack in plan.attacks]
        seconds = {
            size: rates.time_intervals(size, classes, self._study.request.report.resamples) for size in set(sizes)
        }
        return sum(seconds[size] for size in sizes) * self._predictor_count(entries) / summary_threads()


def _typical_member(entries: list[NamedPredictor]) -> nn.Module:
    """Return a member of the predictor that takes the most passes."""
    costliest = max(entries, key=lambda entry: entry.predictor.passes)
    member, _ = next(costliest.predictor.leaves())
    return member


def _seconds_to_make(eval_sets: list[EvaluationSet]) -> float:
    """Return the seconds that reading and corrupting these sets takes. One severity is timed for all."""
    by_shift = {eval_set.condition.shift: eval_set for eval_set in eval_sets}
    per_image = {shift: rates.time_loading_images(eval_set) for shift, eval_set in by_shift.items()}
    return sum(eval_set.size * per_image[eval_set.condition.shift] for eval_set in eval_sets)


def _bytes_in(folder: Path) -> int:
    """Return the size of the folder's files on the first rank, and 0 on the others.

    Only the first rank writes there, so a file could vanish while another rank looked.
    """
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) if distributed.is_first() else 0
