"""What a finished model's checks need to know of it."""

from __future__ import annotations

from typing import Iterator

import onnx

from trt_deform.formats import float_types
from trt_deform_export.graph.ir import weights
from trt_deform_export.graph.ir.editor import Editor

from .shape_inference.symbolic import Dim


def is_fp16(model: onnx.ModelProto) -> bool:
    """Whether the graph computes mainly in FP16, so that its engine is an FP16 one."""
    types: dict[str, int] = {}

    def walk(graph: onnx.GraphProto) -> Iterator[float_types.Node]:
        types.update((info.name, info.type.tensor_type.elem_type) for info in graph.input)
        types.update((tensor.name, tensor.data_type) for tensor in graph.initializer)
        for node in graph.node:
            codes = [a.i for a in node.attribute if a.name in float_types.TYPE_ATTRIBUTES]
            codes += [a.t.data_type for a in node.attribute if a.HasField("t")]
            ends = tuple(node.output), tuple(node.input)
            yield float_types.Node(node.name, node.op_type, *ends, *codes[:1])
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from walk(attribute.g)

    return float_types.mainly_fp16(list(walk(model.graph)), types)


def unordered_outputs(model: onnx.ModelProto) -> list[str]:
    """The outputs whose rows along axis 1 follow a top-k, and so may be reordered by rounding.

    For a graph that only TensorRT can run. For any other, `Orders` finds out more from a run.
    """
    editor = Editor(weights.as_inputs(model))
    counts: dict[str, set[Dim | None]] = {}
    for node in editor.graph.nodes:
        if node.op == "Shape":
            continue
        found = {count for tensor in node.inputs for count in counts.get(tensor.name, ())}
        counts.update((tensor.name, found) for tensor in node.outputs)
        if node.op == "TopK":
            shape = editor.inferred[node.outputs[1]].shape
            found.add(shape[node.attrs.get("axis", -1)] if shape else None)
    unordered = []
    for output in editor.graph.outputs:
        shape, found = editor.inferred[output].shape, counts.get(output.name, set())
        rows = shape[1] if shape and len(shape) > 1 else None
        # Rows or a k that are not static may be the same number.
        vague = not all(isinstance(count, int) for count in (rows, *found))
        if found and (shape is None or len(shape) > 1) and (vague or rows in found):
            unordered.append(output.name)
    return unordered
