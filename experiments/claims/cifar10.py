"""The SWAGBM paper's claims on CIFAR-10: calibration, batch means, robustness, and the size of the covariance."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product

import numpy as np
from evidence import (
    BY_SEVERITY,
    ON_CLEAN,
    ON_CORRUPTED,
    Folders,
    Row,
    Study,
    Where,
    attacked,
    over_images_and_seeds,
    over_seeds,
)
from scipy import stats

from calib_lightning.comparison.arms import Arm
from calib_lightning.posteriors.gaussian import LowRankGaussian
from calib_lightning.posteriors.layout import positions
from calib_lightning.store.checkpoints import load_checkpoint
from calib_lightning.store.run import RunFolder

SAMPLED = ("swag", "swagbm")
RIVALS = ("sgd", "swa", "swag_diag", "laplace")
OTHER_SIZES = [f"swagbm_{size}" for size in (1, 5, 20)]
OTHER_INTERVALS = [f"swagbm_every_{every}" for every in (5, 25, 50)]
LINF = [attacked(attack, levels / 255) for attack in ("fgsm", "pgd") for levels in (1, 2)]


def name_of(arm: Arm) -> str:
    """SWAGBM's batch size and interval are named only where they are not the paper's."""
    name = arm.predictor.replace("_10_every", "_every")
    base, plus, calibrator = name.partition("+")
    return base.removesuffix("_every_1") + plus + calibrator + " (tuned)" * (arm.settings.get("method.scale") == "auto")


def comparisons(study: Study) -> Iterator[Row]:
    claim = study.claim
    everywhere, overall = [*BY_SEVERITY, ON_CORRUPTED], [ON_CLEAN, ON_CORRUPTED]
    yield from claim(1, product(SAMPLED, (*RIVALS, "sgd+temperature")), everywhere, "ece", "nll")
    for how, places in (("+temperature", overall), (" (tuned)", [ON_CLEAN])):
        yield from claim(1, [(name + how, "sgd+temperature") for name in SAMPLED], places, "ece", "nll")
    for how, places in (("", overall), ("+temperature", overall), (" (tuned)", [ON_CLEAN])):
        yield from claim(2, [(f"swagbm{how}", f"swag{how}")], places, "accuracy", "ece", "nll")
    for how in ("", "+temperature"):
        others = [(f"swagbm{how}", other + how) for other in OTHER_SIZES + OTHER_INTERVALS]
        yield from claim(2, others, [ON_CLEAN], "ece", "nll")
    yield from claim(3, product(SAMPLED, ["sgd"]), everywhere, "accuracy")
    yield from claim(3, product(SAMPLED, ["swa"]), overall, "accuracy")
    yield from claim(4, [*product(SAMPLED, ["sgd"]), ("swagbm", "swag")], LINF, "accuracy")
    yield from claim(4, product(SAMPLED, ["swa"]), LINF, "accuracy")


def rank_correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Spearman's, down each column of two arrays [predictors, B]. It is 0 where one of them is constant."""
    ranks = [stats.rankdata(each, axis=0) - (len(each) + 1) / 2 for each in (first, second)]
    spread = np.prod(np.linalg.norm(ranks, axis=1), axis=0)
    return np.prod(ranks, axis=0).sum(0) / np.where(spread > 0, spread, 1)


def correlations(study: Study) -> Iterator[Row]:
    """Over the paper's six methods, within each seed."""

    def scores(where: Where, metric: str, seed: int) -> np.ndarray:
        return np.stack([study.scores(name, where)[seed][metric] for name in (*RIVALS, *SAMPLED)])

    for where in (ON_CORRUPTED, *LINF):
        seeds = study.scores("swagbm", where)
        found = [rank_correlation(scores(ON_CLEAN, "ece", seed), scores(where, "accuracy", seed)) for seed in seeds]
        row = over_images_and_seeds(found, "lower")
        row |= {"low": max(row["low"], -1), "high": min(row["high"], 1)}
        yield {"claim": 7, "condition": where.name, "metric": "rank correlation of clean ece with accuracy"} | row


def spread_of(posterior: LowRankGaussian, parameter: str) -> dict[str, float]:
    """The mean variance of its weights, and the root mean square of the covariances between them."""
    part = positions(posterior.layout, parameter)
    rows = posterior.deviations[:, part].double() / (len(posterior.deviations) - 1) ** 0.5
    # DᵀD is too large to form, and has the Frobenius norm of DDᵀ.
    off_diagonal = (rows @ rows.T).square().sum() - rows.square().sum(0).square().sum()
    weights = rows.shape[1]
    return {
        "variance": posterior.std[part].double().square().mean().item(),
        "covariance": (off_diagonal / (weights * (weights - 1))).sqrt().item(),
    }


def spreads(study: Study) -> Iterator[Row]:
    """The logarithm of SWAGBM's over SWAG's, for each parameter."""

    def posterior(run: RunFolder, every: int | str, batch_size: int) -> LowRankGaussian:
        states = load_checkpoint(run.checkpoints / "collection.ckpt")["callbacks"]
        (key,) = (key for key in states if f"'batch_size': {batch_size}, 'every': {every!r}," in key)
        return LowRankGaussian.from_moments(states[key]["moments"])

    ratios = defaultdict(list)
    for replicate in study.arms["swagbm"].seeds.values():
        batched, plain = posterior(replicate.run, 1, 10), posterior(replicate.run, "epoch", 1)
        for parameter in batched.layout:
            ours, theirs = spread_of(batched, parameter), spread_of(plain, parameter)
            for what in ours:
                ratios[parameter, what].append(np.log(ours[what] / theirs[what]))
    for (parameter, what), logarithms in ratios.items():
        row = {"claim": 8, "predictor": "swagbm", "against": "swag", "condition": parameter}
        yield row | {"metric": f"log ratio of {what}"} | over_seeds(logarithms, "lower")


def main() -> None:
    folders = Folders.from_command_line(__doc__)
    study = Study([folders.runs / "cifar10"], name_of)
    folders.write("cifar10_scores", study.levels([*BY_SEVERITY, ON_CORRUPTED, *LINF]))
    folders.write("cifar10_fits", study.fits())
    folders.write("cifar10_effects", [*comparisons(study), *correlations(study), *spreads(study)])


if __name__ == "__main__":
    main()
