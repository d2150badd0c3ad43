"""An ONNX model opened for editing with onnx-graphsurgeon."""

from __future__ import annotations

from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Callable, Iterable, Iterator, Sequence, Union

import numpy as np
import onnx
import onnx.inliner
import onnx_graphsurgeon as gs
from numpy.typing import ArrayLike, DTypeLike

from trt_deform.formats.float_types import names
from trt_deform.operators import nodes
from trt_deform_export.graph.analysis.shape_inference.inference import (
    ShapeInference,
    has_subgraphs,
    is_standard,
)
from trt_deform_export.graph.analysis.shape_inference.symbolic import Dim

from . import op_families, weights, wiring
from .dead_code import NodeOrder, all_nodes
from .onnx_runtime import type_code
from .weights import Weights

#: A node's input: a tensor, or the values of a constant.
Operand = Union[gs.Tensor, ArrayLike]
#: A number, or a 1-D tensor of sizes.
SizeOperand = Union[gs.Tensor, int]
NodeAttribute = Union[float, str, Sequence[float], Sequence[str], gs.Constant, gs.Graph]

_CONSTANT_TYPES = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}
_MIN_IR_VERSION = 7
_ONE_OPERAND = (op_families.LAYOUT | op_families.PICKERS | op_families.REDUCTIONS) | names(
    "CastLike Clip CumSum GridSample OneHot Resize TopK Trilu Upsample"
)


