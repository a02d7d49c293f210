"""A bundle as one `.onnx` or `.pt2` file, which is first checked against it, or as a folder. Each gets a model card."""

import hashlib
import importlib.util
import logging
import statistics
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from calib_lightning.analysis import measure_in_run
from calib_lightning.base import (
    OutputFolder,
    Settings,
    UserError,
    as_utf8,
    copy_model,
    error_in_one_line,
    format_bytes,
    log,
    replacing_atomically,
    write_text,
)
from calib_lightning.bundles.card import ExportedFile, model_card
from calib_lightning.bundles.graph import (
    SCORE_NAMES,
    TOLERANCE,
    Decider,
    Rules,
    Runner,
    Scorer,
    WholeModel,
    example_images,
    largest_gap,
)
from calib_lightning.bundles.served import ServedPredictor
from calib_lightning.bundles.trial import TrialImages, run_trial
from calib_lightning.models import device_of
from calib_lightning.runs import Evidence, Manifest, RunFolder, read_manifest, write_manifest

_SUFFIXES = (".onnx", ".pt2")
_TIMING_SECONDS = 1.0  # How long the latency is measured for, within the two limits below.
_FEWEST_TIMED_RUNS = 3
_MOST_TIMED_RUNS = 50


class ExportSettings(Settings):
    """The settings `export.*`."""

    outputs: Literal["basic", "all"] = "basic"
    quantize: Literal["int8"] | None = None


def is_single_file(out: Path) -> bool:
    """Tell whether `out` names an `.onnx` or `.pt2` file, and not a bundle's folder."""
    return out.suffix.lower() in _SUFFIXES


def check_export(out: Path, settings: ExportSettings, threshold: float | None, has_images: bool) -> None:
    """Refuse an export that could not be written, before any work."""
    is_onnx = out.suffix.lower() == ".onnx"
    if threshold is not None and not is_single_file(out):
        raise UserError("threshold= is for an out= that ends in .onnx or .pt2: a bundle keeps its own")
    if settings.outputs == "all" and not is_single_file(out):
        raise UserError("export.outputs is for an out= that ends in .onnx or .pt2: a bundle has them all")
    if settings.quantize and not is_onnx:
        raise UserError("export.quantize is for an out= that ends in .onnx")
    if settings.quantize and not has_images:
        raise UserError("export.quantize needs images to check the file on: give input=, labelled for a promise")
    if has_images and not settings.quantize:
        raise UserError("an export takes images only under export.quantize=int8: set that, or leave input= out")
    if is_single_file(out) and out.exists():
        raise UserError(f"{out} exists: choose another out=")
    if is_onnx and not all(map(importlib.util.find_spec, ("onnxscript", "onnxruntime"))):
        raise UserError("exporting to ONNX needs the onnx extra: pip install onnx onnxscript onnxruntime")


def find_evidence(manifest: Manifest, folder: Path | None) -> Evidence | None:
    """Return what was measured of a bundle: what it holds, or else what the run around its `folder` has recorded."""
    if manifest.evidence or folder is None:
        return manifest.evidence
    run = RunFolder(folder.resolve().parent.parent)
    if not run.records.predictors():
        return None
    try:
        return measure_in_run(manifest, run)
    except UserError as error:  # The bundle itself is whole.
        log.warning("the model card has no results, since %s", error)
        return None


def write_folder_card(folder: Path, evidence: Evidence | None) -> None:
    """Give a bundle that has just been written into an empty folder its evidence and its README.md."""
    manifest = read_manifest(folder).model_copy(update={"evidence": evidence})
    write_manifest(folder, manifest)
    write_text(folder / "README.md", model_card(manifest))


def export_file(
    predictor: ServedPredictor,
    evidence: Evidence | None,
    out: Path,
    settings: ExportSettings,
    threshold: float | None,
    unknown_rate: float,
    images: TrialImages | None,
) -> None:
    """Write the predictor as one file, with its card. Given `images` to try it on, the file is quantised."""
    if device_of(predictor).type != "cpu":
        predictor = copy_model(predictor).cpu()
    manifest = predictor.manifest.model_copy(update={"evidence": evidence})
    predictor = ServedPredictor(predictor, manifest, predictor.reference, predictor.trained_on)
    rules = Rules.of(predictor, settings.outputs == "all", threshold, unknown_rate)
    scorer = Scorer(predictor, with_novelty=rules.novelty_threshold is not None)
    log.info("Tracing %d %s through a network.", predictor.passes, "passes" if predictor.passes > 1 else "pass")
    findings: list[str] = []
    with _silence_exporters(), replacing_atomically(out) as partial:
        if images:
            rules, findings = _save_int8(scorer, rules, images, partial)
        else:
            run = (_save_onnx if out.suffix.lower() == ".onnx" else _save_pt2)(scorer, rules, partial)
            gap = _require_agreement(run, scorer, rules, out.suffix)
            latency = _time(run, rules)
            log.info("It agrees with the bundle to %.1e. Latency: %s for one image, on this CPU.", gap, latency)
    for sentence in findings:
        log.info("%s", sentence)
    rules.announce()
    log.info("Model: %s (%s)", out, format_bytes(out.stat().st_size))
    _write_file_card(out, rules, findings, is_measured=images is None or images.are_labelled)


