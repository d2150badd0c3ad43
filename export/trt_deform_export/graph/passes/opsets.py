"""Moving a graph to another opset."""

from __future__ import annotations

import copy

import onnx
import onnx.version_converter
import onnx_graphsurgeon as gs

from trt_deform.errors import ExportError, raise_if_exhausted
from trt_deform_export.graph.analysis.shape_inference.inference import is_standard
from trt_deform_export.graph.ir import op_families, well_formed
from trt_deform_export.graph.ir.dead_code import all_nodes
from trt_deform_export.graph.ir.editor import Editor

_GRID_MODES = {"linear": "bilinear", "cubic": "bicubic"}
# Between these opsets, the ops that were already there changed only by gaining options.
_COMPATIBLE = range(13, 18)
_TEMPORARY_DOMAIN = "trt_deform.aside"


def raised(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """`model`, or a copy at `opset` if its own is older."""
    own = max((e.version for e in model.opset_import if e.domain in ("", "ai.onnx")), default=opset)
    if own >= opset:
        return model
    if own in _COMPATIBLE and opset in _COMPATIBLE:
        editor = Editor(model)
        for node in all_nodes(editor.graph):
            if node.op == "RoiAlign" and own < 16 <= opset:
                node.attrs["coordinate_transformation_mode"] = "output_half_pixel"
        editor.refresh(opset)
        return editor.close()
    try:
        return _converted(model, own, opset)
    except Exception as error:  # from C++: RuntimeError, ConvertError, InferenceError, …
        raise_if_exhausted(error)
        raise ExportError(
            f"The graph cannot be raised from opset {own} to {opset}: {error}",
            f"Export the model with opset {opset} or later.",
        ) from error


def _converted(model: onnx.ModelProto, own: int, opset: int) -> onnx.ModelProto:
    """onnx's converter refuses an unknown op in the default domain, and passes over any other."""

    def is_unknown(node: onnx.NodeProto) -> bool:
        return node.domain in ("", "ai.onnx") and not onnx.defs.has(node.op_type, own)

    if not any(map(is_unknown, well_formed.nodes(model.graph))):
        return onnx.version_converter.convert_version(model, opset)
    model = copy.deepcopy(model)
    for node in filter(is_unknown, well_formed.nodes(model.graph)):
        node.domain = _TEMPORARY_DOMAIN
    model.opset_import.add(domain=_TEMPORARY_DOMAIN, version=1)
    result = onnx.version_converter.convert_version(model, opset)
    result.opset_import.remove(model.opset_import[-1])
    for node in well_formed.nodes(result.graph):
        if node.domain == _TEMPORARY_DOMAIN:
            node.domain = ""
    return result


def reduce_opset(editor: Editor, opset: int) -> list[tuple[gs.Node, str]]:
    """Move down to `opset` (13 or later). Returns the nodes that cannot, with what they use.

    onnx's converter has no way down for most of the ops that changed in opset 18.
    """
    if editor.opset <= opset:
        return []
    left = []
    for node in all_nodes(editor.graph):
        if is_standard(node, editor.opset) and is_standard(node, opset):
            new, old = (onnx.defs.get_schema(node.op, v) for v in (editor.opset, opset))
            if new.since_version > opset:
                _adapt(editor, node, opset)
                if feature := _drop_defaults(node, new, old):
                    left.append((node, feature))
    editor.refresh(opset)
    return left


def _adapt(e: Editor, node: gs.Node, opset: int) -> None:
    attrs, inputs = node.attrs, node.inputs
    if node.op in op_families.REDUCTIONS - {"ReduceSum"} and opset < 18 and len(inputs) > 1:
        axes = e.inferred[inputs[1]].value
        if axes is not None and axes.size:
            attrs["axes"] = axes.tolist()
            attrs.pop("noop_with_empty_axes", None)
            inputs.pop()
    elif node.op == "Split" and opset < 18 and "num_outputs" in attrs:
        shape, count = e.inferred[inputs[0]].shape, attrs["num_outputs"]
        size = shape and shape[attrs.get("axis", 0)]
        if isinstance(size, int):
            part = -(-size // count)
            node.inputs = [
                inputs[0],
                e.constant([part] * (count - 1) + [size - part * (count - 1)]),
            ]
            del attrs["num_outputs"]
    elif node.op == "GridSample" and opset < 20 and "mode" in attrs:
        attrs["mode"] = _GRID_MODES.get(attrs["mode"], attrs["mode"])
    elif node.op == "Reshape" and opset < 14:
        # allowzero matters only for an empty tensor.
        empty = 0 in (e.inferred[node.outputs[0]].shape or ())
        attrs["allowzero"] = int(empty and attrs.get("allowzero", 0))


def _drop_defaults(node: gs.Node, new: onnx.defs.OpSchema, old: onnx.defs.OpSchema) -> str:
    """Remove what the old schema lacks, where it has no effect; else name it."""
    for name in [name for name in node.attrs if name not in old.attributes]:
        proto = new.attributes[name].default_value if name in new.attributes else None
        default = onnx.helper.get_attribute_value(proto) if proto and proto.type else None
        value = node.attrs[name]
        ones = name == "dilations" and set(value) == {1}
        if not ones and value != (default.decode() if isinstance(default, bytes) else default):
            return f"{name}={value}"
        del node.attrs[name]
    while node.inputs and not node.inputs[-1].name:
        node.inputs.pop()
    if len(node.inputs) > old.max_input:
        return f"an input for {new.inputs[old.max_input].name}"
    return "mode=wrap" if node.op == "Pad" and node.attrs.get("mode") == "wrap" else ""
