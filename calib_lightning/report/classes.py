"""The report's section on classes and slices."""

import math
from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from calib_lightning.analysis import Breakdown
from calib_lightning.metrics import HEADLINE_METRICS
from calib_lightning.report.figures import Gallery, scale_to_font, wrap_name
from calib_lightning.report.page import Section
from calib_lightning.report.tables import Cell, Table, metrics_table

_MOST_CLASSES = 25  # The most classes that a table or a confusion matrix shows.
_MOST_NUMBERED = 12  # The most classes with which a confusion matrix has a count in each cell.
_PANELS_IN_A_ROW = 2
_CLASSES_NOTE = "For {}. per_class.csv, confusion.csv and slices.csv have every predictor, with 95% intervals."
_CONFUSION_CAPTION = "The share of each true class (rows) that gets each answer (columns). The numbers count images."


def classes_section(breakdown: Breakdown, predictor: str, gallery: Gallery) -> Section:
    """Return the section on one predictor's accuracy by class and by slice, with its confusion matrices."""
    title = "Classes" if breakdown.slices is None else "Classes and slices"
    section = Section(title, note=_CLASSES_NOTE.format(predictor))
    if breakdown.per_class is None or breakdown.confusion is None:
        return section
    per_class = breakdown.per_class[breakdown.per_class["predictor"] == predictor]
    confusion = breakdown.confusion[breakdown.confusion["predictor"] == predictor]
    worst = per_class.groupby("class")["accuracy_high"].min().nsmallest(_MOST_CLASSES).index
    classes = [name for name in per_class["class"].unique() if name in worst]
    remark = ""
    if len(classes) < per_class["class"].nunique():
        remark = f" These are the {len(classes)} classes with the surest faults."
    section.tables.append(_accuracy_table(per_class, classes, remark))
    if breakdown.slices is not None:
        section.tables += _slice_tables(breakdown.slices[breakdown.slices["predictor"] == predictor])
    caption = _CONFUSION_CAPTION + remark
    section.pictures += gallery.draw("confusion", lambda: _confusion_figure(confusion, classes), caption)
    return section


def _accuracy_table(rows: pd.DataFrame, classes: list[str], remark: str) -> Table:
    """Return each class's accuracy and size in each test set, from one predictor's rows of per_class.csv."""
    shifts = rows["shift"].unique()
    by_class_and_shift = rows.set_index(["class", "shift"])

    def cells(name: str, shift: str) -> list[Cell]:
        if (name, shift) not in by_class_and_shift.index:
            return [Cell(""), Cell("0")]
        row = by_class_and_shift.loc[name, shift]
        rate = "recall" if "recall" in row else "accuracy"  # A decision's answers count, if there is one.
        return [Cell(f"{row[rate]:.3f}", f"{row[f'{rate}_low']:.3f}–{row[f'{rate}_high']:.3f}"), Cell(f"{row.n:,}")]

    body = {name: [cell for shift in shifts for cell in cells(name, shift)] for name in classes}
    header = ["Class", *(title for shift in shifts for title in (shift, "Images"))]
    return Table(
        "Accuracy by class", f"The share of each class's images that get the right answer.{remark}", header, body
    )


def _slice_tables(rows: pd.DataFrame) -> Iterator[Table]:
    """Yield a table for each test set and each column that slices it, from one predictor's rows of slices.csv."""
    for (shift, column), slices in rows.groupby(["shift", "column"], sort=False):
        table = metrics_table(f"By {column}, on {shift}", "", slices.set_index("value"), HEADLINE_METRICS)
        body = {
            name: [Cell(f"{n:,}"), *cells] for (name, cells), n in zip(table.rows.items(), slices["n"], strict=True)
        }
        yield Table(table.title, "ECE reads high on few images.", [str(column), "Images", *table.header[1:]], body)


def _confusion_figure(confusion: pd.DataFrame, classes: list[str]) -> Figure:
    """Draw the confusion matrix of `classes` in each test set, from one predictor's rows of confusion.csv."""
    shifts = confusion["shift"].unique()
    labels = [wrap_name(name, 18) for name in classes]
    side = max(3.6, 1.6 + scale_to_font(0.2) * len(classes))
    columns = min(len(shifts), _PANELS_IN_A_ROW)
    rows = math.ceil(len(shifts) / columns)
    figure = Figure(figsize=(side * columns + 1, side * rows))
    for place, shift in enumerate(shifts, 1):
        axes = figure.add_subplot(rows, columns, place)
        cells = confusion[confusion["shift"] == shift]
        cells = cells[cells["class"].isin(classes) & cells["predicted"].isin(classes)]
        shares = cells.pivot(index="class", columns="predicted", values="share").reindex(index=classes, columns=classes)
        image = axes.imshow(shares.fillna(0).to_numpy(float), cmap="Blues", vmin=0, vmax=1)
        if len(classes) <= _MOST_NUMBERED:
            for _, cell in cells.iterrows():
                x, y = classes.index(cell["predicted"]), classes.index(cell["class"])
                colour = "white" if cell.share > 0.5 else "black"
                axes.text(x, y, str(cell.n), ha="center", va="center", color=colour, fontsize=scale_to_font(7.5))
        axes.set_xticks(range(len(classes)), labels, rotation=90)
        axes.set_yticks(range(len(classes)), labels)
        axes.set(title=wrap_name(shift), xlabel="Answer", ylabel="True class")
    figure.colorbar(image, ax=figure.axes, shrink=0.6, label="Share of the true class")
    return figure
