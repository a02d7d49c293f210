"""SWA, SWAG-diagonal, SWAG and SWAGBM, with their baseline, from one training run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, StrictInt, model_validator

from calib_lightning import callbacks
from calib_lightning.base import OneOrMore, Share, UserError, copy_model, digest
from calib_lightning.callbacks import SnapshotInterval, collector_state_key, count_snapshots, first_collection_epoch
from calib_lightning.methods.baseline import baseline_stage, fit_baseline
from calib_lightning.methods.fitted import FittedPredictor
from calib_lightning.methods.footprint import (
    MemoryFootprint,
    check_footprint,
    crowds_the_device,
    measure_step_activations,
)
from calib_lightning.methods.method import CustomisableMethod, Method
from calib_lightning.methods.sampler import BatchNormImages, PosteriorSampler
from calib_lightning.models import make_method, name_in_network
from calib_lightning.posteriors import (
    LowRankGaussian,
    check_swag_sizes,
    count_swag_vectors,
    has_batchnorm,
    select_parameters,
    unchanged_batchnorm_layers,
)
from calib_lightning.predictors import Offloader, copy_with_weights
from calib_lightning.training import Job, LearningRateSchedule, Stage

# The entries of each parameter whose covariance is recorded: all of a CIFAR head's biases, and as many weights as a
# figure can show.
_COVARIANCE_ENTRIES = 100

_USUAL_TRIES = 4  # About as many draws of all members as the search for a scale takes.


@dataclass(frozen=True)
class _Collector:
    """The settings of one callback of the collection stage."""

    every: SnapshotInterval
    batch_size: int
    rank: int
    parameters: tuple[str, ...] | None
    half_precision: bool

    def callback(self, job: Job, start: int, offload: bool) -> "callbacks.SWAGBM":
        return callbacks.SWAGBM(start=start, submodule=_covered_submodule(job), offload=offload, **vars(self))

    def state_key(self, job: Job) -> str:
        """Return the key of the callback's state in a checkpoint."""
        parameters = None if self.parameters is None else list(self.parameters)
        return collector_state_key("SWAGBM", self.batch_size, self.every, parameters, _covered_submodule(job))


def _covered_submodule(job: Job) -> str:
    """Return what a posterior covers: the network's backbone, or all of a user's method that adds to the network."""
    return "" if job.custom and not job.custom.keeps_network else "network.backbone"


