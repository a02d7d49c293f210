"""Attack records of one predictor, taken together: the worst case for each image, and signs of a weak evaluation."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import permutations

import numpy as np

from calib_lightning.analysis.labels import attack_label
from calib_lightning.base import digest
from calib_lightning.metrics import detection
from calib_lightning.runs import Condition, Record

_NOTICEABLE = 0.01  # A difference in accuracy must be above this, and more than one image, to be worth a warning.


def _clean_correct(record: Record) -> np.ndarray:
    return record.extras["clean_log_probs"].argmax(axis=1) == record.labels


def attack_columns(record: Record) -> dict[str, float]:
    """What results.csv says of an attack beyond the usual metrics."""
    was_right = _clean_correct(record)
    columns = {"clean_accuracy": was_right.mean()}
    if was_right.any():
        columns["success_rate"] = 1 - record.correct[was_right].mean()
        if "smallest_distance" in record.extras:  # Infinite where the search failed, so failures count.
            columns["median_distance"] = float(np.median(record.extras["smallest_distance"][was_right]))
    for name, values in record.uncertainties.items():
        columns[f"auroc_{name}"] = detection(record.extras[f"clean_{name}"], values, 0)["auroc"]
    return columns


def _shared(first: Record, second: Record) -> int:
    """How many images two records have in common. Limits are prefixes of one order."""
    count = min(len(first.ids), len(second.ids))
    return count if np.array_equal(first.ids[:count], second.ids[:count]) else 0


def contested_budgets(conditions: Iterable[Condition]) -> set[float]:
    """Those at which there is more than one attack or threat, and so a worst case to take."""
    counts = Counter(each.epsilon for each in set(conditions) if each.threat not in ("none", "fresh_draws"))
    return {budget for budget, count in counts.items() if count > 1}


def worst_cases(records: list[Record], contested: set[float]) -> Iterator[Record]:
    """For each norm and `contested` budget: each image's worst outcome, on the images that all attacks have."""
    groups = defaultdict(list)
    for record in records:
        if record.condition.threat != "fresh_draws":  # Other members answer there.
            groups[record.notes["norm"], record.condition.epsilon].append(record)
    for (norm, budget), group in sorted(groups.items()):
        if budget not in contested or not (count := min(_shared(group[0], record) for record in group)):
            continue
        rows, first = np.arange(count), group[0]
        log_probs = np.stack([record.log_probs[:count] for record in group])
        right = log_probs.argmax(axis=2) == first.labels[:count]
        choice = np.lexsort((log_probs[:, rows, first.labels[:count]], right), axis=0)[0]
        yield replace(
            first,
            condition=Condition(attack=f"worst_{norm}", epsilon=budget, threat="worst"),
            inputs=digest([record.inputs for record in group]),
            ids=first.ids[:count],
            labels=first.labels[:count],
            log_probs=log_probs[choice, rows],
            uncertainties={
                name: np.stack([r.uncertainties[name][:count] for r in group])[choice, rows]
                for name in first.uncertainties
                if all(name in record.uncertainties for record in group)
            },
            extras={name: values[:count] for name, values in first.extras.items() if name.startswith("clean_")},
        )


def _should_be_stronger(strong: Condition, weak: Condition) -> str | None:
    """What it would mean if the first attack left more accuracy than the second."""
    if replace(strong, epsilon=weak.epsilon) == weak and strong.epsilon > weak.epsilon:
        return "accuracy rises with the budget"
    if strong.attack == "pgd" and weak == replace(strong, attack="fgsm", steps=1):
        return "one step is stronger than many"
    if strong.threat == "white_box" and replace(weak, threat="white_box") == strong and weak.threat != "fresh_draws":
        return f"{'one member' if weak.threat == 'one_member' else 'transfer'} is stronger than white-box"
    return None


def attack_warnings(records: list[Record]) -> Iterator[str]:
    """Signs of masked gradients (Athalye et al. 2018): the true robust accuracy is then lower than it looks."""
    found: dict[str, list[str]] = defaultdict(list)
    records = [record for record in records if record.condition.threat != "worst"]
    for strong, weak in permutations(records, 2):
        if (sign := _should_be_stronger(strong.condition, weak.condition)) and (count := _shared(strong, weak)):
            more = int(strong.correct[:count].sum()) - int(weak.correct[:count].sum())
            if more > max(1, _NOTICEABLE * count):
                found[sign].append(attack_label(strong.condition))
    for record in records:
        if (record.extras["zero_gradient"] & record.correct).any():
            found["gradients vanish on images that count as robust"].append(attack_label(record.condition))
    for sign, places in found.items():
        yield f"{sign} ({'; '.join(dict.fromkeys(places))}), so the true robust accuracy may be lower"
