"""The part of a graph that the CPU can compute, and that gives the same result each time."""

from __future__ import annotations

import onnx
import onnx_graphsurgeon as gs

from trt_deform.operators import nodes
from trt_deform_export.graph.analysis.shape_inference.inference import is_standard
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.dead_code import inner_nodes, reads
from trt_deform_export.graph.ir.editor import Editor, unpinned


def upstream(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model up to its random nodes and other libraries' plugins; itself, if it has none.

    Its outputs are what those nodes read, as "node/input0", and any that does not depend on them.
    The passes keep such nodes' names, so these outputs mean the same before and after them.
    """
    e = Editor(model)

    def is_opaque(node: gs.Node) -> bool:
        return any(
            n.op in op_families.RANDOM or not (n.domain == nodes.DOMAIN or is_standard(n, e.opset))
            for n in (node, *inner_nodes(node))
        )

    unknown: set[str] = set()
    outputs = []
    for node in list(e.graph.nodes):
        if opaque := is_opaque(node):
            for index, tensor in enumerate(node.inputs):
                if tensor.name not in unknown and e.inferred[tensor].dtype is not None:
                    outputs.append(e.op("Identity", tensor))
                    outputs[-1].name = f"{unpinned(node.name)}/input{index}"
        if opaque or any(tensor.name in unknown for tensor in reads(node)):
            unknown.update(tensor.name for tensor in node.outputs if tensor.name)
    if not unknown:
        e.discard()
        return model
    e.set_outputs(outputs + [t for t in e.graph.outputs if t.name not in unknown])
    return e.close()
