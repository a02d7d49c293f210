"""The report's section on guarantees."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from calib_lightning.analysis import AbstentionSettings, Guarantee, clean_rows, condition_label, condition_of
from calib_lightning.report.figures import Gallery, legend_above, wrap
from calib_lightning.report.page import Section
from calib_lightning.report.style import Styles
from calib_lightning.report.tables import Cell, Table

_NOTE = (
    "The thresholds are certified on the holdout split, which nothing else is fitted on. They promise nothing for "
    "images unlike those, and this section shows what becomes of them there. abstention.csv has every condition."
)
_RISKS = "The error among accepted answers, then in small figures the share accepted. Severities are pooled."
_FIGURE = "Dashed lines are the promises. Hollow markers are with a calibrator."
_PANELS = {
    "risk": "Risk among accepted answers",
    "coverage": "Share accepted",
    "set_coverage": "Sets that hold the right class",
    "set_size": "Classes in a set",
}


def guarantees_table(guarantees: dict[str, Guarantee], observed: pd.DataFrame, settings: AbstentionSettings) -> Table:
    clean = clean_rows(observed)
    body = {
        name: [
            Cell(guarantees[name].score.replace("_", " ")),
            *(_cell(row, key) for key in ("threshold", *_PANELS, "lowest_class_coverage")),
        ]
        for name, row in clean.iterrows()
    }
    sets = f"with confidence {settings.set_confidence:g}" if settings.set_confidence else "on average"
    caption = (
        f"Promised: a risk of at most {settings.risk:g} with confidence {settings.confidence:g}, and sets that hold "
        f"the right class at a rate of {settings.set_coverage:g}{', in each class,' * settings.per_class} {sets}."
    )
    if grouped := next((each for each in guarantees.values() if each.is_by_group), None):
        caption += (
            f" Images of one group are not independent, so this rests on one random image of each of the holdout's "
            f"{grouped.holdout:,} groups, and is promised for a random image of a new group."
        )
    header = ["Predictor", "Score", "Threshold", "Risk", "Accepted", "Set coverage", "Set size", "Least covered class"]
    return Table("Guarantees on clean test images", caption, header, body)


def _cell(row: pd.Series, key: str) -> Cell:
    is_refuted = (key == "risk" and row["refuted"]) or (key == "set_coverage" and row["sets_refuted"])
    return Cell("none" if np.isnan(row[key]) else f"{row[key]:.3g}", "refuted, and withdrawn" if is_refuted else "")


def _pooled(observed: pd.DataFrame) -> pd.DataFrame:
    """By condition and predictor, with a corruption's severities together. Weaker threat models are left out."""
    rows = observed[observed["threat"].isin(["none", "white_box", "worst"])]
    labels = [condition_label(condition_of(row), severity=False) for row in rows.itertuples()]
    rates = rows[list(_PANELS)].assign(risk=rows["risk"].fillna(0) * rows["coverage"], n=1)
    totals = rates.mul(rows["n"], axis=0).groupby([labels, rows["predictor"]], sort=False).sum(min_count=1)
    return totals.div(totals["n"], axis=0).assign(risk=totals["risk"] / totals["coverage"])


def _risk_tables(pooled: pd.DataFrame, promised: float, styles: Styles) -> Iterator[Table]:
    def cell(condition: str, name: str) -> Cell:
        if (condition, name) not in pooled.index:
            return Cell("")
        row = pooled.loc[condition, name]
        return Cell("n/a" if np.isnan(row["risk"]) else f"{row['risk']:.3f}", f"{row['coverage']:.0%}")

    for title, names in styles.by_calibrator(pooled.index.unique(1)).items():
        body = {each: [Cell(f"{promised:g}"), *(cell(each, name) for name in names)] for each in pooled.index.unique(0)}
        yield Table(f"Promised and observed risk, {title.lower()}", _RISKS, ["Condition", "Promised", *names], body)


def _figure(pooled: pd.DataFrame, settings: AbstentionSettings, styles: Styles) -> Figure:
    conditions, names = pooled.index.unique(0), pooled.index.unique(1)
    panels = [key for key in _PANELS if pooled[key].notna().any()]
    promised = {"risk": settings.risk, "set_coverage": settings.set_coverage}
    figure = Figure(figsize=(2.6 + 2.2 * max(len(panels), 3), 1.4 + 0.3 * len(conditions)))
    grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    lines = {}
    for axes, key in zip(grid, panels, strict=True):
        if key in promised:
            axes.axvline(promised[key], color="#555555", linestyle="--", linewidth=1)
        for place, name in enumerate(names):
            values = pooled[key].xs(name, level=1)
            heights = conditions.get_indexer(values.index) + 0.6 * ((place + 0.5) / len(names) - 0.5)
            (lines[name],) = axes.plot(values, heights, **styles.look(name) | {"linestyle": "none", "markersize": 3.5})
        axes.set_title(_PANELS[key])
        axes.grid(True)
    grid[0].set_yticks(range(len(conditions)), [wrap(each, 48) for each in conditions])
    grid[0].set_ylim(len(conditions) - 0.5, -0.5)
    legend_above(figure, lines)
    return figure


def abstention_section(
    guarantees: dict[str, Guarantee],
    observed: pd.DataFrame,
    settings: AbstentionSettings,
    gallery: Gallery,
    styles: Styles,
) -> Section:
    if observed[list(_PANELS)].isna().all(axis=None):
        return Section("Abstention")  # The warnings say why.
    section = Section("Abstention", [guarantees_table(guarantees, observed, settings)], note=_NOTE)
    pooled = _pooled(observed)
    section.tables += _risk_tables(pooled.dropna(subset="coverage"), settings.risk, styles)
    shown = pooled.dropna(subset=list(_PANELS), how="all")
    section.pictures += gallery.draw(
        "abstention", lambda: _figure(shown, settings, styles), _FIGURE, settings.model_dump()
    )
    return section
