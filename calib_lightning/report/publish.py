"""Everything that a run shows: the CSV files, the figures, report.html and the tables in the terminal."""

from dataclasses import replace
from functools import partial
from itertools import islice

import matplotlib
import pandas as pd

from calib_lightning._console import log, progress
from calib_lightning.report.attacked import attack_section, attack_tables
from calib_lightning.report.corrupted import corruption_section, means_tables
from calib_lightning.report.outliers import outlier_section, score_outliers
from calib_lightning.report.page import Section, remove_stale_figures, render
from calib_lightning.report.results import ReportSettings, attack_records, clean_rows, score
from calib_lightning.report.robustness import benchmarks, summary_table
from calib_lightning.report.saliency import saliency_sections
from calib_lightning.report.sections import clean_section, training_section
from calib_lightning.report.style import RC, in_order
from calib_lightning.report.tables import metrics_table, print_table
from calib_lightning.report.worst_case import attack_warnings
from calib_lightning.store.files import write_text
from calib_lightning.store.run import RunFolder


def publish(run: RunFolder, settings: ReportSettings) -> None:
    config = run.read_config()
    results = score(run.records, settings.resamples)
    detection = score_outliers(run.records, settings.resamples)
    for path, table in ((run.results, results), (run.corruptions, summary_table(results)), (run.ood, detection)):
        if table is None:
            path.unlink(missing_ok=True)  # It would describe predictors that are no longer current.
        else:
            write_text(path, table.to_csv(index=False, float_format="%.8g", lineterminator="\n"))
    warnings = _warnings(run)
    _print(results, detection, warnings)

    sections = _sections(run, results, detection, settings)
    remove_stale_figures(run.figures, sections)
    model = config["model"].get("name") or config["model"].get("_target_") or config["model"]["kind"]
    page = render(
        title=f"Calibration of {model} on {config['data']['name']}",
        subtitle=_subtitle(run, config["trainer"]["max_epochs"], config["seed"]),
        warnings=warnings,
        sections=sections,
        config=run.config.read_text(encoding="utf-8"),
    )
    write_text(run.report, page)
    log.info("Report: %s", run.report)


def _sections(
    run: RunFolder, results: pd.DataFrame, detection: pd.DataFrame | None, settings: ReportSettings
) -> list[Section]:
    makers = [partial(clean_section, run, results)]
    makers += [partial(corruption_section, run, results, each, settings.corruptions) for each in benchmarks(results)]
    makers += [] if detection is None else [partial(outlier_section, detection)]
    makers += [partial(attack_section, run, results)] if (results["attack"] != "none").any() else []
    with matplotlib.rc_context(RC):
        sections = [make() for make in progress(makers, "Drawing figures", unit="section")]
        return [*sections, *saliency_sections(run), training_section(run)]


def _print(results: pd.DataFrame, detection: pd.DataFrame | None, warnings: list[str]) -> None:
    rows = clean_rows(results)
    title = f"Clean test images (n = {', '.join(f'{n:,}' for n in rows['n'].unique())})"
    intervals = ", with 95% intervals" if "nll_low" in rows else ""
    print_table(metrics_table(title + intervals, "", rows, ["accuracy", "nll", "ece"]))
    for benchmark in benchmarks(results):
        print_table(next(means_tables(benchmark)))
    for table in islice(attack_tables(results), 1):
        print_table(replace(table, title=f"{table.title}: accuracy / NLL / ECE"))
    if detection is not None:
        for table in outlier_section(detection[detection["score"] == "entropy"]).tables:
            print_table(replace(table, title=f"{table.title} (in-distribution is positive)"))
    for warning in warnings:
        log.warning("%s", warning)


def _warnings(run: RunFolder) -> list[str]:
    """Each warning once, after the predictors that it concerns."""
    concerned: dict[str, list[str]] = {}
    for predictor in in_order(run.records.predictors()):
        for warning in [*predictor.warnings, *attack_warnings(attack_records(run.records, predictor))]:
            concerned.setdefault(warning, []).append(predictor.name)
    return [f"{', '.join(names)}: {warning}" for warning, names in concerned.items()]


def _subtitle(run: RunFolder, epochs: int, seed: int) -> str:
    data = run.records.read("data")
    sizes = ", ".join(f"{count:,} {split}" for split, count in data["images"].items())
    shape = "×".join(map(str, data["shape"]))
    return f"{epochs} epochs, seed {seed}. Images of {shape} in {len(data['classes'])} classes: {sizes}."
