"""The report's section on abstention: what was guaranteed, and what was observed under each condition."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from calib_lightning.analysis import AbstentionSettings, Guarantee, clean_rows, condition_label, condition_of_row
from calib_lightning.report.figures import Gallery, add_legend_above, wrap_name
from calib_lightning.report.page import Section
from calib_lightning.report.style import Styles
from calib_lightning.report.tables import Cell, Table

_CERTIFIED_NOTE = "The thresholds are certified on the holdout split, which nothing else is fitted on."
_CROSS_VALIDATED_NOTE = "The thresholds are cross-validated: they come from the out-of-fold answers, and are no proof."
_ABSTENTION_NOTE = (
    "They promise nothing for images unlike those, and this section shows what becomes of them there. abstention.csv "
    "has every condition."
)
_RISK_TABLE_CAPTION = (
    "The error among accepted answers, then in small figures the share accepted. Severities are pooled."
)
_FIGURE_CAPTION = "Dashed lines are the promises. Hollow markers are with a calibrator."
# The figure's panels, by the column of abstention.csv that each shows.
_PANEL_TITLES = {
    "risk": "Risk among accepted answers",
    "coverage": "Share accepted",
    "set_coverage": "Sets that hold the right class",
    "set_size": "Classes in a set",
}


def abstention_section(
    guarantees: dict[str, Guarantee],
    observed: pd.DataFrame,
    settings: AbstentionSettings,
    gallery: Gallery,
    styles: Styles,
) -> Section:
    """Return the section that sets the guarantees beside what was `observed`, the rows of abstention.csv."""
    if observed[list(_PANEL_TITLES)].isna().all(axis=None):
        return Section("Abstention")  # The warnings say why.
    basis = _CROSS_VALIDATED_NOTE if _are_cross_validated(guarantees) else _CERTIFIED_NOTE
    note = f"{basis} {_ABSTENTION_NOTE}"
    section = Section("Abstention", [guarantees_table(guarantees, observed, settings)], note=note)
    pooled = _pool_severities(observed)
    section.tables += _risk_tables(pooled.dropna(subset="coverage"), settings.risk, styles)
    shown = pooled.dropna(subset=list(_PANEL_TITLES), how="all")
    section.pictures += gallery.draw(
        "abstention", lambda: _abstention_figure(shown, settings, styles), _FIGURE_CAPTION, settings.model_dump()
    )
    return section


def guarantees_table(guarantees: dict[str, Guarantee], observed: pd.DataFrame, settings: AbstentionSettings) -> Table:
    """Return a table of each predictor's threshold, and of the risk and coverage that it gives on clean images."""
    clean = clean_rows(observed)
    body = {
        name: [
            Cell(guarantees[name].score.replace("_", " ")),
            *(_guarantee_cell(row, key) for key in ("threshold", *_PANEL_TITLES, "lowest_class_coverage")),
        ]
        for name, row in clean.iterrows()
    }
    assurance = f"with confidence {settings.set_confidence:g}" if settings.set_confidence else "on average"
    in_each_class = ", in each class," if settings.per_class else ""
    promise = f"sets that hold the right class at a rate of {settings.set_coverage:g}{in_each_class} {assurance}"
    if any(guarantee.may_defer for guarantee in guarantees.values()):
        promise = f"a risk of at most {settings.risk:g} with confidence {settings.confidence:g}, and {promise}"
    caption = f"Promised: {promise}."
    if grouped := next((guarantee for guarantee in guarantees.values() if guarantee.is_by_group), None):
        caption += (
            f" Images of one group are not independent, so this rests on one random image of each of the "
            f"{grouped.holdout:,} held-out groups, and is promised for a random image of a new group."
        )
    header = ["Predictor", "Score", "Threshold", "Risk", "Accepted", "Set coverage", "Set size", "Least covered class"]
    subject = "Cross-validated thresholds" if _are_cross_validated(guarantees) else "Guarantees"
    return Table(f"{subject} on clean test images", caption, header, body)


def _are_cross_validated(guarantees: dict[str, Guarantee]) -> bool:
    return any(guarantee.is_cross_validated for guarantee in guarantees.values())


def _guarantee_cell(row: pd.Series, key: str) -> Cell:
    """Format the column `key` of a row of abstention.csv, with a remark if the test images refuted its guarantee."""
    is_refuted = (key == "risk" and row["refuted"]) or (key == "set_coverage" and row["sets_refuted"])
    return Cell("none" if np.isnan(row[key]) else f"{row[key]:.3g}", "refuted, and withdrawn" if is_refuted else "")


def _pool_severities(observed: pd.DataFrame) -> pd.DataFrame:
    """Return the rates by condition and predictor, pooled over severities. Weaker threat models are left out.

    Each condition counts by its images, except in the risk, where it counts by its accepted answers:
    risk = Σ n·coverage·risk / Σ n·coverage.
    """
    rows = observed[observed["threat"].isin(["none", "white_box", "worst"])]
    labels = [condition_label(condition_of_row(row), severity=False) for row in rows.itertuples()]
    rates = rows[list(_PANEL_TITLES)].assign(risk=rows["risk"].fillna(0) * rows["coverage"], n=1)
    totals = rates.mul(rows["n"], axis=0).groupby([labels, rows["predictor"]], sort=False).sum(min_count=1)
    return totals.div(totals["n"], axis=0).assign(risk=totals["risk"] / totals["coverage"])


def _risk_tables(pooled: pd.DataFrame, promised: float, styles: Styles) -> Iterator[Table]:
    """Yield a table for each calibrator, of the `promised` risk and the observed one under each condition."""

    def cell(condition: str, name: str) -> Cell:
        if (condition, name) not in pooled.index:
            return Cell("")
        row = pooled.loc[condition, name]
        return Cell("n/a" if np.isnan(row["risk"]) else f"{row['risk']:.3f}", f"{row['coverage']:.0%}")

    for title, names in styles.by_calibrator(pooled.index.unique(1)).items():
        body = {
            condition: [Cell(f"{promised:g}"), *(cell(condition, name) for name in names)]
            for condition in pooled.index.unique(0)
        }
        header = ["Condition", "Promised", *names]
        yield Table(f"Promised and observed risk, {title.lower()}", _RISK_TABLE_CAPTION, header, body)


def _abstention_figure(pooled: pd.DataFrame, settings: AbstentionSettings, styles: Styles) -> Figure:
    """Draw a panel for each rate, with a row for each condition and a marker for each predictor."""
    conditions = pooled.index.unique(0)
    names = pooled.index.unique(1)
    panels = [key for key in _PANEL_TITLES if pooled[key].notna().any()]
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
        axes.set_title(_PANEL_TITLES[key])
        axes.grid(True)
    grid[0].set_yticks(range(len(conditions)), [wrap_name(condition, 48) for condition in conditions])
    grid[0].set_ylim(len(conditions) - 0.5, -0.5)
    add_legend_above(figure, lines)
    return figure
