"""The KFAC Laplace approximation (Ritter et al. 2018; Daxberger et al. 2021) around the baseline's weights."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from calib_lightning.base import UserError, derive_seed, digest, error_in_one_line, format_bytes, free_memory, progress
from calib_lightning.data import OrderedLoader
from calib_lightning.methods.baseline import baseline_stage, fit_baseline
from calib_lightning.methods.fitted import (
    FittedPredictor,
    attach_validation_outputs,
    fitted_cache_path,
    predict_validation,
    tuned_cache_path,
    validation_nll,
)
from calib_lightning.methods.footprint import MemoryFootprint, weight_bytes
from calib_lightning.methods.method import Method
from calib_lightning.models import last_linear, name_in_network
from calib_lightning.posteriors import KroneckerGaussian, fit_curvature, kronecker_factor_sizes, laplace_import_fault
from calib_lightning.predictors import Members, Offloader, Predictor, copy_with_weights, share_member_features
from calib_lightning.runs import PredictorInfo, load_or_compute_checkpoint
from calib_lightning.training import Job, Stage, TrainedStage

PLAIN_MODEL_PRECISION = 1e12  # A prior precision this high leaves the weights as they are.
_USUAL_TRIES = 12  # About as many precisions as the search below tries.
_COPIES_OF_FACTORS = 6  # The sum so far, a batch's, the eigenvectors, and the solver's workspace.


def search_prior_precision(nll: Callable[[float], float], plain_nll: float) -> float:
    """Return the prior precision with the lowest `nll`, to a quarter decade, or PLAIN if none beats `plain_nll`."""
    nll_by_exponent: dict[float, float] = {}

    def try_exponent(exponent: float) -> float:
        value = nll(10.0**exponent)
        nll_by_exponent[exponent] = math.inf if math.isnan(value) else value
        return nll_by_exponent[exponent]

    def best_exponent() -> float:
        return min(nll_by_exponent, key=lambda exponent: nll_by_exponent[exponent])

    for exponent in range(7, -4, -1):
        if try_exponent(exponent) > 1.1 * min(plain_nll, *nll_by_exponent.values()):
            break  # A weaker prior only makes it worse.
    for step in (0.5, 0.25):
        centre = best_exponent()
        try_exponent(centre - step)
        try_exponent(centre + step)
    best = best_exponent()
    return 10.0**best if nll_by_exponent[best] < plain_nll else PLAIN_MODEL_PRECISION


class Laplace(Method):
    """`method=laplace`: members drawn from a Gaussian around the baseline's weights θ*.

    θ ~ N(θ*, (H + λI)⁻¹),   where H is the Kronecker-factored curvature and λ the prior precision
    """

    name: Literal["laplace"]
    layers: Literal["last", "all"]
    prior_precision: PositiveFloat | Literal["auto"]
    members: PositiveInt

    evaluation_settings: ClassVar[set[str]] = {*Method.evaluation_settings, "layers", "prior_precision", "members"}

    def predictor_names(self, baseline: str) -> list[str]:
        return [baseline, self.name]

    def check(self, job: Job) -> None:
        super().check(job)
        layers = [job.network.get_submodule(name) for name in self._layer_names(job)]
        is_one_linear_layer = len(layers) == 1 and isinstance(layers[0], nn.Linear)
        if not is_one_linear_layer and (fault := laplace_import_fault()):
            raise UserError(f"beyond one linear layer, method=laplace needs the laplace extra ({fault})")
        if job.options.focal_gamma:
            raise UserError(
                "method=laplace takes the curvature of a likelihood, which training.focal_gamma's loss is not"
            )
        sides = [side for layer in layers for side in kronecker_factor_sizes(layer)]
        needed = _COPIES_OF_FACTORS * torch.float32.itemsize * sum(side**2 for side in sides)
        free = free_memory(job.trainers.device)
        if needed > free:
            remedy = "set method.layers=last" if self.layers == "all" else "use a model with a narrower last layer"
            raise UserError(
                f"the Kronecker factors need {format_bytes(needed)}, and {format_bytes(free)} is free: {remedy}"
            )

    def stages(self, job: Job) -> list[Stage]:
        return [baseline_stage(job)]

    def passes_of(self, job: Job, name: str) -> int:
        return self.members if name == self.name and not self._shares_features(job) else 1

    def fitting_passes(self, job: Job) -> int:
        tries = _USUAL_TRIES if self.prior_precision == "auto" else 0
        tuning = tries * len(job.splits.validation) * self.passes_of(job, self.name)
        # Beyond the last layer, the curvature also takes backward passes.
        curvature = len(job.splits.train) * (1 if self.layers == "last" else 3)
        return super().fitting_passes(job) + tuning + curvature

    def footprint(self, job: Job) -> MemoryFootprint:
        layers = (job.network.get_submodule(name) for name in self._layer_names(job))
        return MemoryFootprint(posterior=0, members=self.members * sum(map(weight_bytes, layers)), offloaded=0)

    def for_dry_run(self, job: Job, steps: int) -> Self:
        return self.with_members(2).model_copy(update={"prior_precision": PLAIN_MODEL_PRECISION})

    def fit(self, job: Job) -> Iterator[FittedPredictor]:
        wanted = self.wanted(job)
        trained = job.trained(baseline_stage(job))
        baseline = fit_baseline(job, trained)
        if job.baseline in wanted:
            yield baseline
        if self.name not in wanted:
            return
        posterior = self._fit_posterior(job, trained)
        plain_nll = validation_nll(job, baseline.validation)
        origin = digest(trained.digest, self._covered_layers(job), self.members, job.seed)

        def draw(precision: float, stream: str = "member") -> Predictor:
            # BatchNorm keeps its statistics: the curvature was taken with them fixed.
            network = trained.network
            offloader = Offloader(job.trainers.device, job.run.checkpoints)
            seeds = (derive_seed(job.seed, stream, index) for index in range(self.members))
            members = (copy_with_weights(network, posterior.sample(precision, seed)) for seed in seeds)
            if self._shares_features(job):
                return Predictor(share_member_features(list(members), self._layer_names(job)[0], job.example_inputs()))
            return Predictor(Members(offloader.place(member, network) for member in members))

        def tune() -> dict[str, Any]:
            with progress(None, "Tuning the prior", unit="value") as bar:

                def nll(precision: float) -> float:
                    bar.update()
                    return validation_nll(job, predict_validation(job, draw(precision)))

                return {"precision": search_prior_precision(nll, plain_nll)}

        precision = self.prior_precision
        if precision == "auto":
            precision = float(load_or_compute_checkpoint(tuned_cache_path(job, "prior", origin), tune)["precision"])
        metadata = {"members": self.members, "prior_precision": precision}
        info = PredictorInfo(self.name, digest(origin, precision), metadata, training_seconds=trained.seconds)
        fitted = attach_validation_outputs(job, info, draw(precision), cache(lambda: draw(precision, "fresh")))
        yield replace(fitted, info=replace(info, warnings=self._check_validation(job, fitted, plain_nll)))

    def _check_validation(self, job: Job, fitted: FittedPredictor, plain_nll: float) -> list[str]:
        """Refuse members that overflow, and return a warning if they do no better than the plain model."""
        if not fitted.validation.isfinite().all():
            raise UserError("laplace's members overflow: raise method.prior_precision, or set it to auto")
        if self.prior_precision == "auto" and fitted.info.metadata["prior_precision"] == PLAIN_MODEL_PRECISION:
            return ["no prior improved on the plain model's validation NLL, so this is the plain model"]
        nll = validation_nll(job, fitted.validation)
        if nll > plain_nll + 1e-4:
            return [
                f"validation NLL {nll:.4f} is worse than the plain model's {plain_nll:.4f}: "
                "try method.prior_precision=auto"
            ]
        return []

    def _shares_features(self, job: Job) -> bool:
        """Tell whether the members differ in one last layer alone, so that one pass gives the features for all."""
        return self.layers == "last" and len(self._layer_names(job)) == 1

    def _layer_names(self, job: Job) -> list[str]:
        """Return the names of the linear and convolutional layers that the posterior covers."""
        heads = [name_in_network(name) for name in job.network.heads]
        names = [name for name, module in job.network.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)]
        if "lora" in job.network.recipe:
            names = [name for name in names if job.network.get_parameter(f"{name}.weight").requires_grad]
        if self.layers == "last":
            names = [name for name in names if name in heads]
        if not names:
            raise UserError(f"method.layers={self.layers} needs a model whose head is a linear layer or a convolution")
        return names

    def _covered_layers(self, job: Job) -> str | list[str]:
        """Name the covered layers for a digest: `all`, `last` for the last linear layer, or else the heads' names."""
        is_usual = self.layers == "all" or job.network.heads == [last_linear(job.network.backbone)]
        return self.layers if is_usual else job.network.heads

    def _fit_posterior(self, job: Job, trained: TrainedStage) -> KroneckerGaussian:
        """Fit the curvature on the training images, or read it from the cache, and return the Gaussian."""

        def fit() -> dict[str, Any]:
            images = job.training_inputs
            batches = _TrainingImages(job, OrderedLoader(images, job.data.batch_size), trained.network)
            torch.manual_seed(derive_seed(job.seed, "curvature"))
            try:
                return fit_curvature(
                    trained.network, self._layer_names(job), batches, len(images), len(job.splits.classes)
                )
            except (KeyError, RuntimeError, ValueError) as error:
                raise UserError(
                    f"laplace-torch could not fit method.layers={self.layers}: {error_in_one_line(error)}"
                ) from error

        factors = load_or_compute_checkpoint(
            fitted_cache_path(job, "curvature", digest(trained.digest, self._covered_layers(job))), fit
        )
        mean = {name: trained.network.get_parameter(name).detach() for name in factors["eigenvalues"]}
        return KroneckerGaussian(mean, factors["eigenvalues"], factors["eigenvectors"])


@dataclass
class _TrainingImages:
    """The batches that the curvature is fitted on: unaugmented, and attacked if training was adversarial."""

    job: Job
    loader: OrderedLoader
    network: nn.Module

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for index, (pixels, labels) in enumerate(progress(self.loader, "Fitting the curvature", leave=False)):
            seed = derive_seed(self.job.seed, "curvature", index)
            yield self.job.options.attacked(self.network, pixels, labels, seed), labels
