"""SWA, SWAG-diagonal, SWAG and SWAGBM, with their baseline, from one training run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, StrictInt, model_validator

from calib_lightning.base import OneOrMore, Share, UserError, copy_model, digest
from calib_lightning.callbacks import SWAGBM, Interval, count_snapshots, first_epoch
from calib_lightning.methods.baseline import baseline_stage, fit_baseline
from calib_lightning.methods.fitted import Fitted
from calib_lightning.methods.footprint import Footprint, check_footprint, crowds_the_device, step_activations
from calib_lightning.methods.method import Method, OverAnyClassifier
from calib_lightning.methods.sampler import BatchNormImages, Sampler
from calib_lightning.models import in_network, make_method
from calib_lightning.posteriors import (
    LowRankGaussian,
    check_sizes,
    has_batchnorm,
    select_parameters,
    unmoved_layers,
    vectors_held,
)
from calib_lightning.predictors import Offloader, with_weights
from calib_lightning.training import Job, Schedule, Stage

_ENTRIES = 100  # Of each parameter: all of a CIFAR head's biases, and as many weights as a figure can show.

_USUAL_TRIES = 4  # About as many draws of all members as the search for a scale takes.


def record_covariance(job: Job, posteriors: dict[str, LowRankGaussian]) -> None:
    """Writes {parameter: {predictor: matrix}} at scale 1, if there are several posteriors to compare."""
    head = job.network.head()
    if head is None or len(posteriors) < 2:
        return
    covered = next(iter(posteriors.values())).layout
    matrices = {
        parameter: {name: posterior.covariance(parameter, _ENTRIES).tolist() for name, posterior in posteriors.items()}
        for parameter in (f"{head}.bias", f"{head}.weight")
        if parameter in covered
    }
    job.run.records.write("covariance", matrices)


@dataclass(frozen=True)
class _Collector:
    """One callback of the collection stage."""

    every: Interval
    batch_size: int
    rank: int
    parameters: tuple[str, ...] | None
    half_precision: bool

    def callback(self, job: Job, start: int, offload: bool = False) -> SWAGBM:
        """It covers the whole of a user's method if that adds to the network, and otherwise the network's backbone."""
        is_whole = job.custom and not job.custom.keeps_network
        return SWAGBM(start=start, submodule="" if is_whole else "network.backbone", offload=offload, **vars(self))


class Swag(OverAnyClassifier):
    name: Literal["swa", "swag_diag", "swag", "swagbm"]
    start: Annotated[StrictInt, Field(ge=0)] | Share
    collection_lr: PositiveFloat | None
    every: OneOrMore[PositiveInt | Literal["epoch"]]
    batch_size: OneOrMore[PositiveInt]
    rank: NonNegativeInt
    parameters: OneOrMore[str] | None
    members: PositiveInt
    scale: NonNegativeFloat | Literal["auto"] | None
    diagonal_scale: NonNegativeFloat | None
    batchnorm_images: Annotated[int, Field(ge=2)] | None
    batchnorm_augment: bool | None = False
    half_precision: bool = False
    offload: bool | Literal["auto"] = False

    evaluation_settings: ClassVar[set[str]] = {
        *Method.evaluation_settings,
        *("members", "scale", "diagonal_scale", "batchnorm_images", "batchnorm_augment", "offload"),
    }

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        check_sizes(self.rank, 1)
        if self.name != "swagbm" and self.batch_size != [1]:
            raise ValueError(f"batch_size is for method=swagbm, not {self.name}")
        if self.name != "swagbm" and len(self.every) > 1:
            raise ValueError(f"several values of every are for method=swagbm, not {self.name}")
        if self.name in ("swag", "swagbm") and self.rank == 0:
            raise ValueError("rank=0 leaves only the diagonal, which is method=swag_diag")
        return self

    def predictor_names(self, baseline: str) -> list[str]:
        own = ["swa", "swag_diag", "swag", *self._batched()] if self.name == "swagbm" else [self.name]
        return [baseline, *own]

    def settings_of(self, job: Job, name: str) -> dict[str, Any]:
        settings = super().settings_of(job, name)
        if name == job.baseline:
            return settings
        collector = self._collectors(job)[name]
        unused = {
            "swa": {"rank", "half_precision", "parameters", "members", "scale", "diagonal_scale"},
            "swag_diag": {"rank", "half_precision", "diagonal_scale"},
        }
        settings |= {"every": collector.every, "batch_size": collector.batch_size}
        settings["batchnorm_augment"] = True
        if not self._augments_batchnorm(job):  # So that it is pooled with runs whose records lack that setting.
            del settings["batchnorm_augment"]
        return {key: value for key, value in settings.items() if key not in {"offload", *unused.get(name, ())}}

    def origin_of(self, name: str) -> tuple[str, list[int]]:
        if self.name != "swagbm" or name not in self._batched():
            return name, []
        every, size = self._batched()[name]
        return "swagbm", [size] * (len(self.batch_size) > 1) + (
            [every] if len(self.every) > 1 and every != "epoch" else []
        )

    def check(self, job: Job) -> None:
        super().check(job)
        if not job.finished(self._collection_stage(job)):
            check_footprint(job, self.footprint(job))

    def check_schedule(self, job: Job) -> None:
        super().check_schedule(job)
        self._collectors(job)  # It refuses too few observations,
        self._collection_stage(job)  # and this a warm-up that lasts into the collection.

    def stages(self, job: Job) -> list[Stage]:
        collection, wanted, stages = self._collection_stage(job), self.wanted(job), []
        if job.baseline in wanted:
            stages.append(baseline_stage(job, collection.parent))
        if wanted != [job.baseline]:
            stages.append(collection)
        return stages

    def passes_of(self, job: Job, name: str) -> int:
        return 1 if name in (job.baseline, "swa") else self.members

    def fitting_passes(self, job: Job) -> int:
        drawn = sum(self.passes_of(job, name) for name in self.wanted(job) if name != job.baseline)
        refreshing = drawn * len(job.splits.train.first(self.batchnorm_images)) if has_batchnorm(job.network) else 0
        return (super().fitting_passes(job) + refreshing) * (_USUAL_TRIES if self.scale == "auto" else 1)

    def footprint(self, job: Job) -> Footprint:
        """With `offload=auto`, the deviations leave the device only if they would crowd out a training step."""
        collectors, covered = self._collectors(job), job.network.backbone
        if job.custom and not job.custom.keeps_network:
            covered = make_method(job.custom.config, copy_model(job.network), job.seed)
        sizes = {
            collector: sum(each.nbytes for each in select_parameters(covered, collector.parameters).values())
            for collector in collectors.values()
        }
        sampled = [name for name in self.wanted(job) if name in collectors and name != "swa"]
        members = self.members * sum(sizes[collectors[name]] for name in sampled)
        activations = step_activations(job)

        def footprint(offload: bool) -> Footprint:
            held = {each: vectors_held(each.rank, each.batch_size, each.half_precision, offload) for each in sizes}
            posterior = sum(sizes[each] * (on + off) for each, (on, off) in held.items())
            offloaded = sum(sizes[each] * off for each, (_, off) in held.items())
            return Footprint(posterior, members, offloaded, activations)

        if self.offload == "auto":
            return footprint(offload=crowds_the_device(job, footprint(offload=False)))
        return footprint(self.offload)

    def for_dry_run(self, job: Job, steps: int) -> Self:
        """It collects from the start, into one posterior of each kind, with the least rank."""
        changes: dict[str, Any] = {"start": 0, "collection_lr": None, "rank": min(self.rank, 2), "every": ["epoch"]}
        if self.name == "swagbm":
            changes |= {"every": [1], "batch_size": [min(*self.batch_size, steps)]}
        changes["predictors"] = list(dict.fromkeys(self.origin_of(name)[0] for name in self.wanted(job)))
        changes["scale"] = None if self.scale == "auto" else self.scale
        changes["offload"] = self.footprint(job).offloaded > 0
        return self.with_members(2).model_copy(update=changes)

    def fit(self, job: Job) -> Iterator[Fitted]:
        wanted = self.wanted(job)
        if job.baseline in wanted:
            wanted.remove(job.baseline)
            yield fit_baseline(job, job.trained(baseline_stage(job)))
        if not wanted:
            return
        trained = job.trained(self._collection_stage(job))
        collectors = self._collectors(job)
        gaussians = {
            collector: LowRankGaussian.from_moments(trained.callbacks[collector.callback(job, 0).state_key]["moments"])
            for collector in set(collectors.values())
        }
        posteriors = {name: gaussians[collector] for name, collector in collectors.items()}
        record_covariance(job, {name: p for name, p in posteriors.items() if name not in ("swa", "swag_diag")})
        # Weights that a posterior leaves out sit at their average, not at the last noisy iterate.
        averaged = {in_network(name): mean for name, mean in posteriors["swa"].sample(0, 0).items()}
        network = with_weights(trained.network, averaged)
        origin = digest(trained.digest, self.training_settings())
        frozen = unmoved_layers(trained.network, job.untrained(job.learner(self._collection_stage(job))))
        first = job.training_inputs.first(self.batchnorm_images)
        images = BatchNormImages(job, first, trained.network, frozen, self._augments_batchnorm(job))
        shared = images, Offloader(job.trainers.device, job.run.checkpoints), trained.seconds

        for name in wanted:
            if name == "swa":
                yield Sampler(job, name, posteriors[name].diagonal(), network, origin, 1, None, *shared).at(0)
                continue
            if name == "swag_diag":
                posterior, diagonal_scale, published = posteriors[name].diagonal(), None, 1.0
            else:
                posterior, diagonal_scale, published = posteriors[name], self.diagonal_scale, 0.5
            sampler = Sampler(job, name, posterior, network, origin, self.members, diagonal_scale, *shared)
            if self.scale == "auto":
                yield sampler.tuned(published)
            else:
                yield sampler.at(published if self.scale is None else self.scale)

    def _augments_batchnorm(self, job: Job) -> bool:
        """Statistics of plain images would undo much of the robustness that a strong augmentation has trained."""
        return job.options.augments_strongly if self.batchnorm_augment is None else self.batchnorm_augment

    def _batched(self) -> dict[str, tuple[Interval, int]]:
        """Each SWAGBM posterior's interval and batch size, under a name that holds whichever of them varies."""
        name = "swagbm" + "_{size}" * (len(self.batch_size) > 1) + "_every_{every}" * (len(self.every) > 1)
        variants = product(self.every, self.batch_size)
        return {name.format(size=size, every=every): (every, size) for every, size in variants}

    def _start(self, job: Job) -> int:
        return first_epoch(self.start, job.trainers.max_epochs)

    def _collection_stage(self, job: Job) -> Stage:
        schedule = Schedule(job.scheduler, self._start(job), collects=True, collection_lr=self.collection_lr)
        # Until this schedule starts to fall, the baseline's is the same, so those epochs are trained once.
        # A user's method may depend on the number of epochs, which the trunk's Trainer would give wrongly.
        shared = 0 if job.custom else job.scheduler.flat_epochs(schedule.span)
        trunk = Stage("trunk", schedule, shared) if shared else None
        return Stage("collection", schedule, job.trainers.max_epochs, trunk, collectors=lambda: self._callbacks(job))

    def _callbacks(self, job: Job) -> list[SWAGBM]:
        offload, collectors = self.footprint(job).offloaded > 0, dict.fromkeys(self._collectors(job).values())
        return [collector.callback(job, self._start(job), offload) for collector in collectors]

    def _collectors(self, job: Job) -> dict[str, _Collector]:
        """The collector that each predictor reads. Equal ones are collected once."""
        subset = None if self.parameters is None else tuple(self.parameters)
        start, epochs, steps = self._start(job), job.trainers.max_epochs, job.steps_per_epoch

        def collector(name: str, every: Interval, batch_size: int) -> _Collector:
            observations = count_snapshots(every, (epochs - start) * steps, steps) // batch_size
            if observations < 2:
                smaller = "" if every == "epoch" else ", method.every or method.batch_size"
                raise UserError(
                    f"{name} needs at least 2 observations and would get {observations}, "
                    f"collecting after epoch {start} of {epochs} ({steps} steps each): "
                    f"raise trainer.max_epochs, or lower method.start{smaller}"
                )
            return _Collector(every, batch_size, min(self.rank, observations), subset, self.half_precision)

        if self.name == "swagbm":
            plain = collector("swag", "epoch", 1)
            batched = {name: collector(name, *variant) for name, variant in self._batched().items()}
        else:
            plain, batched = collector(self.name, self.every[0], 1), {}
        whole = plain if subset is None else replace(plain, rank=0, parameters=None)
        return {"swa": whole, "swag_diag": plain, "swag": plain, **batched}
