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
    format_bytes,
    log,
    one_line,
    replacing,
    storage_error,
)
from calib_lightning.bundles.served import ServedPredictor, threshold_for
from calib_lightning.models import device_of, fixed_images

OUTPUTS = ("probabilities", "uncertainty", "abstain")
TOLERANCE = 1e-4
Runner = Callable[[Tensor], Sequence[Tensor]]
_FORMAT = 1

SUFFIXES = (".onnx", ".pt2")
ONNX_BYTES = 2**31 - 2**26  # A protocol buffer's limit, less room for the graph.
_OPSET, _TIMED_FOR, _MOST_TIMED = 18, 1.0, 50
_TRY_PT2 = "export to .pt2 instead"


class Decider(nn.Module):
    """Pixels [N, C, H, W] in [0, 1] → probabilities [N, K], an uncertainty [N], and whether to abstain [N]."""

    def __init__(self, predictor: ServedPredictor, threshold: float | None) -> None:
        super().__init__()
        largest = torch.finfo(torch.float32).max
        self.predictor, self.threshold = predictor, largest if threshold is None else min(threshold, largest)
        self._is_guaranteed = threshold is not None and threshold == getattr(predictor.abstention, "threshold", None)
        self.eval()

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        prediction = self.predictor.predict(pixels)
        uncertainty = prediction.uncertainties[self.predictor.score]
        return prediction.log_probs.exp(), uncertainty, uncertainty > self.threshold

    def metadata(self) -> dict[str, str]:
        """Each value is JSON."""
        preprocessing, guarantee = self.predictor.preprocessing, self.predictor.abstention
        values = {
            "format": _FORMAT,
            "classes": self.predictor.classes,
            "resize": {"pixel_range": None} | preprocessing.stored() | {"resized": preprocessing.resized},
            "score": self.predictor.score,
            "threshold": self.threshold,
            "guarantee": guarantee.model_dump(include={"risk", "confidence"})
            if guarantee and self._is_guaranteed
            else None,
        }
        return {name: json.dumps(value) for name, value in values.items()}

    def examples(self, count: int) -> Tensor:
        """Smooth and noisy images in turn."""
        shape = self.predictor.preprocessing.shape
        fixed = fixed_images(shape, torch.device("cpu")).roll(-1, 0)[torch.arange(count) % 3]
        return fixed.lerp(PerSampleRNG(1, torch.arange(count)).uniform(0, 1, *shape), 0.02 * count).contiguous()


@torch.no_grad()
def trace(decider: Decider) -> ExportedProgram:
    """For any number of images."""
    decider(pixels := decider.examples(2))  # Whatever a layer makes on its first call is then a constant.
    try:
        return torch.export.export(decider, (pixels,), dynamic_shapes=({0: Dim.DYNAMIC},))  # type: ignore[attr-defined]
    except Exception as error:  # A stranger's code can meet a symbolic size with any error.
        raise UserError(
            "the model cannot be traced for any number of images, as happens if its code branches on values or calls "
            f"len() of a batch. An out= with no suffix gives a bundle, which can hold it ({one_line(error):.200})"
        ) from error


@torch.no_grad()
def largest_gap(decider: Decider, run: Runner) -> float:
    """Between the exported file's answers and the bundle's, at two batch sizes that it was not traced with."""
    gaps = []
    for pixels in map(decider.examples, (1, 5)):
        (probs, scores, abstains), expected = run(pixels), decider(pixels)
        if probs.shape != expected[0].shape:
            return math.inf
        scale = expected[1].abs().clamp(min=1)
        is_clear = (expected[1] - decider.threshold).abs() > TOLERANCE * scale
        gaps += [(probs - expected[0]).abs().max(), ((scores - expected[1]).abs() / scale).max()]
        gaps.append(((abstains != expected[2]) & is_clear).float().max())
    return torch.stack(gaps).nan_to_num(math.inf).max().item()


def is_single_file(out: Path) -> bool:
    return out.suffix.lower() in SUFFIXES


def check_destination(out: Path, threshold: float | None) -> None:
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
    decider = Decider(predictor, threshold_for(predictor, threshold))
    log.info("Tracing %d %s through a network.", predictor.passes, "passes" if predictor.passes > 1 else "pass")
    is_onnx = out.suffix.lower() == ".onnx"
    if is_onnx:
        _require_room(sum(each.nbytes for each in (*decider.parameters(), *decider.buffers())))
    with _quietly(), replacing(out) as partial:
        run = (_save_onnx if is_onnx else _save_pt2)(trace(decider), decider.metadata(), partial)
        if not (gap := largest_gap(decider, run)) <= TOLERANCE:
            raise UserError(
                f"the exported model's answers differ from the bundle's by {gap:.2g}, so no file was written"
                + f": {_TRY_PT2}" * is_onnx
            )
        milliseconds = 1000 * _latency(run, decider.examples(1))
    log.info("It agrees with the bundle to %.1e. Latency: %.3g ms for one image, on this CPU.", gap, milliseconds)
    log.info("Model: %s (%s)", out, format_bytes(out.stat().st_size))


def _require_room(size: int) -> None:
    if size > ONNX_BYTES:
        raise UserError(
            f"the members take {format_bytes(size)}, and one ONNX file holds 2 GB: {_TRY_PT2}, or choose fewer members"
        )


def _save_pt2(program: ExportedProgram, metadata: dict[str, str], path: Path) -> Runner:
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # It has the paths of this machine, and lines of source.
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files=metadata)
    with path.open("rb") as file:
        return torch.export.load(file).module()


def _save_onnx(program: ExportedProgram, metadata: dict[str, str], path: Path) -> Runner:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Importing it would start that.
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    names = {"input_names": ["pixels"], "output_names": list(OUTPUTS), "dynamic_shapes": ({0: "N"},)}
    try:
        converted = torch.onnx.export(program, opset_version=_OPSET, verbose=False, **names)  # type: ignore[arg-type]
        assert converted is not None
        converted.model.metadata_props.update(metadata)
        for node in converted.model.graph.all_nodes():
            node.metadata_props.clear()  # Stack traces, with the paths of this machine.
        _require_room(
            sum(each.const_value.nbytes for each in converted.model.graph.initializers.values() if each.const_value)
        )
        path.write_bytes(converted.model_proto.SerializeToString())
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except UserError:
        raise
    except Exception as error:  # Neither library's errors share a base class.
        cause = f"ONNX cannot hold this model ({one_line(error.__cause__ or error):.300}): {_TRY_PT2}"
        raise storage_error(error) or UserError(cause) from error

    def run(pixels: Tensor) -> list[Tensor]:
        return [*map(torch.from_numpy, session.run(OUTPUTS, {"pixels": pixels.numpy()}))]

    return run


@torch.no_grad()
def _latency(run: Runner, pixels: Tensor) -> float:
    times: list[float] = []
    while len(times) < 3 or (sum(times) < _TIMED_FOR and len(times) < _MOST_TIMED):
        start = time.perf_counter()
        run(pixels)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters say much about their own workings. Whether the result is right is checked anyway."""
    loggers = {
        each: each.level for each in map(logging.getLogger, ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"))
    }
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
