"""What can be proved about each tensor without running the graph: its type, shape and value.

onnx's own inference loses a size at every `Reshape(-1)` beside a dynamic axis, and cannot tell that
two dynamic sizes are equal. Here it handles one node at a time, between rules that can.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Iterable, Mapping, Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper, numpy_helper

from trt_deform.errors import InputError, raise_if_exhausted
from trt_deform.formats.float_types import RESHAPES
from trt_deform.operators import nodes, spec_of
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.onnx_runtime import node_proto, run_node, type_proto
from trt_deform_export.graph.ir.weights import LARGE, is_large

from . import shape_rules, value_rules
from .symbolic import UNKNOWN, Dim, is_too_complex, symbol
from .tensor_info import MAX_SIZES, TensorInfo, is_small_integers

# Larger results are left for run time.
_MAX_ELEMENTS = 1 << 26
#: An unknown size, until it is named after its tensor.
_FREE = symbol(UNKNOWN)


class ShapeInference:
    """A `TensorInfo` for each tensor of a graph, inferred on first use.

    With `example` inputs, their shapes and any small integer values replace the dynamic ones.
    """

    def __init__(self, opset: int, example: Mapping[str, np.ndarray] | None = None) -> None:
        self.opset = opset
        #: Standard nodes that their inputs do not fit, with onnx's reason.
        self.faults: dict[str, str] = {}
        self._example = example or {}
        self._known: dict[str, TensorInfo] = {"": TensorInfo()}

    def __getitem__(self, tensor: gs.Tensor) -> TensorInfo:
        if known := self._known.get(tensor.name):
            return known
        if is_large(tensor):  # not kept here, so that it is freed with its last reader
            return _constant(tensor.values)
        stack = [tensor]
        while stack:
            top = stack[-1]
            if top.name in self._known:
                stack.pop()
            elif not top.inputs:
                self._known[top.name] = self._source(top)
            elif missing := [t for t in top.inputs[0].inputs if self._is_missing(t)]:
                stack += missing
            else:
                self._visit(top.inputs[0])
        return self._known[tensor.name]

    def dtype(self, tensor: gs.Tensor) -> np.dtype:
        """For a caller that cannot do without it."""
        known = self[tensor].dtype
        if known is None:
            raise self.untyped(tensor)
        return known

    def untyped(self, tensor: gs.Tensor) -> InputError:
        cause = next((f" The {fault}" for fault in self.faults.values()), "")
        return InputError(
            f"The type of the tensor {tensor.name!r} is neither declared nor inferable.{cause}",
            "Export the model again, with its types declared.",
        )

    def release(self, dropped: Iterable[gs.Node]) -> None:
        """Forget the large values of nodes that have left the graph."""
        for name in [tensor.name for node in dropped for tensor in node.outputs]:
            info = self._known.get(name)
            if info and any(a is not None and a.size >= LARGE for a in (info.value, info.item)):
                del self._known[name]

    def _is_missing(self, tensor: gs.Tensor) -> bool:
        return tensor.name not in self._known and not is_large(tensor)

    def _source(self, tensor: gs.Tensor) -> TensorInfo:
        if isinstance(tensor, gs.Constant):
            return _constant(tensor.values)
        info = _declared(tensor, named=True)
        if tensor.name in self._example:
            array = np.asarray(self._example[tensor.name])
            info.shape = array.shape
            if is_small_integers(array):
                info.value = array.astype(info.dtype)
        return info

    def _visit(self, node: gs.Node) -> None:
        inputs = [self[tensor] for tensor in node.inputs]
        standard = is_standard(node, self.opset) and not has_subgraphs(node)
        results = self._infer(node, inputs) if standard else self._opaque(node, inputs)
        valid = node.name not in self.faults and (standard or node.domain == nodes.DOMAIN)
        shapes: list[Sequence[Dim | None] | None] = [result.shape for result in results]
        if valid and not all(result.static for result in results):
            ruled = shape_rules.shapes(node, inputs)
            shapes[: len(ruled)] = ruled
        for tensor, result, shape in zip(node.outputs, results, shapes):
            if shape is not None:
                result.shape = tuple(
                    symbol(f"{UNKNOWN}{tensor.name}:{axis}")
                    if dim is None or dim is _FREE or is_too_complex(dim)
                    else dim
                    for axis, dim in enumerate(shape)
                )
        if valid and standard and node.op not in op_families.RANDOM | op_families.QUANTIZERS:
            results = self._evaluate(node, inputs, results)
        self._known.update((t.name, info) for t, info in zip(node.outputs, results) if t.name)

    def _infer(self, node: gs.Node, inputs: list[TensorInfo]) -> list[TensorInfo]:
        present = [bool(tensor.name) for tensor in node.inputs]
        if any(given and info.dtype is None for given, info in zip(present, inputs)):
            return [_declared(tensor) for tensor in node.outputs]
        symbols: dict[Dim, str] = {}
        types, data = {}, {}
        for index, info in enumerate(inputs):
            if present[index] and info.dtype is not None:
                dims = [
                    d if isinstance(d, int) else symbols.setdefault(d, f"s{len(symbols)}")
                    for d in info.dims
                ]
                types[f"i{index}"] = type_proto(info.dtype, None if info.shape is None else dims)
                if info.value is not None and info.value.size <= MAX_SIZES:
                    data[f"i{index}"] = numpy_helper.from_array(info.value)
        try:
            shape_rules.check_divisors(node)
            schema = onnx.defs.get_schema(node.op, self.opset)
            opsets = [helper.make_opsetid("", self.opset)]
            found = onnx.shape_inference.infer_node_outputs(
                schema, node_proto(node, present), types, data, opset_imports=opsets
            )
        except Exception as error:  # from C++: ValidationError, InferenceError, RuntimeError, …
            raise_if_exhausted(error)
            self.faults[node.name] = f"{node.op} node {node.name!r}: {error}"
            return [_declared(tensor) for tensor in node.outputs]
        sizes = {name: size for size, name in symbols.items()}
        results = [_from_type(found.get(f"o{i}"), sizes) for i in range(len(node.outputs))]
        if results[0].dtype is None and not schema.has_type_and_shape_inference_function:
            # Ops defined only by a function body; all keep their input's shape.
            dtype = np.dtype(bool) if node.op.endswith("OrEqual") else inputs[0].dtype
            results[0] = TensorInfo(dtype, inputs[0].shape if dtype != np.bool_ else None)
        if node.op.endswith("OrEqual") and self._example and all(info.static for info in inputs):
            # Before opset 16 onnx gives these no shape, and nothing after them could be probed.
            with suppress(ValueError):
                results[0].shape = np.broadcast_shapes(*(info.numbers for info in inputs))
        return results

    def _opaque(self, node: gs.Node, inputs: list[TensorInfo]) -> list[TensorInfo]:
        if node.domain == nodes.DOMAIN:
            results = [TensorInfo(inputs[0].dtype) for _ in node.outputs]
            with suppress(InputError):  # `Plugin` reports it, with the node's name
                for result, spec in zip(results, spec_of(node.op).of(node.attrs).outputs()):
                    result.dtype = np.dtype(spec.dtype) if spec.dtype else result.dtype
            return results
        results = [_declared(tensor) for tensor in node.outputs]
        branches = [graph.outputs for graph in node.subgraphs()]
        if node.op == "If" and len(branches) == 2:
            for result, one, other in zip(results, *branches):
                a, b = self[one], self[other]
                result.dtype = result.dtype if a.dtype is None else a.dtype
                result.shape = None
                if a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape):
                    result.shape = tuple(x if x == y else _FREE for x, y in zip(a.shape, b.shape))
        return results

    def _evaluate(
        self, node: gs.Node, inputs: list[TensorInfo], results: list[TensorInfo]
    ) -> list[TensorInfo]:
        if all(info.value is not None for t, info in zip(node.inputs, inputs) if t.name):
            if any(r.static and r.count > _MAX_ELEMENTS for r in results):
                return results
            values = compute(node, [info.value for info in inputs], results, self.opset)
            return results if values is None else [_constant(value) for value in values]
        value_rules.deduce(node, inputs, results, self.opset)
        return results


def compute(
    node: gs.Node, values: Sequence[np.ndarray | None], results: Sequence[TensorInfo], opset: int
) -> list[np.ndarray] | None:
    """As `run_node`, and quicker where the results' shapes are known."""
    if node.op in RESHAPES and results[0].static and (data := values[0]) is not None:
        return [data.reshape(results[0].numbers)] if data.size == results[0].count else None
    return run_node(node, values, opset)


