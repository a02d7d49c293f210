"""One page with the tables and figures of both papers, and their files."""

import re
from collections import Counter
from dataclasses import asdict, replace
from typing import get_args

import pandas as pd

from calib_lightning.base import as_utf8, csv_bytes, log
from calib_lightning.report import (
    Cell,
    ReportSettings,
    Styles,
    Table,
    as_csv,
    as_latex,
    as_latex_document,
    figure_style,
    print_table,
)
from calib_lightning.report.figures import Gallery
from calib_lightning.report.page import Section, render_page
from calib_lightning.runs import SweepFolder
from experiments.paper import pautsch, swagbm
from experiments.paper.evidence import NotRun, Verdict
from experiments.paper.exhibits import Exhibit, Runs, effects_table
from experiments.paper.sweep import Sweep

_PAPERS = {"SWAGBM": swagbm.exhibits, "Pautsch": pautsch.exhibits}
_SUBTITLE = (
    "“Trust Me, I’m Calibrated: Robustifying Deep Networks” (SWAGBM), and Pautsch et al. 2023, “Optimized Uncertainty "
    "Estimation for Vision Transformers”. Each table is also in tables/, as CSV and LaTeX."
)
_TALLY_CAPTION = (
    "Each claim is a set of paired differences. One holds if its 95% interval is on the claim's side of zero, and "
    "fails if that is on the other side. Intervals are not corrected for the number of comparisons, many of which "
    "share their runs. With one seed they allow for the test images alone, and not for luck in training."
)
_SHRUNK = (
    "Everything here is shrunk, as each table and figure says. Our numbers cannot be held against the papers', and a "
    "claim that fails here may hold at full size."
)


def write_page(sweep: Sweep) -> None:
    """Write report.html, claims.csv, tables/ and figures/ from the runs that are finished."""
    out = SweepFolder(sweep.out)
    out.files.require_free("report.html", "claims.csv")
    runs = Runs(sweep)
    exhibits = {}
    missing = []
    for paper, list_exhibits in _PAPERS.items():
        for title, make in list_exhibits(sweep.scale).items():
            try:
                exhibits[f"{paper}, {title}"] = make(runs)
            except NotRun:
                missing.append(f"{paper}, {_short(title)}")

    warnings = [_SHRUNK] if sweep.scale.name != "full" else []
    if missing:
        warnings.append(f"Left out until their jobs have finished: {'; '.join(missing)}.")
    warnings += [f"Failed: {failure}" for failure in out.failures()]
    tally = _tally(exhibits)
    folders = {run.path: run for setup in sweep.scale.setups for run in runs.of(setup).runs}
    with out.files.locked(), figure_style():
        gallery = Gallery(out.files, ReportSettings(resamples=0, corruptions=None))
        sections = [_section(title, exhibit, gallery) for title, exhibit in exhibits.items()]
        gallery.finish()
        _write_tables([table for section in sections for table in section.tables], out)
        out.files.write("claims.csv", csv_bytes(_claims(exhibits)))
        page = render_page(
            Styles({}),
            out.path,
            [Section("The claims", [tally]), *sections],
            title=f"The two papers, at SCALE={sweep.scale.name}",
            subtitle=_SUBTITLE,
            summary=[],
            warnings=warnings,
            all_open=True,
            runs=[(f"{path.parent.name}/{path.name}", out.link_to(run.report)) for path, run in folders.items()],
        )
        out.files.write("report.html", as_utf8(page))
    print_table(tally)
    for warning in warnings:
        log.warning("%s", warning)
    log.info("Report: %s", out.path / "report.html")


def _short(title: str) -> str:
    """Return a title up to its colon, such as "SWAGBM, Table 1"."""
    return title.partition(":")[0]


def _tally(exhibits: dict[str, Exhibit]) -> Table:
    """Return a table that counts the verdicts on each exhibit's claim."""
    rows = {}
    for title, exhibit in exhibits.items():
        if counts := Counter(effect.verdict for effect in exhibit.effects):
            cells = [Cell(str(counts[verdict])) for verdict in get_args(Verdict)]
            rows[_short(title)] = [Cell(exhibit.claim, is_name=True), *cells]
    return Table("Verdicts", _TALLY_CAPTION, ["In", "Claim", *map(str.capitalize, get_args(Verdict))], rows)


def _section(title: str, exhibit: Exhibit, gallery: Gallery) -> Section:
    """Return an exhibit's section. Each table and figure says what was run, since it may be copied out alone."""
    name = re.sub(r"\W+", "_", _short(title).lower())
    tables = [replace(table, caption=f"{exhibit.notes} {table.caption}", label=name) for table in exhibit.tables]
    if exhibit.effects:
        tables.append(replace(effects_table(exhibit), label=f"{name}_claim"))
    tables = [replace(table, title=f"{_short(title)}. {table.title}") for table in tables]
    pictures = gallery.draw(name, exhibit.figure, f"{exhibit.notes} {exhibit.caption}") if exhibit.figure else []
    return Section(title, tables, pictures)


def _write_tables(tables: list[Table], out: SweepFolder) -> None:
    """Write each table as CSV and LaTeX, and all of them as one document. Remove those of an earlier page."""
    texts = {"tables/all.tex": as_latex_document(tables)}
    for table in tables:
        texts |= {f"tables/{table.label}.csv": as_csv(table), f"tables/{table.label}.tex": as_latex(table)}
    for path, text in texts.items():
        out.files.offer(path, as_utf8(text))
    out.files.remove_stale("tables", texts)


def _claims(exhibits: dict[str, Exhibit]) -> pd.DataFrame:
    """Return claims.csv, with a row for each effect."""
    rows = [
        {"exhibit": _short(title), **asdict(effect), "verdict": effect.verdict}
        for title, exhibit in exhibits.items()
        for effect in exhibit.effects
    ]
    return pd.DataFrame(rows, columns=["exhibit", "comparison", "metric", "mean", "margin", "verdict"]).round(4)
