"""The report's section on corrupted images."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from calib_lightning.analysis import Benchmark, clean_rows, condition_of_row, load_reliability
from calib_lightning.corruptions import COMMON_CORRUPTIONS, CORRUPTION_FAMILIES, EXTRA_CORRUPTIONS
from calib_lightning.metrics import Reliability
from calib_lightning.report.boxes import BOXES_CAPTION, severity_boxes
from calib_lightning.report.figures import Gallery
from calib_lightning.report.page import Section
from calib_lightning.report.reliability import MODIFIED_DIAGRAM_CAPTION, modified_diagram
from calib_lightning.report.style import Styles
from calib_lightning.report.tables import Cell, Table, metrics_table
from calib_lightning.runs import CLEAN, RunFolder

_COLUMNS_PER_BLOCK = 10  # The most columns in the sheet of examples. Further ones go in another block below.
_CELL_INCHES = 1.1  # The side of one image's place in that sheet.

_CORRUPTION_ERROR_CAPTION = (
    "Corruption error is a predictor's error over the baseline's, averaged over corruptions where the latter errs."
)


def corruption_section(
    run: RunFolder, results: pd.DataFrame, benchmark: Benchmark, gallery: Gallery, styles: Styles
) -> Section:
    """Return the section on one benchmark of corruptions: its tables, box plots, reliability diagrams and examples."""
    rows = benchmark.rows
    # The four extra corruptions are for tuning, so the headline figure leaves them out.
    headline = rows[rows["shift"].isin(COMMON_CORRUPTIONS)] if rows["shift"].isin(COMMON_CORRUPTIONS).any() else rows
    boxes = partial(severity_boxes, pd.concat([headline, clean_rows(results).reset_index()]), styles)
    pictures = gallery.draw(f"severity_{benchmark.name}", boxes, BOXES_CAPTION.format(headline["shift"].nunique()))
    for name, pools, caption in _plan_diagrams(benchmark, gallery.settings.corruptions):
        diagram = partial(_pooled_diagram, run, benchmark, pools, styles)
        pictures += gallery.draw(
            f"reliability_{name}_{benchmark.name}", diagram, f"{MODIFIED_DIAGRAM_CAPTION} {caption}"
        )
    if gallery.settings.images and (sheet := _load_examples(run, benchmark)):
        examples = partial(example_sheet, run.records.example(CLEAN), sheet)
        pictures += gallery.draw(f"examples_{benchmark.name}", examples, "The first test image of each condition.")
    tables = list(_benchmark_tables(benchmark, styles))
    return Section(f"Corrupted images ({benchmark.source})", tables, pictures, _describe_benchmark(benchmark))


def means_tables(benchmark: Benchmark) -> Iterator[Table]:
    """Yield the means over the common corruptions and over the extra ones, for those that the benchmark has."""
    means = benchmark.by_corruption()
    for kind, names in (("common", COMMON_CORRUPTIONS), ("extra", EXTRA_CORRUPTIONS)):
        if count := len(set(names) & set(benchmark.corruptions)):
            count_of = f"{count} of " if count < len(names) else ""
            title = f"Mean over {count_of}the {len(names)} {kind} corruptions ({benchmark.source})"
            yield metrics_table(
                title, _CORRUPTION_ERROR_CAPTION if benchmark.baseline else "", means.loc[f"mean_{kind}"], list(means)
            )


def example_sheet(clean: np.ndarray | None, corrupted: dict[str, dict[int, np.ndarray]]) -> Figure:
    """Draw one image with a column for each corruption and a row for each severity.

    `corrupted` is by corruption, then by severity. Images are uint8 [H, W] or [H, W, 3].
    """
    severities = sorted({severity for images in corrupted.values() for severity in images})
    clean_column = {} if clean is None else {"clean": {severities[0]: clean}}
    columns = list((clean_column | corrupted).items())
    blocks = [columns[start : start + _COLUMNS_PER_BLOCK] for start in range(0, len(columns), _COLUMNS_PER_BLOCK)]
    # Placed by hand, as a layout engine takes seconds over a hundred axes. Units are cells.
    margin = 0.3
    block_height = len(severities) + 0.4
    width = margin + len(blocks[0])
    height = block_height * len(blocks)
    figure = Figure(figsize=(width * _CELL_INCHES, height * _CELL_INCHES))
    figure.set_layout_engine("none")
    axes = figure.add_axes((0, 0, 1, 1))
    for number, block in enumerate(blocks):
        top = number * block_height + 0.4
        for row, severity in enumerate(severities):
            axes.text(margin / 2, top + row + 0.5, f"severity {severity}", rotation=90, ha="center", va="center")
        for column, (name, images) in enumerate(block):
            left = margin + column
            axes.text(left + 0.48, top - 0.05, name.replace("_", "\n"), ha="center", va="bottom")
            for severity, image in images.items():
                y = top + severities.index(severity)
                across, down = 0.96 * np.array(image.shape[1::-1]) / max(image.shape[:2])
                extent = left, left + across, y + down, y
                axes.imshow(image, "gray", vmin=0, vmax=255, extent=extent, interpolation="auto")
    axes.set(xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    return figure


def _describe_benchmark(benchmark: Benchmark) -> str:
    """Return the section's note: where the corrupted images came from, and what is left out."""
    rows = benchmark.rows
    origin = (
        "Read from the published files"
        if benchmark.source == "published"
        else f"Generated with the {benchmark.constants} constants"
    )
    sentences = [
        f"{origin}, at severities {', '.join(map(str, sorted(rows['severity'].unique())))}, "
        f"on {' or '.join(f'{n:,}' for n in rows['n'].unique())} images each.",
        "results.csv has every condition with its intervals.",
    ]
    if (rows["frost"] == "drawn").any():
        sentences.append("Frost uses a drawn texture, not the benchmark's photographs.")
    if benchmark.left_out:
        sentences.append(
            f"Left out here: {benchmark.left_out} conditions on which only some predictors were evaluated."
        )
    return " ".join(sentences)


