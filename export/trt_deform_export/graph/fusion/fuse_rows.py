"""Flattening a pyramid's maps, and picking a top-k's rows, with one plugin node each.

TensorRT reformats each map, transposes it and copies it into the result. It gives a gather to
Myelin, which takes the layers around it too, and runs them all in FP32 if the anchors are pinned.
"""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.errors import ExportError
from trt_deform.formats.float_types import RESHAPES
from trt_deform.operators import nodes
from trt_deform_export.graph.analysis.probes import Probe, at_few_sizes
from trt_deform_export.graph.ir.editor import Editor, is_pinned, made_by, unpinned
from trt_deform_export.graph.ir.plugin_nodes import add_plugin

from .fuse_norms import fusable


def fuse_rows(e: Editor) -> None:
    """It runs after pinning, and a pinned node's plugin is pinned."""
    rules = {"Concat": _flattened, "GatherElements": _gathered, "Gather": _indexed}
    for node in fusable(e, *rules):
        info = e.inferred[node.outputs[0]]
        if info.is_float and (len(info.dims) == 3 or node.op == "Gather"):
            # One that is beyond the plugin's limits stays as it is.
            with e.naming(unpinned(node.name)), suppress(ExportError):
                result = rules[node.op](e, node)
                if result and (shaped := e.reshape_to(result, info.dims, [result])):
                    e.replace(node.outputs[0], shaped)
                    if is_pinned(node):
                        e.rename(result.inputs[0], nodes.FP32_PREFIX + result.inputs[0].name)
                    e.settle()
    e.tidy()


def _flattened(e: Editor, join: gs.Node) -> gs.Tensor | None:
    maps, pixels = {}, []
    for index, part in enumerate(join.inputs):
        swap = made_by(part, "Transpose")
        view = swap and made_by(swap.inputs[0], *RESHAPES)
        if not (swap and view) or list(swap.attrs.get("perm", ())) != [0, 2, 1]:
            return None
        (batch, count, channels), dims = e.inferred[part].dims, e.inferred[view.inputs[0]].dims
        if not isinstance(count, int) or len(dims) != 4 or dims[:2] != (batch, channels):
            return None
        maps[f"x{index}"] = view.inputs[0]
        pixels.append(count)
    if join.attrs["axis"] not in (1, -2) or not isinstance(channels, int):
        return None
    return add_plugin(e, nodes.FLATTEN_MAPS, maps, pixels=tuple(pixels)).output


def _gathered(e: Editor, gather: gs.Node) -> gs.Tensor | None:
    """A top-k's indices are never negative, which would count from the end."""
    (x, indices), repeat = gather.inputs, made_by(gather.inputs[1], "Expand", "Tile")
    column = repeat and made_by(repeat.inputs[0], *RESHAPES)
    if not column or not made_by(rows := column.inputs[0], "TopK"):
        return None
    data, wanted = e.inferred[x].dims, e.inferred[indices].dims
    whole = data[::2] == wanted[::2] and e.inferred[rows].dims == wanted[:2]
    if not whole or gather.attrs.get("axis", 0) not in (1, -2):
        return None
    if e.inferred[column.outputs[0]].dims != (*wanted[:2], 1):
        return None
    # Anchors are the same for each image.
    expand = made_by(x, "Expand")
    if expand and e.inferred[expand.inputs[0]].dims == (1, *data[1:]):
        x = expand.inputs[0]
    elif isinstance(x, gs.Constant) and (x.values == x.values[:1]).all():
        x = e.constant(x.values[:1], x.name)
    return add_plugin(e, nodes.GATHER_ROWS, {"x": x, "rows": rows}).output


def _indexed(e: Editor, gather: gs.Node) -> gs.Tensor | None:
    """`x[images, rows]` and `anchors[:, rows]`, for a top-k's flattened indices."""
    (x, indices), axis = gather.inputs, gather.attrs.get("axis", 0)
    add = made_by(indices, "Add")
    flat, *starts = add.inputs if add else [indices]
    view = made_by(flat, *RESHAPES)
    if not (view and (best := made_by(rows := view.inputs[0], "TopK"))):
        return None
    scores, data = e.inferred[best.inputs[0]].dims, e.inferred[x].dims
    if len(scores) != 2 or best.attrs.get("axis", -1) not in (1, -1) or len(data) != axis + 2:
        return None
    (batch, count), width = scores, data[-1]
    if not (isinstance(count, int) and isinstance(width, int)):
        return None

    def are_first_rows(probe: Probe) -> bool:
        given, shape = probe.inferred[starts[0]].value, probe.shape(rows)
        if given is None or not shape:
            return False
        return np.array_equal(given, np.repeat(np.arange(shape[0]) * count, shape[1]))

    if starts:
        fits = data == (batch * count, width) and all(map(are_first_rows, at_few_sizes(e)))
    else:
        fits = data[:-1] in ((count,), (1, count))
    if not fits or len(e.inferred[indices].dims) != 1:
        return None
    inputs = {"x": e.reshape(x, -1, count, width), "rows": rows}
    return add_plugin(e, nodes.GATHER_ROWS, inputs).output
