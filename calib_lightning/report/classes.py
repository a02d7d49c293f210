"""The report's section on classes and slices."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from calib_lightning.analysis import Breakdown
from calib_lightning.metrics import HEADLINE
from calib_lightning.report.figures import Gallery, font, wrap
from calib_lightning.report.page import Section
from calib_lightning.report.tables import Cell, Table, metrics_table

_MOST_CLASSES, _MOST_NUMBERED, _PANELS_IN_A_ROW = 25, 12, 2
_NOTE = "For {}. per_class.csv, confusion.csv and slices.csv have every predictor, with 95% intervals."
_CONFUSION = "The share of each true class (rows) that gets each answer (columns). The numbers count images."


def classes_section(breakdown: Breakdown, predictor: str, gallery: Gallery) -> Section:
    section = Section("Classes" if breakdown.slices is None else "Classes and slices", note=_NOTE.format(predictor))
    if breakdown.per_class is None or breakdown.confusion is None:
        return section
    rows, cells = (each[each["predictor"] == predictor] for each in (breakdown.per_class, breakdown.confusion))
    worst = rows.groupby("class")["accuracy_high"].min().nsmallest(_MOST_CLASSES).index
    classes = [each for each in rows["class"].unique() if each in worst]
    some = f" These are the {len(classes)} classes with the surest faults." * (len(classes) < rows["class"].nunique())
    section.tables.append(_accuracy_table(rows, classes, some))
    if breakdown.slices is not None:
        section.tables += _slice_tables(breakdown.slices[breakdown.slices["predictor"] == predictor])
    section.pictures += gallery.draw("confusion", lambda: _confusion_figure(cells, classes), _CONFUSION + some)
    return section


def _accuracy_table(rows: pd.DataFrame, classes: list[str], remark: str) -> Table:
    shifts, known = rows["shift"].unique(), rows.set_index(["class", "shift"])

    def cells(name: str, shift: str) -> list[Cell]:
        if (name, shift) not in known.index:
            return [Cell(""), Cell("0")]
        row = known.loc[name, shift]
        return [Cell(f"{row.accuracy:.3f}", f"{row.accuracy_low:.3f}–{row.accuracy_high:.3f}"), Cell(f"{row.n:,}")]

    body = {name: [cell for shift in shifts for cell in cells(name, shift)] for name in classes}
    header = ["Class", *(title for shift in shifts for title in (shift, "Images"))]
    return Table(
        "Accuracy by class", f"The share of each class's images that get the right answer.{remark}", header, body
    )


def _slice_tables(rows: pd.DataFrame) -> Iterator[Table]:
    for (shift, column), own in rows.groupby(["shift", "column"], sort=False):
        table = metrics_table(f"By {column}, on {shift}", "", own.set_index("value"), HEADLINE)
        body = {name: [Cell(f"{n:,}"), *cells] for (name, cells), n in zip(table.rows.items(), own["n"], strict=True)}
        yield Table(table.title, "ECE reads high on few images.", [str(column), "Images", *table.header[1:]], body)


def _confusion_figure(cells: pd.DataFrame, classes: list[str]) -> Figure:
    shifts, labels, places = cells["shift"].unique(), [wrap(each, 18) for each in classes], range(len(classes))
    side, columns = max(3.6, 1.6 + font(0.2) * len(classes)), min(len(shifts), _PANELS_IN_A_ROW)
    rows = -(-len(shifts) // columns)
    figure = Figure(figsize=(side * columns + 1, side * rows))
    for place, shift in enumerate(shifts, 1):
        own, axes = cells[cells["shift"] == shift], figure.add_subplot(rows, columns, place)
        own = own[own["class"].isin(classes) & own["predicted"].isin(classes)]
        shares = own.pivot(index="class", columns="predicted", values="share").reindex(index=classes, columns=classes)
        image = axes.imshow(shares.fillna(0).to_numpy(float), cmap="Blues", vmin=0, vmax=1)
        for _, cell in own.iterrows() if len(classes) <= _MOST_NUMBERED else ():
            (x, y), colour = map(classes.index, cell[["predicted", "class"]]), "white" if cell.share > 0.5 else "black"
            axes.text(x, y, str(cell.n), ha="center", va="center", color=colour, fontsize=font(7.5))
        axes.set_xticks(places, labels, rotation=90)
        axes.set_yticks(places, labels)
        axes.set(title=wrap(shift), xlabel="Answer", ylabel="True class")
    figure.colorbar(image, ax=figure.axes, shrink=0.6, label="Share of the true class")
    return figure
