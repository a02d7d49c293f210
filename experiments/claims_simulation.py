"""The real coverage of each interval and the real error rate of each claim: python experiments/claims_simulation.py

Images are Gaussian clusters, for which the exact posterior is known, so a model can be calibrated by construction. In
groups, half of the noise is shared. An interval that is not given counts as no miss, and its share is printed.
"""

import argparse
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from scipy.special import log_softmax

from calib_lightning.analysis import AbstentionSettings
from calib_lightning.analysis.advice import advise
from calib_lightning.analysis.guarantees import fit_guarantees
from calib_lightning.analysis.recommendation import recommend
from calib_lightning.analysis.verdict import CalibrationTest
from calib_lightning.base import load_preset
from calib_lightning.metrics import (
    Outcomes,
    bin_reliability,
    lower_rate_p_value,
    probably_mislabelled,
    summarise_outcomes,
)
from calib_lightning.predictors import CALIBRATORS
from calib_lightning.runs import (
    CLEAN,
    HOLDOUT,
    VALIDATION,
    Condition,
    MemoryRecords,
    PredictorInfo,
    Record,
    ReportSubject,
)

CLASSES, RESAMPLES, POPULATION = 10, 200, 400_000
SEPARATIONS = {0.8: 2.45, 0.95: 3.42, 0.99: 4.25}  # By the accuracy that each gives.
METRICS = [
    "accuracy",
    "balanced_accuracy",
    "nll",
    "brier",
    "aurc",
    "ece",
    "ece_equal_mass",
    "ece_classwise",
    "ece_smooth",
]
SETTINGS = AbstentionSettings(**load_preset("abstention"))
MODEL = PredictorInfo("sgd", "plain", passes=1)


def draw(generator, rows, separation, groups=None, sharpening=1.0, classes=CLASSES):
    """Returns log-probabilities and labels. A `sharpening` above 1 makes the model overconfident."""
    labels, noise = generator.integers(classes, size=rows), generator.standard_normal((rows, classes))
    if groups is not None:
        labels = labels[groups]
        noise = (noise + generator.standard_normal((rows, classes))[groups]) / np.sqrt(2)
    noise[np.arange(rows), labels] += separation
    return log_softmax(sharpening * separation * noise, 1), labels


def coverage(trials, rows, accuracy, group_count=None, sharpening=1.0) -> dict[str, float]:
    generator, separation = np.random.default_rng(0), SEPARATIONS[accuracy]
    truth = summarise_outcomes(Outcomes.from_logits(*draw(generator, POPULATION, separation, None, sharpening)), 0)
    if sharpening == 1:
        truth |= {name: 0 for name in METRICS if name.startswith("ece")}
    groups = None if group_count is None else np.arange(rows) % group_count
    covered, bands, lacking = [], [], []
    for _ in range(trials):
        outcomes = Outcomes.from_logits(*draw(generator, rows, separation, groups, sharpening))
        found = summarise_outcomes(outcomes, RESAMPLES, groups=groups)
        covered.append([not (truth[m] < found[f"{m}_low"] or truth[m] > found[f"{m}_high"]) for m in METRICS])
        lacking.append(np.isnan(found["nll_low"]))
        bins = bin_reliability(
            outcomes.confidence, outcomes.correct, groups=None if groups is None else groups[outcomes.rows]
        )
        bands += list((bins.low <= bins.confidence) & (bins.confidence <= bins.high))
    shares = dict(zip(METRICS, np.mean(covered, 0), strict=True))
    return shares | {"bands": np.mean(bands) if sharpening == 1 else np.nan, "no NLL interval": np.mean(lacking)}


def coverage_table(trials: int) -> pd.DataFrame:
    cases = {f"{n} images, {a:.0%} right": (n, a) for n in (20, 100, 1000) for a in SEPARATIONS}
    cases |= {f"{n} images, 95% right, overconfident": (n, 0.95, None, 2.0) for n in (20, 100, 1000)}
    cases |= {f"{g} groups of 40, {a:.0%} right": (40 * g, a, g) for g in (5, 20) for a in (0.8, 0.95)}
    return pd.DataFrame({name: coverage(trials, *case) for name, case in cases.items()}).T


def record(condition: Condition, log_probs: np.ndarray, labels: np.ndarray) -> Record:
    scores = {"one_minus_confidence": 1 - np.exp(log_probs.max(1))}
    return Record(condition, "", np.arange(len(labels)), labels, log_probs, scores, {})


def study(parts: dict[Condition, tuple[np.ndarray, np.ndarray]], training_counts=()) -> MemoryRecords:
    records = MemoryRecords()
    records.describe(ReportSubject("", "", [*map(str, range(CLASSES))], "", training_counts=list(training_counts)))
    for condition, (log_probs, labels) in parts.items():
        records.save(MODEL, record(condition, log_probs, labels))
    records.register([MODEL])
    return records


