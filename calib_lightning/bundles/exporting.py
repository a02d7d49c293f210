"""A bundle as one `.onnx` or `.pt2` file, from pixels to answers. It is first checked against the bundle."""

import importlib.util
import json
import logging
import math
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from calib_lightning.base import (
    PerSampleRNG,
    UserError,
    copy_model,
    error_in_one_line,
    format_bytes,
    log,
    replacing_atomically,
    storage_error,
)
from calib_lightning.bundles.served import ServedPredictor, choose_abstention_threshold
from calib_lightning.models import device_of, fingerprint_images

ONNX_BYTES = 2**31 - 2**26  # The most weights in an ONNX file: a protocol buffer's limit, less room for the graph.

_SUFFIXES = (".onnx", ".pt2")
_OUTPUT_NAMES = ("probabilities", "uncertainty", "abstain")
_METADATA_FORMAT = 1  # The version of the metadata in an exported file.
_ONNX_OPSET = 18
_TOLERANCE = 1e-4  # The most by which a file's answers may differ from the bundle's.
_TIMING_SECONDS = 1.0  # How long the latency is measured for, within the two limits below.
_FEWEST_TIMED_RUNS = 3
_MOST_TIMED_RUNS = 50
_TRY_PT2 = "export to .pt2 instead"

_Runner = Callable[[Tensor], Sequence[Tensor]]  # Runs an exported file, from pixels to its three outputs.


def is_single_file(out: Path) -> bool:
    """Tell whether `out` names an `.onnx` or `.pt2` file, and not a bundle's folder."""
    return out.suffix.lower() in _SUFFIXES


def check_export_destination(out: Path, threshold: float | None) -> None:
    """Refuse an export that could not be written, before any work."""
    if threshold is not None and not is_single_file(out):
        raise UserError("threshold= is for an out= that ends in .onnx or .pt2: a bundle keeps its own")
    if is_single_file(out) and out.exists():
        raise UserError(f"{out} exists: choose another out=")
    if out.suffix.lower() == ".onnx" and not all(map(importlib.util.find_spec, ("onnxscript", "onnxruntime"))):
        raise UserError("exporting to ONNX needs the onnx extra: pip install onnx onnxscript onnxruntime")


def export_file(predictor: ServedPredictor, out: Path, threshold: float | None) -> None:
    """Write the predictor as one file, which abstains above this `threshold` or else above its own."""
    if device_of(predictor).type != "cpu":
        predictor = copy_model(predictor).cpu()
    decider = Decider(predictor, choose_abstention_threshold(predictor, threshold))
    log.info("Tracing %d %s through a network.", predictor.passes, "passes" if predictor.passes > 1 else "pass")
    is_onnx = out.suffix.lower() == ".onnx"
    if is_onnx:
        _require_room_in_onnx(sum(tensor.nbytes for tensor in (*decider.parameters(), *decider.buffers())))
    save_program = _save_onnx if is_onnx else _save_pt2
    with _silence_exporters(), replacing_atomically(out) as partial:
        run = save_program(_trace(decider), decider.metadata(), partial)
        gap = _largest_gap(decider, run)
        if not gap <= _TOLERANCE:
            problem = f"the exported model's answers differ from the bundle's by {gap:.2g}, so no file was written"
            raise UserError(f"{problem}: {_TRY_PT2}" if is_onnx else problem)
        milliseconds = 1000 * _median_latency(run, decider.examples(1))
    log.info("It agrees with the bundle to %.1e. Latency: %.3g ms for one image, on this CPU.", gap, milliseconds)
    log.info("Model: %s (%s)", out, format_bytes(out.stat().st_size))


class Decider(nn.Module):
    """The module that is exported: a predictor together with its abstention threshold.

    It takes pixels [N, C, H, W] in [0, 1] to probabilities [N, K], an uncertainty [N], and whether to abstain [N].
    """

    def __init__(self, predictor: ServedPredictor, threshold: float | None) -> None:
        super().__init__()
        never_exceeded = torch.finfo(torch.float32).max
        self.predictor = predictor
        self.threshold = never_exceeded if threshold is None else min(threshold, never_exceeded)
        self._is_guaranteed = threshold is not None and threshold == getattr(predictor.abstention, "threshold", None)
        self.eval()

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        prediction = self.predictor.predict(pixels)
        uncertainty = prediction.uncertainties[self.predictor.score]
        return prediction.log_probs.exp(), uncertainty, uncertainty > self.threshold

    def metadata(self) -> dict[str, str]:
        """Return what a user of the exported file needs to know, with each value as JSON."""
        preprocessing = self.predictor.preprocessing
        abstention = self.predictor.abstention
        guarantee = None
        if abstention and self._is_guaranteed:
            guarantee = abstention.model_dump(include={"risk", "confidence"})
        values = {
            "format": _METADATA_FORMAT,
            "classes": self.predictor.classes,
            "resize": {"pixel_range": None} | preprocessing.stored() | {"resized": preprocessing.resized},
            "score": self.predictor.score,
            "threshold": self.threshold,
            "guarantee": guarantee,
        }
        return {name: json.dumps(value) for name, value in values.items()}

    def examples(self, count: int) -> Tensor:
        """Make `count` images to trace and check with, smooth and noisy ones in turn."""
        shape = self.predictor.preprocessing.shape
        images = fingerprint_images(shape, torch.device("cpu")).roll(-1, 0)[torch.arange(count) % 3]
        noise = PerSampleRNG(1, torch.arange(count)).uniform(0, 1, *shape)
        return images.lerp(noise, 0.02 * count).contiguous()


