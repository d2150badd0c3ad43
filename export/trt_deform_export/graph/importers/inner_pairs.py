"""Looking past Q/DQ pairs for attention, as onnxruntime's quantizer puts one after most nodes."""

from __future__ import annotations

import copy
from contextlib import contextmanager
from typing import Iterator

import onnx
import onnx_graphsurgeon as gs

from trt_deform.operators import nodes
from trt_deform_export.graph.analysis.probes import ancestors, moves
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import Editor, made_by


@contextmanager
def bypassed(e: Editor, dropped: set[str]) -> Iterator[None]:
    """Each activation's pair is an Identity in the block, and is put back if it is still needed.

    `dropped` gets the names of the other pairs' outputs.
    """
    pairs = {}
    for node in e.find("DequantizeLinear") if e.find("GridSample", "Floor") else ():
        first = made_by(node.inputs[0], "QuantizeLinear")
        if first and e.inferred[first.inputs[0]].value is None:
            dropped.add(name := node.outputs[0].name)
            pairs[name] = [(each.name, each.inputs[1:], each.attrs) for each in (first, node)]
            node.op, node.attrs, node.inputs = "Identity", {}, first.inputs[:1]
    if not pairs:
        yield
        return
    e.tidy()
    earlier = {node.name for node in e.find(nodes.ATTN)}
    yield
    added = [node for node in e.find(nodes.ATTN) if node.name not in earlier]
    before = {t.name for node in added for x in node.inputs for t in ancestors(x, moves)}
    quantized: dict[str, gs.Tensor] = {}
    for node in [node for node in e.find("Identity") if node.outputs[0].name in pairs]:
        (name, steps, attrs), (_, own, own_attrs) = pairs[node.outputs[0].name]
        if node.outputs[0].name in before and _is_rounded(e, node.inputs[0], steps, own):
            continue  # it would change nothing, and keep the plugin from taking in the layouts
        dropped.remove(node.outputs[0].name)
        if name not in quantized:
            quantized[name] = e.op("QuantizeLinear", node.inputs[0], *steps, **attrs)
            quantized[name].inputs[0].name = name
        node.op, node.attrs, node.inputs = "DequantizeLinear", own_attrs, [quantized[name], *own]
    e.tidy()


def without(model: onnx.ModelProto, dropped: set[str]) -> onnx.ModelProto:
    """A copy without those pairs, whose rounding would hide a fault of the new graph."""
    model = copy.deepcopy(model)
    makers = {name: node for node in model.graph.node for name in node.output}
    for node in (makers[name] for name in dropped & makers.keys()):
        if (first := makers.get(node.input[0])) and first.op_type == "QuantizeLinear":
            node.CopyFrom(
                onnx.helper.make_node("Identity", first.input[:1], node.output, node.name)
            )
    return model


def _is_rounded(e: Editor, tensor: gs.Tensor, *steps: list[gs.Tensor]) -> bool:
    """Whether it only moves the values of a pair with that one scale and zero point."""
    while (node := made_by(tensor, *op_families.LAYOUT - {"Concat"})) is not None:
        tensor = node.inputs[0]
    if (last := made_by(tensor, "DequantizeLinear")) is None:
        return False
    values = [[e.inferred[t].value for t in each] for each in (last.inputs[1:], *steps)]
    scalars = all(v is not None and v.size == 1 for each in values for v in each)
    return scalars and all(each == values[0] for each in values)
