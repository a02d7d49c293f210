"""`task=export bundle=DIR out=…`: a bundle as one ONNX or torch.export file, or as a folder that stands alone."""

from omegaconf import DictConfig

from calib_lightning.base.errors import UserError
from calib_lightning.base.settings import Settings, UserPath
from calib_lightning.bundles.export import export
from calib_lightning.bundles.graph import Decider
from calib_lightning.bundles.load import load
from calib_lightning.bundles.single_file import SUFFIXES, check_destination, export_file
from calib_lightning.runtime.console import log
from calib_lightning.runtime.resources import format_bytes
from calib_lightning.tasks.overrides import own_settings
from calib_lightning.tasks.serving import threshold_for


class _Request(Settings):
    bundle: UserPath
    out: UserPath
    threshold: float | None
    trust_code: bool


def run(config: DictConfig) -> None:
    request = own_settings(_Request, config)
    if request.out.suffix.lower() in SUFFIXES:
        _as_one_file(request)
        return
    if request.threshold is not None:
        raise UserError("threshold= is for an out= that ends in .onnx or .pt2: a bundle keeps its own")
    export(request.bundle, request.out)
    log.info("Bundle: %s", request.out)


def _as_one_file(request: _Request) -> None:
    check_destination(request.out)
    predictor = load(request.bundle, trust_code=request.trust_code)
    decider = Decider(predictor, threshold_for(predictor, request.threshold))
    log.info("Tracing %d pass%s through a network.", predictor.passes, "es" * (predictor.passes > 1))
    found = export_file(decider, request.out)
    log.info(
        "It agrees with the bundle to %.1e. Latency: %.3g ms for one image, on this CPU.",
        found.gap,
        1000 * found.seconds,
    )
    log.info("Model: %s (%s)", request.out, format_bytes(request.out.stat().st_size))
