"""Removing the transposes that cancel, even with reshapes between them."""

from __future__ import annotations

from trt_deform_export.graph.analysis.element_order import in_order, orders
from trt_deform_export.graph.ir.editor import Editor, is_pinned, unpinned


def cancel_transposes(e: Editor) -> set[str]:
    """Returns the scopes of the replaced nodes that had pins."""
    pinned: set[str] = set()
    for node in e.find("Transpose"):
        if not node.inputs or not e.inferred[node.outputs[0]].is_float:
            continue
        result = node.outputs[0]
        alike = [source for source, order in orders(e, result) if order == in_order(e, source)]
        with e.naming(scope := unpinned(node.name)):
            if alike[1:] and (new := e.reshape_to(alike[-1], e.inferred[result].dims, alike[-1:])):
                pinned.update([scope] * is_pinned(node))
                e.replace(result, new)
                e.settle()
    e.tidy()
    return pinned
