"""What the passes take for granted of a graph, checked once when its file is read.

onnx's checker on the whole model would refuse files that convert well: those with the foreign nodes
that rewrite is there to replace, with nodes out of order, or with outputs of unknown shape.
"""

from __future__ import annotations

from typing import Iterator

import onnx
from google.protobuf.message import Message
from onnx import numpy_helper

_STANDARD = ("", "ai.onnx")


def check(model: onnx.ModelProto) -> None:
    """Raises ValueError, or an error of onnx or numpy, that names the defect."""
    if not model.graph.output or not model.opset_import:
        raise ValueError("it has no graph output or no opset")
    _check_text(model)
    _check_wiring(model.graph, set())
    for tensor in tensors(model.graph):
        if min(tensor.dims, default=0) < 0:
            raise ValueError(f"the tensor {tensor.name!r} has a negative size")
        numpy_helper.to_array(tensor)
    for info in model.graph.input:
        if not info.type.WhichOneof("value") or _element_type(info) == onnx.TensorProto.UNDEFINED:
            raise ValueError(f"the input {info.name!r} has no type")
    versions = [entry.version for entry in model.opset_import if entry.domain in _STANDARD]
    if not all(0 < version < 1 << 31 for version in versions):
        raise ValueError(f"there is no opset {versions[-1]}")
    known = {None, onnx.TensorProto.UNDEFINED, *onnx.helper.get_all_tensor_dtypes()}
    for graph in (model.graph, *_subgraphs(model.graph)):
        for info in (*graph.input, *graph.output, *graph.value_info):
            if _element_type(info) not in known:
                raise ValueError(f"the tensor {info.name!r} has an unknown type")
        for node in graph.node:
            _check_node(node, versions[-1] if versions else None)


def tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    for part in (graph, *_subgraphs(graph)):
        yield from part.initializer
        yield from (a.t for node in part.node for a in node.attribute if a.HasField("t"))


def nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for part in (graph, *_subgraphs(graph)):
        yield from part.node


def _subgraphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """At any depth."""
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield attribute.g
                yield from _subgraphs(attribute.g)


def _element_type(info: onnx.ValueInfoProto) -> int | None:
    return info.type.tensor_type.elem_type if info.type.HasField("tensor_type") else None


def _check_text(message: Message) -> None:
    """protobuf gives bytes in place of a name that is not UTF-8."""
    for field, value in message.ListFields():
        if field.type == field.TYPE_MESSAGE:
            for each in [value] if isinstance(value, Message) else value:
                _check_text(each)
        elif field.type == field.TYPE_STRING:
            for each in [value] if isinstance(value, (str, bytes)) else value:
                if isinstance(each, bytes):
                    raise ValueError(f"the {field.name} {each[:80]!r} is not UTF-8")


def _check_node(node: onnx.NodeProto, opset: int | None) -> None:
    what = f"the {node.op_type} node {node.name or ', '.join(node.output)!r}"
    if not node.op_type or not any(node.output):
        raise ValueError(f"{what} has no operator or no output")
    for attribute in node.attribute:
        if not attribute.type or attribute.ref_attr_name:
            raise ValueError(f"{what} has no value for {attribute.name}")
    if node.domain not in _STANDARD or opset is None or not onnx.defs.has(node.op_type, opset):
        return
    schema = onnx.defs.get_schema(node.op_type, opset)
    for kind, names, formal, least, most in (
        ("input", node.input, schema.inputs, schema.min_input, schema.max_input),
        ("output", node.output, schema.outputs, schema.min_output, schema.max_output),
    ):
        if len(names) < least or any(names[most:]):
            raise ValueError(f"{what} cannot have {len(names)} {kind}s")
        for index, name in enumerate(names[:most]):
            parameter = formal[min(index, len(formal) - 1)]
            needed = parameter.option != parameter.option.Optional
            # Old exporters leave out Resize's unused roi and scales before opset 13 allowed it.
            if needed and not name and not (node.op_type == "Resize" and index):
                raise ValueError(f"{what} lacks its {kind} {parameter.name}")
    given = {attribute.name: attribute.type for attribute in node.attribute}
    for name, wanted in schema.attributes.items():
        if wanted.required and name not in given:
            raise ValueError(f"{what} lacks its attribute {name}")
        kind = wanted.type.name  # type: ignore[attr-defined]  # onnx's stubs lack it
        if name in given and given[name] != getattr(onnx.AttributeProto, kind):
            raise ValueError(f"the attribute {name} of {what} must be of type {kind}")


def _check_wiring(graph: onnx.GraphProto, outer: set[str]) -> None:
    defined = {info.name for info in graph.input} | {t.name for t in graph.initializer}
    for node in graph.node:
        for name in filter(None, node.output):
            if name in defined:
                raise ValueError(f"the tensor {name!r} is defined twice")
            defined.add(name)
    used = [name for node in graph.node for name in node.input if name]
    for name in used + [info.name for info in graph.output]:
        if name not in defined and name not in outer:
            raise ValueError(f"the tensor {name!r} is used but never defined")
    own = defined - outer
    outer |= own  # in place: a copy for each subgraph would take quadratic time
    for node in graph.node:
        for subgraph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            _check_wiring(subgraph, outer)
            # The main graph is sorted on loading, which finds any cycle in it.
            later = {name for inner in subgraph.node for name in inner.output if name}
            for inner in subgraph.node:
                if later.intersection(inner.input):
                    raise ValueError(f"the subgraph of {node.name!r} is out of order")
                later.difference_update(inner.output)
    outer -= own
