"""Fusing into each plugin node the nodes around it. Each fusion is confirmed numerically."""

from __future__ import annotations

from typing import Callable, Optional, Sequence

from trt_deform.operators import nodes
from trt_deform_export.graph.analysis.input_search import confirming
from trt_deform_export.graph.analysis.probes import Probe
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.ir.plugin_nodes import Plugin, plugins

from . import epilogues, fuse_attn, fuse_conv

#: Edits the plugin and says what it fused, or gives None and leaves it.
_Fusion = Callable[[Plugin, Sequence[Probe]], Optional[str]]
#: An operator that is not here has none.
_FUSIONS: dict[str, tuple[_Fusion, ...]] = {
    nodes.CONV: (
        fuse_conv.sigmoid,
        fuse_conv.split,
        fuse_conv.merge_convolutions,
        fuse_conv.batch_norm,
        lambda plugin, _: epilogues.fuse_activation(plugin),
    ),
    nodes.MULTIVIEW: (fuse_attn.point_sum,),
    nodes.AGGREGATE: (fuse_attn.softmax,),
    nodes.ATTN: (fuse_attn.cancelling_layouts, fuse_attn.softmax, fuse_attn.locations),
}


def fuse_plugins(editor: Editor, probes: Sequence[Probe]) -> dict[str, list[str]]:
    """Returns what was fused into each node, by its name."""
    fused: dict[str, list[str]] = {}
    for plugin in plugins(editor):
        probes = confirming(editor, probes)
        plugin.store()
        for fusion in _FUSIONS.get(plugin.node.op, ()):
            with editor.naming(plugin.scope):
                what = fusion(plugin, probes)
            if what:
                fused.setdefault(plugin.node.name, []).append(what)
                plugin.store()
                editor.settle()
    editor.tidy()
    return fused
