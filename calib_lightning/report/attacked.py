"""The report's section on attacks."""

from collections.abc import Iterator

import pandas as pd

from calib_lightning.metrics.outcomes import Outcomes
from calib_lightning.metrics.summary import summarise
from calib_lightning.report.attack_figures import attack_examples, budget_curves, uncertainty_histograms
from calib_lightning.report.gallery import Gallery
from calib_lightning.report.labels import attack_label, budget_label, series_label
from calib_lightning.report.page import Picture, Section
from calib_lightning.report.results import attack_records
from calib_lightning.report.style import Styles, in_order
from calib_lightning.report.tables import Cell, Table, metrics_table
from calib_lightning.store.records import Record
from calib_lightning.store.run import RunFolder

_NOTE = (
    "Budgets are in pixel units of [0, 1]. White-box attacks go through the whole predictor; the other threat models "
    "are weaker, and are for comparison only. An attack gives an upper bound on robust accuracy. "
    "results.csv has the intervals."
)
_CURVES = "Budget 0 is the same images, clean. Broken lines are with a calibrator."
_HISTOGRAMS = (
    "Entropy on clean and on attacked images, at each attack's largest budget. An AUROC above 0.5 means that attacked "
    "images look less certain; below 0.5, that the attack makes the predictor surer than it is on clean images."
)
_EXAMPLES = "Attacks on {}, with its answers before and after. The change is stretched to the full range."
_SEARCH = "Over the images that were right when clean. The median ignores the budget; a failure counts as infinite."


def _series(results: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Rows for each attack and threat: the worst cases first, then white-box attacks, then the rest."""
    groups = results[results["attack"] != "none"].groupby(["threat", "attack", "steps"], sort=False)
    order = sorted(groups, key=lambda group: (group[0][0] != "worst", group[0][0] != "white_box", group[0]))
    return {series_label(attack, steps, threat): rows for (threat, attack, steps), rows in order}


def attack_tables(results: pd.DataFrame) -> Iterator[Table]:
    for title, rows in _series(results).items():
        budgets, norm = sorted(rows["epsilon"].unique()), rows["norm"].iloc[0]
        cells = {
            (r.predictor, r.epsilon): Cell(f"{r.accuracy:.3f} / {r.nll:.2f} / {r.ece:.3f}") for r in rows.itertuples()
        }
        body = {
            name: [cells.get((name, budget), Cell("")) for budget in budgets] for name in rows["predictor"].unique()
        }
        counts = " or ".join(f"{n:,}" for n in rows["n"].unique())
        header = ["Predictor", *(budget_label(budget, norm) for budget in budgets)]
        yield Table(title, f"Accuracy / NLL / ECE at each budget, on {counts} images.", header, body)
        if "median_distance" in rows and rows["median_distance"].notna().any():
            largest = rows[rows["epsilon"] == budgets[-1]].set_index("predictor")
            yield metrics_table(
                f"{title}: success within {budgets[-1]:g}", _SEARCH, largest, ["success_rate", "median_distance"]
            )


def attack_section(run: RunFolder, results: pd.DataFrame, gallery: Gallery, styles: Styles) -> Section:
    return Section("Attacks", list(attack_tables(results)), list(_pictures(run, results, gallery, styles)), _NOTE)


def _pictures(run: RunFolder, results: pd.DataFrame, gallery: Gallery, styles: Styles) -> Iterator[Picture]:
    predictors = {predictor.name: predictor for predictor in in_order(run.records.predictors())}
    starts: dict[str, dict[str, dict[str, object]]] = {}
    largest: dict[str, dict[str, Record]] = {}
    for name, predictor in predictors.items():
        for record in attack_records(run.records, predictor):  # By rising budget, so the largest stays.
            condition = record.condition
            series = series_label(condition.attack, condition.steps, condition.threat)
            if name not in starts.setdefault(series, {}):
                clean = summarise(Outcomes.from_logits(record.extras["clean_log_probs"], record.labels), 0)
                starts[series][name] = {"predictor": name, "epsilon": 0.0, **record.notes, **clean}
            if condition.threat == "white_box" and not predictor.calibrator:
                largest.setdefault(series, {})[name] = record
    curves = {
        title: pd.concat([pd.DataFrame(starts[title].values()), rows]) for title, rows in _series(results).items()
    }
    yield from gallery.draw("attack_curves", lambda: budget_curves(curves, styles), _CURVES)
    if not largest:
        return

    last = list(next(iter(largest.values())))[-1]
    # Predictors that were attacked at other budgets than the last one are left out, so that a row has one budget.
    by_attack = {
        attack_label(own[last].condition): {name: r for name, r in own.items() if r.condition == own[last].condition}
        for own in largest.values()
        if last in own
    }
    yield from gallery.draw("attack_uncertainty", lambda: uncertainty_histograms(by_attack, styles), _HISTOGRAMS)
    if not gallery.settings.images:
        return
    found = {
        title: (run.records.example(own[last].condition, predictors[last]), own[last])
        for title, own in by_attack.items()
    }
    if sheets := {title: (sheet, record) for title, (sheet, record) in found.items() if sheet is not None}:
        about = run.records.about()
        yield from gallery.draw("attack_examples", lambda: attack_examples(sheets, about), _EXAMPLES.format(last))
