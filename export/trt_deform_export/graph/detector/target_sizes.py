"""Files that take each image's size beside it, and give labels, boxes in those pixels and scores.

Some take the width first, and some the height. Given a square for a size, both give the same boxes,
which are then scaled to the network's pixels.
"""

from __future__ import annotations

from typing import Mapping

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trt_deform.errors import InputError
from trt_deform.formats.detector import MAX_ROWS
from trt_deform.formats.shapes import ShapeLike, parse
from trt_deform_export.graph.analysis.probes import Example
from trt_deform_export.graph.importers.converting import RewriteReport
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.ir.onnx_runtime import typed_inputs
from trt_deform_export.graph.ir.storage import input_slots
from trt_deform_export.graph.validation.original import Original

from . import candidates
from .candidates import BOXES, LABELS, SCORES
from .source import Source

#: The square's side. FP16 has room for its multiples, and a file's rounding to pixels is small.
_SIDE = 4096
#: In pixels, for a file that rounds its boxes or cuts them off at the last pixel.
_ROUNDING = 4
_BARE = "Rewrite it without --detector; or export its network alone, with logits and boxes."


class TargetSizes:
    """Such a file, and in `network` the same with the image as its one input."""

    def __init__(self, model: onnx.ModelProto, name: str) -> None:
        self._model, self.name = model, name
        e = Editor(model)
        sizes, image = sorted(e.graph.inputs, key=lambda tensor: tensor.name != name)
        boxes, scores, labels = parts = _roles(e, name)
        self._boxes = boxes.name
        with e.naming(name):
            rows = sizes.shape[0] if isinstance(sizes.shape[0], int) else e.size(image, 0)
            e.replace(sizes, e.op("Expand", np.full((1, 2), _SIDE, sizes.dtype), e.join(rows, 2)))
            sides = e.cast(e.join(*[e.size(image, 3), e.size(image, 2)] * 2), np.float32)
            boxes = e.op("Mul", e.cast(boxes, np.float32), e.op("Div", sides, float(_SIDE)))
            made = [boxes, e.op("Identity", scores), e.op("Identity", labels)]
        for tensor, role in zip(made, (BOXES, SCORES, LABELS)):
            tensor.name = role
        e.graph.inputs = [image]
        e.set_outputs([*made, *(tensor for tensor in e.graph.outputs if tensor not in parts)])
        self.network = e.close()

    @classmethod
    def of(cls, model: onnx.ModelProto) -> TargetSizes | None:
        """None unless the file's inputs are images and a pair of numbers for each."""
        shapes = {name: slot.shape or () for name, slot in input_slots(model).items()}
        pairs = [name for name, shape in shapes.items() if shape[1:] in ((2,), (-1,))]
        return (
            cls(model, pairs[0]) if sorted(map(len, shapes.values())) == [2, 4] and pairs else None
        )

    def without_sizes(
        self, shapes: str | Mapping[str, ShapeLike] | None
    ) -> str | Mapping[str, ShapeLike] | None:
        """The user's shapes, for `network`."""
        found = parse(shapes) if isinstance(shapes, str) else shapes
        if not isinstance(found, Mapping):
            return shapes
        return {name: shape for name, shape in found.items() if name != self.name} or None

    def describe(self, source: Source) -> None:
        """The file's own decoding takes the place of the source's."""
        source.heads, source.outputs = [candidates.HEAD], [candidates.TABLE]
        source.candidates, source.reads_mask, source.predict = candidates.Every(), False, None
        source.fields.update(clip=False, max_detections=MAX_ROWS)

    def check(self, example: Example, report: RewriteReport) -> None:
        """Raise InputError unless the sizes only scale the boxes, on this input of `network`."""
        (image,), slot = example.values(), input_slots(self._model)[self.name]
        rows = slot.shape[0] if slot.shape and slot.shape[0] > 0 else len(image)
        given = [np.tile([_SIDE * n for n in pair], (rows, 1)) for pair in ((1, 1), (2, 3))]
        inputs = [typed_inputs(self._model, {**example, self.name: each}) for each in given]
        cases = Original(self._model).cases(inputs, report)
        found = [case.outputs[self._boxes] for case in cases]
        alike = len(found) == 2 and found[0].shape == found[1].shape
        for first, factors in (("width", [2, 3] * 2), ("height", [3, 2] * 2)):
            if alike and np.allclose(found[1], found[0] * factors, 1e-3, _ROUNDING):
                report.notes.append(f"The frame's size replaces {self.name}, {first} first.")
                return
        raise InputError(
            f"The input {self.name} does not scale the boxes as an image's width and height would, "
            "so a whole detector cannot give it.",
            _BARE,
        )


def _roles(e: Editor, sizes: str) -> list[gs.Tensor]:
    """The outputs with the boxes, the scores and the labels, by type and rank, or else by name."""
    found: dict[str, list[gs.Tensor]] = {"box": [], "score": [], "label": []}
    for tensor in e.graph.outputs:
        shape = e.inferred[tensor].shape or tensor.shape or ()
        if len(shape) == 3 and (shape[2] == 4 or not isinstance(shape[2], int)):
            found["box"].append(tensor)
        elif len(shape) == 2:
            is_label = not e.inferred[tensor].is_float or "label" in tensor.name.lower()
            found["label" if is_label else "score"].append(tensor)
    roles = [[t for t in each if word in t.name.lower()] or each for word, each in found.items()]
    if any(len(each) != 1 for each in roles):
        raise InputError(
            f"The file takes {sizes} beside its images, and its outputs are not labels [N, K], "
            "boxes [N, K, 4] and scores [N, K]. "
            f"It has {', '.join(tensor.name for tensor in e.graph.outputs)}.",
            _BARE,
        )
    return [tensor for (tensor,) in roles]