def is_standard(node: gs.Node, opset: int) -> bool:
    return not node.domain and onnx.defs.has(node.op, opset)


def has_subgraphs(node: gs.Node) -> bool:
    return any(isinstance(value, gs.Graph) for value in node.attrs.values())


def _constant(value: np.ndarray) -> TensorInfo:
    return TensorInfo(value.dtype, value.shape, value)


def _declared(tensor: gs.Tensor, named: bool = False) -> TensorInfo:
    """What the file says. Only graph inputs can be trusted to give equal sizes equal names."""
    dtype = tensor.dtype
    if isinstance(dtype, int):
        dtype = helper.tensor_dtype_to_np_dtype(dtype) if dtype else None
    info = TensorInfo(None if dtype is None else np.dtype(dtype))
    if tensor.shape is not None:
        shape: list[Dim] = []
        for axis, dim in enumerate(tensor.shape):
            if isinstance(dim, int) and dim >= 0:
                shape.append(dim)
            elif named:
                is_name = isinstance(dim, str) and any(c.isalpha() for c in dim)
                shape.append(symbol(dim if is_name else f"{tensor.name}:{axis}"))
            else:
                shape.append(_FREE)
        info.shape = tuple(shape)
    return info


def _from_type(proto: onnx.TypeProto | None, sizes: Mapping[str, Dim]) -> TensorInfo:
    if proto is None or not proto.tensor_type.elem_type:
        return TensorInfo()
    info = TensorInfo(helper.tensor_dtype_to_np_dtype(proto.tensor_type.elem_type))
    if proto.tensor_type.HasField("shape"):
        info.shape = tuple(
            dim.dim_value if dim.HasField("dim_value") else sizes.get(dim.dim_param, _FREE)
            for dim in proto.tensor_type.shape.dim
        )
    return info
