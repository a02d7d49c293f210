"""The figures of a model card. They are measured under a bundle's own thresholds, so they cannot be another's."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from calib_lightning.analysis.advice import advise, outdated_run_warnings
from calib_lightning.analysis.cuts import decision_rule, fit_decisions
from calib_lightning.analysis.guarantees import AbstentionSettings, fit_guarantees, thresholds_to_ship
from calib_lightning.analysis.labels import NORM_TITLES, budget_label, condition_in_a_sentence
from calib_lightning.analysis.results import labelled_records, screening_columns
from calib_lightning.base import check_settings, load_preset
from calib_lightning.metrics import SCREENING_METRICS, Outcomes, rate_interval, summarise_outcomes
from calib_lightning.runs import (
    CLEAN,
    Decision,
    DecisionSettings,
    Estimate,
    Evidence,
    Manifest,
    PredictorInfo,
    Record,
    Records,
    RunAdvice,
    RunFolder,
    WeakSpot,
)

_RESAMPLES = 1000
_METRICS = ("accuracy", "balanced_accuracy", "nll", "ece", *SCREENING_METRICS)
_PUBLIC_DATA_SETS = ("digits", "mnist", "fashion_mnist", "cifar10", "cifar100", "imagenet")
_MOST_PROBABLE = Decision(settings=DecisionSettings(), positive=[])


def measure_holdout(
    manifest: Manifest, rule: Decision, holdout: Record, groups: np.ndarray | None, earlier: Evidence | None
) -> Evidence:
    """Measure a bundle on the images that certified its new thresholds. Of `earlier` evidence, no figure is kept."""
    kept = {name: getattr(earlier, name) for name in ("training_images", "run_warnings", "advice") if earlier}
    return _measure(manifest, rule, holdout, groups).model_copy(update={"images": "holdout", **kept})


def measure_in_run(manifest: Manifest, run: RunFolder) -> Evidence | None:
    """Measure a bundle by its run's records. Return None if the run has none of this very predictor."""
    records = run.records
    predictor = next((info for info in records.predictors() if info.digest == manifest.digest), None)
    if predictor is None or (test := records.find(predictor, CLEAN)) is None:
        return None
    about = records.about()
    run_rule = decision_rule(records)
    rule = manifest.decision or _MOST_PROBABLE.model_copy(update={"positive": run_rule.positive if run_rule else []})
    data_set = run.read_config().get("data", {}).get("name")
    details = {
        "images": "out_of_fold" if about.tests_out_of_fold else "test",
        "data_set": data_set if data_set in _PUBLIC_DATA_SETS else None,
        "weak_spots": list(_weak_spots(records, predictor, rule)),
        "training_images": sum(about.training_counts) or None,
        "run_warnings": len(about.warnings) + len(predictor.warnings),
        "advice": _advice(manifest, run, predictor),
    }
    return _measure(manifest, rule, test, records.groups(test)).model_copy(update=details)


def _measure(manifest: Manifest, rule: Decision, record: Record, groups: np.ndarray | None) -> Evidence:
    """Return the record's figures, as results.csv and abstention.csv define them."""
    summary = summarise_outcomes(Outcomes.from_logits(record.log_probs, record.labels), _RESAMPLES, groups=groups)
    if rule.positive:
        summary |= screening_columns(rule, record, _RESAMPLES, groups)
    figures = {}
    for name in _METRICS:
        value, low, high = (summary.get(name + end, np.nan) for end in ("", "_low", "_high"))
        if np.isfinite([value, low, high]).all():
            figures[name] = Estimate(value=value, low=low, high=high)

    in_use = rule.in_use(record)
    groups_in_use = None if groups is None else groups[np.isin(record.ids, in_use.ids)]
    everything = np.ones(len(in_use.ids), bool)
    rates = {"answer_accuracy": (in_use.correct, everything)} if rule.is_set else {}
    abstention = manifest.abstention
    if abstention and abstention.threshold is not None and abstention.score in in_use.uncertainties:
        is_accepted = in_use.uncertainties[abstention.score].astype(np.float64) <= abstention.threshold
        rates |= {"coverage": (is_accepted, everything), "risk": (~in_use.correct, is_accepted)}
    if abstention and abstention.set_threshold is not None:
        in_set = in_use.log_probs >= np.array(abstention.set_threshold)
        is_covered = in_set[np.arange(len(in_set)), in_use.labels] & (in_use.labels >= 0)
        rates["set_coverage"] = (is_covered, everything)
    figures |= {name: _rate(events, among, groups_in_use) for name, (events, among) in rates.items() if among.any()}
    return Evidence(
        images="test",
        class_counts=np.bincount(record.labels[record.labels >= 0], minlength=len(manifest.classes)).tolist(),
        unknown_count=int((record.labels < 0).sum()),
        groups=None if groups is None else len(np.unique(groups)),
        positive=rule.positive,
        figures=figures,
    )


