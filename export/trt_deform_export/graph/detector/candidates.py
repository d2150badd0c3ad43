"""Making one table of candidates for the decoding node, where a network's outputs are no head's.

A row is a box's corners in the network's pixels, its score and its label. The table is made after
the network has been checked, since rounding changes which rows it has, and their order.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Iterator, Mapping, TypeVar

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trt_deform.operators.decode import HEADS, Decode
from trt_deform_export.graph.ir.editor import Editor, made_by
from trt_deform_export.graph.ir.plugin_nodes import add_operator
from trt_deform_export.graph.passes.opsets import raised
from trt_deform_export.graph.precision.fp32_pins import BOXES, set_pins

#: The head that reads the table, and the table's name.
HEAD, TABLE = "yolo-end2end", "candidates"
#: With BOXES, the outputs that it is made of.
SCORES, LABELS, FACTORS = (f"candidate_{name}" for name in ("scores", "labels", "factors"))
_PARTS = (BOXES, SCORES, LABELS, FACTORS)
_OPSET = 13
#: Two scores tie if they differ by less than this share, a few ulps of FP32.
_TIE = 1e-6
_T = TypeVar("_T")


class Candidates(ABC):
    """How the table is made. The network's other outputs stay as they are."""

    def of_run(self, outputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """From the network's outputs for one frame."""
        return {TABLE: self._table(outputs).astype(np.float32), **_others(outputs)}

    def tied_at(self, outputs: Mapping[str, np.ndarray]) -> float:
        """The score up to which a tie decides which rows the table has."""
        return 0

    def attached(self, network: onnx.ModelProto) -> onnx.ModelProto:
        e = Editor(raised(network, _OPSET))
        outputs, earlier = {tensor.name: tensor for tensor in e.graph.outputs}, len(e.graph.nodes)
        with e.naming(TABLE):
            table = self._nodes(e, outputs)
        set_pins(e, e.graph.nodes[earlier:])
        if taken := e.graph.tensors().get(TABLE):
            taken.name = e.name(TABLE)
        table.name = TABLE
        e.set_outputs([table, *_others(outputs).values()])
        return e.close()

    @abstractmethod
    def _table(self, outputs: Mapping[str, np.ndarray]) -> np.ndarray: ...

    @abstractmethod
    def _nodes(self, e: Editor, outputs: Mapping[str, gs.Tensor]) -> gs.Tensor: ...


class Every(Candidates):
    """A row for each of SCORES [N, ...], with corners in BOXES [N, ..., 4].

    Without LABELS, the last axis of the scores is that of the classes.
    """

    def _table(self, outputs: Mapping[str, np.ndarray]) -> np.ndarray:
        scores = outputs[SCORES]
        labels = outputs[LABELS] if LABELS in outputs else np.indices(scores.shape)[-1]
        return np.concatenate([outputs[BOXES], np.stack([scores, labels], -1)], -1).reshape(
            1, -1, 6
        )

    def _nodes(self, e: Editor, outputs: Mapping[str, gs.Tensor]) -> gs.Tensor:
        scores, labels = outputs[SCORES], outputs.get(LABELS)
        if labels is None:
            classes = np.arange(e.inferred[scores].numbers[-1], dtype=np.float32)
            labels = e.op("Expand", classes, e.op("Shape", scores))
        parts = (outputs[BOXES], 4), (scores, 1), (labels, 1)
        columns = [e.reshape(e.cast(part, np.float32), 0, -1, size) for part, size in parts]
        return e.op("Concat", *columns, axis=2)


@dataclass(frozen=True)
class BestOfLevels(Candidates):
    """The best pairs of an anchor and a class on each level of a pyramid.

    Each level has SCORES [N, anchors, classes], and BOXES [N, anchors, 4] as centres and sizes,
    under these names and its number. Any FACTORS [N, anchors] scale the scores of those chosen.
    """

    #: On each level.
    most: int
    #: Which a score must exceed before its factor.
    threshold: float
    #: Whether a box without area loses its score, once it is chosen.
    drops_empty: bool

    def tied_at(self, outputs: Mapping[str, np.ndarray]) -> float:
        ranked = [np.sort(scores, None)[::-1] for scores, *_ in _levels(outputs)]
        edges = [each[self.most - 1 : self.most + 1] for each in ranked if len(each) > self.most]
        tied = [(1 + _TIE) * last for last, beyond in edges if last <= (1 + _TIE) * beyond]
        tied = [score for score in tied if score > self.threshold]
        return min(float(max(tied, default=0)), 1)

    def _chooser(self, anchors: int, classes: int) -> Decode:
        most = min(self.most, anchors * classes)
        return Decode(
            head=HEADS.index("detr"), parts=2, threshold=self.threshold, max_detections=most
        )

    def _table(self, outputs: Mapping[str, np.ndarray]) -> np.ndarray:
        tables = []
        for scores, boxes, factors in _levels(outputs):
            chooser = self._chooser(*scores.shape[1:])
            boxes, scores, labels, _, rows = chooser.reference(chooser.by_role([scores, boxes]))
            if factors is not None:
                scores = scores * factors[0, rows.astype(int)]
            if self.drops_empty:
                scores = scores * (boxes[..., 2:] > boxes[..., :2]).all(2)
            tables.append(np.dstack([boxes, scores, labels]))
        return np.hstack(tables)

    def _nodes(self, e: Editor, outputs: Mapping[str, gs.Tensor]) -> gs.Tensor:
        chosen = []
        for scores, boxes, factors in _levels(outputs):
            chooser = self._chooser(*e.inferred[scores].numbers[-2:])
            cast = made_by(scores, "Cast")  # the node reads FP16 scores as they are
            node = add_operator(e, chooser, [cast.inputs[0] if cast else scores, boxes]).node
            boxes, scores, labels, _, rows = node.outputs
            if factors is not None:
                scores = e.op("Mul", scores, e.op("GatherElements", factors, rows, axis=1))
            chosen.append((boxes, scores, labels))
        boxes, scores, labels = (e.op("Concat", *levels, axis=1) for levels in zip(*chosen))
        scores, labels = (e.reshape(e.cast(each, np.float32), 0, 0, 1) for each in (scores, labels))
        if self.drops_empty:
            sides = e.op("Sub", e.slice(boxes, 2, 2, 4), e.slice(boxes, 2, 0, 2))
            scores = e.op("Mul", scores, e.step(e.along("ReduceMin", sides, [2])))
        return e.op("Concat", boxes, scores, labels, axis=2)


def _levels(outputs: Mapping[str, _T]) -> Iterator[tuple[_T, _T, _T | None]]:
    for level in (name[len(SCORES) :] for name in outputs if name.startswith(SCORES)):
        yield outputs[SCORES + level], outputs[BOXES + level], outputs.get(FACTORS + level)


def _others(outputs: Mapping[str, _T]) -> dict[str, _T]:
    return {name: each for name, each in outputs.items() if not name.startswith(_PARTS)}
