"""Invented values for the inputs that say how a plugin node's pixels form levels."""

from __future__ import annotations

import math

import numpy as np

from trt_deform.operators import nodes
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.ir.plugin_nodes import plugins

from .probes import Example, Probe, ancestors, moves


def with_level_tables(editor: Editor, example: Example) -> Example:
    """`example` with levels that share the pixels evenly, where random sizes would fit nothing."""
    result, probe = dict(example), None
    for plugin in plugins(editor, nodes.ATTN, nodes.MULTIVIEW):
        shapes, maps = plugin.inputs["shapes"], plugin.node.inputs[0]
        for name in (t.name for t in ancestors(shapes, moves) if t.name in example):
            probe, table = probe or Probe(editor, example), example[name]
            if table.shape[-1:] != (2,) or not probe.shape(maps) or not probe.shape(shapes):
                continue
            # One table may serve every camera.
            pixels = probe.shape(maps)[1] * table.size // math.prod(probe.shape(shapes))
            count = table.size // 2
            if pixels < count:
                continue
            areas = np.diff(np.arange(count + 1) * pixels // count)
            result[name] = np.array(list(map(_sides, areas)), table.dtype).reshape(table.shape)
            starts = (areas.cumsum() - areas).reshape(table.shape[:-1])
            for other, array in example.items():
                if array.shape == starts.shape and array.dtype.kind == "i":
                    result[other] = starts.astype(array.dtype)
    return result


def _sides(area: int) -> tuple[int, int]:
    height = next(n for n in range(math.isqrt(area), 0, -1) if area % n == 0)
    return height, area // height
