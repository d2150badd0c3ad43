"""Whole detectors of version 1, whose steps around the network are standard ops.

Those nodes are known by their names. The description gives every setting but the layout of the
network's outputs, which the nodes that read them show.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trt_deform.comparison.compare import FP16_TOLERANCE, FP32_MOST, compare, compare_case
from trt_deform.errors import ExportError
from trt_deform.formats import detector
from trt_deform.formats.detector import OUTPUTS, Description
from trt_deform.formats.examples import Case
from trt_deform.formats.frames import inputs_for
from trt_deform.operators.arithmetic import overlaps
from trt_deform.operators.decode import Candidates, Decode
from trt_deform_export.graph import pipeline
from trt_deform_export.graph.analysis.traversal import consumers, downstream, upstream
from trt_deform_export.graph.importers.converting import RewriteReport
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import Editor, producer, unpinned
from trt_deform_export.graph.ir.wiring import Variable
from trt_deform_export.graph.precision.float_conversion import in_fp32
from trt_deform_export.graph.validation.checking import is_fp16

from . import reference
from .attach import attached
from .heads import Head
from .source import MASK

_BEFORE, _AFTER = "detector/before/", "detector/after/"
#: Its NMS saw only this many of the best boxes, and followed a chain for this many links.
_CANDIDATES, _ROUNDS = 1024, 16


class _Decode(Decode):
    """What version 1 chose."""

    def chosen(self, candidates: Candidates) -> list[int]:
        order = np.argsort(-candidates.scores, kind="stable")
        order = order[: max(self.max_detections, _CANDIDATES)]
        boxes, scores, labels, _ = (each[order] for each in candidates)
        beats = np.triu((overlaps(boxes, boxes) > self.iou) & (labels[:, None] == labels), 1)
        kept = np.ones(len(order), bool)
        for _ in range(_ROUNDS):
            kept = ~beats[kept].any(0)
        return list(order[kept & (scores > np.float32(self.threshold))][: self.max_detections])


def has_nms(config: Description) -> bool:
    """A YOLO's counts even if the description denies it, since that may be what was edited."""
    return config.head in ("yolo", "yolov5") or config.iou not in (None, 1)


def upgraded(
    old: onnx.ModelProto, config: Description, frames: Sequence[np.ndarray], report: RewriteReport
) -> tuple[onnx.ModelProto, list[Case]]:
    """The detector with the two plugin nodes, and what it must give for each frame.

    Raises ExportError unless the nodes that are cut out do what the description says.
    """
    network, head, fed = _network(old, config)
    config = replace(config, packed=config.frame_type == "uint8")
    run, exact = (
        pipeline.runner(in_fp32(old), [*fed, *head.outputs]),
        reference.decoder(head, config),
    )
    model = attached(network, head, config, 1, None, is_fp16(old))
    cases, corrected = [], 0
    for frame in frames:
        got = run({detector.INPUT: frame[None]})
        wanted = {4: reference.preprocess(frame, config), 3: reference.pixel_mask(frame, config)}
        results = compare(got, {name: wanted[got[name].ndim] for name in fed}, FP16_TOLERANCE)
        own = {**{name: got[name] for name in OUTPUTS}, "count": got["count"][None]}
        case = Case(inputs_for([frame], config), own, detector=config)
        placement = np.array([reference.placement(frame, config)])
        arrays = exact.by_role([*(got[name].astype(float) for name in head.outputs), placement])
        with np.errstate(over="ignore"):
            then = dict(zip(OUTPUTS, _Decode(**vars(exact)).reference(arrays)))
            now = dict(zip(OUTPUTS, exact.reference(arrays)))
        if faults := [r for r in results + compare_case(then, case, FP32_MOST) if not r.passed]:
            raise ExportError(f"its nodes do not do what its description says, as {faults[0]}")
        if not np.array_equal(then["scores"], now["scores"]):
            case.outputs = {name: now[name].astype(own[name].dtype) for name in OUTPUTS}
            corrected += 1
        cases.append(case)
    report.changed.append("the steps before and after the detector's network")
    if corrected:
        report.notes.append(
            f"The old NMS was wrong on {corrected} of {len(frames)} frames. There the boxes must "
            "be those of exact NMS on the old network's outputs."
        )
    if config.packed:
        report.notes.append("Its tensors are new; docs/detection.md describes them.")
    return model, cases


def _network(old: onnx.ModelProto, config: Description) -> tuple[onnx.ModelProto, Head, list[str]]:
    """The network alone, its head, and the old file's tensors that stood for its inputs."""
    e = Editor(old)
    before, after = (
        {id(node): node for node in e.graph.nodes if unpinned(node.name).startswith(scope)}
        for scope in (_BEFORE, _AFTER)
    )
    ours = before.keys() | after.keys()
    made = [tensor for node in before.values() for tensor in node.outputs]
    fed = [tensor for tensor in made if not ours.issuperset(map(id, tensor.outputs))]
    read = {id(t): t for node in after.values() for t in node.inputs if producer(t)}
    parts = [tensor for tensor in read.values() if id(producer(tensor)) not in ours]
    ranking = next((node for node in after.values() if node.op == "TopK"), None)
    image = Variable(e.name("image"), np.dtype("float32"), [1, 3, *config.size])
    mask = Variable(MASK, np.dtype("int64"), [1, *config.size])
    inputs = [{4: image, 3: mask}.get(len(e.inferred[tensor].dims)) for tensor in fed]
    if not (ranking and parts and image in inputs and all(inputs)):
        raise ExportError("the nodes before and after its network are not as they were written")

    scored = {id(node) for node in upstream(e, ranking.inputs[:1], lambda n: id(n) in after)}

    def role(part: gs.Tensor) -> tuple[bool, bool]:
        """Scores come first. A box's size is halved, and its shift is added."""
        readers = [node for node in part.outputs if id(node) in after]
        moves = downstream(readers, lambda node: node.op in op_families.LAYOUT)
        is_added = any(reader.op == "Add" for node in moves for reader in consumers(node))
        return scored.isdisjoint(map(id, readers)), is_added

    parts.sort(key=role)
    ops = {node.op for node in after.values()}
    head = Head(
        config.head,
        tuple(part.name for part in parts),
        shapes=(),
        classes=len(config.classes),
        logits=bool(ops & {"Sigmoid", "Softmax"}),
        transposed=len(parts) == 1 and "Transpose" in ops,
    )
    e.graph.inputs = [tensor for tensor in (image, mask) if tensor in inputs]
    e.set_outputs(parts)
    with e.naming(image.name):
        for tensor, source in zip(fed, inputs):
            e.replace(tensor, e.cast(source, e.inferred.dtype(tensor)))
    network = e.close()
    notes = {entry.key: entry.value for entry in old.metadata_props if entry.key != detector.KEY}
    onnx.helper.set_model_props(network, notes)
    return network, head, [tensor.name for tensor in fed]
