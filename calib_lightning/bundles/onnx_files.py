"""ONNX models: converting a traced program, storing its weights as int8, joining two, and running one."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor
from torch.export import ExportedProgram

from calib_lightning.base import UserError, error_in_one_line, format_bytes, storage_error
from calib_lightning.bundles.graph import Runner

ONNX_BYTES = 2**31 - 2**26  # The most weights in an ONNX file: a protocol buffer's limit, less room for the graph.

_TRY_PT2 = "export to .pt2 instead"
_OPSET = 18
_FEWEST_QUANTISED_WEIGHTS = 4096  # A smaller layer would save next to nothing.
_LARGEST_INT8 = 127


def require_room(weight_bytes: int) -> None:
    """Refuse weights that one ONNX file cannot hold."""
    if weight_bytes > ONNX_BYTES:
        size = format_bytes(weight_bytes)
        raise UserError(f"the members take {size}, and one ONNX file holds 2 GB: {_TRY_PT2}, or choose fewer members")


def convert(program: ExportedProgram, inputs: Sequence[str], outputs: Sequence[str]) -> onnx.ModelProto:
    """Convert a traced program, and give its inputs and outputs these names."""
    with _refusing_what_onnx_lacks():
        converted = torch.onnx.export(
            program,
            opset_version=_OPSET,
            verbose=False,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_shapes=tuple({0: "N"} for _ in inputs),
        )
        assert converted is not None
        for node in converted.model.graph.all_nodes():
            node.metadata_props.clear()  # Their stack traces would give away the user's paths.
        weights = converted.model.graph.initializers.values()
        require_room(sum(weight.const_value.nbytes for weight in weights if weight.const_value))
        return converted.model_proto


def quantise_weights(model: onnx.ModelProto) -> None:
    """Store the weights w of each large convolution and linear layer as int8, with a scale s for each output channel.

        s = max |w| / 127,   q = round(w / s),   w ≈ q · s

    Activations stay in float32, so an image's answer depends neither on its batch nor on a CPU's integer instructions.
    A runtime folds the Cast and Mul into weights as it loads the file. It might fuse a DequantizeLinear into a kernel
    that rounds the activations too. experiments/quantisation.py compares the other kinds.
    """
    graph = model.graph
    axes = {node.input[1]: _output_axis(node) for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul")}
    for node in graph.node:  # Weights that several layers share are transposed in the graph, and not beforehand.
        if node.op_type == "Transpose" and node.output[0] in axes:
            axes[node.input[0]] = helper.get_node_attr_value(node, "perm")[axes[node.output[0]]]
    restoring_nodes = []
    for tensor in list(graph.initializer):
        name = tensor.name
        is_large = np.prod(tensor.dims) >= _FEWEST_QUANTISED_WEIGHTS
        if not (name in axes and is_large and tensor.data_type == TensorProto.FLOAT):
            continue
        weights = numpy_helper.to_array(tensor)
        other_axes = tuple(axis for axis in range(weights.ndim) if axis != axes[name] % weights.ndim)
        scales = np.abs(weights).max(other_axes, keepdims=True).clip(min=1e-30) / _LARGEST_INT8
        tensor.CopyFrom(numpy_helper.from_array(np.round(weights / scales).astype(np.int8), f"{name}.int8"))
        graph.initializer.append(numpy_helper.from_array(scales, f"{name}.scale"))
        restoring_nodes += [
            helper.make_node("Cast", [f"{name}.int8"], [f"{name}.float"], to=TensorProto.FLOAT),
            helper.make_node("Mul", [f"{name}.float", f"{name}.scale"], [name]),
        ]
    for node in restoring_nodes[::-1]:
        graph.node.insert(0, node)


def join(first: onnx.ModelProto, second: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model in which the `second` takes the `first`'s outputs, in order, and gives its own."""
    final_names = [output.name for output in second.graph.output]
    second = onnx.compose.add_prefix(second, "rules.")
    links = [(given.name, taken.name) for given, taken in zip(first.graph.output, second.graph.input, strict=True)]
    joined = onnx.compose.merge_models(first, second, links)
    for output, name in zip(joined.graph.output, final_names, strict=True):
        joined.graph.node.append(helper.make_node("Identity", [output.name], [name]))
        output.name = name
    return joined


def serialise(model: onnx.ModelProto, metadata: Mapping[str, str]) -> bytes:
    """Return the content of the model's file, with this metadata."""
    helper.set_model_props(model, dict(metadata))
    return model.SerializeToString()


def open_session(content: bytes) -> Runner:
    """Return a function that runs the content of an ONNX file on the CPU."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Importing onnxruntime would start its telemetry.
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # So that OMP_NUM_THREADS limits both.
    with _refusing_what_onnx_lacks():
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def run(pixels: Tensor) -> list[Tensor]:
        return [torch.from_numpy(output) for output in session.run(None, {"pixels": pixels.numpy()})]

    return run


def _output_axis(layer: onnx.NodeProto) -> int:
    """Return the axis of a layer's weights that counts its output channels."""
    is_transposed = any(attribute.name == "transB" and attribute.i for attribute in layer.attribute)
    return 0 if layer.op_type == "Conv" or is_transposed else -1


@contextmanager
def _refusing_what_onnx_lacks() -> Iterator[None]:
    """Turn any failure of the converter or the runtime into one line with a remedy."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Neither library's errors share a base class.
        cause = f"ONNX cannot hold this model ({error_in_one_line(error.__cause__ or error):.300}): {_TRY_PT2}"
        raise storage_error(error) or UserError(cause) from error
