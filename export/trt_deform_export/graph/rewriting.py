"""Turning a model's foreign nodes and GridSample attention into plugin nodes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Sequence

import onnx

from trt_deform.errors import ExportError
from trt_deform.operators import nodes

from .core.editor import Editor, all_nodes
from .core.facts import is_standard
from .core.probes import Example, Probe, make_probes
from .fitting import targets
from .fusion.fusion import fuse_plugins
from .importers import foreign, grid_attention
from .passes.folding import fold
from .passes.opsets import raised
from .passes.precision import narrow_float64
from .pipeline import finish

# Slice, Clip and Resize take inputs rather than attributes from here on.
_OLDEST_OPSET = 11
_DEFAULT_TARGETS = ("jetpack5", "jetpack6", "jetpack7")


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


def rewrite_model(
    model: onnx.ModelProto, examples: Sequence[Example], target: str | None, fp16: bool
) -> tuple[onnx.ModelProto, RewriteReport, list[Example]]:
    """The new model, the report, and the inputs at whose shapes the changes were confirmed."""
    report = RewriteReport()
    editor = Editor(raised(model, _OLDEST_OPSET))
    narrow_float64(editor)
    _convert_foreign(editor, report)
    fold(editor)
    probes = make_probes(editor, examples)
    _convert_grid_samples(editor, probes, report)
    for name, parts in fuse_plugins(editor, probes).items():
        report.fused.append(f"{name}: {'; '.join(parts)}")
    if not probes:
        report.notes.append("Fusions that depend on shapes were not tried: give example inputs.")
    editor = _fitted(editor.model(), target, report)
    tried = [probe.example for probe in probes]
    # An invented shape repeats the given values, so it would measure nothing new.
    finish(editor, fp16, report.target, examples or tried)
    return editor.model(), report, tried


def _convert_foreign(editor: Editor, report: RewriteReport) -> None:
    outer = {id(node) for node in editor.graph.nodes}
    for node in all_nodes(editor.graph):
        if node.op in foreign.OPS or (node.op == "GridSample" and id(node) not in outer):
            try:
                if id(node) not in outer:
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


def _convert_grid_samples(editor: Editor, probes: Sequence[Probe], report: RewriteReport) -> None:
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
        editor.tidy()


def _fitted(model: onnx.ModelProto, target: str | None, report: RewriteReport) -> Editor:
    """Fitted to the target that was asked for, or else to the oldest default that it can be."""
    refusals = []
    for name in [target] if target else _DEFAULT_TARGETS:
        editor = Editor(model)
        try:
            targets.fit(editor, name)
        except ExportError as refusal:
            if target:
                raise
            refusals.append(refusal.cause)
        else:
            report.target = name
            report.notes += [f"The file is for {name} and later.", *refusals[-1:]]
            return editor
    report.notes.append(f"The file fits no target without other plugins: {refusals[-1]}")
    editor = Editor(model)
    targets.make_readable(editor)
    return editor
