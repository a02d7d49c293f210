"""The report's section on corrupted images."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from calib_lightning.inputs.corruption_names import COMMON, EXTRA, FAMILIES
from calib_lightning.metrics.reliability import Reliability
from calib_lightning.report.examples import example_sheet
from calib_lightning.report.gallery import Gallery
from calib_lightning.report.page import Section
from calib_lightning.report.reliability import MODIFIED, modified_diagram
from calib_lightning.report.results import clean_rows, condition_of, load_reliability
from calib_lightning.report.robustness import Benchmark
from calib_lightning.report.severity import severity_boxes
from calib_lightning.report.style import Styles
from calib_lightning.report.tables import Cell, Table, metrics_table
from calib_lightning.store.conditions import CLEAN
from calib_lightning.store.run import RunFolder

_ERROR = "Corruption error is a predictor's error over the baseline's, averaged over corruptions where the latter errs."
_BOXES = (
    "Each box spans the quartiles over the {} corruptions, with the median as a line and the mean as a marker. "
    "Whiskers reach the best and the worst corruption."
)


def corruption_section(
    run: RunFolder, results: pd.DataFrame, benchmark: Benchmark, gallery: Gallery, styles: Styles
) -> Section:
    # The four extra corruptions are for tuning, so the headline figure leaves them out.
    rows = benchmark.rows
    headline = rows[rows["shift"].isin(COMMON)] if rows["shift"].isin(COMMON).any() else rows
    boxes = partial(severity_boxes, headline, clean_rows(results), styles)
    pictures = gallery.draw(f"severity_{benchmark.name}", boxes, _BOXES.format(headline["shift"].nunique()))
    for name, pools, caption in _diagrams(benchmark, gallery.settings.corruptions):
        diagram = partial(_diagram, run, benchmark, pools, styles)
        pictures += gallery.draw(f"reliability_{name}_{benchmark.name}", diagram, f"{MODIFIED} {caption}")
    if gallery.settings.images and (sheet := _examples(run, benchmark)):
        examples = partial(example_sheet, run.records.example(CLEAN), sheet)
        pictures += gallery.draw(f"examples_{benchmark.name}", examples, "The first test image of each condition.")
    tables = list(_tables(benchmark, styles))
    return Section(f"Corrupted images ({benchmark.source})", tables, pictures, _origin(benchmark))


def _origin(benchmark: Benchmark) -> str:
    rows = benchmark.rows
    made = (
        "Read from the published files"
        if benchmark.source == "published"
        else f"Generated with the {benchmark.constants} constants"
    )
    sentences = [
        f"{made}, at severities {', '.join(map(str, sorted(rows['severity'].unique())))}, "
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


def means_tables(benchmark: Benchmark) -> Iterator[Table]:
    means = benchmark.by_corruption()
    for kind, names in (("common", COMMON), ("extra", EXTRA)):
        if count := len(set(names) & set(benchmark.corruptions)):
            some = f"{count} of " if count < len(names) else ""
            title = f"Mean over {some}the {len(names)} {kind} corruptions ({benchmark.source})"
            yield metrics_table(title, _ERROR if benchmark.baseline else "", means.loc[f"mean_{kind}"], list(means))


def _tables(benchmark: Benchmark, styles: Styles) -> Iterator[Table]:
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


def _diagrams(benchmark: Benchmark, detailed: list[str] | None) -> Iterator[tuple[str, dict[str, pd.DataFrame], str]]:
    """Each reliability diagram's name, panels and caption. With no `detailed` corruptions, the worst gets its own."""
    rows = benchmark.rows
    families = {name.capitalize(): rows[rows["shift"].isin(members)] for name, members in FAMILIES.items()}
    yield "families", families, "Each panel pools a family's corruptions and severities."
    if detailed is None:
        first = rows[rows["predictor"] == benchmark.predictors[0]]
        detailed = [first.groupby("shift")["ece"].mean().idxmax()]
    for name in detailed:
        if name in benchmark.corruptions:
            panels = {f"{name} {severity}": part for severity, part in rows[rows["shift"] == name].groupby("severity")}
            yield name, panels, f"Each panel is one severity of {name}; report.corruptions=[…] draws others."


def _diagram(run: RunFolder, benchmark: Benchmark, pools: dict[str, pd.DataFrame], styles: Styles) -> Figure:
    """A column for each pool of rows, and a row for each calibrator."""
    pools = {title: rows for title, rows in pools.items() if len(rows)}
    panels = {
        f"{title}\n{variant.lower()}": {
            predictor: _pooled(run, rows[rows["predictor"] == predictor]) for predictor in names
        }
        for variant, names in styles.by_calibrator(benchmark.predictors).items()
        for title, rows in pools.items()
    }
    return modified_diagram(panels, styles, columns=len(pools) if len(pools) > 1 else 2)


def _pooled(run: RunFolder, rows: pd.DataFrame) -> Reliability:
    """One predictor's reliability over several conditions."""
    predictor = next(p for p in run.records.predictors() if p.name == rows["predictor"].iloc[0])
    return load_reliability(run.records, predictor, map(condition_of, rows.itertuples()), equal_mass=True)


def _examples(run: RunFolder, benchmark: Benchmark) -> dict[str, dict[int, np.ndarray]]:
    sheet: dict[str, dict[int, np.ndarray]] = {}
    for row in benchmark.rows.drop_duplicates(["shift", "severity"]).itertuples():
        if (image := run.records.example(condition_of(row))) is not None:
            sheet.setdefault(row.shift, {})[row.severity] = image
    return sheet