def _rate(events: np.ndarray, among: np.ndarray, groups: np.ndarray | None) -> Estimate:
    """Return the share of `events` [N] in the rows where `among` [N] is true."""
    low, high = rate_interval(events[among], None if groups is None else groups[among])
    return Estimate(value=float(events[among].mean()), low=float(low), high=float(high))


def _weak_spots(records: Records, predictor: PredictorInfo, rule: Decision) -> Iterator[WeakSpot]:
    """Yield the lowest accuracy in each kind of place, or under a decision the lowest sensitivity and specificity."""
    candidates: dict[tuple[str, str], list[WeakSpot]] = defaultdict(list)
    for kind, public_name, record in _places(records, predictor):
        answers = rule.answers(record.log_probs)
        accuracy = "answer_accuracy" if rule.is_set else "accuracy"
        rates = {accuracy: (answers == record.labels, np.ones(len(answers), bool))}
        if rule.is_set and rule.positive:
            is_flagged = rule.is_positive(answers)
            is_positive = rule.is_positive(record.labels)
            rates = {"sensitivity": (is_flagged, is_positive), "specificity": (~is_flagged, ~is_positive)}
        for rate, (events, among) in rates.items():
            if among.any():
                estimate = _rate(events, among, records.groups(record))
                spot = WeakSpot(place=public_name, rate=rate, images=int(among.sum()), estimate=estimate)
                candidates[kind, rate].append(spot)
    for (kind, _), spots in candidates.items():
        worst = min(spots, key=lambda spot: spot.estimate.value)
        place = f"the worst of {len(spots)} {kind}s" if len(spots) > 1 else f"one {kind}"
        yield worst.model_copy(update={"place": f"{place}: {worst.place}" if worst.place else place})


def _places(records: Records, predictor: PredictorInfo) -> Iterator[tuple[str, str, Record]]:
    """Yield each condition and slice as its kind, its name unless a user chose that, and its record."""
    for record in labelled_records(records, predictor):
        condition = record.condition
        if condition == CLEAN:
            for values in records.attributes(CLEAN).slices_of(record.ids).values():
                for value in np.unique(values):
                    yield "slice", "", record.select(np.flatnonzero(values == value))
        elif condition.attack != "none":
            norm = record.notes.get("norm", "")
            budget = f"{NORM_TITLES.get(norm, '')} {budget_label(condition.epsilon, norm)}".strip()
            yield "attack", f"a budget of {budget}" if condition.epsilon else "", record
        elif condition.is_custom:
            yield "further test set" if condition.is_test_set else "custom shift", "", record
        else:
            yield "corruption", condition_in_a_sentence(condition), record


def _advice(manifest: Manifest, run: RunFolder, predictor: PredictorInfo) -> RunAdvice | None:
    """Return the run's advice on this predictor, or None if the run now gives it other thresholds than the bundle's."""
    records = run.records
    stored = manifest.abstention.model_dump(include=set(AbstentionSettings.model_fields)) if manifest.abstention else {}
    values = load_preset("abstention") | run.read_config().get("abstention", {}) | stored
    settings = check_settings(AbstentionSettings, values)
    current = thresholds_to_ship(records, settings)[predictor.name]
    if (current.abstention, current.decision) != (manifest.abstention, manifest.decision):
        return None
    guarantee = fit_guarantees(records, settings).get(predictor.name)
    fitted = fit_decisions(records, settings.confidence).get(predictor.name)
    advice = advise(records, predictor, guarantee, settings, fitted)
    return RunAdvice(advice=advice.advice, sentences=[advice.sentence, *outdated_run_warnings(run, predictor)])