class Editor:
    """Adds and replaces nodes. `close()` drops the unused ones and gives a new model.

    It holds one copy of the weights, and nothing of the model that it was opened from. `shared`
    gives the arrays for a model whose weights are graph inputs, as `split()` returns them.
    """

    def __init__(self, model: onnx.ModelProto, shared: Weights | None = None) -> None:
        stored = weights.stored(model)
        self._source = weights.as_inputs(model)
        if model.functions:
            self._source = onnx.inliner.inline_local_functions(self._source)
        self._opsets = {_domain(e.domain): e.version for e in self._source.opset_import}
        self.graph = gs.import_onnx(self._source)
        self._order = NodeOrder(self.graph)
        wiring.relink(self.graph, self._order.changes)
        values = {**weights.arrays(model), **(shared or {})}
        for tensor in self.graph.inputs:
            if tensor.name in values:
                tensor.to_constant(values[tensor.name])
            if tensor.name in stored and stored[tensor.name].HasField("data_location"):
                tensor.data_location = stored[tensor.name].data_location
        self.graph.inputs = [tensor for tensor in self.graph.inputs if tensor.name not in values]
        self.set_outputs(self.graph.outputs)
        self.inferred = ShapeInference(self._opsets.get("", 13))
        self._scope = ""
        everything = all_nodes(self.graph)
        self._names = {tensor.name for node in everything for tensor in node.inputs + node.outputs}
        self._names.update(tensor.name for tensor in self.graph.inputs)
        self._node_names: set[str] = set()
        self._numbers: dict[str, int] = {}
        for node in everything:
            node.domain = _domain(node.domain or "")
            node.name = self._unique(node.name or node.op, self._node_names)
        self.lift_constants(self.graph.nodes)
        self.tidy()

    @property
    def opset(self) -> int:
        return self.inferred.opset

    @contextmanager
    def naming(self, scope: str) -> Iterator[None]:
        """Name the nodes that the block adds `scope/Op`."""
        outer, self._scope = self._scope, f"{scope}/"
        try:
            yield
        finally:
            self._scope = outer

    def name(self, stem: str) -> str:
        return self._unique(stem, self._names)

    def rename(self, node: gs.Node, name: str) -> None:
        node.name = self._unique(name, self._node_names)

    def constant(self, value: ArrayLike, stem: str = "") -> gs.Constant:
        """Python integers become INT64, and Python floats FP32."""
        array = np.asarray(value, order="C")
        if not isinstance(value, (np.ndarray, np.generic)):
            array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        return wiring.Variable(self.name(stem or f"{self._stem}constant")).to_constant(array)

    def op(
        self, op: str, *inputs: Operand, domain: str = "", **attrs: NodeAttribute
    ) -> gs.Variable:
        """Add a node with one output. An input that is no tensor becomes a constant."""
        tensors = [x if isinstance(x, gs.Tensor) else self.constant(x) for x in inputs]
        output = wiring.Variable(self.name(f"{self._stem}{op}_output"))
        name = self._unique(self._scope + op, self._node_names)
        node = wiring.Node(self._order.changes, op, name, attrs, tensors, [output], domain)
        self.graph.nodes.append(node)
        return output

    def cast(self, tensor: gs.Tensor, dtype: DTypeLike) -> gs.Tensor:
        known = self.inferred[tensor].dtype
        if known is not None and known == dtype:
            return tensor
        if isinstance(tensor, gs.Constant):
            return self.constant(convert(tensor.values, dtype), tensor.name)
        return self.op("Cast", tensor, to=type_code(dtype))

    def reshape(self, tensor: gs.Tensor, *dims: SizeOperand) -> gs.Variable:
        """Each of `dims` is a number, with Reshape's meaning, or a 1-D tensor of sizes."""
        return self.op("Reshape", tensor, self.join(*dims))

    def reshape_to(
        self, tensor: gs.Tensor, dims: Sequence[Dim], known: Sequence[gs.Tensor]
    ) -> gs.Tensor | None:
        """None unless the `known` tensors have all the dynamic sizes of `dims`, or all but one."""
        if self.inferred[tensor].shape == tuple(dims):
            return tensor
        axes = {n: (each, i) for each in known for i, n in enumerate(self.inferred[each].dims)}
        if sum(not isinstance(n, int) and n not in axes for n in dims) > 1:
            return None
        sizes = (
            n if isinstance(n, int) else self.size(*axes[n]) if n in axes else -1 for n in dims
        )
        return self.reshape(tensor, *sizes)

    def join(self, *dims: SizeOperand) -> gs.Tensor:
        if any(isinstance(dim, gs.Tensor) for dim in dims):
            parts = [dim if isinstance(dim, gs.Tensor) else [dim] for dim in dims]
            return self.op("Concat", *parts, axis=0)
        return self.constant(list(dims))

    def size(self, tensor: gs.Tensor, axis: int) -> gs.Tensor:
        """The size of one axis, as a tensor of shape [1]."""
        shape = self.inferred[tensor].shape
        if shape is not None and isinstance(size := shape[axis], int):
            return self.constant([size])
        return self.op("Gather", self.op("Shape", tensor), [axis])

    def slice(
        self, tensor: gs.Tensor, axis: int, start: SizeOperand, end: SizeOperand
    ) -> gs.Variable:
        bounds = [x if isinstance(x, gs.Tensor) else [x] for x in (start, end)]
        return self.op("Slice", tensor, *bounds, [axis])

    def transpose(self, tensor: gs.Tensor, *order: int) -> gs.Variable:
        return self.op("Transpose", tensor, perm=list(order))

    def along(
        self, op: str, tensor: gs.Tensor, axes: Sequence[int], **attrs: NodeAttribute
    ) -> gs.Variable:
        """An op whose axes were an attribute in early opsets, and are an input in later ones."""
        if self.opset >= (13 if op in ("ReduceSum", "Squeeze", "Unsqueeze") else 18):
            return self.op(op, tensor, list(axes), domain="", **attrs)
        return self.op(op, tensor, domain="", axes=list(axes), **attrs)

    def axes(self, node: gs.Node) -> list[int]:
        """Those of such an op; none if they are left out or not constant."""
        given = self.inferred[node.inputs[1]].value if node.inputs[1:] else node.attrs.get("axes")
        return [] if given is None else list(map(int, given))

    def step(self, values: gs.Tensor) -> gs.Variable:
        """1 above zero, and else 0. A comparison takes no pin, and might be made in FP16."""
        return self.op("Relu", self.op("Sign", values))

    def replace(self, old: gs.Tensor, new: gs.Tensor) -> None:
        """Make every reader of `old` read `new`."""
        for (_, index), reader in list(old.outputs.ports.items()):
            reader.inputs[index] = new
        if self.is_output(old):
            source = old.inputs[0]
            spare = wiring.Variable(self.name(old.name))
            source.outputs[[tensor is old for tensor in source.outputs].index(True)] = spare
            self._order.changes.loose[id(source)] = source
            self.op("Identity", new).inputs[0].outputs[0] = old

    def is_output(self, tensor: gs.Tensor) -> bool:
        return id(tensor) in self._outputs

    def set_outputs(self, tensors: Iterable[gs.Tensor]) -> None:
        self.graph.outputs = tensors
        self._outputs = set(map(id, self.graph.outputs))

    def knows(self, node: gs.Node) -> bool:
        """Whether it is a standard node or one of this project's plugins."""
        return is_standard(node, self.opset) or node.domain == nodes.DOMAIN

    def is_nested(self, node: gs.Node) -> bool:
        """Whether it is inside an If or a Loop."""
        return id(node) in self._order.owners

    def only_reader(self, tensor: gs.Tensor) -> gs.Node | None:
        readers = list(islice((node for node in tensor.outputs if node.op != "Shape"), 2))
        return readers[0] if len(readers) == 1 and not self.is_output(tensor) else None

    def find(self, *ops: str) -> list[gs.Node]:
        """The main graph's standard or plugin nodes of these types."""
        return [n for n in self.graph.nodes if n.op in ops and n.domain in ("", nodes.DOMAIN)]

    def lift_constants(self, candidates: Iterable[gs.Node]) -> None:
        """Turn the main graph's Constant nodes among `candidates` into initializers."""
        for node in candidates:
            if node.op == "Constant" and not node.domain and not self.is_output(node.outputs[0]):
                for kind, value in node.attrs.items():
                    if kind == "value" or kind in _CONSTANT_TYPES:
                        array = getattr(value, "values", value)
                        array = np.asarray(array, _CONSTANT_TYPES.get(kind))
                        node.outputs.pop().to_constant(array)
                        break

    def refresh(self, opset: int | None = None) -> None:
        """Infer everything anew, after an edit that changed a tensor's type or shape."""
        self.inferred = ShapeInference(opset or self.opset)

    @cached_property
    def reads_fp16(self) -> bool:
        """Whether any input or constant is FP16."""
        sources = (t for node in self.graph.nodes for t in node.inputs if not t.inputs)
        return any(tensor.dtype == np.float16 for tensor in sources)

    def tidy(self) -> None:
        """Eliminate dead nodes, and put the rest in topological order."""
        self.inferred.release(self._order.tidy())
        vars(self).pop("reads_fp16", None)

    def settle(self) -> None:
        """`tidy` for use after each of many edits: its time does not grow with the graph.

        `graph.nodes` is out of date until the next `tidy`; each tensor's readers are not.
        """
        self.inferred.release(self._order.settle(self.is_output))

    def close(self) -> onnx.ModelProto:
        """The edited model, as the editor's last act. Each weight is freed once it is copied."""
        self._finish()
        self.inferred.release(self.graph.nodes)
        model = self._with_header(weights.export(self.graph))
        self.discard()
        return model

    def split(self) -> tuple[onnx.ModelProto, Weights]:
        """The model so far with its weights as graph inputs, and the editor's arrays for those."""
        self._finish()
        model, values = weights.export_as_inputs(self.graph)
        return self._with_header(model), values

    def discard(self) -> None:
        """Free the weights now. The nodes refer to one another, and so outlive the editor."""
        self.set_outputs([])
        for node in all_nodes(self.graph):
            node.inputs.clear()
        self.inferred.release(self.graph.nodes)
        self.graph.nodes = []

    def _finish(self) -> None:
        self.tidy()
        self._declare_shapes()
        self._drop_final_identities()
        for tensor in self.graph.inputs + self.graph.outputs:
            if tensor.dtype is None:
                raise self.inferred.untyped(tensor)

    def _with_header(self, result: onnx.ModelProto) -> onnx.ModelProto:
        result.ir_version = max(self._source.ir_version, _MIN_IR_VERSION)
        result.doc_string = self._source.doc_string
        del result.metadata_props[:], result.opset_import[:]
        result.metadata_props.extend(self._source.metadata_props)
        versions = {**self._opsets, "": self.opset, nodes.DOMAIN: nodes.DOMAIN_VERSION}
        for domain in sorted({"", *(node.domain for node in all_nodes(self.graph))}):
            result.opset_import.add(domain=domain, version=versions.get(domain, 1))
        return result

    @property
    def _stem(self) -> str:
        return unpinned(self._scope)

    def _unique(self, stem: str, taken: set[str]) -> str:
        name = stem
        while name in taken:
            self._numbers[stem] = self._numbers.get(stem, 0) + 1
            name = f"{stem}_{self._numbers[stem]}"
        taken.add(name)
        return name

    def _declare_shapes(self) -> None:
        """Declare only what other tools cannot infer, since exporters' declarations go stale."""
        for node in self.graph.nodes:
            for tensor in node.outputs:
                inferable = is_standard(node, self.opset) and not has_subgraphs(node)
                if node.domain == nodes.DOMAIN or self.is_output(tensor):
                    info = self.inferred[tensor]
                    tensor.dtype = tensor.dtype if info.dtype is None else info.dtype
                    if info.shape is not None:
                        fits = self.is_output(tensor) and len(tensor.shape or ()) == len(info.shape)
                        old = tensor.shape if fits and info.shape else [None] * len(info.shape)
                        tensor.shape = [
                            d if isinstance(d, int) else o for d, o in zip(info.shape, old)
                        ]
                elif inferable:
                    tensor.dtype = tensor.shape = None

    def _drop_final_identities(self) -> None:
        for output in self.graph.outputs:
            last = producer(output)
            if last is None or last.op != "Identity":
                continue
            inner = last.inputs[0]
            if inner.inputs and not self.is_output(inner):
                last.outputs.clear()
                source = inner.inputs[0]
                self.replace(inner, output)
                source.outputs[[tensor is inner for tensor in source.outputs].index(True)] = output
        self.tidy()


