"""Running a rehearsal stage by stage. A stage's forecast is what it took there, plus what was left out of it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from calib_lightning.analysis import summary_threads
from calib_lightning.base import PeakMemory, Stopwatch, distributed, fitting_batch, memory_in_use
from calib_lightning.evaluation import EvaluationSet, NamedPredictor, stage_of
from calib_lightning.predictors import activation_bytes, room_for_activations
from calib_lightning.studies import evaluating
from calib_lightning.studies.dry_run import rates
from calib_lightning.studies.dry_run.rehearsal import EPOCHS
from calib_lightning.studies.dry_run.workload import PASSES_TO_SCORE, Study
from calib_lightning.training import WORK_PER_SAVE, Stage, TrainingClock


@dataclass
class Cost:
    """What a stage takes: its time, its peak memory on the device, and the bytes that it adds to the run folder."""

    seconds: float = 0
    memory: float = 0
    disk: float = 0
    passes: int = 0


class Forecaster:
    """Runs the `rehearsal` of a `study`. Each of its stages has the name that `timings.csv` gives it."""

    def __init__(self, study: Study, rehearsal: Study, seconds_per_pass: float) -> None:
        self._study, self._rehearsal, self._seconds_per_pass = study, rehearsal, seconds_per_pass
        self._device = study.job.trainers.device
        full, small = (each.request.method.footprint(each.job) for each in (study, rehearsal))
        # What the study holds, and the rehearsal does not.
        self._more_posterior = full.posterior - small.posterior
        self._more_posterior_on_device = full.posterior_on(self._device) - small.posterior_on(self._device)
        self._more_members = full.resident_members(self._device) - small.resident_members(self._device)
        self._paged_members = full.paged_members(self._device)
        # Stored members, unlike drawn ones, each add their weights to the bundles.
        self._more_in_bundles = self._more_posterior or full.members - small.members

    def costs(self) -> Iterator[tuple[str, Cost]]:
        yield from self._training()
        if not self._study.evaluates:
            return
        for name, cost in self._evaluation():
            cost.memory += self._more_members
            yield name, cost

    @contextmanager
    def _measuring(self) -> Iterator[Cost]:
        gc.collect()
        cost, folder = Cost(), self._rehearsal.job.run.path
        stored, stopwatch = _bytes_in(folder), Stopwatch()
        with PeakMemory(self._device) as peak:
            yield cost
        work = stopwatch.lap()
        cost.seconds, cost.passes = work.seconds, work.images
        cost.memory, cost.disk = peak.bytes, _bytes_in(folder) - stored

    def _with_passes(self, cost: Cost, passes: float, ranks: int = 1) -> Cost:
        """Adds the time of those of the study's `passes` that the rehearsal did not make."""
        return replace(cost, seconds=cost.seconds + max(0, passes - cost.passes) * self._seconds_per_pass / ranks)

    def _training(self) -> Iterator[tuple[str, Cost]]:
        study, rehearsal = self._study, self._rehearsal
        epochs_left = study.epochs_left()
        if study.job.network.frozen_backbone:
            passes = study.feature_passes()
            with self._measuring() as cost:
                rehearsal.job.compute_features()
            cost = self._with_passes(cost, passes, distributed.size())
            cost.seconds += passes * rates.time_making(study.job.tuning) / distributed.size()
            yield "features", cost
        rehearsed = {}
        for stage in rehearsal.request.method.stages(rehearsal.job):
            clock = TrainingClock()
            with self._measuring() as cost:
                rehearsal.job.train(stage, lambda clock=clock: [clock])  # type: ignore[misc]
            rehearsed[stage.name] = stage, cost, clock
        for name, epochs in epochs_left.items():
            # A trunk, or a further member of an ensemble, trains as the first stage does.
            stage, cost, clock = rehearsed.get(name) or next(iter(rehearsed.values()))
            collects = name == stage.name and stage.collectors is not None
            yield f"train {name}", self._stage_cost(stage, cost, clock, epochs, collects)

    def _stage_cost(self, stage: Stage, cost: Cost, clock: TrainingClock, epochs: int, collects: bool) -> Cost:
        job, small = self._study.job, self._rehearsal.job
        validated = 0 if job.network.frozen_backbone else len(job.splits.validation) / distributed.size()
        stepping = epochs * (job.batches_per_epoch * clock.seconds_per_batch + validated * self._seconds_per_pass)
        stored = small.checkpoint(stage).stat().st_size
        checkpoint = stored + (self._more_posterior if collects else 0)
        save = clock.seconds_to_save * checkpoint / stored
        saving = save * min(epochs, 2 + stepping / (WORK_PER_SAVE * save + 1e-9))
        starting = cost.seconds - EPOCHS * (small.batches_per_epoch * clock.seconds_per_batch + clock.seconds_to_save)
        memory = cost.memory + (self._more_posterior_on_device if collects else 0)
        return Cost(max(0, starting) + stepping + saving, memory, checkpoint)

    def _evaluation(self) -> Iterator[tuple[str, Cost]]:
        study, (request, job, plan) = self._study, vars(self._rehearsal).values()
        with self._measuring() as fitting:
            entries = request.method.entries(job)
        member = _typical_member(entries)
        with PeakMemory(self._device) as full_batch:
            self._seconds_per_pass = rates.time_pass(study.job, job.network.frozen_backbone or member, job.inference)
        # Apart from its passes, fitting is mostly making members.
        more_members = sum(study.members()) / sum(self._rehearsal.members())
        making = max(0, fitting.seconds - fitting.passes * self._seconds_per_pass) * more_members
        seconds = making + study.fitting_passes() * self._seconds_per_pass
        yield "fit", Cost(seconds, max(fitting.memory, full_batch.bytes), fitting.disk + self._paged_members)

        with self._measuring() as cost:
            entries, references = evaluating.with_references(request, job, entries)
        if references:
            yield "reference", self._with_passes(cost, study.reference_passes())
        if request.bundles:
            with self._measuring() as cost:
                evaluating.save_predictors(request, job, entries, references)
            growth = 1 + self._more_in_bundles / max(cost.disk, 1)
            yield "bundles", Cost(cost.seconds * growth, cost.memory, cost.disk * growth)

        for stage in dict.fromkeys(stage_of(each.condition) for each in plan.eval_sets):
            full, small = (
                [s for s in each if stage_of(s.condition) == stage] for each in (study.plan.eval_sets, plan.eval_sets)
            )
            passes = sum(map(study.passes_on, full))
            with self._measuring() as cost:
                evaluating.record_predictors(job, entries, replace(plan, eval_sets=small, attacks=[]))
            cost = self._with_passes(cost, passes, distributed.size())
            cost.seconds += _seconds_to_make(full) / distributed.size()
            cost.disk = self._record_bytes(entries, sum(each.size for each in full))
            yield stage, replace(cost, memory=max(cost.memory, full_batch.bytes))
        if study.plan.attacks:
            with self._measuring() as cost:
                evaluating.record_predictors(job, entries, replace(plan, eval_sets=plan.eval_sets[:1]))
            yield "attacks", self._attack_cost(cost, member, 2 * self._record_bytes(entries, study.attacked_images()))

        with self._measuring() as cost:
            evaluating.report(request, job, plan)
        yield "report", replace(cost, seconds=cost.seconds + self._seconds_of_intervals(entries))

    def _attack_cost(self, rehearsed: Cost, member: nn.Module, disk: float) -> Cost:
        study, job = self._study, self._study.job
        per_image = activation_bytes(member, rates.made_up_pixels(job, 1)[0])
        most = min(study.plan.attack_settings.batch_size, max(each.images for each in study.plan.attacks))
        batch = fitting_batch(most, per_image, self._device)
        kept = room_for_activations(self._device) // max(1, batch * per_image)  # Members. The others run twice.
        before = memory_in_use(self._device)
        gradient = rates.time_gradient(job, member, batch)
        forward = rates.time_pass(job, member, replace(job.inference, batch_size=batch, precision="32-true"))
        step = sum(members * gradient + max(0, members - kept) * forward for members in study.members())
        scoring = PASSES_TO_SCORE * study.attacked_images() * sum(study.members()) * forward
        seconds = rehearsed.seconds + (study.attack_steps() * step + scoring) / distributed.size()
        activations = batch * per_image * min(max(study.members()), kept + 1)
        return Cost(seconds, max(rehearsed.memory, before + activations), disk)

    def _record_bytes(self, entries: list[NamedPredictor], images: int) -> float:
        return 4 * len(self._study.job.splits.classes) * images * self._predictor_count(entries)

    def _predictor_count(self, entries: list[NamedPredictor]) -> float:
        """Returns the study's, with their variants. The rehearsal has one SWAGBM where the study may have several."""
        return len(entries) * len(self._study.members()) / len(self._rehearsal.members())

    def _seconds_of_intervals(self, entries: list[NamedPredictor]) -> float:
        plan, classes = self._study.plan, len(self._study.job.splits.classes)
        sizes = [each.size for each in plan.eval_sets if not each.condition.is_split]
        sizes += [each.images for each in plan.attacks]
        seconds = {
            size: rates.time_intervals(size, classes, self._study.request.report.resamples) for size in set(sizes)
        }
        return sum(seconds[size] for size in sizes) * self._predictor_count(entries) / summary_threads()


def _typical_member(entries: list[NamedPredictor]) -> nn.Module:
    """Returns a member of the predictor that takes the most passes."""
    member, _ = next(max((each.predictor for each in entries), key=lambda predictor: predictor.passes).leaves())
    return member


def _seconds_to_make(eval_sets: list[EvaluationSet]) -> float:
    """One severity of a corruption is timed for all."""
    by_shift = {each.condition.shift: each for each in eval_sets}
    per_image = {shift: rates.time_making(each) for shift, each in by_shift.items()}
    return sum(each.size * per_image[each.condition.shift] for each in eval_sets)


def _bytes_in(folder: Path) -> int:
    """Only the first rank writes there, so only it may look: a file could vanish under another's eyes."""
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) if distributed.is_first() else 0
