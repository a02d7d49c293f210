"""Everything that a run shows: the CSV files, the figures, report.html and the tables in the terminal."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Self

import pandas as pd

from calib_lightning.metrics.paired import HEADLINE
from calib_lightning.report.abstention import abstention_section, guarantees_table
from calib_lightning.report.attacked import attack_section, attack_tables
from calib_lightning.report.breakdown import Breakdown
from calib_lightning.report.classes import classes_section
from calib_lightning.report.corrupted import corruption_section, means_tables
from calib_lightning.report.doubts import predictor_warnings
from calib_lightning.report.drawing import figure_style, users_palette
from calib_lightning.report.gallery import Gallery
from calib_lightning.report.guarantees import AbstentionSettings, Guarantee, fit_guarantees, observe, shortfalls
from calib_lightning.report.outliers import outlier_section, score_outliers
from calib_lightning.report.page import Section, each_once, render
from calib_lightning.report.results import clean_rows, score
from calib_lightning.report.robustness import Benchmark, benchmarks, summary_table
from calib_lightning.report.saliency import saliency_section
from calib_lightning.report.sections import clean_section, training_section
from calib_lightning.report.selective import score_selection, selective_section
from calib_lightning.report.settings import ReportSettings
from calib_lightning.report.sites import custom_shift_section, further_sets_section, shift_tables, shift_warnings
from calib_lightning.report.style import Styles, in_order
from calib_lightning.report.tables import metrics_table, print_table
from calib_lightning.report.timings import timings
from calib_lightning.runtime.console import log, progress
from calib_lightning.store.bundles import set_abstention
from calib_lightning.store.files import write_table, write_text
from calib_lightning.store.records import Records
from calib_lightning.store.run import RunFolder, is_users

_NOTABLE = 0.01  # A gap between the accuracy and the balanced one.


@dataclass(frozen=True)
class _Findings:
    """The numbers of a report. A table is None where the run has nothing for it."""

    results: pd.DataFrame
    benchmarks: list[Benchmark]
    detection: pd.DataFrame | None
    selection: pd.DataFrame
    guarantees: dict[str, Guarantee]
    observed: pd.DataFrame | None
    breakdown: Breakdown
    own: str  # The predictor that is shown where there is room for one.

    @classmethod
    def of(cls, records: Records, settings: ReportSettings, abstention: AbstentionSettings) -> Self:
        results, guarantees = score(records, settings.resamples), fit_guarantees(records, abstention)
        return cls(
            results,
            list(benchmarks(results, _baseline(records, settings.baseline))),
            score_outliers(records, settings.resamples),
            score_selection(records, abstention.risk, settings.resamples),
            guarantees,
            observe(records, guarantees, abstention),
            Breakdown.of(records, settings.resamples),
            in_order(records.predictors())[-1].base_name,
        )


def _baseline(records: Records, chosen: str | None) -> str | None:
    """`report.baseline` if this run has it. It may be meant for a comparison, and be in another run."""
    predictors = in_order(records.predictors())
    if any(each.name == chosen for each in predictors):
        return chosen
    return next((each.name for each in predictors if each.is_baseline), None)


def publish(
    run: RunFolder, settings: ReportSettings, abstention: AbstentionSettings, quiet: bool = False
) -> pd.DataFrame:
    """Writes the run's tables, figures and page, and prints the main tables. Returns the rows of results.csv."""
    run.refuse_users_files()
    found, predictors = _Findings.of(run.records, settings, abstention), in_order(run.records.predictors())
    _write_tables(run, found)
    for predictor in predictors:
        if guarantee := found.guarantees.get(predictor.name):
            set_abstention(run.bundles / predictor.name, predictor.digest, guarantee.stored(abstention))
    warnings = _warnings(run.records, found, abstention)
    if not quiet:
        _print(run.records, found, abstention, warnings)

    about, gallery = run.records.about(), Gallery(run.figures, settings)
    with figure_style(settings.style):
        styles = Styles({each.name: each for each in predictors}, palette=users_palette())
        sections = _sections(run, found, abstention, gallery, styles)
    gallery.remove_stale()
    config = run.config.read_text(encoding="utf-8")
    page = render(
        styles, title=about.title, subtitle=about.subtitle, warnings=warnings, sections=sections, config=config
    )
    write_text(run.report, page)
    log.info("Report: %s", run.report)
    return found.results


