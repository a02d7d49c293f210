"""The report's sections on further test sets and users' own shifts, and what goes wrong on them."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from calib_lightning.base.errors import listed
from calib_lightning.metrics.paired import HEADLINE
from calib_lightning.report.custom_metrics import custom_metrics
from calib_lightning.report.gallery import Gallery
from calib_lightning.report.labels import condition_label
from calib_lightning.report.page import Section
from calib_lightning.report.reliability import MODIFIED, modified_by_calibrator
from calib_lightning.report.results import condition_of, load_reliability
from calib_lightning.report.style import Styles
from calib_lightning.report.tables import Table, metrics_table
from calib_lightning.store.conditions import Condition, file_name
from calib_lightning.store.predictors import PredictorInfo
from calib_lightning.store.records import Records

_NOTE = "Nothing is fitted on these images: calibrators and thresholds are those of the run's own data."


def shift_tables(records: Records, results: pd.DataFrame, source: str, metrics: list[str]) -> dict[Condition, Table]:
    tables = {}
    for _, rows in results[results["source"] == source].groupby(["shift", "severity"], sort=False):
        condition, caption = condition_of(next(rows.itertuples())), f"On {rows['n'].max():,} images."
        shown = [*metrics, *custom_metrics(records)]
        tables[condition] = metrics_table(condition_label(condition), caption, rows.set_index("predictor"), shown)
    return tables


def custom_shift_section(records: Records, results: pd.DataFrame) -> Section:
    return Section("Other shifts", [*shift_tables(records, results, "custom", [*HEADLINE, "confidence"]).values()])


def further_sets_section(records: Records, results: pd.DataFrame, gallery: Gallery, styles: Styles) -> Section:
    tables = shift_tables(records, results, "test_set", [*HEADLINE, "balanced_accuracy", "confidence"])
    section, predictors = Section("Further test sets", [*tables.values()], note=_NOTE), records.predictors()
    for condition, table in tables.items():
        curves = {}
        for predictor in predictors:
            if predictor.name in table.rows:
                curves[predictor.name] = load_reliability(records, predictor, [condition], equal_mass=True)
        name, caption = f"reliability_on_{file_name(condition.shift)}", f"{condition.shift}. {MODIFIED}"
        section.pictures += gallery.draw(name, partial(modified_by_calibrator, curves, styles), caption)
    return section


def shift_warnings(
    records: Records,
    results: pd.DataFrame,
    per_class: pd.DataFrame | None,
    observed: pd.DataFrame | None,
    shown: PredictorInfo,
) -> Iterator[str]:
    """For each further test set: doubts about its images, and where the predictor `shown` does clearly worse."""
    own = shown.base_name
    calibrated = {each.name: each.calibrator for each in records.predictors() if each.base_name == own != each.name}
    for shift, rows in results[results["source"] == "test_set"].groupby("shift", sort=False):
        found = list(records.attributes(condition_of(next(rows.itertuples()))).warnings)
        found += _harmful_calibrators(rows.set_index("predictor"), own, calibrated)
        if per_class is not None:
            found += _fallen_classes(per_class[per_class["predictor"] == shown.name], str(shift), shown.name)
        if observed is not None:
            broken = observed[(observed["shift"] == shift) & (observed["risk_low"] > observed["promised_risk"])]
            found += (
                f"{row.predictor} errs on {row.risk:.3f} of the answers that it accepts, against a promise of "
                f"{row.promised_risk:g}"
                for row in broken[broken["predictor"] == shown.name].itertuples()
            )
        yield from (f"{shift}: {sentence}" for sentence in found)


def _harmful_calibrators(rows: pd.DataFrame, own: str, calibrated: dict[str, str]) -> Iterator[str]:
    for name, kind in calibrated.items() if own in rows.index and "ece_high" in rows else ():
        if name in rows.index and (after := rows.at[name, "ece"]) > rows.at[own, "ece_high"]:
            yield f"the {kind} calibrator raises the ECE of {own} from {rows.at[own, 'ece']:.3f} to {after:.3f}"


def _fallen_classes(rows: pd.DataFrame, shift: str, own: str) -> Iterator[str]:
    """Those whose intervals do not meet."""
    clean, shifted = (rows[rows["shift"] == each].set_index("class") for each in ("clean", shift))
    both = clean.join(shifted.add_suffix("_there"), how="inner")
    fallen = both[both["accuracy_high_there"] < both["accuracy_low"]]
    if len(drops := (fallen["accuracy"] - fallen["accuracy_there"]).sort_values(ascending=False)):
        worst, others = fallen.loc[drops.index[0]], drops.index[1:]
        yield (
            f"the accuracy of {own} on {drops.index[0]!r} falls from {worst.accuracy:.2f} to {worst.accuracy_there:.2f}"
            + f", and it also falls on {listed(others, 4)}" * bool(len(others))
        )
