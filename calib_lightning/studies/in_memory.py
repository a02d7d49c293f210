"""`evaluate`: any models, on any images, under any shifts and attacks."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from warnings import warn

import numpy as np
import torch
from numpy.typing import ArrayLike
from pydantic import NonNegativeInt, PositiveInt
from torch import nn

from calib_lightning.analysis import labelled_records, measure_custom_metrics, wanted_thumbnails
from calib_lightning.attacks import AttackSettings
from calib_lightning.base import (
    Precision,
    Settings,
    UserError,
    check_settings,
    digest,
    expecting_of_user_code,
    load_preset,
    seeded,
)
from calib_lightning.data import (
    Images,
    ImagesInMemory,
    TorchData,
    declared_class_names,
    groups_of_read_items,
    read_unlabelled_source,
    to_unit,
)
from calib_lightning.evaluation import (
    EvaluationPlan,
    EvaluationSet,
    InferenceSettings,
    NamedPredictor,
    image_attributes,
    outlier_condition,
    record_plan,
    store_mistaken_images,
)
from calib_lightning.models import device_of, fingerprint_model, weights_digest
from calib_lightning.predictors import Predictor
from calib_lightning.runs import (
    BASELINE_NAMES,
    CLEAN,
    MemoryRecords,
    PredictorInfo,
    ReportSubject,
    RunFolder,
    safe_file_name,
)
from calib_lightning.studies import arguments
from calib_lightning.studies.arguments import Budgets, Choices
from calib_lightning.studies.results import MADE_BY_EVALUATE, Evaluation
from calib_lightning.studies.subjects import ChannelStatistic, as_predictor, inspect_predictor, read_images


class _Options(Settings):
    limit: PositiveInt | None
    attack_limit: PositiveInt | None
    batch_size: PositiveInt
    precision: Precision
    resamples: NonNegativeInt
    seed: NonNegativeInt


def evaluate(
    predictors: Mapping[str, nn.Module] | nn.Module,
    data: TorchData,
    *,
    groups: ArrayLike | None = None,
    shifts: Choices = None,
    attacks: Choices = None,
    budgets: Budgets | Mapping[str, Budgets] | None = None,
    ood: Mapping[str, ImagesInMemory] | None = None,
    scores: Choices = None,
    metrics: Choices = None,
    out: str | os.PathLike[str] | None = None,
    images: bool = True,
    mean: ChannelStatistic | None = None,
    std: ChannelStatistic | None = None,
    severities: Sequence[int] | None = None,
    limit: int | None = None,
    attack_limit: int | None = None,
    batch_size: int = 128,
    precision: Precision = "32-true",
    resamples: int = 1000,
    seed: int = 0,
    device: str | torch.device | None = None,
) -> Evaluation:
    """Measure the accuracy and calibration of models on clean, shifted and attacked images.

    It changes neither the models nor the state of any random generator. `shifts`, `attacks`, `scores` and `metrics` are
    each a dict whose keys name the rows or columns, or a list of built-in names. `contracts.py` has their forms.

    Args:
        predictors: By name, modules from pixels in [0, 1] to logits, or `Predictor`s. One alone is named "model".
        data: A Dataset or a DataLoader of (image, label). The images are of one size, and not normalised.
        groups: For each item, the name of its group, such as a patient. Intervals then count groups.
        shifts: Each a corruption's name, a function of pixels, or another data set.
        attacks: Each an attack's name, or an attack object of foolbox.
        budgets: In pixel units of [0, 1] and each attack's own norm: a list, or a dict of them by attack.
        ood: By name, images of no class that the models know. `results.ood` says how well each score detects them.
        scores: Uncertainties to record beside ours, each a function of the members' logits [M, N, K].
        metrics: Further columns, each a function of probabilities [N, K] and labels [N].
        out: A folder to write the report into. By default, nothing is written or printed but progress bars.
        images: False leaves every image of the data out of that report.
        mean: The channel means of the models' normalisation, which comes after shifts and attacks.
        std: The standard deviations of that normalisation. A bundle keeps its own.
        severities: The severities of the corruptions. By default, 1 to 5.
        limit: Test this many images: a seeded sample of a data set, or the first of a loader.
        attack_limit: Attack only this many of them.
        batch_size: Images in a forward pass.
        precision: "32-true", "bf16-mixed" or "auto". Attacks are always in float32.
        resamples: The number of bootstrap resamples. 0 leaves the intervals out.
        seed: The seed of all that is random in shifts and attacks.
        device: Where the models run. By default, the first model's.

    Returns:
        The results, with a `table`, `warnings` and a method `report`.

    Example:
        ```python
        results = evaluate({"mine": model}, dataset, shifts=["fog"], attacks=["pgd"], ood={"svhn": outliers})
        print(results.table, results.ood)
        ```
    """
    options = check_settings(
        _Options,
        {
            "limit": limit,
            "attack_limit": attack_limit,
            "batch_size": batch_size,
            "precision": precision,
            "resamples": resamples,
            "seed": seed,
        },
    )
    with seeded(seed), torch.inference_mode(False):
        subjects = _subjects(predictors, mean, std, device)
        first_subject, *_ = subjects.values()
        read = partial(read_images, limit=limit, device=device_of(first_subject), predictors=subjects)
        test = read(data)
        if groups is not None:
            test.source.groups = groups_of_read_items(data, groups, len(test))
        clean = replace(EvaluationSet.plain(CLEAN, test), attributes=image_attributes(test))
        shifted = arguments.build_shifted_sets(
            shifts, severities, test, partial(read, classes=declared_class_names(data)), seed
        )
        plan = EvaluationPlan(
            test,
            [clean, *shifted, *_outlier_sets(ood or {}, test, limit)],
            arguments.plan_chosen_attacks(attacks, budgets, min(attack_limit or len(test), len(test))),
            AttackSettings(**load_preset("attack") | {"batch_size": batch_size, "seed": seed}),
            InferenceSettings(batch_size, precision),
            arguments.resolve_score_functions(scores),
        )
        extra_metrics = arguments.resolve_metric_functions(metrics, len(test.source.classes))
        warnings = {
            name: inspect_predictor(predictor, test, bool(plan.attacks)) for name, predictor in subjects.items()
        }
        _try_scores(subjects, plan)
        if out is not None:
            RunFolder(Path(out).expanduser().absolute()).refuse_other_inputs(MADE_BY_EVALUATE, test.fingerprint)

        records = MemoryRecords()
        records.describe(_about(list(subjects), test))
        record_plan(
            [_named(name, predictor, test, warnings[name]) for name, predictor in subjects.items()], plan, records
        )
        labelled = chain.from_iterable(labelled_records(records, info) for info in records.predictors())
        measure_custom_metrics(records, labelled if extra_metrics else (), extra_metrics, resamples)
        store_mistaken_images(records, plan.eval_sets, wanted_thumbnails(records))
        results = Evaluation(records, test.fingerprint, resamples, {"data": {"name": "data"}, **options.model_dump()})
    for warning in results.warnings:
        warn(warning, stacklevel=2)
    if out is not None:
        results.report(out, images=images)
    return results


def _subjects(
    models: Mapping[str, nn.Module] | nn.Module,
    mean: ChannelStatistic | None,
    std: ChannelStatistic | None,
    device: str | torch.device | None,
) -> dict[str, Predictor]:
    """Return each model as a `Predictor`, by name. All are on one device, by default the first model's."""
    models = {"model": models} if isinstance(models, nn.Module) else models
    if not isinstance(models, Mapping) or not models:
        raise UserError('predictors must be a model, or a dict of them by name, such as {"mine": model}')
    subjects = {}
    for name, model in arguments.choices_by_name(models, "predictors").items():
        subjects[name] = as_predictor(model, mean, std, device)
        device = device or device_of(subjects[name])
    return subjects


