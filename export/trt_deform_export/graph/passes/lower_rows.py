"""The copies that make rows, as standard ONNX."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.operators.rows import FlattenMaps, GatherRows
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.ir.plugin_nodes import Plugin


def lower_flatten_maps(e: Editor, plugin: Plugin, a: FlattenMaps) -> gs.Tensor:
    flat = (e.reshape(x, 0, 0, pixels) for x, pixels in zip(plugin.inputs.values(), a.pixels))
    return e.op("Concat", *(e.transpose(each, 0, 2, 1) for each in flat), axis=1)


def lower_gather_rows(e: Editor, plugin: Plugin, _: GatherRows) -> gs.Tensor:
    x, rows = plugin.inputs["x"], e.reshape(e.cast(plugin.inputs["rows"], np.int64), 0, 0, 1)
    rows = e.op("Max", e.op("Min", rows, e.op("Sub", e.size(x, 1), [1])), [0])
    for_each_image = e.op("Expand", x, e.join(e.size(rows, 0), 1, 1))
    columns = e.op("Tile", rows, e.join(1, 1, e.size(x, 2)))
    return e.op("GatherElements", for_each_image, columns, axis=1)