def producer(tensor: gs.Tensor) -> gs.Node | None:
    return tensor.inputs[0] if tensor.inputs else None


def made_by(tensor: gs.Tensor, *ops: str) -> gs.Node | None:
    """The standard node that makes `tensor`, if it is one of `ops`."""
    node = producer(tensor)
    return node if node is not None and node.op in ops and not node.domain else None


def operands(node: gs.Node) -> list[gs.Tensor]:
    """The inputs whose values a node computes with: not indices, sizes, bounds or coordinates."""
    if node.op in op_families.MEASURES or node.op == "ConstantOfShape":
        return []
    if node.op.startswith("Scatter"):
        return list(node.inputs[::2])
    if node.op == "Where":
        return list(node.inputs[1:])
    if node.op == nodes.LAYER_NORM:
        return list(node.inputs[:-2])
    if node.op in (nodes.DENSE_ATTN, nodes.UPSAMPLE, nodes.FLATTEN_MAPS):
        return list(node.inputs)
    first_only = node.domain == nodes.DOMAIN or (node.op in _ONE_OPERAND and node.op != "Concat")
    return list(node.inputs[:1] if first_only else node.inputs)


def walk(starts: Iterable[gs.Node], step: Callable[[gs.Node], list[gs.Node]]) -> list[gs.Node]:
    found: dict[int, gs.Node] = {}
    stack = list(starts)
    while stack:
        node = stack.pop()
        if id(node) not in found:
            found[id(node)] = node
            stack += step(node)
    return list(found.values())


def is_pinned(node: gs.Node) -> bool:
    return bool(node.name.startswith(nodes.FP32_PREFIX))


def unpinned(name: str) -> str:
    return name[len(nodes.FP32_PREFIX) :] if name.startswith(nodes.FP32_PREFIX) else name


def convert(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """`values` as `dtype`; a finite number too large for it becomes its largest."""
    if values.dtype.kind == np.dtype(dtype).kind == "f" and np.dtype(dtype) < values.dtype:
        limit = float(np.finfo(dtype).max)
        values = np.where(np.isfinite(values), np.clip(values, -limit, limit), values)
    return values.astype(dtype)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name
