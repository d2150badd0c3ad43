"""Putting Q/DQ pairs where TensorRT fuses them.

A layer runs in INT8 if its input and weights come through pairs. It also writes INT8 if all that
read its result have pairs of one scale; otherwise it writes floats, and each pair is one more
pass over memory. So residuals, and the pooling, resizing and joining between layers, get pairs too.
"""

from __future__ import annotations

from typing import Collection, Mapping

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.formats.float_types import EPILOGUES, INT8_MOVES
from trt_deform.operators import nodes
from trt_deform.operators.int8 import packed
from trt_deform_export.graph.analysis.traversal import downstream
from trt_deform_export.graph.fusion.fuse_frame import fuse_frame
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import Editor, is_pinned, made_by, operands, walk
from trt_deform_export.graph.ir.plugin_nodes import Plugin, add_plugin
from trt_deform_export.graph.passes.normalize_qdq import name_kernels, pair, quantizer, scale_for

from .layers import weights_of


class Placement:
    """The node inputs that get a Q/DQ pair if the layers of these names run in INT8."""

    def __init__(self, e: Editor, names: Collection[str]) -> None:
        self._editor, wanted = e, set(names)
        self.layers = [node for node in e.graph.nodes if node.name in wanted]
        self._ports = {(id(layer), 0): layer for layer in self.layers}
        self._layer_ids = set(map(id, self.layers))
        for node in e.find("Add"):
            self._add_residual(node, wanted)
        tensors = [node.inputs[index] for (_, index), node in self._ports.items()]
        tensors += [layer.outputs[0] for layer in self.layers if layer.domain]
        #: The tensors whose ranges must be measured.
        self.measured = list(dict.fromkeys(tensor.name for tensor in tensors))
        #: For each tensor, all those that must have the same scale.
        self._groups = {name: {name} for name in self.measured}
        for node in reversed(e.find(*INT8_MOVES)):
            self._add_move(node)

    def scales(self, ranges: Mapping[str, float]) -> dict[str, np.ndarray]:
        """The quantization scale of each tensor, from the largest range in its group."""
        found: dict[str, np.ndarray] = {}
        for name in self.measured:
            largest = max(ranges[each] for each in self._groups[name].intersection(self.measured))
            found.update(dict.fromkeys(self._groups[name], scale_for(np.asarray(largest))))
        return found

    def apply(
        self, ranges: Mapping[str, float], biases: Mapping[str, np.ndarray], target: str | None
    ) -> None:
        e, scales = self._editor, self.scales(ranges)
        for (_, index), node in self._ports.items():
            with e.naming(node.name):
                node.inputs[index] = pair(e, node.inputs[index], scales[node.inputs[index].name])
        for layer in self.layers:
            if layer.name in biases:
                layer.inputs[-1] = e.constant(biases[layer.name], layer.inputs[-1].name)
            if layer.domain:
                self._convert(layer, scales[layer.outputs[0].name])
                continue
            with e.naming(f"{layer.name}/weights"):
                layer.inputs[1] = rounded_weights(e, layer)
        e.tidy()
        fuse_frame(e, target)
        name_kernels(e)

    def _convert(self, plugin: gs.Node, scale: np.ndarray) -> None:
        """The pairs after an INT8 plugin have its scale, and lose their Q."""
        e, old = self._editor, plugin.outputs[0]
        with e.naming(plugin.name):
            result = plugin_in_int8(e, plugin, plugin.inputs[0], scale)
            for reader in [node for node in old.outputs if node.op == "QuantizeLinear"]:
                e.replace(reader.outputs[0], result.inputs[0].inputs[0])
            e.replace(old, result)

    def _add_residual(self, add: gs.Node, layers: Collection[str]) -> None:
        e = self._editor
        shapes = [e.inferred[tensor].dims[1:2] for tensor in add.inputs]
        constant = any(isinstance(tensor, gs.Constant) for tensor in add.inputs)
        if is_pinned(add) or constant or shapes[0] != shapes[1]:
            return
        for index, tensor in enumerate(add.inputs):
            source = _convolution_behind(tensor) if e.only_reader(tensor) is add else None
            if source:
                if source.name in layers and self._joins_features(add, add.inputs[1 - index]):
                    self._ports[id(add), 1 - index] = add
                return

    def _joins_features(self, add: gs.Node, residual: gs.Tensor) -> bool:
        """Whether an INT8 layer reads the residual or the sum. Else it may be a grid of anchors."""
        passing = op_families.ELEMENTWISE | EPILOGUES | INT8_MOVES | op_families.LAYOUT

        def is_read(tensor: gs.Tensor) -> bool:
            return any(id(n) in self._layer_ids and n.inputs[0] is tensor for n in tensor.outputs)

        after = downstream([add], lambda node: node.op in passing)
        return is_read(residual) or any(is_read(t) for node in after for t in node.outputs)

    def _add_move(self, node: gs.Node) -> None:
        """Run pooling, resizing, slicing or joining in INT8 if all its readers have a pair."""
        e, data = self._editor, operands(node) if node.op != "Concat" else list(node.inputs)
        reads = [
            (id(reader), index)
            for tensor in node.outputs
            for reader in tensor.outputs
            for index, operand in enumerate(reader.inputs)
            if operand is tensor and reader.op not in op_families.MEASURES
        ]
        closed = reads and all(port in self._ports for port in reads)
        if not closed or is_pinned(node) or any(map(e.is_output, node.outputs)):
            return
        if node.attrs.get("mode") == "cubic" or any(isinstance(t, gs.Constant) for t in data):
            return
        self._ports.update(((id(node), index), node) for index in range(len(data)))
        names = {tensor.name for tensor in [*data, *node.outputs]}
        group = names.union(*(self._groups.get(name, ()) for name in names))
        self._groups.update(dict.fromkeys(group, group))


