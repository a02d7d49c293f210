"""A user's own posterior: members that its `Classifier.sample` draws."""

from functools import cache

from torch import nn

from calib_lightning import training
from calib_lightning.base import TARGET, derive_seed, digest, load_tensors, progress, source_digest
from calib_lightning.methods.fitted import FittedPredictor, attach_validation_outputs, fitted_cache_path
from calib_lightning.methods.sampler import BatchNormImages
from calib_lightning.models import MethodNetwork, weights_digest
from calib_lightning.posteriors import unchanged_batchnorm_layers
from calib_lightning.predictors import Members, Offloader, Predictor, copy_with_weights
from calib_lightning.runs import PredictorInfo, load_checkpoint, save_checkpoint
from calib_lightning.training import Job, Stage, TrainedStage

BATCHNORM_IMAGES = 1000  # The training images from which each member gets its BatchNorm statistics.


def fit_sampled(job: Job, stage: Stage, trained: TrainedStage, name: str, count: int) -> FittedPredictor:
    """Make the predictor of `count` seeded draws. A draw's seed does not depend on how many there are."""
    assert job.custom is not None
    method = job.trained_method(stage)
    network = trained.network
    origin = digest(trained.digest, weights_digest(method), source_digest(job.custom.config[TARGET]), job.seed)
    frozen = unchanged_batchnorm_layers(network, job.untrained(job.learner(stage)))
    images = job.training_inputs.first(BATCHNORM_IMAGES)
    batchnorm = BatchNormImages(job, images, network, frozen, job.options.augments_strongly)
    offloader = Offloader(job.trainers.device, job.run.checkpoints)

    def name_in_member(parameter: str) -> str:
        return f"backbone.{parameter}" if isinstance(network, MethodNetwork) else parameter.removeprefix("network.")

    def draw(stream: str) -> Predictor:
        path = fitted_cache_path(job, f"{name}+batchnorm", digest(origin, stream))
        statistics = load_checkpoint(path)["batchnorm"] if path.exists() else []
        stored_count = len(statistics)
        members: list[nn.Module] = []
        for index in progress(range(count), f"Drawing {name}", unit="member"):
            weights = training.draw_weights(method, derive_seed(job.seed, stream, index))
            member = copy_with_weights(network, {name_in_member(key): value for key, value in weights.items()})
            if index == len(statistics):
                statistics.append(batchnorm.refresh(member))
            load_tensors(member, statistics[index], strict=False)
            members.append(offloader.place(member, network))
        if len(statistics) > stored_count:
            save_checkpoint({"batchnorm": statistics}, path)
        return Predictor(Members(members))

    info = PredictorInfo(name, digest(origin, count), {"members": count}, training_seconds=trained.seconds)
    return attach_validation_outputs(job, info, draw("member"), cache(lambda: draw("fresh")))
