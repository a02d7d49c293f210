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

from calib_lightning.analysis import is_built_in_column
from calib_lightning.attacks import AttackSettings, PlannedAttack
from calib_lightning.base import (
    UserError,
    check_settings,
    derive_seed,
    describe_value,
    digest,
    expecting_of_user_code,
    load_preset,
    seeded,
)
from calib_lightning.contracts import Metric, Score, Shift
from calib_lightning.data import Images, TorchData, require_pixels, to_unit
from calib_lightning.evaluation import CorruptionSettings, EvaluationSet, generated_sets
from calib_lightning.metrics import accuracy, aurc, brier, ece, nll
from calib_lightning.predictors import ALWAYS_RECORDED_SCORES, LOGIT_SCORES
from calib_lightning.runs import Condition

_BUILT_IN_METRICS = {metric.__name__: metric for metric in (accuracy, aurc, brier, ece, nll)}
Choices = Mapping[str, Any] | Sequence[str] | str | None
Budgets = float | str | Sequence[float | str]


def choices_by_name(choices: Choices, argument: str) -> dict[str, Any]:
    """Return the choices as a dict by name. A list of built-in names is short for a dict of each to itself."""
    if not isinstance(choices, Mapping):
        if choices is None:
            return {}
        names: Any = choices if isinstance(choices, list | tuple) else [choices]
        if not all(isinstance(name, str) for name in names):
            raise UserError(f"{argument} must be a list of names, or a dict that gives each of your own a name")
        choices = {name: name for name in names}
    if bad_keys := [name for name in choices if not (isinstance(name, str) and name.strip() and name.isprintable())]:
        raise UserError(f"the keys of {argument} must be names, and one is {bad_keys[0]!r}")
    return dict(choices)


def build_shifted_sets(
    shifts: Choices, severities: Sequence[int] | None, test: Images, read: Callable[[TorchData], Images], seed: int
) -> list[EvaluationSet]:
    """Return the evaluation sets of all the shifts. `read` gives the images of a shift that is another data set."""
    eval_sets: list[EvaluationSet] = []
    for name, shift in choices_by_name(shifts, "shifts").items():
        if name == "clean":
            raise UserError("the clean images are always tested, so no shift can be named clean")
        if isinstance(shift, str):
            eval_sets += _corrupted_sets(name, shift, severities, test, seed)
        elif callable(shift) and not isinstance(shift, Dataset | DataLoader):
            eval_sets.append(_set_shifted_by(name, shift, test, seed))
        else:
            with expecting_of_user_code(f"the shift {name} must be a name, a function of pixels or a data set"):
                eval_sets.append(EvaluationSet.plain(Condition(name, source="custom"), read(shift)))
    by_condition = {eval_set.condition: eval_set for eval_set in eval_sets}
    return list(by_condition.values())


def plan_chosen_attacks(
    attacks: Choices, budgets: Budgets | Mapping[str, Budgets] | None, images: int
) -> list[PlannedAttack]:
    """Return each attack at each of its budgets, on this many `images`."""
    named = choices_by_name(attacks, "attacks")
    planned = []
    if isinstance(budgets, Mapping) and (unknown := budgets.keys() - named.keys()):
        raise UserError(f"budgets names {min(unknown)}, which is not among the attacks")
    for name, attack in named.items():
        attack_budgets: Any = budgets.get(name) if isinstance(budgets, Mapping) else budgets
        attack_budgets = attack_budgets.tolist() if isinstance(attack_budgets, np.ndarray | Tensor) else attack_budgets
        settings = check_settings(
            AttackSettings,
            load_preset("attack", attack if isinstance(attack, str) else ())
            | {"budgets": attack_budgets, "limit": images},
        )
        if name.startswith("worst_") or (name == "none" and attack != "none"):
            raise UserError(f"the name {name} has a meaning of its own in the column attack: choose another")
        if isinstance(attack, str):
            for built_in in settings.chosen(images):
                if name == attack:
                    label = built_in.name
                elif built_in.name == attack:
                    label = name
                else:  # The option stands for several attacks.
                    label = f"{name} {built_in.name}"
                planned.append(replace(built_in, name=label))
            continue
        if settings.budgets is None:
            raise UserError(f"the attack {name} needs budgets=, such as [2 / 255]")
        from calib_lightning.attacks import FoolboxObject  # foolbox is slow to import.

        wrapped = FoolboxObject.of(name, attack, settings.budgets)
        for budget in sorted(settings.budgets):
            wrapped.check(budget)
            planned.append(PlannedAttack(name, wrapped, budget, images))
    return planned