def rounded_weights(e: Editor, layer: gs.Node) -> gs.Tensor:
    """A copy of the layer's weights behind a Q/DQ pair, with a scale for each output channel."""
    weights = weights_of(layer)
    axis = 0 if layer.op in ("Conv", nodes.CONV) or layer.attrs.get("transB") else 1
    others = tuple(each for each in range(weights.values.ndim) if each != axis)
    own = e.constant(weights.values, weights.name)
    return pair(e, own, scale_for(np.abs(weights.values).max(others)), axis)


def plugin_in_int8(
    e: Editor, node: gs.Node, rounded: gs.Tensor, output_scale: np.ndarray
) -> gs.Tensor:
    """A plugin's result, from its INT8 form and a DQ. `rounded` is its input after a Q/DQ pair."""
    plugin, (x, input_scale, _) = Plugin(e, node), rounded.inputs[0].inputs
    op, inputs = nodes.ATTN_INT8, {**plugin.inputs, "value": x}
    if node.op == nodes.CONV:
        filters = plugin.inputs["weight"]
        scale = scale_for(np.abs(filters.values).max((1, 2, 3)))
        integers = packed(np.rint(filters.values / scale[:, None, None, None]))
        weight = e.constant(integers, filters.name)
        own = {"x": x, "weight": weight, "weight_scale": e.constant(scale)}
        op, inputs = nodes.CONV_INT8, {**plugin.inputs, **own}
    scales = {"input_scale": float(input_scale.values), "output_scale": float(output_scale)}
    result = add_plugin(e, op, inputs, "", **vars(plugin.operator), **scales).output
    return quantizer(e, "DequantizeLinear", result, float(output_scale))


def _convolution_behind(tensor: gs.Tensor) -> gs.Node | None:
    """The one convolution that makes `tensor`, with its normalisation and activation."""

    def sources(tensors: Collection[gs.Tensor]) -> list[gs.Node]:
        ops = ("Conv", "ConvTranspose", *EPILOGUES)
        return [node for each in tensors if (node := made_by(each, *ops))]

    def step(node: gs.Node) -> list[gs.Node]:
        variables = [each for each in node.inputs if not isinstance(each, gs.Constant)]
        joins = node.op == "Add" and len(variables) > 1
        return [] if joins or node.op not in EPILOGUES else sources(variables)

    found = [node for node in walk(sources([tensor]), step) if node.op not in EPILOGUES]
    return found[0] if len(found) == 1 else None
