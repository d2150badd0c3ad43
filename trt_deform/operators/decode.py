"""From a detector's raw outputs to its best boxes: threshold, top-k and exact greedy NMS."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, NamedTuple, Sequence

import numpy as np

from .arithmetic import noise, overlaps, softmax
from .attributes import AttributeValue, attribute, mode
from .frame import Placement
from .limits import MAX_CHANNELS, MAX_ELEMENTS, MAX_FRAME_SIDE, MAX_SIDE, NodeError, within
from .shapes import InputShapes
from .spec import FP32, InputSpec, Operator, OutputSpec

#: In the order of their numbers in a node.
HEADS = ("detr", "detr-softmax", "detr-end2end", "centernet", "yolo", "yolov5", "yolo-end2end")
MAX_DETECTIONS = 16384
MAX_LABEL = 65535
#: In a cell's 3×3 window, by row and column. The first half comes before the cell.
NEIGHBOURS = [place for place in np.ndindex(3, 3) if place != (1, 1)]
_PARTS = {"detr": (1, 2), "detr-softmax": (2,), "centernet": (2, 3)}


class Candidates(NamedTuple):
    """Every box that a head offers for one image."""

    #: [n, 4], by their corners in the network's pixels.
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    #: The query, anchor or cell that each comes from.
    rows: np.ndarray


@dataclass(frozen=True)
class Decode(Operator):
    op = "TrtDeformDecode"
    is_deformable = False

    #: An index into HEADS.
    head: int = mode(len(HEADS) - 1)
    #: How many of the network's outputs it reads.
    parts: int = attribute(1, 1, 3)
    #: Whether a single table has a column for each box.
    transposed: int = mode()
    #: Whether the scores have yet to go through a sigmoid, or for detr-softmax a softmax.
    logits: int = mode()
    #: The height and the width of the network's input.
    size: tuple[int, ...] = attribute((1, 1), 1, MAX_FRAME_SIDE)
    #: Whether the network had a pixel mask, so that its whole input stands for the frame.
    masked: int = mode()
    threshold: float = attribute(0.0, 0, 1)
    #: 1 is no NMS.
    iou: float = attribute(1.0, 0, 1)
    max_detections: int = attribute(100, 1, MAX_DETECTIONS)
    clip: int = mode()

    @property
    def kind(self) -> str:
        return HEADS[self.head]

    @property
    def has_labels(self) -> bool:
        """Whether the network chooses the labels itself."""
        return self.kind.endswith("end2end")

    @property
    def first_score(self) -> int:
        """Its column in the first input."""
        return 0 if self.parts > 1 else 5 if self.kind == "yolov5" else 4

    def check_attributes(self) -> None:
        if self.parts not in _PARTS.get(self.kind, (1,)):
            raise NodeError(f"a {self.kind} head does not have {self.parts} parts")
        if self.transposed and self.parts > 1:
            raise NodeError("only a single table can be transposed")
        if self.logits and (self.has_labels or self.kind == "yolov5"):
            raise NodeError(f"a {self.kind} head does not have logits")

    def inputs(self) -> list[InputSpec]:
        if self.kind == "centernet":
            parts = [InputSpec(role) for role in ("heat", "size", "shift")[: self.parts]]
        elif self.parts == 2:
            parts = [InputSpec("scores"), InputSpec("boxes", FP32)]
        else:
            parts = [InputSpec("table", FP32)]
        return [*parts, InputSpec("placement", FP32, is_optional=True)]

    def outputs(self) -> list[OutputSpec]:
        """The boxes, scores, labels, count and rows."""
        batch, most = (self.inputs()[0].role, 0), self.max_detections
        return [
            OutputSpec([batch, most, 4], "float32"),
            OutputSpec([batch, most], "float32"),
            *(OutputSpec([batch, size], "int32") for size in (most, 1, most)),
        ]

    def check_shapes(self, shapes: InputShapes) -> None:
        if self.kind == "centernet":
            batch, columns, *cells = shapes.expect("heat", *"NCHW")
            for role in ("size", "shift"):
                shapes.expect(role, batch, 2, *cells)
            for side in cells:
                within("the map's height or width", side, MAX_SIDE)
        else:
            batch, *sides = shapes.expect(self.inputs()[0].role, "N", "rows", "columns")
            rows, columns = sides[:: -1 if self.transposed else 1]
            shapes.expect("boxes", batch, rows, 4)
            within("the number of rows", rows, MAX_ELEMENTS)
        others = self.first_score + (self.has_labels or self.kind == "detr-softmax")
        classes = None if columns is None else columns - others
        within("the number of classes", classes, 1 if self.has_labels else MAX_CHANNELS)
        shapes.expect("placement", batch, len(Placement._fields))

    def candidates(self, parts: Sequence[np.ndarray]) -> Candidates:
        """From one image's outputs, without the batch axis."""
        first = np.asarray(parts[0].T if self.transposed else parts[0], np.float64)
        unit = np.ones(2) if self.kind.startswith("yolo") else np.array(self.size[::-1], float)
        if self.kind == "centernet":
            centres = np.indices(first.shape[1:])[::-1] + (parts[2] if self.parts > 2 else 0.5)
            boxes = np.concatenate([centres, parts[1]]).reshape(4, -1).T
            scores = np.where(_is_peak(first), first, -np.inf).reshape(len(first), -1).T
            unit /= first.shape[:0:-1]
        else:
            boxes, scores = (
                parts[1] if self.parts > 1 else first[:, :4],
                first[:, self.first_score :],
            )
        if self.kind != "yolo-end2end":
            boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        boxes, rows = boxes * np.tile(unit, 2), np.arange(len(boxes))
        if self.has_labels:
            labels = np.fmin(np.fmax(scores[:, 1], 0), MAX_LABEL).astype(int)
            return Candidates(boxes, scores[:, 0], labels, rows)

        if self.kind == "detr-softmax":
            scores = (softmax(scores) if self.logits else scores)[:, :-1]
        elif self.logits:
            scores = 1 / (1 + np.exp(-scores))
        elif self.kind == "yolov5":
            scores = scores * first[:, 4:5]
        scores = np.fmax(scores, -np.inf)  # NaN is never chosen
        if self.kind in ("detr", "centernet"):
            rows, labels = np.indices(scores.shape).reshape(2, -1)
            return Candidates(boxes[rows], scores.ravel(), labels, rows)
        return Candidates(boxes, scores.max(1), scores.argmax(1), rows)

    def chosen(self, candidates: Candidates) -> list[int]:
        """The detections among them, best first. Of equal scores, the earlier is the better."""
        boxes, scores, labels, _ = candidates
        order = np.argsort(-scores, kind="stable")
        order = order[scores[order] > np.float32(self.threshold)]
        kept: list[int] = []
        while len(order) and len(kept) < self.max_detections:
            best, order = order[0], order[1:]
            kept.append(best)
            if self.iou < 1:
                rivals = overlaps(boxes[best, None], boxes[order])[0] > np.float32(self.iou)
                order = order[~(rivals & (labels[order] == labels[best]))]
        return kept

    def in_frame(self, boxes: np.ndarray, placement: Placement) -> np.ndarray:
        start, inner, extent = np.tile(np.reshape(placement, (3, 2))[:, ::-1], 2)
        boxes = (boxes - start) * extent / (np.tile(self.size[::-1], 2) if self.masked else inner)
        return np.asarray(boxes.clip(0, extent) if self.clip else boxes)

    def reference(self, arrays: Mapping[str, np.ndarray]) -> tuple[np.ndarray, ...]:
        parts = list(arrays.values())[: self.parts]
        shapes = self.output_shapes([array.shape for array in arrays.values()])
        boxes, scores, labels, count, rows = (np.zeros(np.array(shape)) for shape in shapes)
        for slot, own in enumerate(zip(*parts)):
            placement = Placement(*arrays["placement"][slot]) if "placement" in arrays else None
            if placement and not placement.height > 0:
                count[slot] = -1 if placement.height < 0 else 0
                continue
            candidates = self.candidates(own)
            kept = self.chosen(candidates)
            count[slot] = len(kept)
            for result, values in zip((boxes, scores, labels, rows), candidates):
                result[slot, : len(kept)] = values[kept]
            if placement:
                boxes[slot, : len(kept)] = self.in_frame(boxes[slot, : len(kept)], placement)
        return boxes, scores, labels, count, rows

    @classmethod
    def self_test(cls, dtype: str) -> tuple[dict[str, AttributeValue], list[np.ndarray]]:
        logits, boxes = noise(dtype, (2, 60, 3), (2, 60, 4))
        placements = np.array([Placement(2, 0, 28, 32, 56, 64)] * 2, np.float32)
        attributes = {"parts": 2, "logits": 1, "size": (32, 32), "iou": 0.5, "max_detections": 40}
        boxes = np.asarray(0.5 + 0.1 * boxes, np.float32)
        return attributes, [logits, boxes, placements]  # type: ignore[return-value]


def _is_peak(heat: np.ndarray) -> np.ndarray:
    """Whether none of a cell's eight neighbours exceeds it, in maps [C, H, W].

    FP16 often levels a peak with one neighbour. The later of such a pair is no peak, or its object
    would get two boxes. A wider plateau is the network's own, and is kept as CenterNet keeps it.
    """
    _, height, width = heat.shape
    padded = np.pad(heat, ((0, 0), (1, 1), (1, 1)), constant_values=np.nan)
    around = np.array([padded[:, y : y + height, x : x + width] for y, x in NEIGHBOURS])
    earlier, later = (half.sum(0) for half in np.split(around == heat, 2))
    return np.asarray(~(around > heat).any(0) & ((earlier != 1) | (later > 0)))