@torch.no_grad()
def _trace(decider: Decider) -> ExportedProgram:
    """Trace the module into a graph that takes any number of images."""
    pixels = decider.examples(2)
    decider(pixels)  # Whatever a layer makes on its first call is then a constant.
    try:
        return torch.export.export(decider, (pixels,), dynamic_shapes=({0: Dim.DYNAMIC},))  # type: ignore[attr-defined]
    except Exception as error:  # A user's code can meet a symbolic size with any error.
        raise UserError(
            "the model cannot be traced for any number of images, as happens if its code branches on values or calls "
            "len() of a batch. An out= with no suffix gives a bundle, which can hold it "
            f"({error_in_one_line(error):.200})"
        ) from error


@torch.no_grad()
def _largest_gap(decider: Decider, run: _Runner) -> float:
    """Return the largest difference between the exported file's answers and the bundle's.

    They are compared at two batch sizes that the file was not traced with. A different decision to abstain counts as 1,
    unless the uncertainty is within the tolerance of the threshold.
    """
    gaps = []
    for count in (1, 5):
        pixels = decider.examples(count)
        probs, uncertainty, abstains = run(pixels)
        expected_probs, expected_uncertainty, expected_abstains = decider(pixels)
        if probs.shape != expected_probs.shape:
            return math.inf
        scale = expected_uncertainty.abs().clamp(min=1)
        is_clear_cut = (expected_uncertainty - decider.threshold).abs() > _TOLERANCE * scale
        gaps.append((probs - expected_probs).abs().max())
        gaps.append(((uncertainty - expected_uncertainty).abs() / scale).max())
        gaps.append(((abstains != expected_abstains) & is_clear_cut).float().max())
    return torch.stack(gaps).nan_to_num(math.inf).max().item()


def _require_room_in_onnx(weight_bytes: int) -> None:
    """Refuse weights that one ONNX file cannot hold."""
    if weight_bytes > ONNX_BYTES:
        size = format_bytes(weight_bytes)
        raise UserError(f"the members take {size}, and one ONNX file holds 2 GB: {_TRY_PT2}, or choose fewer members")


def _save_pt2(program: ExportedProgram, metadata: dict[str, str], path: Path) -> _Runner:
    """Write a `.pt2` file, and return a function that runs what was written."""
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)  # It would give away the user's paths, and lines of source.
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files=metadata)
    with path.open("rb") as file:
        return torch.export.load(file).module()


def _save_onnx(program: ExportedProgram, metadata: dict[str, str], path: Path) -> _Runner:
    """Write an `.onnx` file, and return a function that runs what was written."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Importing onnxruntime would start its telemetry.
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    names = {"input_names": ["pixels"], "output_names": list(_OUTPUT_NAMES), "dynamic_shapes": ({0: "N"},)}
    try:
        converted = torch.onnx.export(program, opset_version=_ONNX_OPSET, verbose=False, **names)  # type: ignore[arg-type]
        assert converted is not None
        converted.model.metadata_props.update(metadata)
        for node in converted.model.graph.all_nodes():
            node.metadata_props.clear()  # Their stack traces would give away the user's paths.
        weights = converted.model.graph.initializers.values()
        _require_room_in_onnx(sum(weight.const_value.nbytes for weight in weights if weight.const_value))
        path.write_bytes(converted.model_proto.SerializeToString())
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except UserError:
        raise
    except Exception as error:  # Neither library's errors share a base class.
        cause = f"ONNX cannot hold this model ({error_in_one_line(error.__cause__ or error):.300}): {_TRY_PT2}"
        raise storage_error(error) or UserError(cause) from error

    def run(pixels: Tensor) -> list[Tensor]:
        return [torch.from_numpy(output) for output in session.run(_OUTPUT_NAMES, {"pixels": pixels.numpy()})]

    return run


@torch.no_grad()
def _median_latency(run: _Runner, pixels: Tensor) -> float:
    """Time an exported file on these pixels, and return the median in seconds."""
    times: list[float] = []
    while len(times) < _FEWEST_TIMED_RUNS or (sum(times) < _TIMING_SECONDS and len(times) < _MOST_TIMED_RUNS):
        start = time.perf_counter()
        run(pixels)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@contextmanager
def _silence_exporters() -> Iterator[None]:
    """Hide the exporters' warnings, which are about their own workings. The result is checked anyway."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")]
    old_levels = {logger: logger.level for logger in loggers}
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in old_levels.items():
            logger.setLevel(level)
