"""How far a right FP16 engine may be from a whole detector whose top-k has a query for each rank.

In DINO and RF-DETR, two proposals that trade places trade their learnt queries too, and both boxes
change. FP16 does that on real images. So the limit is measured: the graph runs again, with its
proposals in orders that rounding could give them.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Callable

import numpy as np
import onnx

from trt_deform.comparison.compare import FP16_TOLERANCE, compare_case
from trt_deform.formats.examples import Case

from . import choices
from .choices import Arrays
from .noise import least_limit

#: Of the scores' size, taken to be at least 1. Rounding each tensor to FP16 gives up to 0.002, and
#: TensorRT also sums in FP16.
_DEVIATION = 0.005
_RUNS = 3
#: Ranks do not matter if their order leaves most of the usual limit to rounding.
_UNCHANGED = FP16_TOLERANCE / 4
#: From a top-k's scores, with its ranks along the last axis, to those ranks in another order.
Shuffle = Callable[[np.ndarray], np.ndarray]


class Ranks:
    """The graph with other orders for the rows of its first TopK nodes."""

    def __init__(self, model: onnx.ModelProto) -> None:
        behind = choices.Dependencies(model, choices.find(model, choices.RANKING)).later
        read = {name for node in model.graph.node for name in node.input}
        found = choices.find(model, frozenset(["TopK"]))
        self._nodes = [found[name] for name in found if name in read and name not in behind]
        #: The tensors that `limit` takes.
        self.needs = [name for node in self._nodes for name in node.output]
        self._model = model
        self._forced: choices.Forced | None = None

    def limit(self, case: Case, tensors: Arrays) -> float:
        """Given the graph's own run of the case. 0 if ranks do not matter, or no limit helps."""
        if not self._nodes or not tensors["count"].any():
            return 0.0
        if self._forced is None:
            self._forced = choices.Forced(self._model, [node.output[1] for node in self._nodes])
            own = replace(case, outputs={name: tensors[name] for name in case.outputs})
            swapped = self._run(case, tensors, _neighbours_swapped)
            if all(result.passed for result in compare_case(swapped, own, _UNCHANGED)):
                self._nodes, self._forced = [], None
                return 0.0
        random = np.random.default_rng(0)

        def rounded(scores: np.ndarray) -> np.ndarray:
            size = np.sqrt(np.mean(scores**2, where=np.isfinite(scores)))
            noisy = scores + random.normal(0, _DEVIATION * np.fmax(size, 1), scores.shape)
            return np.argsort(np.where(scores[..., :1] < scores[..., -1:], noisy, -noisy))

        runs = [tensors, *(self._run(case, tensors, rounded) for _ in range(_RUNS))]
        # Any measured limit brings the rules for noise.
        return least_limit(runs, replace(case, fp16_tolerance=FP16_TOLERANCE)) or 0.0

    def _run(self, case: Case, tensors: Arrays, shuffle: Shuffle) -> Arrays:
        assert self._forced
        given = {}
        for node in self._nodes:
            axis = choices.attribute(node, "axis", -1)
            scores, rows = (np.moveaxis(tensors[name], axis, -1) for name in node.output)
            rows = np.take_along_axis(rows, shuffle(scores.astype(float)), -1)
            given[node.output[1]] = np.moveaxis(rows, -1, axis)
        return self._forced(case.inputs, given)


def _neighbours_swapped(scores: np.ndarray) -> np.ndarray:
    count = scores.shape[-1]
    return np.broadcast_to(np.minimum(np.arange(count) ^ 1, count - 1), scores.shape)
