"""The command that a verdict ends with."""

from collections.abc import Iterator
from typing import Any

from calib_lightning.analysis.advice import Advice
from calib_lightning.analysis.findings import Findings
from calib_lightning.analysis.operating_point import OperatingPoint
from calib_lightning.analysis.results import clean_rows
from calib_lightning.base import format_override, format_path_override
from calib_lightning.runs import Condition, Manifest, RunFolder, current_manifest

_SCORE_DEFAULTS = (("values", "auto"), ("by_row", False))  # The defaults of `score.*` that are not null.


def suggest_next_step(
    run: RunFolder, findings: Findings, point: OperatingPoint, advice: Advice
) -> tuple[str, str] | None:
    """Return the purpose and the command of the next step, if there is one. Only advice to ship leads to an export."""
    config = run.read_config()
    predictor = findings.recommendation.predictor
    needs_python = config.get("data", {}).get("name") == "dataset" or config.get("model", {}).get("kind") == "python"
    is_study = "made_by" not in config and not needs_python  # Whether the command line can go on with it.
    if advice.advice == "do_not_ship":
        return None
    if config.get("made_by") == "task=score" and not config["score"]["calibration"]:
        files = (format_path_override(key, config[key]) for key in ("file", "labels") if config[key])
        decision = (
            format_override(f"decision.{key}", value) for key, value in config.get("decision", {}).items() if value
        )
        words = ["calib task=score", *files, *_score_overrides(config["score"]), *decision, "score.calibration=0.3"]
        has_nll = (
            clean_rows(findings.results)["nll"].notna().all()
        )  # Without every probability, no calibrator is fitted.
        purpose = "To fit a calibrator and a threshold" if has_nll else "To fit a threshold"
        return purpose, " ".join(words)
    evaluate_command = f"calib task=evaluate {format_path_override('run', run.path)}"
    report_again = evaluate_command if is_study else f"calib task=report {format_path_override('runs', run.path)}"
    if point.lowest_risk:
        return f"To accept a risk of {point.lowest_risk:.0%}", f"{report_again} abstention.risk={point.lowest_risk:g}"
    if advice.advice != "ship":
        return None
    if manifest := current_manifest(run.bundles / predictor.name, predictor.digest):
        return _step_for_bundle(run, manifest, findings)
    if is_study:
        return "To save it as a bundle", evaluate_command
    risk = config.get("abstention", {}).get("risk", 0.05)
    return "To try a lower risk", f"{report_again} abstention.risk={risk / 2:.2g}"


def _step_for_bundle(run: RunFolder, manifest: Manifest, findings: Findings) -> tuple[str, str]:
    """Return the step that exports the bundle or, if its guarantee fails on a further test set, recalibrates it."""
    config = run.read_config()
    if any(network.model["kind"] == "python" for network in manifest.predictor.networks()):
        return "To ship it, in Python", 'results.bundle().export("model.onnx")'
    bundle_arguments = format_path_override("bundle", run.bundles / manifest.name)
    if manifest.names_code:
        bundle_arguments += " trust_code=true"
    for site in _sites_that_break_the_promise(findings, manifest):
        if path := config.get("test_sets", {}).get(site):
            words = [
                "calib task=calibrate",
                bundle_arguments,
                format_path_override("input", path),
                *run.records.attributes(Condition(site, source="test_set")).settings,
                format_path_override("out", f"for_{site}"),
            ]
            return f"The promise does not hold on {site}. To make a bundle for there", " ".join(words)
    return "To ship it", f"calib task=export {bundle_arguments} out=model.onnx"


def _sites_that_break_the_promise(findings: Findings, manifest: Manifest) -> list[str]:
    """Return the further test sets on which the whole interval of the bundle's promised rate falls short."""
    if manifest.decision and manifest.decision.settings.promise:
        rate, level = manifest.decision.settings.promise
        rows = findings.results
        is_broken = rows[f"{rate.replace('precision', 'precision_positive')}_high"] < level
    elif findings.observed is not None:
        rows = findings.observed
        is_broken = rows["risk_low"] > rows["promised_risk"]
    else:
        return []
    return rows.loc[is_broken & (rows["predictor"] == manifest.name) & (rows["source"] == "test_set"), "shift"].tolist()


def _score_overrides(settings: dict[str, Any]) -> Iterator[str]:
    """Yield the `score.*` settings as they would be typed, except the defaults and those about calibration."""
    for key, value in settings.items():
        if value is None or (key, value) in _SCORE_DEFAULTS or key.startswith("calibrat"):
            continue
        yield format_override(f"score.{key}", value)
