"""Turning a graph's foreign nodes and GridSample attention into plugin nodes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Sequence

from trt_deform.errors import ExportError
from trt_deform.operators import nodes
from trt_deform_export.graph.core.editor import Editor, all_nodes
from trt_deform_export.graph.core.facts import is_standard
from trt_deform_export.graph.core.probes import Probe

from . import foreign, grid_attention


@dataclass
class RewriteReport:
    """What `rewrite` did, as lines of text. `target` is None if the file fits no target."""

    changed: list[str] = field(default_factory=list)
    fused: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    target: str | None = None
    warnings: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [] if self.changed else ["No node became a plugin node."]
        for title, items in (("Changed", self.changed), ("Fused", self.fused), ("Left", self.left)):
            lines += [f"{title}:", *(f"  {item}" for item in items)] if items else []
        return "\n".join(lines + self.notes + [f"Warning: {text}" for text in self.warnings])


def convert_foreign(editor: Editor, report: RewriteReport) -> None:
    for node in all_nodes(editor.graph):
        if node.op in foreign.OPS or (node.op == "GridSample" and editor.is_nested(node)):
            try:
                if editor.is_nested(node):
                    raise ExportError("it is inside an If or a Loop")
                foreign.convert(editor, node)
                report.changed.append(foreign.describe(node))
            except ExportError as reason:
                report.left.append(f"{foreign.describe(node)}: {reason.cause}")
        elif not is_standard(node, editor.opset) and node.domain != nodes.DOMAIN:
            report.left.append(f"{foreign.describe(node)}: it is no known deformable operator")
    editor.tidy()
    # Converting may have looked past a node that was converted later.
    editor.refresh()


def convert_grid_samples(editor: Editor, probes: Sequence[Probe], report: RewriteReport) -> None:
    handled: set[int] = set()
    for node in editor.find("GridSample"):
        if id(node) in handled:
            continue
        match = grid_attention.find(editor, node)
        group = match.samplers if match else [node]
        handled.update(map(id, group))
        what = foreign.describe(node) + (f" and {len(group) - 1} more" if group[1:] else "")
        try:
            if match is None:
                raise ExportError("its samples do not go into a weighted sum alone")
            grid_attention.convert(editor, match, probes)
            report.changed.append(what)
        except ExportError as reason:
            report.left.append(f"{what}: {reason.cause}")
        editor.settle()
    editor.tidy()
