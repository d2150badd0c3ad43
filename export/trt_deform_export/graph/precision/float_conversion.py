"""Changing the float types that a graph computes in, with casts where the type changes."""

from __future__ import annotations

from typing import Callable

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trt_deform.formats.float_types import TYPE_ATTRIBUTES, Node, in_int8, names
from trt_deform.operators import nodes
from trt_deform.operators.frame import OUTPUT_TYPES
from trt_deform_export.graph.analysis.shape_inference.inference import has_subgraphs
from trt_deform_export.graph.ir import op_families, weights
from trt_deform_export.graph.ir.dead_code import all_nodes, reads
from trt_deform_export.graph.ir.editor import Editor, convert, is_pinned, made_by, unpinned
from trt_deform_export.graph.ir.onnx_runtime import type_code
from trt_deform_export.graph.ir.plugin_nodes import fp32_ports, plugins
from trt_deform_export.graph.ir.wiring import Variable

_F16, _F32 = np.dtype(np.float16), np.dtype(np.float32)
#: These have no FP16 form in ONNX or in TensorRT.
_ONLY_FP32 = names("Celu NonMaxSuppression Range Upsample")
#: These have one from this opset on.
_FP16_SINCE = {"CumSum": 14, "IsInf": 20}
#: The type of these nodes' results does not follow that of their data.
_OWN_TYPE = op_families.RANDOM | op_families.QUANTIZERS | names("CastLike EyeLike")


def downcast_float64(editor: Editor) -> None:
    """TensorRT has no float64, and torch's tracer mixes it with FP32 against ONNX's rules."""
    everything = all_nodes(editor.graph)
    graphs = [editor.graph, *editor.graph.subgraphs(recursive=True)]
    tensors = [tensor for graph in graphs for tensor in graph.inputs + graph.outputs]
    for node in everything:
        tensors += node.inputs + node.outputs
        tensors += [value for value in node.attrs.values() if isinstance(value, gs.Constant)]
        for name in TYPE_ATTRIBUTES:
            if not node.domain and node.attrs.get(name) == onnx.TensorProto.DOUBLE:
                node.attrs[name] = type_code(_F32)
    for tensor in tensors:
        if tensor.dtype is not None and tensor.dtype == np.float64:
            if isinstance(tensor, gs.Constant):
                tensor.values, tensor.export_dtype = convert(tensor.values, _F32), None
            else:
                tensor.dtype = _F32
    editor.refresh()


def convert_to_fp16(editor: Editor) -> None:
    """Compute in FP16 wherever a node is not pinned. Inputs and outputs keep their types."""
    # A cast between floats already stands at a border, and stays as it is.
    borders = {id(n) for n in editor.find("Cast") if editor.inferred[n.inputs[0]].is_float}
    borders |= _fp32_comparisons(editor)
    fp32 = _fp32_nodes(editor)
    fp32 |= {id(n) for n in editor.find(*_FP16_SINCE) if editor.opset < _FP16_SINCE[n.op]}
    _retype(editor, lambda n: None if id(n) in borders else _F32 if id(n) in fp32 else _F16)


def upcast_pinned(editor: Editor) -> None:
    """In an FP16 graph, make the pinned nodes FP32, since strong typing ignores the pins."""
    fp32 = _fp32_nodes(editor)
    if any(
        editor.inferred[n.outputs[0]].dtype == _F16 for n in editor.graph.nodes if id(n) in fp32
    ):
        fp32 |= _fp32_comparisons(editor)
        _retype(editor, lambda node: _F32 if id(node) in fp32 else None)


def _fp32_nodes(editor: Editor) -> set[int]:
    return {id(node) for node in editor.graph.nodes if is_pinned(node)} | int8_nodes(editor)


def int8_nodes(editor: Editor) -> set[int]:
    """The ids of the Q/DQ nodes and of those that TensorRT fuses with them."""

    def named(tensors: list[gs.Tensor]) -> tuple[str, ...]:
        return tuple(tensor.name for tensor in tensors)

    ids = {Node(n.name, n.op, named(n.outputs), named(n.inputs)): id(n) for n in editor.graph.nodes}
    return {ids[node] for node in in_int8(list(ids))}


def upcast_all(editor: Editor) -> None:
    """Compute in FP32 throughout. Inputs and outputs keep their types."""
    if not _all_fp32(editor):
        downcast_float64(editor)
        _retype(editor, lambda _: _F32)


def in_fp32(model: onnx.ModelProto) -> onnx.ModelProto:
    """`model` itself if all its floats are FP32; else a copy that computes in FP32."""
    if _all_fp32(Editor(weights.as_inputs(model))):
        return model
    editor = Editor(model)
    upcast_all(editor)
    return editor.close()


def round_fp16(editor: Editor) -> None:
    """Emulate a GPU: run each FP16 node in FP32, and cast its results to FP16 and back.

    Left alone, onnxruntime keeps FP32 between FP16 nodes. Every tensor keeps its name and type.
    A plugin node is one operation, as its kernel is.
    """
    inferred = editor.inferred
    order = [node for node in editor.graph.nodes if _can_upcast(editor, node)]
    fp16 = {t.name for n in order for t in n.inputs + n.outputs if inferred[t].dtype == _F16}
    copies: dict[str, gs.Tensor] = {}

    def upcast(tensor: gs.Tensor) -> gs.Tensor:
        if tensor.name not in copies:
            copies[tensor.name] = editor.cast(tensor, _F32)
        return copies[tensor.name]

    for node in order:
        for index, tensor in enumerate(node.inputs):
            if tensor.name in fp16:
                node.inputs[index] = upcast(tensor)
        for index, tensor in enumerate(node.outputs):
            if tensor.name in fp16 and node.op != "Cast":
                exact = node.outputs[index] = Variable(editor.name(f"{tensor.name}/exact"))
                editor.op("Cast", exact, to=type_code(_F16)).inputs[0].outputs[0] = tensor
                if node.op in op_families.LAYOUT:  # its values were rounded before
                    copies[tensor.name] = exact
    if order:
        editor.refresh()
        editor.tidy()