def _benchmark_tables(benchmark: Benchmark, styles: Styles) -> Iterator[Table]:
    """Yield the means over corruptions, and then a table of every corruption for each calibrator."""
    yield from means_tables(benchmark)
    means = benchmark.by_corruption()
    for title, names in styles.by_calibrator(benchmark.predictors).items():
        body = {
            corruption: [
                Cell(f"{row.accuracy:.3f} / {row.nll:.3f}") for row in means.loc[corruption].loc[names].itertuples()
            ]
            for corruption in benchmark.corruptions
        }
        yield Table(
            f"Each corruption, {title.lower()}",
            "Accuracy / NLL, as means over severities.",
            ["Corruption", *names],
            body,
        )


def _plan_diagrams(
    benchmark: Benchmark, detailed: list[str] | None
) -> Iterator[tuple[str, dict[str, pd.DataFrame], str]]:
    """Yield each reliability diagram's name, the rows of results that each of its panels pools, and its caption.

    There is one diagram for the families, and one for each `detailed` corruption. If that is None, the corruption with
    the first predictor's highest ECE gets one.
    """
    rows = benchmark.rows
    families = {name.capitalize(): rows[rows["shift"].isin(members)] for name, members in CORRUPTION_FAMILIES.items()}
    yield "families", families, "Each panel pools a family's corruptions and severities."
    if detailed is None:
        of_first_predictor = rows[rows["predictor"] == benchmark.predictors[0]]
        detailed = [of_first_predictor.groupby("shift")["ece"].mean().idxmax()]
    for name in detailed:
        if name in benchmark.corruptions:
            panels = {f"{name} {severity}": part for severity, part in rows[rows["shift"] == name].groupby("severity")}
            yield name, panels, f"Each panel is one severity of {name}; report.corruptions=[…] draws others."


def _pooled_diagram(run: RunFolder, benchmark: Benchmark, pools: dict[str, pd.DataFrame], styles: Styles) -> Figure:
    """Draw reliability diagrams, with a column for each pool of rows of results and a row for each calibrator."""
    pools = {title: rows for title, rows in pools.items() if len(rows)}
    panels = {
        f"{title}\n{variant.lower()}": {
            predictor: _pooled_reliability(run, rows[rows["predictor"] == predictor]) for predictor in names
        }
        for variant, names in styles.by_calibrator(benchmark.predictors).items()
        for title, rows in pools.items()
    }
    return modified_diagram(panels, styles, columns=len(pools) if len(pools) > 1 else 2)


def _pooled_reliability(run: RunFolder, rows: pd.DataFrame) -> Reliability:
    """Return one predictor's reliability curve over all the conditions in its `rows` of results."""
    name = rows["predictor"].iloc[0]
    predictor = next(predictor for predictor in run.records.predictors() if predictor.name == name)
    return load_reliability(run.records, predictor, map(condition_of_row, rows.itertuples()), equal_mass=True)


def _load_examples(run: RunFolder, benchmark: Benchmark) -> dict[str, dict[int, np.ndarray]]:
    """Return the stored example images, by corruption and then by severity."""
    sheet: dict[str, dict[int, np.ndarray]] = {}
    for row in benchmark.rows.drop_duplicates(["shift", "severity"]).itertuples():
        if (image := run.records.example(condition_of_row(row))) is not None:
            sheet.setdefault(row.shift, {})[row.severity] = image
    return sheet
