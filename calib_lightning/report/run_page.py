"""Everything that a run shows: the CSV files, the figures, report.html and the verdict."""

from functools import partial

import pandas as pd

from calib_lightning.analysis import (
    AbstentionSettings,
    Findings,
    Verdict,
    duplicates_table,
    in_order,
    run_warnings,
    summary_table,
    timings,
)
from calib_lightning.base import as_utf8, csv_bytes, log, progress, release_memory
from calib_lightning.report.abstention import abstention_section
from calib_lightning.report.attacks import attack_section
from calib_lightning.report.classes import classes_section
from calib_lightning.report.clean import clean_section, training_section
from calib_lightning.report.corruptions import corruption_section
from calib_lightning.report.figures import Gallery, figure_style, users_palette
from calib_lightning.report.mistakes import duplicates_section, mistakes_section
from calib_lightning.report.page import Section, render
from calib_lightning.report.saliency import saliency_section
from calib_lightning.report.selective import outlier_section, selective_section
from calib_lightning.report.settings import ReportSettings
from calib_lightning.report.shifts import adaptation_section, custom_shift_section, further_sets_section
from calib_lightning.report.style import Styles
from calib_lightning.report.verdict import CAPTION, print_verdict, verdict_figure
from calib_lightning.runs import RunFolder


def publish(
    run: RunFolder, settings: ReportSettings, abstention: AbstentionSettings, quiet: bool = False, advises: bool = True
) -> pd.DataFrame:
    """Writes the run's tables, figures and page, and prints the verdict. Returns the rows of results.csv.

    Unless it `advises`, what is printed says nothing of shipping. That suits one job among the many of a sweep.
    """
    run.refuse_users_files()
    found, predictors = (
        Findings.of(run.records, settings.resamples, settings.baseline, abstention),
        in_order(run.records.predictors()),
    )
    _write_tables(run, found)
    verdict, warnings = Verdict.of(run, found, abstention), run_warnings(run.records, found, abstention)
    run.files.offer(run.verdict.name, as_utf8(verdict.as_json()))

    release_memory()
    about = run.records.about()
    with figure_style(settings.style):
        gallery = Gallery(run.files, settings, run.records.state())
        styles = Styles({each.name: each for each in predictors}, palette=users_palette())
        caption = CAPTION.format(verdict.recommendation.predictor.name)
        figure = gallery.draw("verdict", lambda: verdict_figure(verdict), caption)
        sections = _sections(run, found, abstention, gallery, styles)
        gallery.finish()
    config = run.config.read_text(encoding="utf-8")
    head = {"title": about.title, "subtitle": about.subtitle, "warnings": warnings}
    opening = {"summary": verdict.sentences, "next_step": verdict.next_step, "figures": figure}
    page = render(styles, run.path, **head, **opening, sections=sections, config=config)
    run.files.write(run.report.name, as_utf8(page))
    if not quiet:
        print_verdict(verdict, found, advises)
        for warning in warnings:
            log.warning("%s", warning)
    log.info("Report: %s", run.report)
    return found.results


def _write_tables(run: RunFolder, found: Findings) -> None:
    tables = {
        run.results: found.results,
        run.summary("corruptions"): summary_table(found.benchmarks),
        run.summary("ood"): found.detection,
        run.summary("selective"): found.selection,
        run.summary("abstention"): found.observed,
        run.summary("timings"): timings(run.records),
        run.summary("duplicates"): duplicates_table(run.records),
        run.summary("mistakes"): found.mistakes.tested,
        run.summary("label_errors"): found.mistakes.suspects if found.breakdown.per_class is not None else None,
    } | {run.summary(name): table for name, table in vars(found.breakdown).items()}
    for path, table in tables.items():
        if table is None:
            run.files.remove(path.name)  # It would describe predictors that are no longer current.
        else:
            run.files.offer(path.name, csv_bytes(table))


def _sections(
    run: RunFolder, found: Findings, abstention: AbstentionSettings, gallery: Gallery, styles: Styles
) -> list[Section]:
    results = found.results
    makers = [partial(mistakes_section, run.records, found.mistakes, gallery.settings.images)]
    makers.append(partial(duplicates_section, run.records, gallery.settings.images))
    makers.append(partial(clean_section, run, results, gallery, styles))
    makers.append(partial(further_sets_section, run.records, results, gallery, styles))
    makers.append(partial(classes_section, found.breakdown, found.recommendation.predictor.name, gallery))
    makers += [partial(corruption_section, run, results, each, gallery, styles) for each in found.benchmarks]
    makers.append(partial(custom_shift_section, run.records, results))
    makers.append(partial(adaptation_section, results))
    if found.detection is not None:
        makers.append(partial(outlier_section, found.detection))
    if (results["attack"] != "none").any():
        makers.append(partial(attack_section, run, results, gallery, styles))
    makers.append(partial(selective_section, run, found.selection, gallery, styles))
    if found.observed is not None:
        makers.append(partial(abstention_section, found.guarantees, found.observed, abstention, gallery, styles))
    makers += [partial(saliency_section, run, gallery)] * gallery.settings.images
    makers.append(partial(training_section, run, gallery))
    return [make() for make in progress(makers, "Making the report", unit="section")]