def _write_tables(run: RunFolder, found: _Findings) -> None:
    tables = {
        run.results: found.results,
        run.summary("corruptions"): summary_table(found.benchmarks),
        run.summary("ood"): found.detection,
        run.summary("selective"): found.selection,
        run.summary("abstention"): found.observed,
        run.summary("timings"): timings(run.records),
    } | {run.summary(name): table for name, table in vars(found.breakdown).items()}
    for path, table in tables.items():
        if is_users(path):
            if table is not None:
                log.warning("%s is not ours, so it stays as it is: move it away to get this run's table", path)
        elif table is None:
            path.unlink(missing_ok=True)  # It would describe predictors that are no longer current.
        else:
            write_table(path, table)


def _sections(
    run: RunFolder, found: _Findings, abstention: AbstentionSettings, gallery: Gallery, styles: Styles
) -> list[Section]:
    results = found.results
    makers = [partial(clean_section, run, results, gallery, styles)]
    makers.append(partial(further_sets_section, run.records, results, gallery, styles))
    makers.append(partial(classes_section, found.breakdown, found.own, gallery))
    makers += [partial(corruption_section, run, results, each, gallery, styles) for each in found.benchmarks]
    makers.append(partial(custom_shift_section, run.records, results))
    if found.detection is not None:
        makers.append(partial(outlier_section, found.detection))
    if (results["attack"] != "none").any():
        makers.append(partial(attack_section, run, results, gallery, styles))
    makers.append(partial(selective_section, run, found.selection, gallery, styles))
    if found.observed is not None:
        makers.append(partial(abstention_section, found.guarantees, found.observed, abstention, gallery, styles))
    makers += [partial(saliency_section, run, gallery), partial(training_section, run, gallery)]
    sections = [make() for make in progress(makers, "Drawing figures", unit="section")]
    return [section for section in sections if section.tables or section.pictures]


def _print(records: Records, found: _Findings, abstention: AbstentionSettings, warnings: list[str]) -> None:
    rows = clean_rows(found.results)
    title = f"Clean test images (n = {', '.join(f'{n:,}' for n in rows['n'].unique())})"
    intervals = ", with 95% intervals" if "nll_low" in rows else ""
    is_uneven = ((rows["balanced_accuracy"] - rows["accuracy"]).abs() > _NOTABLE).any()
    metrics = HEADLINE + ["balanced_accuracy"] * bool(is_uneven)
    print_table(metrics_table(title + intervals, "", rows, metrics))
    for table in shift_tables(records, found.results, "test_set", metrics).values():
        print_table(replace(table, title=f"Test set {table.title}. {table.caption}"))
    for benchmark in found.benchmarks:
        print_table(next(means_tables(benchmark)))
    for table in islice(attack_tables(found.results), 1):
        print_table(replace(table, title=f"{table.title}: accuracy / NLL / ECE"))
    if found.detection is not None:
        for table in outlier_section(found.detection[found.detection["score"] == "entropy"]).tables:
            print_table(replace(table, title=f"{table.title} (in-distribution is positive)"))
    if found.observed is not None and found.observed["threshold"].notna().any():
        table = guarantees_table(found.guarantees, found.observed, abstention)
        print_table(replace(table, title=f"{table.title}, for a risk of {abstention.risk:g}"))
    for warning in warnings:
        log.warning("%s", warning)


def _warnings(records: Records, found: _Findings, abstention: AbstentionSettings) -> list[str]:
    about = records.about()
    own = [*predictor_warnings(records), *shortfalls(found.guarantees, abstention, about.holdout_setting)]
    shifted = shift_warnings(records, found.results, found.breakdown.per_class, found.observed, found.own)
    return [*about.warnings, *shifted, *each_once(own, len(records.predictors()))]
