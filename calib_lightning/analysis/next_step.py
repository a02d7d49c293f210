"""The command that a verdict ends with."""

from collections.abc import Iterator
from typing import Any

from calib_lightning.analysis.advice import Advice
from calib_lightning.analysis.findings import Findings
from calib_lightning.analysis.operating_point import OperatingPoint
from calib_lightning.analysis.results import clean_rows
from calib_lightning.base import as_typed, typed_path
from calib_lightning.runs import Condition, Manifest, RunFolder, current_manifest

_UNSET = (("values", "auto"), ("by_row", False))  # Of `score.*`, beside null.


def next_step(run: RunFolder, found: Findings, point: OperatingPoint, advice: Advice) -> tuple[str, str] | None:
    """Returns what it is for, and the command. Only the advice to ship leads to an export."""
    config, predictor = run.read_config(), found.recommendation.predictor
    needs_python = config.get("data", {}).get("name") == "dataset" or config.get("model", {}).get("kind") == "python"
    is_study = "made_by" not in config and not needs_python  # Whether the command line can go on with it.
    if advice.advice == "do_not_ship":
        return None
    if config.get("made_by") == "task=score" and not config["score"]["calibration"]:
        files = (typed_path(key, config[key]) for key in ("file", "labels") if config[key])
        words = ["calib task=score", *files, *_typed(config["score"]), "score.calibration=0.3"]
        has_nll = clean_rows(found.results)["nll"].notna().all()  # Without every probability, no calibrator is fitted.
        return "To fit a calibrator and a threshold" if has_nll else "To fit a threshold", " ".join(words)
    evaluate = f"calib task=evaluate {typed_path('run', run.path)}"
    again = evaluate if is_study else f"calib task=report {typed_path('runs', run.path)}"
    if point.lowest_risk:
        return f"To accept a risk of {point.lowest_risk:.0%}", f"{again} abstention.risk={point.lowest_risk:g}"
    if advice.advice != "ship":
        return None
    if manifest := current_manifest(run.bundles / predictor.name, predictor.digest):
        return _for_a_bundle(run, manifest, found)
    if is_study:
        return "To save it as a bundle", evaluate
    return "To try a lower risk", f"{again} abstention.risk={config.get('abstention', {}).get('risk', 0.05) / 2:.2g}"


def _for_a_bundle(run: RunFolder, manifest: Manifest, found: Findings) -> tuple[str, str]:
    bundle, config, records = run.bundles / manifest.name, run.read_config(), run.records
    if any(network.model["kind"] == "python" for network in manifest.predictor.networks()):
        return "To ship it, in Python", 'results.bundle().export("model.onnx")'
    given = typed_path("bundle", bundle) + " trust_code=true" * any(
        each.names_code for each in manifest.predictor.networks()
    )
    if found.observed is not None:
        own = found.observed[(found.observed["predictor"] == manifest.name) & (found.observed["source"] == "test_set")]
        for site in own.loc[own["risk_low"] > own["promised_risk"], "shift"]:
            if path := config.get("test_sets", {}).get(site):
                typed = records.attributes(Condition(site, source="test_set")).settings
                words = [
                    "calib task=calibrate",
                    given,
                    typed_path("input", path),
                    *typed,
                    typed_path("out", f"for_{site}"),
                ]
                return f"The guarantee does not hold on {site}. To make a bundle for there", " ".join(words)
    return "To ship it", f"calib task=export {given} out=model.onnx"


def _typed(settings: dict[str, Any]) -> Iterator[str]:
    for key, value in settings.items():
        if value is not None and (key, value) not in _UNSET and not key.startswith("calibrat"):
            yield as_typed(f"score.{key}", value) if isinstance(value, str | list) else f"score.{key}={value}".lower()