class Swag(CustomisableMethod):
    """`method=swa`, `swag_diag`, `swag` and `swagbm`: a Gaussian that is fitted to the iterates of training."""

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
    def _refuse_conflicts(self) -> Self:
        check_swag_sizes(self.rank, 1)
        if self.name != "swagbm" and self.batch_size != [1]:
            raise ValueError(f"batch_size is for method=swagbm, not {self.name}")
        if self.name != "swagbm" and len(self.every) > 1:
            raise ValueError(f"several values of every are for method=swagbm, not {self.name}")
        if self.name in ("swag", "swagbm") and self.rank == 0:
            raise ValueError("rank=0 leaves only the diagonal, which is method=swag_diag")
        return self

    def predictor_names(self, baseline: str) -> list[str]:
        if self.name == "swagbm":
            return [baseline, "swa", "swag_diag", "swag", *self._swagbm_variants()]
        return [baseline, self.name]

    def settings_of(self, job: Job, name: str) -> dict[str, Any]:
        settings = super().settings_of(job, name)
        if name == job.baseline:
            return settings
        collector = self._collectors(job)[name]
        unused_by_predictor = {
            "swa": {"rank", "half_precision", "parameters", "members", "scale", "diagonal_scale"},
            "swag_diag": {"rank", "half_precision", "diagonal_scale"},
        }
        settings |= {"every": collector.every, "batch_size": collector.batch_size}
        settings["batchnorm_augment"] = True
        if not self._augments_batchnorm(job):  # So that it is pooled with runs whose records lack that setting.
            del settings["batchnorm_augment"]
        unused = {"offload", *unused_by_predictor.get(name, ())}
        return {key: value for key, value in settings.items() if key not in unused}

    def origin_of(self, name: str) -> tuple[str, list[int]]:
        if self.name != "swagbm" or name not in self._swagbm_variants():
            return name, []
        every, batch_size = self._swagbm_variants()[name]
        varying = []
        if len(self.batch_size) > 1:
            varying.append(batch_size)
        if len(self.every) > 1 and every != "epoch":
            varying.append(every)
        return "swagbm", varying

    def check(self, job: Job) -> None:
        super().check(job)
        if job.stops_early():
            raise UserError(
                f"method={self.name} collects until the last epoch, so it cannot stop early: lower trainer.max_epochs, "
                "or choose a method such as sgd, ensemble or laplace"
            )
        if not job.finished(self._collection_stage(job)):
            check_footprint(job, self.footprint(job))

    def check_schedule(self, job: Job) -> None:
        super().check_schedule(job)
        self._collectors(job)  # It refuses too few observations.
        self._collection_stage(job)  # It refuses a warm-up that lasts into the collection.

    def stages(self, job: Job) -> list[Stage]:
        collection = self._collection_stage(job)
        wanted = self.wanted(job)
        stages = []
        if job.baseline in wanted:
            stages.append(baseline_stage(job, collection.parent))
        if wanted != [job.baseline]:
            stages.append(collection)
        return stages

    def passes_of(self, job: Job, name: str) -> int:
        return 1 if name in (job.baseline, "swa") else self.members

    def fitting_passes(self, job: Job) -> int:
        members = sum(self.passes_of(job, name) for name in self.wanted(job) if name != job.baseline)
        batchnorm_passes = 0
        if has_batchnorm(job.network):
            batchnorm_passes = members * len(job.splits.train.first(self.batchnorm_images))
        tries = _USUAL_TRIES if self.scale == "auto" else 1
        return (super().fitting_passes(job) + batchnorm_passes) * tries

    def footprint(self, job: Job) -> MemoryFootprint:
        """Say how much memory the posteriors and members will take.

        With `offload=auto`, the deviations leave the device only if they would crowd out a training step.
        """
        collectors = self._collectors(job)
        module = job.network.backbone
        if job.custom and not job.custom.keeps_network:
            module = make_method(job.custom.config, copy_model(job.network), job.seed)
        covered_bytes = {
            collector: sum(parameter.nbytes for parameter in select_parameters(module, collector.parameters).values())
            for collector in collectors.values()
        }
        sampled = [name for name in self.wanted(job) if name in collectors and name != "swa"]
        member_bytes = self.members * sum(covered_bytes[collectors[name]] for name in sampled)
        activations = measure_step_activations(job)

        def footprint(offload: bool) -> MemoryFootprint:
            # The copies of its weights that each collector keeps on the device, and off it.
            copies = {
                collector: count_swag_vectors(collector.rank, collector.batch_size, collector.half_precision, offload)
                for collector in covered_bytes
            }
            posterior = sum(covered_bytes[collector] * (on + off) for collector, (on, off) in copies.items())
            offloaded = sum(covered_bytes[collector] * off for collector, (_, off) in copies.items())
            return MemoryFootprint(posterior, member_bytes, offloaded, activations)

        if self.offload == "auto":
            return footprint(offload=crowds_the_device(job, footprint(offload=False)))
        return footprint(self.offload)

    def for_dry_run(self, job: Job, steps: int) -> Self:
        """Return a method that collects from the start, into one posterior of each kind, with the least rank."""
        changes: dict[str, Any] = {"start": 0, "collection_lr": None, "rank": min(self.rank, 2), "every": ["epoch"]}
        if self.name == "swagbm":
            changes |= {"every": [1], "batch_size": [min(*self.batch_size, steps)]}
        changes["predictors"] = list(dict.fromkeys(self.origin_of(name)[0] for name in self.wanted(job)))
        changes["scale"] = None if self.scale == "auto" else self.scale
        changes["offload"] = self.footprint(job).offloaded > 0
        return self.with_members(2).model_copy(update=changes)

    def fit(self, job: Job) -> Iterator[FittedPredictor]:
        wanted = self.wanted(job)
        if job.baseline in wanted:
            wanted.remove(job.baseline)
            yield fit_baseline(job, job.trained(baseline_stage(job)))
        if not wanted:
            return
        trained = job.trained(self._collection_stage(job))
        collectors = self._collectors(job)
        gaussians = {
            collector: LowRankGaussian.from_moments(trained.callbacks[collector.state_key(job)]["moments"])
            for collector in set(collectors.values())
        }
        posteriors = {name: gaussians[collector] for name, collector in collectors.items()}
        low_rank = {name: posterior for name, posterior in posteriors.items() if name not in ("swa", "swag_diag")}
        _record_covariance(job, low_rank)
        # Weights that a posterior leaves out sit at their average, not at the last noisy iterate.
        averaged = {name_in_network(name): mean for name, mean in posteriors["swa"].sample(0, 0).items()}
        network = copy_with_weights(trained.network, averaged)
        origin = digest(trained.digest, self.training_settings())
        frozen = unchanged_batchnorm_layers(trained.network, job.untrained(job.learner(self._collection_stage(job))))
        images = job.training_inputs.first(self.batchnorm_images)
        make_sampler = partial(
            PosteriorSampler,
            job,
            network=network,
            origin=origin,
            batchnorm=BatchNormImages(job, images, trained.network, frozen, self._augments_batchnorm(job)),
            offloader=Offloader(job.trainers.device, job.run.checkpoints),
            training_seconds=trained.seconds,
        )

        for name in wanted:
            posterior = posteriors[name]
            if name == "swa":  # The mean is the only draw at scale 0.
                yield make_sampler(name, posterior.diagonal(), members=1, diagonal_scale=None).at(0)
                continue
            if name == "swag_diag":
                sampler = make_sampler(name, posterior.diagonal(), members=self.members, diagonal_scale=None)
                published_scale = 1.0
            else:
                sampler = make_sampler(name, posterior, members=self.members, diagonal_scale=self.diagonal_scale)
                published_scale = 0.5  # Σ = (Σ_diagonal + Σ_low-rank) / 2 (Maddox et al. 2019).
            if self.scale == "auto":
                yield sampler.tuned(published_scale)
            else:
                yield sampler.at(published_scale if self.scale is None else self.scale)

    def _augments_batchnorm(self, job: Job) -> bool:
        """Tell whether members get their BatchNorm statistics from augmented images.

        Statistics of plain images would undo much of the robustness that a strong augmentation has trained.
        """
        return job.options.augments_strongly if self.batchnorm_augment is None else self.batchnorm_augment

    def _swagbm_variants(self) -> dict[str, tuple[SnapshotInterval, int]]:
        """Return each SWAGBM posterior's interval and batch size, under a name that holds whichever of them varies."""
        variants = {}
        for every, batch_size in product(self.every, self.batch_size):
            name = "swagbm"
            if len(self.batch_size) > 1:
                name += f"_{batch_size}"
            if len(self.every) > 1:
                name += f"_every_{every}"
            variants[name] = (every, batch_size)
        return variants

    def _start_epoch(self, job: Job) -> int:
        return first_collection_epoch(self.start, job.trainers.max_epochs)

    def _collection_stage(self, job: Job) -> Stage:
        """Return the stage that collects the posteriors. Its parent, if any, is the trunk that the baseline shares."""
        schedule = LearningRateSchedule(
            job.scheduler, self._start_epoch(job), collects=True, collection_lr=self.collection_lr
        )
        # Until this schedule starts to fall, the baseline's is the same, so those epochs are trained once.
        # A user's method may depend on the number of epochs, which the trunk's Trainer would give wrongly.
        shared_epochs = 0 if job.custom else job.scheduler.flat_epochs(schedule.span)
        trunk = Stage("trunk", schedule, shared_epochs) if shared_epochs else None
        return Stage("collection", schedule, job.trainers.max_epochs, trunk, collectors=lambda: self._callbacks(job))

    def _callbacks(self, job: Job) -> list["callbacks.SWAGBM"]:
        """Make one callback for each distinct collector."""
        offload = self.footprint(job).offloaded > 0
        collectors = dict.fromkeys(self._collectors(job).values())
        return [collector.callback(job, self._start_epoch(job), offload) for collector in collectors]

    def _collectors(self, job: Job) -> dict[str, _Collector]:
        """Return the collector that each predictor reads. Equal ones are collected once."""
        subset = None if self.parameters is None else tuple(self.parameters)
        start = self._start_epoch(job)
        epochs = job.trainers.max_epochs
        steps = job.steps_per_epoch

        def collector(name: str, every: SnapshotInterval, batch_size: int) -> _Collector:
            observations = count_snapshots(every, (epochs - start) * steps, steps) // batch_size
            if observations < 2:
                other_settings = "" if every == "epoch" else ", method.every or method.batch_size"
                raise UserError(
                    f"{name} needs at least 2 observations and would get {observations}, "
                    f"collecting after epoch {start} of {epochs} ({steps} steps each): "
                    f"raise trainer.max_epochs, or lower method.start{other_settings}"
                )
            return _Collector(every, batch_size, min(self.rank, observations), subset, self.half_precision)

        if self.name == "swagbm":
            plain = collector("swag", "epoch", 1)
            batched = {name: collector(name, *variant) for name, variant in self._swagbm_variants().items()}
        else:
            plain = collector(self.name, self.every[0], 1)
            batched = {}
        # SWA averages every weight, even where the posteriors cover only some.
        whole = plain if subset is None else replace(plain, rank=0, parameters=None)
        return {"swa": whole, "swag_diag": plain, "swag": plain, **batched}


def _record_covariance(job: Job, posteriors: dict[str, LowRankGaussian]) -> None:
    """Record the covariance of the head's weights and biases at scale 1, if there are several posteriors to compare.

    The record is {parameter: {predictor: matrix}}.
    """
    head = job.network.head()
    if head is None or len(posteriors) < 2:
        return
    first_posterior = next(iter(posteriors.values()))  # They all cover the same parameters.
    matrices = {
        parameter: {
            name: posterior.covariance(parameter, _COVARIANCE_ENTRIES).tolist()
            for name, posterior in posteriors.items()
        }
        for parameter in (f"{head}.bias", f"{head}.weight")
        if parameter in first_posterior.layout
    }
    job.run.records.write("covariance", matrices)
