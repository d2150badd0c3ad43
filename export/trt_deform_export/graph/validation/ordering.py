"""Finds which axes of a graph's outputs follow a top-k, sort, NMS or threshold."""

from __future__ import annotations

import math
from itertools import combinations
from typing import Sequence

import numpy as np
import onnx

from trt_deform.comparison.compare import FP16_TOLERANCE
from trt_deform.formats.examples import Case
from trt_deform.formats.orders import Order, best_rows, loose_edge
from trt_deform_export.graph.analysis.shape_inference.symbolic import Dim
from trt_deform_export.graph.ir import weights
from trt_deform_export.graph.ir.editor import Editor

from . import choices
from .choices import TOP_K, Arrays, Dependencies


class Orders:
    """Gives the orders of each run of one model, from its outputs and the tensors in `needs`."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._nodes = choices.find(model, choices.RANKING)
        self._depends = Dependencies(model, self._nodes)
        #: The choices that are the last before each output.
        self._last = {out.name: self._depends.last(out.name) for out in model.graph.output}
        self._read = {name for node in model.graph.node for name in node.input} | set(self._last)
        self._read |= {name for name, node in self._nodes.items() if node.domain}  # by its boxes
        self._fixed = {
            output.name: [dim.dim_value > 0 for dim in output.type.tensor_type.shape.dim]
            for output in model.graph.output
        }
        #: The outputs with the choices of the group at hand reversed.
        self._backwards: dict[tuple[str, ...], Arrays] = {}
        self._axes_found: dict[tuple[str, tuple[str, ...], tuple[int, ...]], list[int]] = {}
        self.needs = [name for node in self._nodes.values() for name in node.output]
        self.needs += [node.input[0] for node in self._nodes.values() if node.op_type in TOP_K]

    def of(self, case: Case, tensors: Arrays) -> list[Order]:
        orders, self._backwards = [], {}
        for last, outputs in self._groups(case, tensors).items():
            by_rows: dict[int, dict[str, list[int]]] = {}
            for name in outputs:
                shape, axes = case.outputs[name].shape, self._row_axes(name, last, case, tensors)
                if len({shape[axis] for axis in axes}) == 1:
                    by_rows.setdefault(shape[axes[0]], {})[name] = axes
            orders += [self._order(last, axes, case, tensors) for axes in by_rows.values()]
        return orders

    def _groups(self, case: Case, tensors: Arrays) -> dict[tuple[str, ...], list[str]]:
        """The outputs, by the choices that order their rows."""
        groups: dict[tuple[str, ...], list[str]] = {}
        outer = self._without_inner_choices(tensors)
        for name, last in self._last.items():
            if last and name in case.outputs and case.outputs[name].ndim == tensors[name].ndim:
                before = outer.last(name)
                follows = before != last and self._reordered(name, before, case, tensors)
                groups.setdefault(before if follows else last, []).append(name)
        return groups

    def _without_inner_choices(self, tensors: Arrays) -> Dependencies:
        """Leaves out each top-k whose sizes suggest that it works within an earlier choice's rows.

        Such a one, like D-FINE's over each query's bins, keeps those rows in their order.
        """
        outer: dict[str, onnx.NodeProto] = {}
        earlier: set[int] = set()
        for name, node in self._nodes.items():
            rows, is_top_k = tensors[name].shape[self._axis(name, tensors)], node.op_type in TOP_K
            lists = tensors[name].size // max(rows, 1) if is_top_k else 1
            if not (name in self._depends.later and any(lists % size == 0 for size in earlier)):
                outer[name] = node
                if rows > 1 and lists:
                    earlier.add(lists * rows)
        return self._depends if len(outer) == len(self._nodes) else Dependencies(self._model, outer)

    def _axis(self, choice: str, tensors: Arrays) -> int:
        """The axis of the choice's own tensor along which its rows lie."""
        node = self._nodes[choice]
        if node.op_type in TOP_K:
            return choices.attribute(node, "axis", -1) % tensors[choice].ndim
        return int(node.op_type == "NonZero")

    def _row_axes(self, name: str, last: Sequence[str], case: Case, tensors: Arrays) -> list[int]:
        shape = tensors[name].shape
        counts = [tensors[choice].shape[self._axis(choice, tensors)] for choice in last]
        axes = [axis for axis, size in enumerate(shape) if size in (*counts, sum(counts))]
        if name in self._depends.ragged:  # the number of rows may be another axis's size by chance
            fixed = self._fixed[name] or [False] * len(shape)
            axes = [axis for axis in axes if not fixed[axis]] or axes
        elif max(counts) < 2:
            return []
        elif self._read.isdisjoint(last):  # a top-k's values alone may be a mere statistic
            return self._reordered(name, last, case, tensors)
        if len(axes) == 1 or max(counts) < 2:
            return axes[-1:] if shape[:1] == (1,) and len(shape) > 2 else axes[:1]
        return self._reordered(name, last, case, tensors) or axes[:1]

    def _reordered(self, name: str, last: Sequence[str], case: Case, tensors: Arrays) -> list[int]:
        """Where sizes do not tell: the axes along which reversed choices permute the output."""
        if (key := (name, tuple(last), tensors[name].shape)) not in self._axes_found:
            self._axes_found[key] = self._permuted(name, last, case, tensors)
        return self._axes_found[key]

    def _permuted(self, name: str, last: Sequence[str], case: Case, tensors: Arrays) -> list[int]:
        if (key := tuple(last)) not in self._backwards:
            flipped = {one: np.flip(tensors[one], self._axis(one, tensors)) for one in last}
            self._backwards = {key: choices.Forced(self._model, last)(case.inputs, flipped)}
        before, after = tensors[name].astype(np.float64), self._backwards[key][name]
        slack = FP16_TOLERANCE * abs(before[np.isfinite(before)]).max(initial=0)
        if after.shape != before.shape or np.allclose(after, before, 0, slack):
            return []
        for axes in (*combinations(range(before.ndim), 1), *combinations(range(before.ndim), 2)):
            if np.allclose(np.flip(after, axes), before, 0, slack):
                return list(axes)
        for axis in range(before.ndim):  # several choices, one after another along the axis
            if np.allclose(np.sort(after, axis), np.sort(before, axis), 0, slack):
                return [axis]
        return []

    def _order(
        self, last: Sequence[str], axes: dict[str, list[int]], case: Case, tensors: Arrays
    ) -> Order:
        first = next(iter(axes))
        rows, ragged = case.outputs[first].shape[axes[first][0]], first in self._depends.ragged
        node, choice = self._nodes[last[0]], tensors[last[0]]
        axis, is_top_k = self._axis(last[0], tensors), node.op_type in TOP_K
        sizes = [size for at, size in enumerate(choice.shape) if at != axis and is_top_k]
        found = {name: _lists(case.outputs[name].shape, axes[name], sizes) for name in axes}
        apart = None not in found.values()
        lists = {name: (apart and own) or [] for name, own in found.items()}
        count = math.prod(sizes) if apart else 1

        ranked = node.op_type != "NonZero" or last[0] in self._depends.later
        single = len(last) == 1 and apart and (ragged or choice.shape[axis] == rows)
        edge, spare = loose_edge(rows)
        if not (ranked and single and choices.attribute(node, "sorted", 1)):
            edge = rows
        edges, spares = [edge] * count, [max(spare, ragged)] * count
        if is_top_k and single and choice.shape[axis] == rows > 0 and edge < rows:
            scores = np.moveaxis(tensors[choices.scores_of(node)], axis, -1).reshape(count, rows)
            cuts = tensors[node.input[0]].shape[axis] > rows
            tied = [_edge(row.astype(np.float64)) if cuts else (0, 0) for row in scores]
            if not cuts:  # a sort of mostly tied scores has no order that rounding would keep
                tied = [(rows * _mostly_tied(row.astype(np.float64)), 0) for row in scores]
            if last[0] in self._depends.later:
                tied = [(max(edge, own), max(spare, more)) for own, more in tied]
            edges, spares = (list(numbers) for numbers in zip(*tied))
        return Order(axes, lists, edges, spares, ragged)


