"""A bundle as one `.onnx` or `.pt2` file, which is checked against the bundle before it gets its name."""

import importlib.util
import logging
import os
import statistics
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.export import ExportedProgram

from calib_lightning.base.errors import UserError, one_line, storage_error
from calib_lightning.bundles.graph import OUTPUTS, TOLERANCE, Decider, Runner, largest_gap, trace
from calib_lightning.runtime.resources import format_bytes
from calib_lightning.store.files import replacing

SUFFIXES = (".onnx", ".pt2")
ONNX_BYTES = 2**31 - 2**26  # A protocol buffer's limit, less room for the graph.
_OPSET, _TIMED_FOR, _MOST_TIMED = 18, 1.0, 50
_TRY_PT2 = "export to .pt2 instead"


@dataclass(frozen=True)
class Exported:
    gap: float
    seconds: float  # For one image, on this machine's CPU.


def check_destination(out: Path) -> None:
    if out.exists():
        raise UserError(f"{out} exists: choose another out=")
    if out.suffix.lower() == ".onnx" and not all(map(importlib.util.find_spec, ("onnxscript", "onnxruntime"))):
        raise UserError("exporting to ONNX needs the onnx extra: pip install onnx onnxscript onnxruntime")


def export_file(decider: Decider, out: Path) -> Exported:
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
        return Exported(gap, _latency(run, decider.examples(1)))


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
