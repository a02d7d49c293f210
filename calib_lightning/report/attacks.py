"""The report's section on attacks."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from calib_lightning.analysis import (
    METRIC_TITLES,
    attack_label,
    attack_records,
    attack_series_label,
    budget_label,
    sort_predictors,
)
from calib_lightning.metrics import HEADLINE_METRICS, Outcomes, score_detection, summarise_outcomes
from calib_lightning.report.figures import Gallery, add_legend_above, scale_to_font, wrap_name
from calib_lightning.report.page import Picture, Section
from calib_lightning.report.style import Styles
from calib_lightning.report.tables import Cell, Table, metrics_table
from calib_lightning.runs import Record, ReportSubject, RunFolder

_ATTACKS_NOTE = (
    "Budgets are in pixel units of [0, 1]. White-box attacks go through the whole predictor; the other threat models "
    "are weaker, and are for comparison only. An attack gives an upper bound on robust accuracy. "
    "results.csv has the intervals."
)
_CURVES_CAPTION = "Budget 0 is the same images, clean. Broken lines are with a calibrator."
_HISTOGRAMS_CAPTION = (
    "Entropy on clean and on attacked images, at each attack's largest budget. An AUROC above 0.5 means that attacked "
    "images look less certain; below 0.5, that the attack makes the predictor surer than it is on clean images."
)
_EXAMPLES_CAPTION = "Attacks on {}, with its answers before and after. The change is stretched to the full range."
_SUCCESS_CAPTION = (
    "Over the images that were right when clean. The median ignores the budget; a failure counts as infinite."
)


def attack_section(run: RunFolder, results: pd.DataFrame, gallery: Gallery, styles: Styles) -> Section:
    """Return the section on the attacks among `results`, the rows of results.csv."""
    tables = list(attack_tables(results))
    pictures = list(_draw_pictures(run, results, gallery, styles))
    return Section("Attacks", tables, pictures, _ATTACKS_NOTE)


def attack_tables(results: pd.DataFrame) -> Iterator[Table]:
    """Yield each attack's metrics by budget and, if it minimises its distance, its success rate."""
    for title, rows in _split_by_attack(results).items():
        budgets = sorted(rows["epsilon"].unique())
        norm = rows["norm"].iloc[0]
        cells = {
            (row.predictor, row.epsilon): Cell(f"{row.accuracy:.3f} / {row.nll:.2f} / {row.ece:.3f}")
            for row in rows.itertuples()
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
                f"{title}: success within {budgets[-1]:g}",
                _SUCCESS_CAPTION,
                largest,
                ["success_rate", "median_distance"],
            )


def budget_curves(series: dict[str, pd.DataFrame], styles: Styles) -> Figure:
    """Draw the headline metrics against the budget, with a row of panels for each attack and threat model.

    `series` has each one's rows of results by its title, with those of the clean images at budget 0.
    """
    figure = Figure(figsize=(11, 0.6 + 2.4 * len(series)))
    grid = figure.subplots(len(series), len(HEADLINE_METRICS), squeeze=False)
    lines = {}
    for row, (title, rows) in zip(grid, series.items(), strict=True):
        budgets = sorted(rows["epsilon"].unique())
        budget_labels = [budget_label(budget, rows["norm"].iloc[0]) for budget in budgets]
        for axes, metric in zip(row, HEADLINE_METRICS, strict=True):
            for name, curve in rows.sort_values("epsilon").groupby("predictor", sort=False):
                (lines[name],) = axes.plot(curve["epsilon"], curve[metric], **styles.look(name))
            axes.set_xticks(budgets, budget_labels, fontsize=scale_to_font(7))
            axes.set(ylabel=METRIC_TITLES[metric], xlabel="Budget")
            axes.grid(True)
        row[0].set_title(wrap_name(title, 60), loc="left")
    names = [name for name in pd.concat(series)["predictor"].unique() if name in lines]
    add_legend_above(figure, {name: lines[name] for name in names})
    return figure


def uncertainty_histograms(records: dict[str, dict[str, Record]], styles: Styles) -> Figure:
    """Draw the entropy on clean and on attacked images, with a row for each attack and a column for each predictor."""
    columns = max(map(len, records.values()))
    figure = Figure(figsize=(0.6 + 2.2 * max(columns, 2), 0.5 + 2.2 * len(records)))
    grid = figure.subplots(len(records), columns, squeeze=False, sharex=True)
    for row, (title, by_name) in zip(grid, records.items(), strict=True):
        for axes, (name, record) in zip(row, by_name.items(), strict=False):
            clean = record.extras["clean_entropy"]
            attacked = record.uncertainties["entropy"]
            bins = np.linspace(0, np.log(record.log_probs.shape[1]) + 1e-4, 21).tolist()
            axes.hist(clean, bins, color="#cccccc", label="clean", log=True)
            axes.hist(attacked, bins, histtype="step", color=styles.colour(name), linewidth=1.4, label="attacked")
            axes.set_title(
                f"{wrap_name(name, 26)}\nAUROC {score_detection(clean, attacked, 0)['auroc']:.2f}",
                fontsize=scale_to_font(8.5),
            )
            axes.set_ylim(0.7, 1.5 * len(clean))
            axes.minorticks_off()
            axes.yaxis.set_major_formatter("{x:g}")
        row[0].set_ylabel(wrap_name(title, 26), fontsize=scale_to_font(8))
    grid[0, 0].legend(fontsize=scale_to_font(7))
    figure.supxlabel("Entropy in nats", fontsize=scale_to_font(9))
    return figure


