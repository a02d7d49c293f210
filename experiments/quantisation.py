"""Compare onnxruntime's kinds of int8 quantisation on an exported float32 file.

    python experiments/quantisation.py BUNDLE model.onnx IMAGES [COUNT]

The first 32 images set the ranges of the static kinds, and the next COUNT judge every kind. `log-odds` is the RMS
change of the first class's log-odds. `batch` is their largest change between an image alone and among eight.
KIND=static in the environment tries only the kinds with that word in their names.
"""

import logging
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from calib_lightning import load
from calib_lightning.bundles import ReadingSettings, read_unlabelled
from calib_lightning.bundles.onnx_files import quantise_weights
from calib_lightning.data import to_unit

RANGE_IMAGES = 32


class Reader(quantization.CalibrationDataReader):
    def __init__(self, pixels):
        self.images = iter(pixels)

    def get_next(self):
        image = next(self.images, None)
        return None if image is None else {"pixels": image[None]}


def large_layers(model):
    sizes = {tensor.name: np.prod(tensor.dims) for tensor in model.graph.initializer}
    layers = [node for node in model.graph.node if node.op_type in ("Conv", "MatMul")]
    return [node.name for node in layers if sizes.get(node.input[1], 0) >= 4096]


def dynamic(model, out, _):
    quantization.quantize_dynamic(model, out, per_channel=True, nodes_to_quantize=large_layers(model))


def static(model, out, pixels, method):
    quantization.quantize_static(
        model,
        out,
        Reader(pixels),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=["Conv", "MatMul"],
        nodes_to_quantize=large_layers(model),
        calibrate_method=method,
    )


def blocks(model, out, _, size, level):
    quantiser = MatMulNBitsQuantizer(model, bits=8, block_size=size, is_symmetric=True, accuracy_level=level)
    quantiser.process()
    onnx.save(quantiser.model.model, out)


def weights_alone(model, out, _):
    quantise_weights(model)
    onnx.save(model, out)


KINDS = {
    "float32": lambda model, out, _: onnx.save(model, out),
    "dynamic": dynamic,
    "static, min-max": partial(static, method=quantization.CalibrationMethod.MinMax),
    "static, percentile": partial(static, method=quantization.CalibrationMethod.Percentile),
    "blocks of 32, int8 sums": partial(blocks, size=32, level=4),
    "blocks of 128, int8 sums": partial(blocks, size=128, level=4),
    "blocks of 128, float sums": partial(blocks, size=128, level=1),
    "weights alone (ours)": weights_alone,
}


def log_odds(session, pixels):
    probabilities = session.run(["probabilities"], {"pixels": pixels})[0].astype(np.float64)
    return np.log(probabilities[:, 0] / probabilities[:, 1:].sum(axis=1))


def main(bundle, file, images, count="100"):
    logging.disable(logging.WARNING)
    readable = read_unlabelled(images, load(bundle).manifest, ReadingSettings(), torch.device("cpu"))
    rows = np.random.default_rng(0).permutation(len(readable))[: RANGE_IMAGES + int(count)]
    pixels = to_unit(torch.cat(list(readable.batches(100)))[rows]).numpy()
    for_ranges, judged = pixels[:RANGE_IMAGES], pixels[RANGE_IMAGES:]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    expected = None
    for name, quantise in KINDS.items():
        if os.environ.get("KIND", "") not in name and expected is not None:
            continue
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "model.onnx")
            model = onnx.load(file)
            del model.graph.value_info[:]
            quantise(model, out, for_ranges[:8] if "percentile" in name else for_ranges)  # It keeps every activation.
            megabytes = out.stat().st_size / 1e6
            session = onnxruntime.InferenceSession(out, options, providers=["CPUExecutionProvider"])
        alone = []
        seconds = []
        for image in judged:
            start = time.process_time()
            alone.append(log_odds(session, image[None])[0])
            seconds.append(time.process_time() - start)
        expected = np.array(alone) if expected is None else expected
        print(
            f"{name:26} {megabytes:5.1f} MB {1000 * statistics.median(seconds):6.1f} ms  "
            f"log-odds {np.sqrt(np.mean((alone - expected) ** 2)):.3f} of {expected.std():.2f}  "
            f"batch {np.abs(log_odds(session, judged[:8]) - alone[:8]).max():.1e}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
