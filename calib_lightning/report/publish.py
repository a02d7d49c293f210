"""Everything that a run shows: results.csv, the figures, report.html and the table in the terminal."""

import matplotlib

from calib_lightning._console import log
from calib_lightning.report.page import render
from calib_lightning.report.results import ReportSettings, clean_rows, score
from calib_lightning.report.sections import clean_section, training_section
from calib_lightning.report.style import RC, in_order
from calib_lightning.report.tables import metrics_table, print_table
from calib_lightning.store.files import write_text
from calib_lightning.store.run import RunFolder


def publish(run: RunFolder, settings: ReportSettings) -> None:
    config = run.read_config()
    results = score(run.records, settings.resamples)
    write_text(run.results, results.to_csv(index=False, float_format="%.8g", lineterminator="\n"))

    rows = clean_rows(results)
    title = f"Clean test images (n = {', '.join(f'{n:,}' for n in rows['n'].unique())})"
    print_table(
        metrics_table(
            title + (", with 95% intervals" if settings.resamples else ""), "", rows, ["accuracy", "nll", "ece"]
        )
    )
    warnings = _warnings(run)
    for warning in warnings:
        log.warning("%s", warning)

    with matplotlib.rc_context(RC):
        sections = [clean_section(run, results), training_section(run)]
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


def _warnings(run: RunFolder) -> list[str]:
    """Each warning once, after the predictors that it concerns."""
    concerned: dict[str, list[str]] = {}
    for predictor in in_order(run.records.predictors()):
        for warning in predictor.warnings:
            concerned.setdefault(warning, []).append(predictor.name)
    return [f"{', '.join(names)}: {warning}" for warning, names in concerned.items()]


def _subtitle(run: RunFolder, epochs: int, seed: int) -> str:
    data = run.records.read("data")
    sizes = ", ".join(f"{count:,} {split}" for split, count in data["images"].items())
    shape = "×".join(map(str, data["shape"]))
    return f"{epochs} epochs, seed {seed}. Images of {shape} in {len(data['classes'])} classes: {sizes}."
