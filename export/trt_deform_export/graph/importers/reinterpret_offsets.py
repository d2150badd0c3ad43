"""Reinterpreting offsets larger than the output, as DyHead gives DCNv2 those of a finer level.

mmcv checks no size: it reads the start of each image's values as if they had the output's shape.
The weights are trained that way, so cropping or resizing would be wrong.
"""

from __future__ import annotations

from typing import Collection, Mapping, Sequence

import onnx_graphsurgeon as gs

from trt_deform.operators import nodes
from trt_deform.operators.deform_conv import DeformConv
from trt_deform.operators.limits import NodeError
from trt_deform.operators.shapes import output_size
from trt_deform_export.graph.analysis.inputs import pyramids
from trt_deform_export.graph.analysis.probes import Example
from trt_deform_export.graph.analysis.shape_inference.inference import ShapeInference
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.ir.plugin_nodes import plugins

_Inputs = Mapping[str, gs.Tensor]


def exceeds_output(inferred: ShapeInference, inputs: _Inputs, conv: DeformConv) -> bool:
    """Whether the offset map is larger than the output, as far as the sizes are known."""
    x, offset, weight = (
        [size if isinstance(size, int) else None for size in inferred[inputs[role]].dims]
        for role in ("x", "offset", "weight")
    )
    if not len(x) == len(offset) == len(weight) == 4:
        return False
    pads = [sum(conv.padding[axis::2]) for axis in (0, 1)]
    try:
        sizes = [output_size(*a) for a in zip(x[2:], weight[1:3], conv.stride, pads, conv.dilation)]
    except NodeError:
        return False
    pairs = [(given, size) for given, size in zip(offset[2:], sizes) if given and size]
    # A finer level is smaller on no side. Any other mismatch is a fault of the node.
    return any(a > b for a, b in pairs) and all(a >= b for a, b in pairs)


def reinterpret(e: Editor, inputs: _Inputs, conv: DeformConv) -> dict[str, gs.Tensor]:
    """The offset and the mask, as mmcv reads them."""
    size = []
    for axis in (0, 1):
        taps = e.op("Sub", e.size(inputs["weight"], 1 + axis), [1])
        room = e.op("Add", e.size(inputs["x"], 2 + axis), [sum(conv.padding[axis::2]) - 1])
        room = e.op("Sub", room, e.op("Mul", taps, [conv.dilation[axis]]))
        size.append(e.op("Add", e.op("Div", room, [conv.stride[axis]]), [1]))
    found = {}
    for role in ("offset", "mask"):
        channels = e.size(inputs[role], 1)
        count = e.op("Mul", channels, e.op("Mul", *size))
        start = e.slice(e.reshape(inputs[role], 0, -1), 1, 0, count)
        found[role] = e.reshape(start, 0, channels, *size)
    return found


def reinterpret_dynamic(
    editor: Editor, sources: Collection[str], examples: Sequence[Example]
) -> None:
    """`reinterpret` for dynamic sizes, unless sample shapes show no need: it prevents fusions.

    `sources` are the names of the foreign nodes that read in this way, and have been converted.
    """
    sized = [ShapeInference(editor.opset, example) for example in [*examples, *pyramids(editor)]]
    for plugin in plugins(editor, nodes.CONV):
        inputs, conv = plugin.inputs, DeformConv.of(plugin.attrs)
        dims = [editor.inferred[inputs[role]].dims for role in ("x", "offset")]
        static = all(isinstance(size, int) for each in dims for size in each[2:])
        if static or plugin.scope.rpartition("/")[0] not in sources:
            continue
        found = [(exceeds_output(inferred, inputs, conv), inferred.faults) for inferred in sized]
        known = editor.inferred.faults.keys()
        sound = [needed for needed, faults in found if faults.keys() <= known]
        if any(sound) or not sound:
            with editor.naming(plugin.scope):
                inputs.update(reinterpret(editor, inputs, conv))
            plugin.store()
    editor.tidy()
    editor.refresh()
