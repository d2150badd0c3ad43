"""Standard ONNX on the CPU: whole models, and single nodes."""

from __future__ import annotations

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import Callable, Dict, Iterator, Mapping, Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from trt_deform.errors import ExportError, InputError, raise_if_exhausted
from trt_deform.formats.shapes import spell

from . import metadata, offload, weights
from .storage import input_slots, save_model, too_large

# Later versions add only data types, and onnxruntime refuses a version newer than its own.
_IR_VERSION = 10

Runner = Callable[[Mapping[str, ArrayLike]], Dict[str, np.ndarray]]


def typed_inputs(model: onnx.ModelProto, inputs: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    """The arrays that the model takes, in the types that it declares."""
    feeds = {}
    for name, slot in input_slots(model).items():
        if name not in inputs:
            raise InputError(f"The input {name!r} is missing; got {list(inputs)}.")
        if slot.dtype is None:
            raise ExportError(f"the input {name!r} is no tensor.")
        try:
            array = feeds[name] = np.asarray(inputs[name], slot.dtype, order="C")
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise InputError(f"The input {name!r} is no array of {slot.dtype}: {error}") from error
        wanted, got = array.shape if slot.shape is None else slot.shape, array.shape
        if len(wanted) != len(got) or any(a not in (-1, b) for a, b in zip(wanted, got)):
            raise InputError(f"The input {name!r} must be {spell(wanted)}, got {spell(got)}.")
    metadata.check_size_rules(model, {name: array.shape for name, array in feeds.items()})
    return feeds


def standard_runner(model: onnx.ModelProto) -> Runner:
    """A model that has no plugin node, as a function of its inputs. All calls share a session."""
    model.ir_version = min(model.ir_version, _IR_VERSION)
    loaded, arrays = model, {}
    if any(map(offload.is_offloaded, model.graph.initializer)):
        loaded, arrays = weights.as_inputs(model), weights.arrays(model)
    threads = os.environ.get("OMP_NUM_THREADS", "")
    with _reporting(), tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        if too_large(loaded):
            save_model(loaded, path)
        source = str(path) if path.exists() else loaded.SerializeToString()
        session = _session(source, int(threads) if threads.isdigit() else 0)

    def run(inputs: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
        feeds = {**typed_inputs(model, inputs), **arrays}
        with _reporting():
            values = session.run(None, feeds)
        return {info.name: value for info, value in zip(model.graph.output, values)}

    return run


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError):
        raise
    except Exception as error:  # onnxruntime's exceptions share no narrower base
        raise_if_exhausted(error, "Cannot run the graph")
        reason = str(error).strip().partition("\n")[0]
        raise ExportError(f"onnxruntime fails with {reason}") from error


def run_node(
    node: gs.Node, inputs: Sequence[np.ndarray | None], opset: int
) -> list[np.ndarray] | None:
    """The outputs of a standard node, or None if it cannot be computed from these inputs."""
    arrays = [array for array in inputs if array is not None]
    try:
        # A session takes a millisecond to start, and a traced model has thousands of these nodes.
        if node.op == "Concat":
            return [np.concatenate(arrays, node.attrs["axis"])]
        if node.op == "Gather":
            return [np.asarray(np.take(arrays[0], arrays[1], axis=node.attrs.get("axis", 0)))]
        if node.op == "Transpose":
            return [np.transpose(arrays[0], node.attrs.get("perm"))]
        proto = node_proto(node, [array is not None for array in inputs])
        feeds = {name: np.asarray(a, order="C") for name, a in zip(proto.input, inputs) if name}
        graph = helper.make_graph(
            [proto],
            "node",
            [onnx.ValueInfoProto(name=n, type=type_proto(a.dtype, None)) for n, a in feeds.items()],
            [onnx.ValueInfoProto(name=name) for name in proto.output],
        )
        opsets = [helper.make_opsetid("", opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        outputs = _session(model.SerializeToString(), 1).run(None, feeds)
    except Exception as error:  # as above
        raise_if_exhausted(error)
        return None
    return outputs if all(isinstance(output, np.ndarray) for output in outputs) else None


def node_proto(node: gs.Node, present: Sequence[bool]) -> onnx.NodeProto:
    """The node with its inputs named i0, i1, … and its outputs o0, o1, …"""
    attributes = {
        name: numpy_helper.from_array(value.values) if isinstance(value, gs.Constant) else value
        for name, value in node.attrs.items()
        if not (isinstance(value, list) and not value)
    }
    inputs = [f"i{index}" if given else "" for index, given in enumerate(present)]
    outputs = [f"o{index}" for index in range(len(node.outputs))]
    return helper.make_node(node.op, inputs, outputs, **attributes)


def type_proto(dtype: DTypeLike, shape: Sequence[int | str | None] | None) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(type_code(dtype), shape)


def type_code(dtype: DTypeLike) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _session(source: str | bytes, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # In the file's order, which frees each tensor sooner than the default does.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.intra_op_num_threads = threads
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False  # planning one is quadratic in the tensors that stay alive
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