def resolve_score_functions(scores: Choices) -> dict[str, Score]:
    """Return the scores as functions of logits, by name, without those that are always recorded."""
    functions = {}
    for name, score in choices_by_name(scores, "scores").items():
        if name in (*ALWAYS_RECORDED_SCORES, "log_probs"):
            if score != name:
                raise UserError(f"the score {name} is one of ours: give yours another name")
            continue
        function = LOGIT_SCORES.get(score) if isinstance(score, str) else score
        if not callable(function):
            raise UserError(f"the score {name} must be a function of logits, or one of {', '.join(LOGIT_SCORES)}")
        functions[name] = function
    return functions


def resolve_metric_functions(metrics: Choices, classes: int) -> dict[str, Metric]:
    """Return the metrics as functions of NumPy arrays, by name, without those that every table has."""
    functions = {}
    for name, metric in choices_by_name(metrics, "metrics").items():
        if is_built_in_column(name):
            if metric not in (name, _BUILT_IN_METRICS.get(name, name)):
                raise UserError(f"the table has a column {name} of its own: give your metric another name")
            continue
        is_built_in = isinstance(metric, str) and metric in _BUILT_IN_METRICS
        functions[name] = _for_arrays(name, _BUILT_IN_METRICS[metric] if is_built_in else metric, classes)
    return functions


def _corrupted_sets(
    name: str, option: str, severities: Sequence[int] | None, test: Images, seed: int
) -> Iterator[EvaluationSet]:
    """Yield the sets of `corruption=option`. Under another `name`, they are no part of the benchmark's means."""
    values = load_preset("corruption", option) | {"severities": severities and list(severities), "seed": seed}
    for eval_set in generated_sets(check_settings(CorruptionSettings, values), test):
        if name == option:
            yield eval_set
            continue
        condition = eval_set.condition
        shift = name if condition.shift == option else f"{name} {condition.shift}"
        yield replace(eval_set, condition=replace(condition, shift=shift, source="custom"))


def _set_shifted_by(name: str, shift: Shift, test: Images, seed: int) -> EvaluationSet:
    """Return the test set under a user's function of pixels, which is seeded for each batch."""
    takes_ids = not inspect.isbuiltin(shift) and "ids" in inspect.signature(getattr(shift, "forward", shift)).parameters

    def change(pixels: Tensor, ids: Tensor) -> Tensor:
        pixels = to_unit(pixels)
        function = partial(shift, ids=ids.clone()) if takes_ids else shift  # type: ignore[call-arg]
        with (
            expecting_of_user_code(f"the shift {name} must take pixels in [0, 1] to pixels"),
            seeded(derive_seed(seed, int(ids[0]))),
        ):
            return require_pixels(function(pixels), pixels).detach()

    # What it makes of a few images stands for what it is, so that a comparison pools no two shifts of one name.
    sample = test.first(3)
    inputs = digest(test.fingerprint, change(sample.at_once(), torch.from_numpy(sample.rows)).cpu().numpy())
    return EvaluationSet(Condition(name, source="custom"), inputs, len(test), lambda: test, change)


def _for_arrays(name: str, metric: Callable[[Any, Any], Any], classes: int) -> Metric:
    """Return the metric as a function of NumPy arrays. A try on made-up rows shows whether it is written for torch."""

    def measure(convert: Callable[[np.ndarray], Any], probabilities: np.ndarray, labels: np.ndarray) -> float:
        value = np.asarray(metric(convert(probabilities), convert(labels)))
        if value.size != 1 or value.dtype == object:
            raise UserError(f"it gave {describe_value(value)}")
        return float(value.item())

    labels = np.arange(classes + 3) % classes
    probabilities = np.random.default_rng(0).dirichlet(np.ones(classes), len(labels))
    with expecting_of_user_code(f"the metric {name} must take probabilities [N, K] and labels [N] to a number"):
        try:
            measure(np.asarray, probabilities, labels)
            return partial(measure, np.asarray)
        except (AttributeError, TypeError, ValueError):
            measure(torch.from_numpy, probabilities, labels)
            return partial(measure, torch.from_numpy)
