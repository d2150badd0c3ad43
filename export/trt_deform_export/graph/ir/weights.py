"""A model's large constants apart from its graph, so that copying the graph does not copy them.

A *bare* model has an input in place of each. It can be edited, converted and run like any other.
"""

from __future__ import annotations

import math
from typing import Dict, TypeVar

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper

from . import stubs

#: Fewer elements than this cost little to copy, and shape inference may need their values.
LARGE = 1 << 12
_FLOATS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)

Weights = Dict[str, np.ndarray]
_Message = TypeVar("_Message", onnx.ModelProto, onnx.GraphProto)


def stored(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    """The main graph's large floats, from initializers and from Constant nodes."""
    found = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Constant" and not node.domain and len(node.output) == 1:
            found.update((node.output[0], a.t) for a in node.attribute if a.name == "value")
    outputs = {info.name for info in model.graph.output}
    return {
        name: tensor
        for name, tensor in found.items()
        if tensor.data_type in _FLOATS and math.prod(tensor.dims) >= LARGE and name not in outputs
    }


def arrays(model: onnx.ModelProto) -> Weights:
    """What `of(model)` must be given besides the model's own inputs."""
    return {name: stubs.array(tensor) for name, tensor in stored(model).items()}


def of(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that shares no memory with `model`, whose last inputs stand for the weights."""
    large, graph = stored(model), model.graph
    result = _without(model, "graph")
    result.graph.CopyFrom(_without(graph, "initializer", "input", "node"))
    result.graph.initializer.extend(t for t in graph.initializer if t.name not in large)
    result.graph.node.extend(n for n in graph.node if not any(o in large for o in n.output))
    result.graph.input.extend(info for info in graph.input if info.name not in large)
    result.graph.input.extend(
        helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
        for name, tensor in large.items()
    )
    return result


def hollow(graph: gs.Graph) -> tuple[onnx.ModelProto, Weights]:
    """The graph as a model whose large initializers are empty, and their values.

    graphsurgeon's exporter would hold three copies of each.
    """
    whole = {id(tensor) for tensor in graph.outputs}
    for subgraph in graph.subgraphs(recursive=True):
        whole.update(map(id, subgraph.tensors().values()))
    large = [t for t in graph.tensors().values() if is_large(t) and id(t) not in whole]
    values = {tensor.name: tensor.values for tensor in large}
    try:
        for tensor in large:
            tensor.values = np.empty(0, tensor.dtype)
        return gs.export_onnx(graph, do_type_check=False, opset_imports=[]), values
    finally:
        for tensor in large:
            tensor.values = values[tensor.name]


def fill(model: onnx.ModelProto, values: Weights) -> None:
    """Make a hollow model whole, taking the arrays out of `values` one at a time."""
    for tensor in model.graph.initializer:
        if tensor.name in values:
            tensor.dims[:] = values[tensor.name].shape
            stubs.fill(tensor, values.pop(tensor.name))


def strip(model: onnx.ModelProto, values: Weights) -> None:
    """Make a hollow model bare."""
    kept = [tensor for tensor in model.graph.initializer if tensor.name not in values]
    model.graph.input.extend(
        helper.make_tensor_value_info(tensor.name, tensor.data_type, values[tensor.name].shape)
        for tensor in model.graph.initializer
        if tensor.name in values
    )
    model.graph.ClearField("initializer")
    model.graph.initializer.extend(kept)


def is_large(tensor: gs.Tensor) -> bool:
    constant = isinstance(tensor, gs.Constant) and math.prod(tensor.shape) >= LARGE
    return constant and tensor.dtype in (np.float16, np.float32, np.float64)


def _without(message: _Message, *names: str) -> _Message:
    return type(message)(**{f.name: v for f, v in message.ListFields() if f.name not in names})