def attack_examples(sheets: dict[str, tuple[np.ndarray, Record]], about: ReportSubject) -> Figure:
    """Draw a panel for each attack, from its contact sheet and the record that has the answers to those images.

    A sheet has three rows of images: clean, attacked, and their difference.
    """
    columns = min(2, len(sheets))
    rows = math.ceil(len(sheets) / columns)
    figure = Figure(figsize=(5.8 * columns, 3.6 * rows))
    classes = about.classes
    _, height, width = about.shape
    for index, (title, (sheet, record)) in enumerate(sheets.items()):
        axes = figure.add_subplot(rows, columns, index + 1, frame_on=False, title=wrap_name(title, 70))
        axes.imshow(sheet, "gray", vmin=0, vmax=255)
        places = np.arange(sheet.shape[1] // width)
        answers = [
            "\n".join(
                f"{classes[log_probs[place].argmax()]:.10} ({np.exp(log_probs[place].max()):.2f})"
                for log_probs in (record.extras["clean_log_probs"], record.log_probs)
            )
            for place in places
        ]
        axes.set_xticks((places + 0.5) * width, answers, fontsize=scale_to_font(7))
        axes.set_yticks((np.arange(3) + 0.5) * height, ["clean", "attacked", "change"], rotation=90, va="center")
        axes.tick_params(length=0)
    return figure


def _split_by_attack(results: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the rows of each attack and threat model by its title: worst cases, then white-box, then the rest."""

    def precedence(group: tuple[tuple, pd.DataFrame]) -> tuple:
        (threat, attack, steps), _ = group
        return threat != "worst", threat != "white_box", threat, attack, steps

    groups = results[results["attack"] != "none"].groupby(["threat", "attack", "steps"], sort=False)
    ordered = sorted(groups, key=precedence)
    return {attack_series_label(attack, steps, threat): rows for (threat, attack, steps), rows in ordered}


def _draw_pictures(run: RunFolder, results: pd.DataFrame, gallery: Gallery, styles: Styles) -> Iterator[Picture]:
    """Yield the curves against budget, then the entropy histograms and example images of the white-box attacks."""
    predictors = {predictor.name: predictor for predictor in sort_predictors(run.records.predictors())}
    # Both are by the attack's title, then by predictor.
    at_budget_zero: dict[str, dict[str, dict[str, object]]] = {}
    at_largest_budget: dict[str, dict[str, Record]] = {}
    for name, predictor in predictors.items():
        for record in attack_records(run.records, predictor):  # By rising budget, so the largest stays.
            condition = record.condition
            series = attack_series_label(condition.attack, condition.steps, condition.threat)
            if name not in at_budget_zero.setdefault(series, {}):
                clean = summarise_outcomes(Outcomes.from_logits(record.extras["clean_log_probs"], record.labels), 0)
                at_budget_zero[series][name] = {"predictor": name, "epsilon": 0.0, **record.notes, **clean}
            if condition.threat == "white_box" and not predictor.calibrator:
                at_largest_budget.setdefault(series, {})[name] = record
    curves = {
        title: pd.concat([pd.DataFrame(at_budget_zero[title].values()), rows])
        for title, rows in _split_by_attack(results).items()
    }
    yield from gallery.draw("attack_curves", lambda: budget_curves(curves, styles), _CURVES_CAPTION)
    if not at_largest_budget:
        return

    # The examples are of the first attack's last predictor. The histograms leave out those that were attacked at other
    # budgets than it was, so that a row has one budget.
    first_attack, *_ = at_largest_budget.values()
    featured = list(first_attack)[-1]
    by_attack = {}
    for by_name in at_largest_budget.values():
        if featured in by_name:
            condition = by_name[featured].condition
            by_attack[attack_label(condition)] = {
                name: record for name, record in by_name.items() if record.condition == condition
            }
    histograms = partial(uncertainty_histograms, by_attack, styles)
    yield from gallery.draw("attack_uncertainty", histograms, _HISTOGRAMS_CAPTION)
    if not gallery.settings.images:
        return

    sheets = {}
    for title, by_name in by_attack.items():
        record = by_name[featured]
        if (sheet := run.records.example(record.condition, predictors[featured])) is not None:
            sheets[title] = sheet, record
    if sheets:
        examples = partial(attack_examples, sheets, run.records.about())
        yield from gallery.draw("attack_examples", examples, _EXAMPLES_CAPTION.format(featured))
