"""Everything that a run shows: the CSV files, the figures, report.html and the verdict."""

from functools import partial

import pandas as pd

from calib_lightning.analysis import (
    AbstentionSettings,
    Findings,
    Verdict,
    corruptions_table,
    duplicates_table,
    run_warnings,
    sort_predictors,
    stage_timings_table,
)
from calib_lightning.base import as_utf8, csv_bytes, log, progress, release_memory
from calib_lightning.report.abstention import abstention_section
from calib_lightning.report.attacks import attack_section
from calib_lightning.report.classes import classes_section
from calib_lightning.report.clean import clean_section, training_section
from calib_lightning.report.corruptions import corruption_section
from calib_lightning.report.figures import Gallery, figure_style, users_palette
from calib_lightning.report.mistakes import duplicates_section, mistakes_section
from calib_lightning.report.page import Section, render_page
from calib_lightning.report.saliency import saliency_section
from calib_lightning.report.screening import screening_section
from calib_lightning.report.selective import outlier_section, selective_section
from calib_lightning.report.settings import ReportSettings
from calib_lightning.report.shifts import adaptation_section, custom_shift_section, further_sets_section
from calib_lightning.report.style import Styles
from calib_lightning.report.verdict import VERDICT_CAPTION, print_verdict, verdict_figure
from calib_lightning.runs import RunFolder


def publish_run(
    run: RunFolder,
    settings: ReportSettings,
    abstention: AbstentionSettings,
    quiet: bool = False,
    advises: bool = True,
) -> pd.DataFrame:
    """Write the run's tables, figures and page, print the verdict unless `quiet`, and return the rows of results.csv.

    Unless it `advises`, what is printed says nothing of shipping. That suits one job among the many of a sweep.
    """
    run.refuse_users_files()
    findings = Findings.of(run.records, settings.resamples, settings.baseline, abstention)
    predictors = sort_predictors(run.records.predictors())
    _write_tables(run, findings)
    verdict = Verdict.of(run, findings, abstention)
    warnings = run_warnings(run.records, findings, abstention)
    run.files.offer(run.verdict.name, as_utf8(verdict.as_json()))

    release_memory()
    about = run.records.about()
    with figure_style(settings.style):
        gallery = Gallery(run.files, settings, run.records.state())
        styles = Styles({predictor.name: predictor for predictor in predictors}, palette=users_palette())
        caption = VERDICT_CAPTION.format(verdict.recommendation.predictor.name)
        pictures = gallery.draw("verdict", lambda: verdict_figure(verdict), caption)
        sections = _make_sections(run, findings, abstention, gallery, styles)
        gallery.finish()
    page = render_page(
        styles,
        run.path,
        title=about.title,
        subtitle=about.subtitle,
        summary=verdict.sentences,
        next_step=verdict.next_step,
        figures=pictures,
        warnings=warnings,
        sections=sections,
        config=run.config.read_text(encoding="utf-8"),
    )
    run.files.write(run.report.name, as_utf8(page))
    if not quiet:
        print_verdict(verdict, findings, advises)
        for warning in warnings:
            log.warning("%s", warning)
    log.info("Report: %s", run.report)
    return findings.results


def _write_tables(run: RunFolder, findings: Findings) -> None:
    """Write the run's CSV files, and remove any that this report has no table for."""
    tables = {
        run.results: findings.results,
        run.summary("corruptions"): corruptions_table(findings.benchmarks),
        run.summary("ood"): findings.detection,
        run.summary("selective"): findings.selection,
        run.summary("abstention"): findings.observed,
        run.summary("timings"): stage_timings_table(run.records),
        run.summary("duplicates"): duplicates_table(run.records),
        run.summary("mistakes"): findings.mistakes.tested,
        run.summary("label_errors"): findings.mistakes.suspects if findings.breakdown.per_class is not None else None,
    } | {run.summary(name): table for name, table in vars(findings.breakdown).items()}
    for path, table in tables.items():
        if table is None:
            run.files.remove(path.name)  # It would describe predictors that are no longer current.
        else:
            run.files.offer(path.name, csv_bytes(table))


def _make_sections(
    run: RunFolder, findings: Findings, abstention: AbstentionSettings, gallery: Gallery, styles: Styles
) -> list[Section]:
    """Return the page's sections in order. All are listed before any is made, so that a progress bar can count them."""
    results = findings.results
    makers = [
        partial(screening_section, run.records, findings, gallery),
        partial(mistakes_section, run.records, findings.mistakes, gallery.settings.images),
        partial(duplicates_section, run.records, gallery.settings.images),
        partial(clean_section, run, results, gallery, styles),
        partial(further_sets_section, run.records, results, gallery, styles),
        partial(classes_section, findings.breakdown, findings.recommendation.predictor.name, gallery),
        *(partial(corruption_section, run, results, benchmark, gallery, styles) for benchmark in findings.benchmarks),
        partial(custom_shift_section, run.records, results),
        partial(adaptation_section, results),
    ]
    if findings.detection is not None:
        makers.append(partial(outlier_section, findings.detection))
    if (results["attack"] != "none").any():
        makers.append(partial(attack_section, run, results, gallery, styles))
    makers.append(partial(selective_section, run, findings.selection, gallery, styles))
    if findings.observed is not None:
        makers.append(partial(abstention_section, findings.guarantees, findings.observed, abstention, gallery, styles))
    if gallery.settings.images:
        makers.append(partial(saliency_section, run, gallery))
    makers.append(partial(training_section, run, gallery))
    return [make() for make in progress(makers, "Making the report", unit="section")]
