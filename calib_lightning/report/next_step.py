"""The command that a verdict ends with."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from calib_lightning.base.errors import as_typed, typed_path
from calib_lightning.report.findings import Findings
from calib_lightning.report.operating_point import OperatingPoint
from calib_lightning.store.bundles import Manifest, current_manifest
from calib_lightning.store.conditions import Condition
from calib_lightning.store.run import RunFolder

_UNSET = (("values", "auto"), ("by_row", False))  # Of `score.*`, beside null.


def next_step(run: RunFolder, found: Findings, point: OperatingPoint) -> tuple[str, str] | None:
    """What it is for, and the command."""
    config, predictor = run.read_config(), found.recommendation.predictor
    if manifest := current_manifest(run.bundles / predictor.name, predictor.digest):
        return _for_a_bundle(run, manifest, found, point)
    if config.get("made_by") == "task=score" and not config["score"]["calibration"]:
        files = (typed_path(key, config[key]) for key in ("file", "labels") if config[key])
        words = ["calib task=score", *files, *_typed(config["score"]), "score.calibration=0.3"]
        return "To fit a calibrator and a threshold", " ".join(words)
    if "made_by" not in config:
        return "To save it as a bundle", f"calib task=evaluate {typed_path('run', run.path)}"
    if found.guarantees:
        risk = config["abstention"]["risk"] * (0.5 if point.guaranteed else 1.5) if "abstention" in config else 0.1
        return (
            "To try another risk",
            f"calib task=report {typed_path('runs', run.path)} abstention.risk={min(risk, 0.5):.2g}",
        )
    return None


def _for_a_bundle(run: RunFolder, manifest: Manifest, found: Findings, point: OperatingPoint) -> tuple[str, str]:
    bundle, config, records = run.bundles / manifest.name, run.read_config(), run.records
    given = typed_path("bundle", bundle) + " trust_code=true" * any(
        each.names_code for each in manifest.predictor.networks()
    )
    if found.observed is not None:
        own = found.observed[(found.observed["predictor"] == manifest.name) & (found.observed["source"] == "test_set")]
        for site in own.loc[own["risk_low"] > own["promised_risk"], "shift"]:
            if path := config.get("test_sets", {}).get(site):
                has_groups = records.attributes(Condition(site, source="test_set")).groups is not None
                keys = ["image_column", "label_column"] * Path(path).is_file() + ["group_column"] * has_groups
                typed = [as_typed(f"data.{key}", name) for key in keys if (name := config["data"][key])]
                words = [
                    "calib task=calibrate",
                    given,
                    typed_path("input", path),
                    *typed,
                    typed_path("out", f"for_{site}"),
                ]
                return f"The guarantee does not hold on {site}. To make a bundle for there", " ".join(words)
    threshold = "" if point.guaranteed or point.threshold is None else f" threshold={point.threshold:g}"
    return "To ship it", f"calib task=export {given}{threshold} out=model.onnx"


def _typed(settings: dict[str, Any]) -> Iterator[str]:
    for key, value in settings.items():
        if value is not None and (key, value) not in _UNSET and not key.startswith("calibrat"):
            yield as_typed(f"score.{key}", value) if isinstance(value, str | list) else f"score.{key}={value}".lower()
