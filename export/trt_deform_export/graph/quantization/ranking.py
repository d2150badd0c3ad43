"""Keeping the most sensitive layers out of INT8, until the results are close enough."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Mapping, Sequence

import numpy as np
import onnx

from trt_deform.errors import ExportError
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.ir.wiring import Variable
from trt_deform_export.graph.passes.normalize_qdq import pair
from trt_deform_export.graph.pipeline import runner

from . import layers
from .agreement import Agreement, Comparison, Errors
from .placement import Placement, plugin_in_int8, rounded_weights
from .samples import Samples

#: The inputs that each layer is tried on.
_TRIED = 2
#: The default drop of a whole detector. An accurate one loses about as much against its labels.
BOX_DROP = 1.0
#: That of any other model's outputs; and of the network in a detector whose boxes cannot tell.
OUTPUT_DROP, NETWORK_DROP = 5.0, 2.0


class _OutOfReach(ExportError):
    """No layer can be INT8 within the bound."""


@dataclass(frozen=True)
class Ranking:
    """A model in floating point, and all that it takes to quantize any of its layers."""

    model: onnx.ModelProto
    #: The layers. `within` needs the most sensitive first.
    names: Sequence[str]
    ranges: Mapping[str, float]
    biases: Mapping[str, np.ndarray]

    def losses(self, samples: Samples) -> dict[str, float]:
        """Each layer's sensitivity: the error, in percent, with it alone in INT8; largest first.

        It is measured after the last of the layers, where no top-k or threshold has a say yet.
        """
        e = Editor(self.model)
        plan = Placement(e, self.names)
        scales, switches = plan.scales(self.ranges), {}
        ends = {layer.name: layer.outputs[0] for layer in layers.last(e, plan.layers)}
        inputs_of = {layer.name: layer.inputs[0].name for layer in plan.layers}
        e.set_outputs([])
        for layer in plan.layers:
            x, weights = layer.inputs[:2]
            switch = Variable(e.name("switch"), np.dtype(bool), [])
            e.graph.inputs.append(switch)
            switches[layer.name] = switch.name
            rounded = pair(e, x, scales[inputs_of[layer.name]])
            if layer.name in self.biases:
                layer.inputs[-1] = e.op("Where", switch, self.biases[layer.name], layer.inputs[-1])
            if layer.domain:
                exact = layer.outputs[0]
                int8 = plugin_in_int8(e, layer, rounded, scales[exact.name])
                e.replace(exact, either := e.op("Where", switch, int8, int8))
                either.inputs[0].inputs[2] = exact
                ends.update({layer.name: either} if layer.name in ends else {})
            else:
                layer.inputs[0] = e.op("Where", switch, rounded, x)
                layer.inputs[1] = e.op("Where", switch, rounded_weights(e, layer), weights)
        e.set_outputs(ends.values())
        run, off = runner(e.close()), dict.fromkeys(switches.values(), False)
        tried = [samples[index] for index in samples.spread(_TRIED)]
        originals = [run({**inputs, **off}) for inputs in tried]
        found = {}
        for name in samples.with_progress(self.names, "Layers", "layer"):
            errors = Errors()
            for inputs, want in zip(tried, originals):
                errors.add(want, run({**inputs, **off, switches[name]: True}))
            found[name] = 100 * errors.worst()[1]
        return dict(sorted(found.items(), key=lambda item: -item[1]))

    def without(self, count: int, target: str | None = None) -> onnx.ModelProto:
        """The model with all but the first `count` layers in INT8."""
        e = Editor(self.model)
        Placement(e, self.names[count:]).apply(self.ranges, self.biases, target)
        return e.close()

    def within(self, max_drop: float | None, compare: Comparison) -> tuple[int, Agreement]:
        """How many layers must be kept out, and the result then. None is the default drop."""
        if not compare.is_detector:
            return self._fewest(max_drop or OUTPUT_DROP, compare)
        why = "it detects nothing in them"
        if compare.has_boxes:
            try:
                return self._fewest(max_drop or BOX_DROP, compare)
            except _OutOfReach:
                if max_drop or compare.boxes_are_enough:
                    raise
                why = "its boxes are too few or too close in score to measure"
        network = replace(self, model=self._network())
        by_tensors = Comparison(network.model, compare.samples, None)
        count, found = network._fewest(max_drop or NETWORK_DROP, by_tensors)
        return count, replace(found, description=f"{why}, and in its network {found.description}")

    def _network(self) -> onnx.ModelProto:
        """The model up to its last layers."""
        e = Editor(self.model)
        last = layers.last(e, Placement(e, self.names).layers)
        e.set_outputs([layer.outputs[0] for layer in last])
        return e.close()

    def _fewest(self, bound: float, compare: Comparison) -> tuple[int, Agreement]:
        """By bisection, so that it takes one comparison more for twice the layers."""
        total, found = len(self.names), {0: compare(self.without(0))}
        too_few, enough = 0, 0 if found[0].drop <= bound else total
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            found[middle] = compare(self.without(middle))
            too_few, enough = (too_few, middle) if found[middle].drop <= bound else (middle, enough)
        if enough == total:
            raise _OutOfReach(
                f"The drop cannot be held to {bound:g}: it is {found[total - 1].drop:.2f} with one "
                f"layer in INT8, and {found[0].drop:.2f} with all {total}.",
                "Allow a larger drop with --max-drop, or build the model in FP16.",
            )
        return enough, found[enough]