def guarantee_rates(trials: int, sizes: tuple[int, int, int], test_separation: float) -> tuple[float, float, float]:
    """Returns the shares of studies with no threshold, with a refuted one, and with one whose true risk is too high."""
    generator, outcomes = np.random.default_rng(0), []
    population = record(CLEAN, *draw(generator, POPULATION, test_separation))
    for _ in range(trials):
        parts = {
            part: draw(generator, n, SEPARATIONS[0.95]) for part, n in zip((VALIDATION, HOLDOUT), sizes, strict=False)
        }
        guarantee = fit_guarantees(study(parts | {CLEAN: draw(generator, sizes[2], test_separation)}), SETTINGS)["sgd"]
        is_false = False
        if guarantee.threshold is not None:
            accepted = population.uncertainties[guarantee.score] <= guarantee.threshold
            is_false = 1 - population.correct[accepted].mean() > SETTINGS.risk
        outcomes.append([guarantee.answers.threshold is None, guarantee.is_refuted, is_false])
    return tuple(np.mean(outcomes, 0))


def harmful_temperature(generator) -> bool:
    test, (log_probs, labels) = draw(generator, 5000, 2.23, classes=3), draw(generator, 50, 2.23, classes=3)
    fitted = CALIBRATORS["temperature"].fit(torch.from_numpy(log_probs), torch.from_numpy(labels))
    records, scaled = study({VALIDATION: (log_probs, labels)}), MODEL.calibrated("temperature", "scaled", {}, [])
    records.save(scaled, record(VALIDATION, fitted(torch.from_numpy(log_probs)).numpy(), labels))
    records.register([MODEL, scaled])
    shipped = fitted(torch.from_numpy(test[0])).numpy() if recommend(records).predictor.calibrator else test[0]
    return Outcomes.from_logits(shipped, test[1]).nll.mean() > 1.1 * Outcomes.from_logits(*test).nll.mean()


def ships_a_useless_model(generator) -> bool:
    """Its answers have nothing to do with the images. One class is 97% of them, so a guarantee is easy to get."""
    shares = np.array([0.97, *[0.03 / (CLASSES - 1)] * (CLASSES - 1)])

    def part(rows):
        noisy = np.log(shares) + 1.5 * generator.standard_normal((rows, CLASSES))
        return log_softmax(noisy, 1), generator.choice(CLASSES, rows, p=shares)

    records = study({each: part(1000) for each in (VALIDATION, HOLDOUT, CLEAN)}, 3000 * shares)
    return advise(records, MODEL, fit_guarantees(records, SETTINGS)["sgd"], SETTINGS).advice == "ship"


def claims(trials: int) -> Iterator[tuple[str, float]]:
    generator = np.random.default_rng(0)

    def rate(event) -> float:
        return float(np.mean([event() for _ in range(trials)]))

    def is_called_worse(rows, accuracy, other_rows, other_accuracy, group_size=1) -> bool:
        sides = []
        for count, share in ((rows, accuracy), (other_rows, other_accuracy)):
            groups = np.arange(count) // group_size
            sides += [(generator.random(count) < share)[groups], groups if group_size > 1 else None]
        return lower_rate_p_value(*sides) < 0.05

    def is_called_calibrated(rows: int) -> bool:
        sure = np.log(np.tile([0.999, 0.001], (rows, 1)))
        return (
            CalibrationTest.of(record(CLEAN, sure, (generator.random(rows) < 0.04).astype(int))).finding == "calibrated"
        )

    none, refuted, false = guarantee_rates(trials, (120, 153, 300), SEPARATIONS[0.95])
    yield "No threshold, from 120 validation and 153 holdout images at 95% accuracy", none
    yield "A guarantee there is false", false
    yield "A guarantee there is withdrawn, though the test images are like the holdout's", refuted
    yield (
        "A false guarantee stands, with 300 test images of 80% accuracy",
        guarantee_rates(trials, (1000, 1000, 300), SEPARATIONS[0.8])[2],
    )
    yield "A model that ignores its images gets `ship`", rate(lambda: ships_a_useless_model(generator))
    for rows in (20, 100):
        yield (
            f"A model 4 points overconfident is called calibrated, on {rows} images",
            rate(lambda rows=rows: is_called_calibrated(rows)),
        )
    yield "A like site is called worse, 1,000 images against 50", rate(lambda: is_called_worse(1000, 0.9, 50, 0.9))
    yield (
        "The same, in groups of 10 identical images, 1,000 against 200",
        rate(lambda: is_called_worse(1000, 0.9, 200, 0.9, 10)),
    )
    yield (
        "A class of 1,800 images at 85% is missed beside 200 at 97%",
        rate(lambda: not is_called_worse(1800, 0.85, 200, 0.97)),
    )
    yield (
        "A recommended temperature from 50 images raises the NLL by over 10%",
        rate(lambda: harmful_temperature(generator)),
    )
    for name, sharpening in (("a calibrated", 1.0), ("an overconfident", 2.0)):
        flagged = rate(lambda by=sharpening: probably_mislabelled(*draw(generator, 3000, 2.45, None, by)).mean())
        yield f"A right label is flagged by {name} model", flagged


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=400)
    trials = parser.parse_args().trials
    print((100 * coverage_table(trials)).round().astype("Int64").to_string(), end="\n\n")
    for claim, share in claims(trials):
        print(f"{share:7.2%}  {claim}")