def _can_upcast(editor: Editor, node: gs.Node) -> bool:
    if not editor.knows(node) or has_subgraphs(node) or node.op in _OWN_TYPE:
        return False
    inputs, outputs = (
        [editor.inferred[tensor].dtype for tensor in tensors if tensor.name]
        for tensors in (node.inputs, node.outputs)
    )
    return all(dtype is not None for dtype in inputs + outputs) and _F16 in inputs


def _all_fp32(editor: Editor) -> bool:
    inferred = [editor.inferred[tensor] for node in editor.graph.nodes for tensor in node.inputs]
    return all(not info.is_float or info.dtype == _F32 for info in inferred)


def _fp32_comparisons(editor: Editor) -> set[int]:
    """The ids of the nodes that turn FP32 values into booleans or indices: they take no pin."""
    inferred, limits = editor.inferred, np.finfo(_F16)

    def needs_fp32(tensor: gs.Tensor) -> bool:
        if isinstance(tensor, gs.Constant):
            sizes = np.abs(tensor.values[np.isfinite(tensor.values) & (tensor.values != 0)])
            return bool(((sizes < limits.tiny) | (sizes > limits.max)).any())
        return not tensor.inputs or is_pinned(tensor.inputs[0])

    return {
        id(node)
        for node in editor.graph.nodes
        if (result := inferred[node.outputs[0]]).dtype is not None and not result.is_float
        if any(inferred[tensor].is_float and needs_fp32(tensor) for tensor in node.inputs)
    }


def _retype(editor: Editor, choose: Callable[[gs.Node], np.dtype | None]) -> None:
    """Run each node in the type chosen for it, or for None in its present types."""
    editor.tidy()
    order = list(editor.graph.nodes)
    before = {
        tensor.name: editor.inferred.dtype(tensor)
        for node in order
        for tensor in reads(node) + node.outputs
        if editor.inferred[tensor].is_float
    }
    now = dict(before)
    casts: dict[tuple[str, np.dtype], gs.Tensor] = {}

    def as_type(tensor: gs.Tensor, dtype: np.dtype) -> gs.Tensor:
        if now.get(tensor.name, dtype) == dtype:
            return tensor
        if (tensor.name, dtype) not in casts:
            # Upcasting a cast's result would keep its rounding.
            earlier = made_by(tensor, "Cast") if dtype == _F32 else None
            source = earlier.inputs[0] if earlier else tensor
            with editor.naming(tensor.name):
                casts[tensor.name, dtype] = (
                    editor.constant(convert(tensor.values, dtype), tensor.name)
                    if isinstance(tensor, gs.Constant)
                    else editor.op("Cast", source, to=type_code(dtype))
                )
        return casts[tensor.name, dtype]

    for node in order:
        adaptable = editor.knows(node) and not has_subgraphs(node) and node.op not in _ONLY_FP32
        dtype = choose(node) if adaptable else None
        if node.op in op_families.MEASURES or node.op == nodes.DECODE:  # Plugin.store casts for it
            continue
        if node.op == nodes.FRAME:  # only its image's type is free, and follows its readers'
            if dtype is not None and node.outputs[0].name in before:
                dtype = _F32 if any(choose(n) is _F32 for n in node.outputs[0].outputs) else dtype
                node.attrs["output_type"] = OUTPUT_TYPES.index(dtype.name)
                now[node.outputs[0].name] = dtype
            continue
        for reader in [node, *(n for graph in node.subgraphs() for n in all_nodes(graph))]:
            for index, tensor in enumerate(reader.inputs):
                if tensor.name not in before or (reader is node and node.op == "Cast"):
                    continue
                if node.domain == nodes.DOMAIN and index > 0:  # Plugin.store casts the rest
                    continue
                fixed = node.op == "Resize" and index > 0
                wanted = before[tensor.name] if dtype is None or fixed else dtype
                reader.inputs[index] = as_type(tensor, wanted)
        if dtype is not None and node.outputs[0].name in before:
            _set_output_type(node, dtype)
            now.update((t.name, dtype) for t in node.outputs if t.name in before)
            now.update((tensor.name, _F32) for tensor in fp32_ports(node)[1])

    outputs = list(editor.graph.outputs)
    for position, output in enumerate(outputs):
        if now.get(output.name) != before.get(output.name):
            name, output.name = output.name, editor.name(output.name)
            with editor.naming(unpinned(output.inputs[0].name)):
                final = editor.op("Cast", output, to=type_code(before[name]))
            final.name, final.dtype, final.shape = name, before[name], output.shape
            outputs[position] = final
    editor.set_outputs(outputs)
    editor.refresh()
    for plugin in plugins(editor):
        plugin.store()
    editor.tidy()


def _set_output_type(node: gs.Node, dtype: np.dtype) -> None:
    if node.op == "Cast":
        node.attrs["to"] = type_code(dtype)
    elif node.op == "DequantizeLinear":  # it then follows the scale's
        node.attrs.pop("output_dtype", None)
    elif node.op in op_families.RANDOM or node.op == "EyeLike":
        node.attrs["dtype"] = type_code(dtype)
    elif node.op in ("Constant", "ConstantOfShape"):
        value = node.attrs["value"].values if "value" in node.attrs else np.zeros(1)
        node.attrs["value"] = gs.Constant("", convert(value, dtype))