def unordered_outputs(model: onnx.ModelProto) -> list[str]:
    """The outputs whose rows along axis 1 follow a top-k, and so may be reordered by rounding.

    For a graph that only TensorRT can run. For any other, `Orders` finds out more from a run.
    """
    editor = Editor(weights.as_inputs(model))
    counts: dict[str, set[Dim | None]] = {}
    for node in editor.graph.nodes:
        if node.op == "Shape":
            continue
        found = {count for tensor in node.inputs for count in counts.get(tensor.name, ())}
        counts.update((tensor.name, found) for tensor in node.outputs)
        if node.op == "TopK":
            shape = editor.inferred[node.outputs[1]].shape
            found.add(shape[node.attrs.get("axis", -1)] if shape else None)
    unordered = []
    for output in editor.graph.outputs:
        shape, found = editor.inferred[output].shape, counts.get(output.name, set())
        rows = shape[1] if shape and len(shape) > 1 else None
        # Rows or a k that are not static may be the same number.
        vague = not all(isinstance(count, int) for count in (rows, *found))
        if found and (shape is None or len(shape) > 1) and (vague or rows in found):
            unordered.append(output.name)
    return unordered


def _lists(shape: Sequence[int], rows: Sequence[int], sizes: Sequence[int]) -> list[int] | None:
    """The output's axes that have these sizes, in order; None if it has no such."""
    free, found = (axis for axis in range(len(shape)) if axis not in rows), []
    for size in (size for size in sizes if size != 1):
        if (axis := next((axis for axis in free if shape[axis] == size), None)) is None:
            return None
        found.append(axis)
    return found


def _mostly_tied(scores: np.ndarray) -> bool:
    """Whether FP16 may move the sorted scores by a twentieth of their number, on average."""
    scores = np.sort(scores)
    with np.errstate(invalid="ignore"):
        reach = np.searchsorted(scores, scores + FP16_TOLERANCE * abs(scores), "right")
    return bool((reach - np.arange(len(scores)) - 1).mean() > 1 + len(scores) / 20)


def _edge(scores: np.ndarray) -> tuple[int, int]:
    """How many of a top-k's rows have scores that FP16 may put beyond it, and how many at once."""
    rows, last = len(scores), scores[-1]
    usual = scores[abs(scores) < np.finfo(np.float16).max]
    # A probability's error shrinks with it, and a logit's does not.
    probable = ((scores >= 0) & (scores <= 1)).all()
    scale = 2 * last if probable else np.sqrt((usual**2).sum() / max(len(usual), 1))
    with np.errstate(invalid="ignore"):
        gaps = np.where(scores == last, 0, abs(scores - last))
    near, equal = (int((gaps <= share * scale).sum()) for share in (FP16_TOLERANCE, 2**-11))
    edge = min(max(near, rows // 20), rows - best_rows(rows))
    return edge, min(edge, max(equal, math.ceil(rows / 10)))