def _outlier_sets(sets: Mapping[str, ImagesInMemory], test: Images, limit: int | None) -> Iterator[EvaluationSet]:
    """Yield each set, brought to the shape of the `test` images."""
    if not isinstance(sets, Mapping):
        raise UserError('ood must be a dict of data sets by name, such as {"svhn": outliers}')
    for name, pictures in sets.items():
        source = read_unlabelled_source(pictures, test.preprocessing, limit)
        images = replace(test, source=source, rows=np.arange(len(source.labels)))
        yield EvaluationSet.plain(outlier_condition(name), images)


@torch.no_grad()
def _try_scores(subjects: dict[str, Predictor], plan: EvaluationPlan) -> None:
    """Refuse a score that fails on a few images, before any long work."""
    for name, score in plan.scores.items():
        with expecting_of_user_code(
            f"the score {name} must take the members' logits [M, N, K] to a value for each image"
        ):
            for predictor in subjects.values():
                predictor.scored_by({name: score}).predict(to_unit(plan.test.first(3).at_once()))


def _named(name: str, predictor: Predictor, test: Images, warnings: list[str]) -> NamedPredictor:
    """Return the predictor with the description that its records are kept under."""
    # Two models may have the same weights and still differ, so the name and the answers are part of the digest.
    answers = fingerprint_model(predictor, test.preprocessing.shape, test.device)
    identity = digest(name, weights_digest(predictor), answers)
    metadata = {"members": float(predictor.members.count)}
    info = PredictorInfo(
        name, identity, metadata, warnings, passes=predictor.passes, is_baseline=name in BASELINE_NAMES
    )
    return NamedPredictor(replace(info, method="custom", key=f"given_{safe_file_name(name)}"), predictor)


def _about(names: list[str], test: Images) -> ReportSubject:
    """Return the report's title and description."""
    classes = test.source.classes
    shape = test.preprocessing.shape
    title = f"Calibration of {names[0] if len(names) == 1 else f'{len(names)} predictors'}"
    subtitle = f"{len(test):,} test images of {'×'.join(map(str, shape))} in {len(classes):,} classes."
    return ReportSubject(title, subtitle, classes, "", shape, classes_setting="labels")
