"""The SWAGBM paper's claims on CIFAR-10: calibration, batch means, robustness, and the size of the covariance."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product

import numpy as np
from evidence import (
    ON_CLEAN,
    ON_CORRUPTED,
    Folders,
    Row,
    Study,
    Where,
    at_severity,
    attacked,
    over_images_and_seeds,
    over_seeds,
)
from scipy import stats

from calib_lightning.analysis import Arm
from calib_lightning.posteriors import LowRankGaussian
from calib_lightning.posteriors.gaussian import parameter_slice
from calib_lightning.runs import RunFolder, load_checkpoint

SPANNING = "swagbm_111"  # Its 20 batches span the whole collection, where the paper's span the last 200 steps.
SAMPLED = ("swag", "swagbm", SPANNING)
RIVALS = ("sgd", "swa", "laplace")
OTHER_BATCHES = ("swagbm_1", "swagbm_every_10")  # These and swag_diag are tested on clean images only.
ODD_SEVERITIES = [ON_CLEAN, *map(at_severity, (1, 3, 5))]
LINF = [attacked(attack, levels / 255) for attack in ("fgsm", "pgd") for levels in (0.5, 1)]


def name_of(arm: Arm) -> str:
    """SWAGBM's batch size and interval are named only where they are not the paper's, and members if there are 100."""
    name = arm.predictor.replace("_10_every", "_every")
    base, plus, calibrator = name.partition("+")
    return base.removesuffix("_every_1") + "_100" * (arm.settings.get("method.members") == 100) + plus + calibrator


def comparisons(study: Study) -> Iterator[Row]:
    claim, metrics = study.claim, ("accuracy", "ece", "nll")
    everywhere, overall = [*ODD_SEVERITIES, ON_CORRUPTED], [ON_CLEAN, ON_CORRUPTED]
    yield from claim(1, product(SAMPLED, (*RIVALS, "sgd+temperature")), everywhere, "ece", "nll")
    yield from claim(1, product(SAMPLED, ["swag_diag"]), [ON_CLEAN], "ece", "nll")
    scaled = [f"{name}+temperature" for name in SAMPLED]
    yield from claim(1, product(scaled, ("sgd+temperature", "swa+temperature")), overall, "ece", "nll")
    yield from claim("laplace", product(("laplace", "laplace_100"), ("sgd", "sgd+temperature")), overall, *metrics)
    pairs = [("swagbm", "swag"), (SPANNING, "swag"), (SPANNING, "swagbm")]
    for how in ("", "+temperature"):
        yield from claim(2, [(ours + how, theirs + how) for ours, theirs in pairs], overall, *metrics)
        yield from claim(2, [(f"swagbm{how}", other + how) for other in OTHER_BATCHES], [ON_CLEAN], "ece", "nll")
    yield from claim(3, product(SAMPLED, RIVALS), everywhere, "accuracy")
    yield from claim(4, [*product(SAMPLED, RIVALS), *pairs], LINF, "accuracy")


def rank_correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Spearman's, down each column of two arrays [predictors, B]. It is 0 where one of them is constant."""
    ranks = [stats.rankdata(each, axis=0) - (len(each) + 1) / 2 for each in (first, second)]
    spread = np.prod(np.linalg.norm(ranks, axis=1), axis=0)
    return np.prod(ranks, axis=0).sum(0) / np.where(spread > 0, spread, 1)


def correlations(study: Study) -> Iterator[Row]:
    """Over the six predictors that were tested under every condition, within each seed."""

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
    part = parameter_slice(posterior.layout, parameter)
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
        plain = posterior(replicate.run, "epoch", 1)
        for name, batch_size in (("swagbm", 10), (SPANNING, 111)):
            batched = posterior(replicate.run, 1, batch_size)
            for parameter in batched.layout:
                ours, theirs = spread_of(batched, parameter), spread_of(plain, parameter)
                for what in ours:
                    ratios[name, parameter, what].append(np.log(ours[what] / theirs[what]))
    for (name, parameter, what), logarithms in ratios.items():
        row = {"claim": 8, "predictor": name, "against": "swag", "condition": parameter}
        yield row | {"metric": f"log ratio of {what}"} | over_seeds(logarithms, "lower")


def main() -> None:
    folders = Folders.from_command_line(__doc__)
    study = Study([folders.runs / "cifar10"], name_of)
    folders.write("cifar10_scores", study.levels([*ODD_SEVERITIES, ON_CORRUPTED, *LINF]))
    folders.write("cifar10_fits", study.fits())
    folders.write("cifar10_times", study.times())
    effects = folders.write("cifar10_effects", [*comparisons(study), *correlations(study), *spreads(study)])
    by_tensor = effects.query("claim == 8").groupby(["predictor", "metric"])
    print("Ratios to SWAG's, over tensors:", np.exp(by_tensor["effect"].agg(["min", "max"])).round(2), sep="\n")
    print(by_tensor["verdict"].value_counts().unstack(fill_value=0))


if __name__ == "__main__":
    main()
