"""The report's section on attacks."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from calib_lightning.analysis import TITLES, attack_label, attack_records, budget_label, in_order, series_label
from calib_lightning.metrics import HEADLINE, Outcomes, detection, summarise
from calib_lightning.report.figures import Gallery, font, legend_above, wrap
from calib_lightning.report.page import Picture, Section
from calib_lightning.report.style import Styles
from calib_lightning.report.tables import Cell, Table, metrics_table
from calib_lightning.runs import About, Record, RunFolder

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


def budget_curves(series: dict[str, pd.DataFrame], styles: Styles) -> Figure:
    """A row for each attack and threat. Each has rows of results, with the clean images' at budget 0."""
    figure = Figure(figsize=(11, 0.6 + 2.4 * len(series)))
    grid = figure.subplots(len(series), len(HEADLINE), squeeze=False)
    lines = {}
    for row, (title, rows) in zip(grid, series.items(), strict=True):
        budgets = sorted(rows["epsilon"].unique())
        for axes, metric in zip(row, HEADLINE, strict=True):
            for name, own in rows.sort_values("epsilon").groupby("predictor", sort=False):
                (lines[name],) = axes.plot(own["epsilon"], own[metric], **styles.look(name))
            axes.set_xticks(
                budgets, [budget_label(budget, rows["norm"].iloc[0]) for budget in budgets], fontsize=font(7)
            )
            axes.set(ylabel=TITLES[metric], xlabel="Budget")
            axes.grid(True)
        row[0].set_title(wrap(title, 60), loc="left")
    names = [name for name in pd.concat(series)["predictor"].unique() if name in lines]
    legend_above(figure, {name: lines[name] for name in names})
    return figure


def uncertainty_histograms(records: dict[str, dict[str, Record]], styles: Styles) -> Figure:
    """A row for each attack and a column for each predictor: entropy on the clean and on the attacked images."""
    columns = max(map(len, records.values()))
    figure = Figure(figsize=(0.6 + 2.2 * max(columns, 2), 0.5 + 2.2 * len(records)))
    grid = figure.subplots(len(records), columns, squeeze=False, sharex=True)
    for row, (title, by_name) in zip(grid, records.items(), strict=True):
        for axes, (name, record) in zip(row, by_name.items(), strict=False):
            clean, attacked = record.extras["clean_entropy"], record.uncertainties["entropy"]
            bins = np.linspace(0, np.log(record.log_probs.shape[1]) + 1e-4, 21).tolist()
            axes.hist(clean, bins, color="#cccccc", label="clean", log=True)
            axes.hist(attacked, bins, histtype="step", color=styles.colour(name), linewidth=1.4, label="attacked")
            axes.set_title(f"{wrap(name, 26)}\nAUROC {detection(clean, attacked, 0)['auroc']:.2f}", fontsize=font(8.5))
            axes.set_ylim(0.7, 1.5 * len(clean))
            axes.minorticks_off()
            axes.yaxis.set_major_formatter("{x:g}")
        row[0].set_ylabel(wrap(title, 26), fontsize=font(8))
    grid[0, 0].legend(fontsize=font(7))
    figure.supxlabel("Entropy in nats", fontsize=font(9))
    return figure


def attack_examples(sheets: dict[str, tuple[np.ndarray, Record]], about: About) -> Figure:
    """A panel for each attack. A sheet has three rows: clean, attacked, and their difference."""
    columns = min(2, len(sheets))
    rows = -(-len(sheets) // columns)
    figure = Figure(figsize=(5.8 * columns, 3.6 * rows))
    classes, (_, height, width) = about.classes, about.shape
    for index, (title, (sheet, record)) in enumerate(sheets.items()):
        axes = figure.add_subplot(rows, columns, index + 1, frame_on=False, title=wrap(title, 70))
        axes.imshow(sheet, "gray", vmin=0, vmax=255)
        places = np.arange(sheet.shape[1] // width)
        answers = [
            "\n".join(
                f"{classes[log_probs[place].argmax()]:.10} ({np.exp(log_probs[place].max()):.2f})"
                for log_probs in (record.extras["clean_log_probs"], record.log_probs)
            )
            for place in places
        ]
        axes.set_xticks((places + 0.5) * width, answers, fontsize=font(7))
        axes.set_yticks((np.arange(3) + 0.5) * height, ["clean", "attacked", "change"], rotation=90, va="center")
        axes.tick_params(length=0)
    return figure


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
