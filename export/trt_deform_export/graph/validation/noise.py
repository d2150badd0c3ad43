"""How far from a graph with Q/DQ nodes a right engine may be.

The least difference moves some values to the next INT8 level, and those move more in the next
layer. So the limit is measured: the graph runs again, rounded as an FP16 engine would round it.
"""

from __future__ import annotations

from typing import Iterator, Mapping, Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trt_deform.comparison.compare import INT8_TOLERANCES, compare_case
from trt_deform.formats.examples import Case
from trt_deform.operators import nodes
from trt_deform_export.graph.ir.wiring import Variable
from trt_deform_export.graph.passes import lowering
from trt_deform_export.graph.pipeline import runner, to_fp16

#: A few runs are only a sample of how runs differ.
_HEADROOM = 1.5
#: A detector's close choices go the other way too seldom to show in a few runs.
_LEAST_FOR_BOXES = 0.07
#: FP16 rounds a value otherwise when it is first multiplied by each of these.
_FACTORS = (1.0, 0.87, 0.61)


class Noise:
    """The graph in FP16, with an input that varies how each quantized tensor is rounded."""

    def __init__(self, model: onnx.ModelProto) -> None:
        e = lowering.opened(to_fp16(model))
        lowering.lower_plugins(e, nodes.FRAME)  # which may quantize its image itself
        factor = Variable(e.name("factor"), np.dtype(np.float32), [])
        e.graph.inputs.append(factor)
        for node in e.find("QuantizeLinear"):
            if not isinstance(node.inputs[0], gs.Constant):
                rounded = e.cast(e.op("Mul", node.inputs[0], factor), np.float16)
                node.inputs[0] = e.op("Div", e.cast(rounded, np.float32), factor)
        self._factor, self._run = factor.name, runner(e.close())

    def runs(self, inputs: Mapping[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
        """The outputs of several right engines."""
        return (self._run({**inputs, self._factor: factor}) for factor in _FACTORS)

    def limit(self, own: Case) -> float | None:
        """For a case with the graph's own outputs. None if even the largest limit is too small."""
        return least_limit(list(self.runs(own.inputs)), own)


def least_limit(runs: Sequence[Mapping[str, np.ndarray]], case: Case) -> float | None:
    """That which these right results pass with room to spare; None if there is none."""
    least = _LEAST_FOR_BOXES if case.detector else 0
    for limit in (limit for limit in INT8_TOLERANCES if limit >= least):
        if all(r.passed for run in runs for r in compare_case(run, case, limit / _HEADROOM)):
            return limit
    return None
