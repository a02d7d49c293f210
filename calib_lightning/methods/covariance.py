"""Keeping the classifier layer's covariance for the report, which never opens a checkpoint."""

from calib_lightning.posteriors.gaussian import LowRankGaussian
from calib_lightning.training.job import Job

_ENTRIES = 100  # Of each parameter: all of a CIFAR head's biases, and as many weights as a figure can show.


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
