"""A model's large constants apart from its graph, so that copying the graph does not copy them.

With its weights as graph inputs, a model can be edited, converted and run like any other.
"""

from __future__ import annotations

import math
from typing import Dict, TypeVar

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper

from trt_deform.operators.nodes import CHAIN

from . import offload

#: Fewer elements than this cost little to copy, and shape inference may need their values.
LARGE = 1 << 12

Weights = Dict[str, np.ndarray]
_Message = TypeVar("_Message", onnx.ModelProto, onnx.GraphProto)


def stored(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    """The main graph's large floats, from initializers and from Constant nodes.

    Not a chain's vectors, without which it cannot be lowered.
    """
    found = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Constant" and not node.domain and len(node.output) == 1:
            found.update((node.output[0], a.t) for a in node.attribute if a.name == "value")
    kept = {info.name for info in model.graph.output}
    kept.update(name for n in model.graph.node if n.op_type == CHAIN for name in n.input[-1:])
    return {
        name: t
        for name, t in found.items()
        if t.data_type in offload.FLOATS and math.prod(t.dims) >= LARGE and name not in kept
    }


def arrays(model: onnx.ModelProto) -> Weights:
    """What `as_inputs(model)` must be given besides the model's own inputs."""
    return {name: offload.array(tensor) for name, tensor in stored(model).items()}


def as_inputs(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that shares no memory with `model`, with the weights as its last graph inputs."""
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


def export(graph: gs.Graph) -> onnx.ModelProto:
    """The graph as a model. Each weight is moved there, and the graph is of no use afterwards.

    graphsurgeon's exporter would hold three copies of each, so it is given empty ones.
    """
    values = {}
    for tensor in _separable(graph):
        values[tensor.name], tensor.values = tensor.values, np.empty(0, tensor.dtype)
    model = gs.export_onnx(graph, do_type_check=False, opset_imports=[])
    for proto in model.graph.initializer:
        if proto.name in values:
            proto.dims[:] = values[proto.name].shape
            offload.fill(proto, values.pop(proto.name))
    return model


def export_as_inputs(graph: gs.Graph) -> tuple[onnx.ModelProto, Weights]:
    """The graph as a model with its weights as graph inputs, and the graph's arrays for those."""
    large, inputs = [(t, t.values, t.data_location) for t in _separable(graph)], graph.inputs
    graph.inputs = inputs + [t.to_variable(t.dtype, t.shape) for t, _, _ in large]
    model = gs.export_onnx(graph, do_type_check=False, opset_imports=[])
    graph.inputs = inputs
    for tensor, values, location in large:
        tensor.to_constant(values).data_location = location
    return model, {tensor.name: values for tensor, values, _ in large}


def _separable(graph: gs.Graph) -> list[gs.Constant]:
    """The weights that are no graph output, no chain's vectors, and that no subgraph reads."""
    bound = {id(tensor) for tensor in graph.outputs}
    bound.update(id(t) for node in graph.nodes if node.op == CHAIN for t in node.inputs[-1:])
    for subgraph in graph.subgraphs(recursive=True):
        bound.update(map(id, subgraph.tensors().values()))
    return [t for t in graph.tensors().values() if is_large(t) and id(t) not in bound]


def is_large(tensor: gs.Tensor) -> bool:
    constant = isinstance(tensor, gs.Constant) and math.prod(tensor.shape) >= LARGE
    return constant and tensor.dtype in (np.float16, np.float32, np.float64)


def _without(message: _Message, *names: str) -> _Message:
    return type(message)(**{f.name: v for f, v in message.ListFields() if f.name not in names})