def _write_file_card(out: Path, rules: Rules, quantisation: Sequence[str], is_measured: bool) -> None:
    """Write the card beside its file, unless a card or notes of the user's own are in the way."""
    with out.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    described = ExportedFile(
        suffix=out.suffix.lower(),
        size=out.stat().st_size,
        sha256=sha256,
        outputs=rules.outputs,
        promises=rules.promises,
        threshold=rules.threshold,
        unknown_rate=None if rules.novelty_threshold is None else rules.unknown_rate,
        quantisation=quantisation,
        is_measured=is_measured,
    )
    has_namesake = any(out.with_suffix(suffix).exists() for suffix in _SUFFIXES if suffix != described.suffix)
    name = f"{out.name if has_namesake else out.stem}.md"  # The namesake's card must stay its own.
    folder = OutputFolder(out.parent)
    with folder.locked():
        if folder.offer(name, as_utf8(model_card(rules.predictor.manifest, described))):
            log.info("Model card: %s", out.with_name(name))


def _save_pt2(scorer: Scorer, rules: Rules, path: Path) -> Runner:
    """Write a `.pt2` file, and return a function that runs what was written."""
    program = _trace(WholeModel(scorer, rules), [_example_pixels(rules, 2)])
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)  # It would give away the user's paths, and lines of source.
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files=rules.metadata())
    with path.open("rb") as file:
        return torch.export.load(file).module()


def _save_onnx(scorer: Scorer, rules: Rules, path: Path) -> Runner:
    """Write an `.onnx` file, and return a function that runs what was written."""
    from calib_lightning.bundles import onnx_files  # It needs the onnx extra.

    onnx_files.require_room(_weight_bytes(scorer))
    program = _trace(WholeModel(scorer, rules), [_example_pixels(rules, 2)])
    model = onnx_files.convert(program, ["pixels"], rules.outputs)
    path.write_bytes(onnx_files.serialise(model, rules.metadata()))
    return onnx_files.open_session(path.read_bytes())


def _save_int8(scorer: Scorer, rules: Rules, images: TrialImages, path: Path) -> tuple[Rules, list[str]]:
    """Write an `.onnx` file with int8 weights. Return the rules that it holds, and sentences on how it did.

    The scorer is quantised and tried first. Its rules are joined on afterwards, so the file holds the very graph whose
    outputs they were certified on.
    """
    from calib_lightning.bundles import onnx_files  # It needs the onnx extra.

    onnx_files.require_room(_weight_bytes(scorer))
    pixels = _example_pixels(rules, 2)
    model = onnx_files.convert(_trace(scorer, [pixels]), ["pixels"], SCORE_NAMES)
    exact_bytes = model.ByteSize()
    exact = onnx_files.open_session(model.SerializeToString())
    _require_agreement(lambda batch: rules(*exact(batch)), scorer, rules, ".onnx")

    onnx_files.quantise_weights(model)
    quantised = onnx_files.open_session(model.SerializeToString())
    final_rules, findings = run_trial(rules, exact, quantised, images)
    decider = onnx_files.convert(_trace(Decider(final_rules), quantised(pixels)), SCORE_NAMES, final_rules.outputs)
    path.write_bytes(onnx_files.serialise(onnx_files.join(model, decider), final_rules.metadata("int8")))
    run = onnx_files.open_session(path.read_bytes())
    _require_agreement(run, quantised, final_rules, ".onnx")
    on_cost = (
        f"With int8 weights it takes {format_bytes(path.stat().st_size)}, against {format_bytes(exact_bytes)} in "
        f"float32. One image takes {_time(run, rules)}, against {_time(exact, rules)}, on the CPU that exported it."
    )
    return final_rules, [on_cost, *findings]


@torch.no_grad()
def _trace(module: nn.Module, inputs: Sequence[Tensor]) -> ExportedProgram:
    """Trace the module into a graph that takes any number of images."""
    module(*inputs)  # Whatever a layer makes on its first call is then a constant.
    shapes = [{0: Dim.DYNAMIC} for _ in inputs]  # type: ignore[attr-defined]
    try:
        return torch.export.export(module, tuple(inputs), dynamic_shapes=shapes)
    except Exception as error:  # A user's code can meet a symbolic size with any error.
        raise UserError(
            "the model cannot be traced for any number of images, as happens if its code branches on values or calls "
            "len() of a batch. An out= with no suffix gives a bundle, which can hold it "
            f"({error_in_one_line(error):.200})"
        ) from error


def _require_agreement(run: Runner, scorer: Runner, rules: Rules, suffix: str) -> float:
    """Return the `largest_gap` of a file, or refuse the file if that is too large."""
    gap = largest_gap(run, scorer, rules)
    if not gap <= TOLERANCE:
        problem = f"the exported model's answers differ from the bundle's by {gap:.2g}, so no file was written"
        raise UserError(f"{problem}: export to .pt2 instead" if suffix.lower() == ".onnx" else problem)
    return gap


def _example_pixels(rules: Rules, count: int) -> Tensor:
    return example_images(rules.predictor.preprocessing.shape, count)


def _weight_bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


@torch.no_grad()
def _time(run: Runner, rules: Rules) -> str:
    """Time an exported file on one image, and return the median in words."""
    pixels = _example_pixels(rules, 1)
    times: list[float] = []
    while len(times) < _FEWEST_TIMED_RUNS or (sum(times) < _TIMING_SECONDS and len(times) < _MOST_TIMED_RUNS):
        start = time.perf_counter()
        run(pixels)
        times.append(time.perf_counter() - start)
    milliseconds = 1000 * statistics.median(times)
    return f"{milliseconds:,.0f} ms" if milliseconds >= 10 else f"{milliseconds:.2g} ms"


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
