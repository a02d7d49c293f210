"""`evaluate`'s shifts, attacks, scores and metrics. Each is a user's own object, or the name of one of ours."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from calib_lightning.analysis import is_our_column
from calib_lightning.attacks import AttackSettings, FoolboxObject, Planned
from calib_lightning.base import UserError, checked, derive_seed, describe, digest, expecting, preset, seeded
from calib_lightning.contracts import Metric, Score, Shift
from calib_lightning.data import Data, Images, require_pixels, to_unit
from calib_lightning.evaluation import CorruptionSettings, EvaluationSet, generated_sets
from calib_lightning.metrics import accuracy, aurc, brier, ece, nll
from calib_lightning.predictors import ALWAYS_RECORDED, LOGIT_SCORES
from calib_lightning.runs import Condition

_OUR_METRICS = {metric.__name__: metric for metric in (accuracy, aurc, brier, ece, nll)}
Choices = Mapping[str, Any] | Sequence[str] | str | None
Budgets = float | str | Sequence[float | str]


def by_name(choices: Choices, what: str) -> dict[str, Any]:
    """A list of our names is short for a dict of each to itself."""
    if not isinstance(choices, Mapping):
        names: Any = choices if isinstance(choices, list | tuple) else [] if choices is None else [choices]
        if not all(isinstance(name, str) for name in names):
            raise UserError(f"{what} must be a list of names, or a dict that gives each of your own a name")
        choices = {name: name for name in names}
    if odd := [name for name in choices if not (isinstance(name, str) and name.strip() and name.isprintable())]:
        raise UserError(f"the keys of {what} must be names, and one is {odd[0]!r}")
    return dict(choices)


def shift_sets(
    shifts: Choices, severities: Sequence[int] | None, test: Images, read: Callable[[Data], Images], seed: int
) -> list[EvaluationSet]:
    """`read` gives the images of another data set."""
    found: list[EvaluationSet] = []
    for name, shift in by_name(shifts, "shifts").items():
        if name == "clean":
            raise UserError("the clean images are always tested, so no shift can be named clean")
        if isinstance(shift, str):
            found += _corruptions(name, shift, severities, test, seed)
        elif callable(shift) and not isinstance(shift, Dataset | DataLoader):
            found.append(_function(name, shift, test, seed))
        else:
            with expecting(f"the shift {name} must be a name, a function of pixels or a data set"):
                found.append(EvaluationSet.plain(Condition(name, source="custom"), read(shift)))
    return list({each.condition: each for each in found}.values())


def _corruptions(
    name: str, option: str, severities: Sequence[int] | None, test: Images, seed: int
) -> Iterator[EvaluationSet]:
    """Under another name than its own, a corruption is no part of the benchmark's means."""
    values = preset("corruption", option) | {"severities": severities and list(severities), "seed": seed}
    for each in generated_sets(checked(CorruptionSettings, values), test):
        ours = each.condition
        shift = name if ours.shift == option else f"{name} {ours.shift}"
        yield each if name == option else replace(each, condition=replace(ours, shift=shift, source="custom"))


def _function(name: str, shift: Shift, test: Images, seed: int) -> EvaluationSet:
    takes_ids = not inspect.isbuiltin(shift) and "ids" in inspect.signature(getattr(shift, "forward", shift)).parameters

    def change(pixels: Tensor, ids: Tensor) -> Tensor:
        pixels, function = to_unit(pixels), partial(shift, ids=ids.clone()) if takes_ids else shift  # type: ignore[call-arg]
        with (
            expecting(f"the shift {name} must take pixels in [0, 1] to pixels"),
            seeded(derive_seed(seed, int(ids[0]))),
        ):
            return require_pixels(function(pixels), pixels).detach()

    # What it makes of a few images stands for what it is, so that a comparison pools no two shifts of one name.
    few = test.first(3)
    inputs = digest(test.fingerprint, change(few.at_once(), torch.from_numpy(few.rows)).cpu().numpy())
    return EvaluationSet(Condition(name, source="custom"), inputs, len(test), lambda: test, change)


def planned_attacks(attacks: Choices, budgets: Budgets | Mapping[str, Budgets] | None, images: int) -> list[Planned]:
    named, planned = by_name(attacks, "attacks"), []
    if isinstance(budgets, Mapping) and (unknown := budgets.keys() - named.keys()):
        raise UserError(f"budgets names {min(unknown)}, which is not among the attacks")
    for name, attack in named.items():
        own: Any = budgets.get(name) if isinstance(budgets, Mapping) else budgets
        own = own.tolist() if isinstance(own, np.ndarray | Tensor) else own
        settings = checked(
            AttackSettings,
            preset("attack", attack if isinstance(attack, str) else ()) | {"budgets": own, "limit": images},
        )
        if name.startswith("worst_") or (name == "none" and attack != "none"):
            raise UserError(f"the name {name} has a meaning of its own in the column attack: choose another")
        if isinstance(attack, str):
            for each in settings.chosen(images):
                label = each.name if name == attack else name if each.name == attack else f"{name} {each.name}"
                planned.append(replace(each, name=label))
            continue
        if settings.budgets is None:
            raise UserError(f"the attack {name} needs budgets=, such as [2 / 255]")
        wrapped = FoolboxObject.of(name, attack, settings.budgets)
        for budget in sorted(settings.budgets):
            wrapped.check(budget)
            planned.append(Planned(name, wrapped, budget, images))
    return planned


def uncertainty_scores(scores: Choices) -> dict[str, Score]:
    found = {}
    for name, score in by_name(scores, "scores").items():
        if name in (*ALWAYS_RECORDED, "log_probs"):
            if score != name:
                raise UserError(f"the score {name} is one of ours: give yours another name")
        elif callable(score := LOGIT_SCORES.get(score) if isinstance(score, str) else score):
            found[name] = score
        else:
            raise UserError(f"the score {name} must be a function of logits, or one of {', '.join(LOGIT_SCORES)}")
    return found


def own_metrics(metrics: Choices, classes: int) -> dict[str, Metric]:
    """Without those of ours that are in every table anyway."""
    found = {}
    for name, metric in by_name(metrics, "metrics").items():
        if is_our_column(name):
            if metric not in (name, _OUR_METRICS.get(name, name)):
                raise UserError(f"the table has a column {name} of its own: give your metric another name")
            continue
        is_ours = isinstance(metric, str) and metric in _OUR_METRICS
        found[name] = _for_arrays(name, _OUR_METRICS[metric] if is_ours else metric, classes)
    return found


def _for_arrays(name: str, metric: Callable[[Any, Any], Any], classes: int) -> Metric:
    """The metric as a function of NumPy arrays. A try on made-up rows shows whether it is written for torch."""

    def given(convert: Callable[[np.ndarray], Any], probabilities: np.ndarray, labels: np.ndarray) -> float:
        if np.size(value := np.asarray(metric(convert(probabilities), convert(labels)))) != 1 or value.dtype == object:
            raise UserError(f"it gave {describe(value)}")
        return float(value.item())

    labels = np.arange(classes + 3) % classes
    probabilities = np.random.default_rng(0).dirichlet(np.ones(classes), len(labels))
    with expecting(f"the metric {name} must take probabilities [N, K] and labels [N] to a number"):
        try:
            given(np.asarray, probabilities, labels)
            return partial(given, np.asarray)
        except (AttributeError, TypeError, ValueError):
            given(torch.from_numpy, probabilities, labels)
            return partial(given, torch.from_numpy)
