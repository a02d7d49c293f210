"""Attack records of one predictor, taken together: the worst case for each image, and signs of a weak evaluation."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import permutations

import numpy as np

from calib_lightning.analysis.labels import attack_label
from calib_lightning.base import digest
from calib_lightning.metrics import score_detection
from calib_lightning.runs import Condition, Record

# A difference in accuracy must be above this, and more than one image, to be worth a warning.
_NOTICEABLE_GAP = 0.01


def attack_columns(record: Record) -> dict[str, float]:
    """Return the columns that results.csv has for an attack beyond the usual metrics."""
    was_right = _clean_correct(record)
    columns = {"clean_accuracy": was_right.mean()}
    if was_right.any():
        columns["success_rate"] = 1 - record.correct[was_right].mean()
        if "smallest_distance" in record.extras:  # Infinite where the search failed, so failures count.
            columns["median_distance"] = float(np.median(record.extras["smallest_distance"][was_right]))
    for name, values in record.uncertainties.items():
        columns[f"auroc_{name}"] = score_detection(record.extras[f"clean_{name}"], values, 0)["auroc"]
    return columns


def contested_budgets(conditions: Iterable[Condition]) -> set[float]:
    """Return the budgets at which there is more than one attack or threat, and so a worst case to take."""
    counts = Counter(
        condition.epsilon for condition in set(conditions) if condition.threat not in ("none", "fresh_draws")
    )
    return {budget for budget, count in counts.items() if count > 1}


def worst_cases(records: list[Record], contested: set[float]) -> Iterator[Record]:
    """Yield a record of each image's worst outcome, for each norm and `contested` budget.

    It holds only the images that all those attacks have.
    """
    by_norm_and_budget = defaultdict(list)
    for record in records:
        if record.condition.threat != "fresh_draws":  # Other members answer there.
            by_norm_and_budget[record.notes["norm"], record.condition.epsilon].append(record)
    for (norm, budget), attacked in sorted(by_norm_and_budget.items()):
        if budget not in contested:
            continue
        first = attacked[0]
        count = min(_count_shared_images(first, record) for record in attacked)
        if not count:
            continue
        rows = np.arange(count)
        log_probs = np.stack([record.log_probs[:count] for record in attacked])  # [attacks, N, K]
        right = log_probs.argmax(axis=2) == first.labels[:count]
        # For each image, an attack that fools the model comes first, then the one that leaves its label least likely.
        worst_attack = np.lexsort((log_probs[:, rows, first.labels[:count]], right), axis=0)[0]
        yield replace(
            first,
            condition=Condition(attack=f"worst_{norm}", epsilon=budget, threat="worst"),
            inputs=digest([record.inputs for record in attacked]),
            ids=first.ids[:count],
            labels=first.labels[:count],
            log_probs=log_probs[worst_attack, rows],
            uncertainties={
                name: np.stack([record.uncertainties[name][:count] for record in attacked])[worst_attack, rows]
                for name in first.uncertainties
                if all(name in record.uncertainties for record in attacked)
            },
            extras={name: values[:count] for name, values in first.extras.items() if name.startswith("clean_")},
        )


def attack_warnings(records: list[Record]) -> Iterator[str]:
    """Yield a warning for each sign of masked gradients (Athalye et al. 2018), which overstate robust accuracy."""
    attacks_by_sign: dict[str, list[str]] = defaultdict(list)
    records = [record for record in records if record.condition.threat != "worst"]
    for strong, weak in permutations(records, 2):
        sign = _sign_of_masking(strong.condition, weak.condition)
        if not sign:
            continue
        count = _count_shared_images(strong, weak)
        extra_right = int(strong.correct[:count].sum()) - int(weak.correct[:count].sum())
        if extra_right > max(1, _NOTICEABLE_GAP * count):
            attacks_by_sign[sign].append(attack_label(strong.condition))
    for record in records:
        if (record.extras["zero_gradient"] & record.correct).any():
            attacks_by_sign["gradients vanish on images that count as robust"].append(attack_label(record.condition))
    for sign, attacks in attacks_by_sign.items():
        yield f"{sign} ({'; '.join(dict.fromkeys(attacks))}), so the true robust accuracy may be lower"


def _clean_correct(record: Record) -> np.ndarray:
    """Tell which images [N] of an attack record the predictor got right before the attack."""
    return record.extras["clean_log_probs"].argmax(axis=1) == record.labels


def _count_shared_images(first: Record, second: Record) -> int:
    """Return how many images two records have in common. Limits are prefixes of one order."""
    count = min(len(first.ids), len(second.ids))
    return count if np.array_equal(first.ids[:count], second.ids[:count]) else 0


def _sign_of_masking(strong: Condition, weak: Condition) -> str | None:
    """Return what it would mean if `strong` left more accuracy than `weak`, or None if it need not be stronger."""
    if replace(strong, epsilon=weak.epsilon) == weak and strong.epsilon > weak.epsilon:
        return "accuracy rises with the budget"
    if strong.attack in ("pgd", "apgd") and weak == replace(strong, attack="fgsm", steps=1):
        return "one step is stronger than many"
    if strong.threat == "white_box" and replace(weak, threat="white_box") == strong and weak.threat != "fresh_draws":
        return f"{'one member' if weak.threat == 'one_member' else 'transfer'} is stronger than white-box"
    return None
