"""The accuracy that INT8 costs a model."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import Iterable

import numpy as np
import onnx

from trt_deform.detection import metric
from trt_deform.detection.detector import shown_threshold
from trt_deform.formats import coco, detector
from trt_deform.formats.detector import Description
from trt_deform_export.graph.pipeline import runner
from trt_deform_export.graph.validation import choices

from . import extras_drop
from .samples import Arrays, Samples

#: The inputs that results are compared on.
_COMPARED = 50
#: And what comes with a box, on those with the most boxes. The original's results are kept.
_WITH_EXTRAS = 8
#: A table with a value this large may have coordinates in pixels.
_PIXELS = 16
#: Among fewer boxes, one is worth over a point. Scores that deviate by less than this are tied.
_ENOUGH_BOXES, _TIED = 100, 0.05


@dataclass(frozen=True)
class Agreement:
    """How a quantized model agrees with the float one, on `inputs` of the calibration inputs."""

    #: In percent: what a detector's mAP lacks of 100, or else the worst output's relative error.
    drop: float
    inputs: int
    description: str

    def __str__(self) -> str:
        inputs = f"{self.inputs} input{'s' * (self.inputs != 1)}"
        return f"Against the original on {inputs}, the drop is {self.drop:.2f}: {self.description}."


class Comparison:
    """Compares quantized copies of `model` with it."""

    def __init__(
        self, model: onnx.ModelProto, samples: Samples, config: Description | None
    ) -> None:
        self.samples = samples
        self.is_detector = config is not None
        self._places = samples.spread(_COMPARED)
        self._choices = choices.find(model, choices.RANKING)
        self._outputs = [output.name for output in model.graph.output]
        self._run = runner(model, self._choices)
        #: For each frame of each input, its boxes.
        self._true: list[list[coco.Box]] = []
        if config:
            self._least = shown_threshold(config)
            found = _boxes(map(self._run, samples.each("Original", _COMPARED)))
            self._true = [[b for b in each if (b.score or 0) >= self._least] for each in found]
        self._config = config if config and config.outputs != detector.OUTPUTS else None
        chosen = self.richest(_WITH_EXTRAS) if self._config and self.has_boxes else []
        self._originals = [(samples[index], self._run(samples[index])) for index in chosen]

    def richest(self, count: int) -> list[int]:
        """The indices of the inputs in which a detector finds the most; for others, any."""
        if not self.has_boxes:
            return self.samples.spread(count)
        sums = [sum(box.score or 0 for box in boxes) for boxes in self._true]
        found = np.reshape(sums, (len(self._places), -1)).sum(1)
        ranked = sorted(zip(found, self._places), key=lambda entry: -entry[0])
        return [place for amount, place in ranked[:count] if amount]

    @property
    def has_boxes(self) -> bool:
        return any(self._true)

    @property
    def boxes_are_enough(self) -> bool:
        """Whether the boxes can resolve one point of mAP. An untrained model's are mostly ties."""
        scores = [box.score or 0 for boxes in self._true for box in boxes]
        return len(scores) >= _ENOUGH_BOXES and bool(np.std(scores) > _TIED)

    def __call__(self, quantized: onnx.ModelProto) -> Agreement:
        if not self.has_boxes:
            return self._of_tensors(quantized)
        run = runner(quantized)
        found = _boxes(map(run, self.samples.each("Comparing", _COMPARED)))
        classes = sorted({box.name for boxes in self._true for box in boxes})
        scores = metric.Scores(self._true, found, classes, max(map(len, found + self._true)))
        precision = 100 * (scores.figures()["map"] or 0)
        text = (
            f"with its {sum(map(len, self._true))} boxes that score {self._least:g} as the truth, "
            f"{len(list(scores.pairs()))} are found and the mAP is {precision:.2f}"
        )
        runs = ((inputs, want, run(inputs)) for inputs, want in self._originals)
        name, lost = extras_drop.worst(runs, self._config, self._least) if self._config else ("", 0)
        text += f", and their {name} lose {lost:.2f} points" * bool(name)
        return Agreement(max(100 - precision, lost), len(found), text)

    def _of_tensors(self, quantized: onnx.ModelProto) -> Agreement:
        """Rows after a top-k are compared as the original chose them."""
        top_k = {name: node for name, node in self._choices.items() if node.op_type == "TopK"}
        run = choices.Forced(quantized, self._choices, map(choices.own, top_k))
        errors, kept = Errors(), Counter[str]()
        for inputs in self.samples.each("Comparing", _COMPARED):
            got = run(inputs, want := self._run(inputs))
            errors.add({name: want[name] for name in self._outputs}, got)
            for name, node in top_k.items():
                axis = choices.attribute(node, "axis", -1)
                both = np.sort(np.concatenate([want[name], got[choices.own(name)]], axis), axis)
                kept.update(same=int((np.diff(both, axis=axis) == 0).sum()), all=want[name].size)
        name, error = errors.worst()
        text = f"{name} differs by {100 * error:.2f}%"
        if kept["all"]:
            text += f", and top-k keeps {100 * kept['same'] / kept['all']:.1f}% of its choices"
        return Agreement(100 * error, len(self._places), text)


class Errors:
    """Each tensor's relative error over several runs; for integers, the share that differ."""

    def __init__(self) -> None:
        self._sums: dict[str, np.ndarray] = {}
        self._floats: set[str] = set()

    def add(self, want: Arrays, got: Arrays) -> None:
        for name, theirs in want.items():
            ours, title = got[name], f"the output {name!r}"
            if theirs.shape != ours.shape:
                self._add(title, math.inf, 1)
            elif theirs.dtype.kind == "f":
                usual = np.abs(theirs) < np.finfo(np.float16).max  # the rest are masks
                self._add_floats(title, theirs[usual], ours[usual])
                if (scores := _scores_beside_pixels(theirs)).any():
                    self._add_floats(f"the scores' part of {title}", theirs[scores], ours[scores])
            else:
                self._add(title, (ours != theirs).sum(), theirs.size)

    def _add_floats(self, title: str, want: np.ndarray, got: np.ndarray) -> None:
        values = want.astype(np.float64)
        self._floats.add(title)
        self._add(title, np.square(got - values).sum(), np.square(values).sum())

    def _add(self, title: str, wrong: float, total: float) -> None:
        self._sums[title] = self._sums.get(title, 0) + np.nan_to_num([wrong, total], nan=math.inf)

    def worst(self) -> tuple[str, float]:
        errors = {
            name: float(wrong / (total or 1)) ** (0.5 if name in self._floats else 1)
            for name, (wrong, total) in self._sums.items()
        }
        return max(errors.items(), key=lambda item: item[1])


def _scores_beside_pixels(table: np.ndarray) -> np.ndarray:
    """True for the scores in a table with boxes in pixels, which would hide their error."""
    if table.ndim != 3 or not table.size or table.max() < _PIXELS:
        return np.zeros(table.shape, bool)
    rows = 2 if table.shape[2] > table.shape[1] else 1
    inside = ((table >= 0) & (table <= 1)).all((0, rows), keepdims=True)
    return np.broadcast_to(inside, table.shape)


def _boxes(runs: Iterable[Arrays]) -> list[list[coco.Box]]:
    """Those of each frame."""
    found = []
    for outputs in runs:
        for *rows, count in zip(*(outputs[name] for name in detector.OUTPUTS)):
            boxes, scores, labels = (each[: count.item()].tolist() for each in rows)
            found.append([b for b in coco.boxes_of(boxes, scores, map(str, labels)) if b.area > 0])
    return found
