"""Turning a graph's foreign nodes, and its attention in standard ops, into plugin nodes."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Iterator, Sequence

import onnx_graphsurgeon as gs

from trt_deform.errors import ExportError
from trt_deform_export.graph.analysis.probes import Example, Probe
from trt_deform_export.graph.ir.dead_code import all_nodes
from trt_deform_export.graph.ir.editor import Editor

from . import decomposed_conv, foreign, gather_attention, grid_attention, reinterpret_offsets
from .foreign_node import describe
from .inner_pairs import bypassed
from .sample_flow import Flow

_MAX_NAMED = 3


@dataclass
class RewriteReport:
    """What `rewrite` did, as lines of text. `target` is None if no target takes the file."""

    changed: list[str] = field(default_factory=list)
    fused: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    target: str | None = None
    warnings: list[str] = field(default_factory=list)
    #: The outputs of the Q/DQ pairs that were inside attention.
    dropped: set[str] = field(default_factory=set, repr=False)

    def __str__(self) -> str:
        lines = [] if self.changed else ["No node became a plugin node."]
        for title, items in (("Changed", self.changed), ("Fused", self.fused), ("Left", self.left)):
            lines += [f"{title}:", *(f"  {item}" for item in items)] if items else []
        return "\n".join(lines + self.notes + [f"Warning: {text}" for text in self.warnings])


@contextmanager
def _reported(report: RewriteReport, group: Sequence[gs.Node]) -> Iterator[None]:
    """Report the nodes as changed, or as left with the reason that the block raises."""
    what = describe(group[0]) + (f" and {len(group) - 1} more" if group[1:] else "")
    try:
        yield
        report.changed.append(what)
    except ExportError as reason:
        report.left.append(f"{what}: {reason.cause}")


def convert_foreign(editor: Editor, examples: Sequence[Example], report: RewriteReport) -> None:
    unchecked = {node.name for node in editor.graph.nodes if foreign.reads_any_size(node)}
    for node in all_nodes(editor.graph):
        if node.op in foreign.OPS or (node.op == "GridSample" and editor.is_nested(node)):
            with _reported(report, [node]):
                if editor.is_nested(node):
                    raise ExportError("it is inside an If or a Loop")
                foreign.convert(editor, node)
        elif not editor.knows(node):
            report.left.append(f"{describe(node)}: it is no known deformable operator")
    editor.tidy()
    # Converting may have looked past a node that was converted later.
    editor.refresh()
    if unchecked:
        reinterpret_offsets.reinterpret_dynamic(editor, unchecked, examples[:1])


def convert_grid_samples(editor: Editor, probes: Sequence[Probe], report: RewriteReport) -> None:
    """Attention that samples with GridSample, and then what samples in other ways."""
    with bypassed(editor, report.dropped):
        _convert_samplers(editor, probes, report)
        _convert_gathers(editor, probes, report)
    if report.dropped:
        report.notes.append(
            f"Attention is computed in floating point, so {len(report.dropped)} Q/DQ pairs in it "
            "were dropped. The original is run without them too."
        )


def _convert_samplers(editor: Editor, probes: Sequence[Probe], report: RewriteReport) -> None:
    handled: set[int] = set()
    for node in editor.find("GridSample"):
        if id(node) in handled:
            continue
        match = grid_attention.find(editor, node)
        group = match.samplers if match else [node]
        handled.update(map(id, group))
        with _reported(report, [node, *group[1:]]):
            if match is None:
                raise ExportError("its samples do not go into a weighted sum alone")
            grid_attention.convert(editor, match, probes)
        editor.settle()
    editor.tidy()


def _convert_gathers(editor: Editor, probes: Sequence[Probe], report: RewriteReport) -> None:
    """Also warns of deformable convolutions that were decomposed into standard ops."""
    flow = Flow(editor)
    if layers := decomposed_conv.find(flow, probes[0]) if probes else []:
        report.warnings.append(_written_out(layers))
    for match in (matches := gather_attention.find(flow)):
        with _reported(report, match.samplers):
            gather_attention.convert(editor, flow, match, probes)
        editor.settle()
    if matches:
        editor.tidy()


def _written_out(layers: Sequence[gs.Node]) -> str:
    places = ", ".join(map(describe, layers[:_MAX_NAMED]))
    places += f" and {len(layers) - _MAX_NAMED} more" if layers[_MAX_NAMED:] else ""
    several = f"{len(layers)} deformable convolutions are"
    what = several if layers[1:] else "A deformable convolution is"
    return (
        f"{what} written out in standard ops, ending at {places}. rewrite does not convert that "
        "form. Export the model from PyTorch with trt-deform export, or with opset 19's DeformConv "
        "and rewrite that file."
    )
