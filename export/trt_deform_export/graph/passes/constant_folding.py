"""Constant folding, common-subexpression elimination, and the removal of no-ops."""

from __future__ import annotations

import hashlib
from typing import Hashable

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.formats.float_types import RESHAPES
from trt_deform_export.graph.analysis.shape_inference.inference import has_subgraphs, is_standard
from trt_deform_export.graph.analysis.shape_inference.symbolic import Dim, Size, is_unknown
from trt_deform_export.graph.analysis.shape_inference.tensor_info import MAX_SIZES
from trt_deform_export.graph.analysis.shape_inference.value_rules import uniform
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import Editor, made_by, unpinned

# Beyond this many elements, a repeated constant is smaller as the node that repeats it.
_MAX_REPEATED = 1 << 18
_REPEATERS = ("ConstantOfShape", "Expand", "Tile")
#: op: the operand that changes nothing, and where it may stand.
_NEUTRAL = {
    "Add": (0, (0, 1)),
    "Sub": (0, (1,)),
    "Mul": (1, (0, 1)),
    "Div": (1, (1,)),
    "And": (True, (0, 1)),
    "Or": (False, (0, 1)),
}
_MAX_ROUNDS = 10


def fold(editor: Editor) -> None:
    for _ in range(_MAX_ROUNDS):
        folder = _Folder(editor)
        for node in list(editor.graph.nodes):
            folder.visit(node)
        editor.tidy()
        if not folder.changed:
            break


class _Folder:
    """One round over the graph, in topological order."""

    def __init__(self, editor: Editor) -> None:
        self.editor, self.inferred = editor, editor.inferred
        self.changed = False
        #: With its inputs, whose ids are in the key and must not be used again.
        self.seen: dict[Hashable, tuple[gs.Node, list[gs.Tensor]]] = {}
        #: By their values, the constants that were repeated for each image.
        self.repeats: dict[Hashable, gs.Tensor] = {}
        #: By a Concat's id, whether it stacks single items.
        self.stacks: dict[int, bool] = {}
        #: The first axis that has each dynamic size.
        self.origins: dict[Dim, tuple[gs.Tensor, int]] = {}
        for tensor in editor.graph.inputs:
            # TensorRT lets only a cast read UINT8, so sizes are read after that.
            if tensor.dtype != np.uint8:
                self._note_sizes(tensor)

    def visit(self, node: gs.Node) -> None:
        if (
            node.op == "If"
            and (test := self.inferred[node.inputs[0]].value) is not None
            and test.size == 1
        ):
            self._inline_branch(node, "then_branch" if test.item() else "else_branch")
            return
        outputs = list(node.outputs)
        if is_standard(node, self.editor.opset) and not has_subgraphs(node):
            with self.editor.naming(unpinned(node.name)):
                replacements = self._replacements(node)
                for old, new in zip(outputs, replacements):
                    self._replace(old, new)
            if replacements:
                if all(isinstance(tensor, gs.Constant) for tensor in replacements):
                    # At once, or every weight that is transposed or cast would be held twice.
                    node.inputs.clear()
                    self.inferred.release([node])
                return
        for tensor in outputs:
            self._note_sizes(tensor)

    def _replace(self, old: gs.Tensor, new: gs.Tensor) -> None:
        self.editor.replace(old, new)
        self.changed = True

    def _note_sizes(self, tensor: gs.Tensor) -> None:
        for axis, dim in enumerate(self.inferred[tensor].shape or ()):
            if isinstance(dim, Size):
                self.origins.setdefault(dim, (tensor, axis))

    def _inline_branch(self, node: gs.Node, taken: str) -> None:
        branch = node.attrs.pop(taken)
        # Sibling subgraphs may use the same names.
        for tensor in [tensor for inner in branch.nodes for tensor in inner.outputs if tensor.name]:
            tensor.name = self.editor.name(tensor.name)
        self.editor.graph.nodes += branch.nodes
        self.editor.lift_constants(branch.nodes)
        for old, new in zip(list(node.outputs), branch.outputs):
            self._replace(old, new)
        for inner in branch.nodes:
            if inner.outputs:
                self.visit(inner)

    def _replacements(self, node: gs.Node) -> list[gs.Tensor]:
        results = [self.inferred[tensor] for tensor in node.outputs]
        names_an_output = node.op == "Identity" and self.editor.is_output(node.outputs[0])
        if node.name in self.inferred.faults or node.op in op_families.RANDOM or names_an_output:
            return []
        values = [info.value for info in results if info.value is not None]
        if len(values) == len(results):
            repeats = node.op in _REPEATERS and values[0].size > _MAX_REPEATED
            if repeats and all(isinstance(tensor, gs.Constant) for tensor in node.inputs):
                return []
            return [self.editor.constant(value, t.name) for value, t in zip(values, node.outputs)]
        if len(results) == 1:
            for rule in (
                self._no_op,
                self._repeated,
                self._size,
                self._unstack,
                self._only_item,
                self._reshape,
                self._transpose,
            ):
                if (simpler := rule(node)) is not None:
                    return [simpler]
        elif parts := self._unjoined(node):
            return parts
        if node.op in op_families.QUANTIZERS:  # TensorRT 8 fuses best with a pair for each reader
            return []
        self._skip_expansion(node)
        key = (node.op, _key(node.attrs), len(results), *(_key(t) for t in node.inputs))
        first, _ = self.seen.setdefault(key, (node, list(node.inputs)))
        return [] if first is node else list(first.outputs)

    def _no_op(self, node: gs.Node) -> gs.Tensor | None:
        op, inputs, result = node.op, node.inputs, self.inferred[node.outputs[0]]
        kept = None
        if op == "Identity" or (op == "Concat" and len(inputs) == 1):
            return inputs[0]
        if op == "LeakyRelu" and node.attrs.get("alpha") == 1:
            return inputs[0]
        if op == "Cast":
            # A value survives a trip through a wider type.
            inner = made_by(inputs[0], "Cast")
            wide = self.inferred[inputs[0]].dtype
            if result.dtype is None or wide is None:
                return None
            if inner and wide.kind == result.dtype.kind and wide > result.dtype:
                narrow = self.inferred[inner.inputs[0]].dtype
                return inner.inputs[0] if narrow is not None and narrow == result.dtype else None
            return inputs[0] if wide == result.dtype else None
        if op in RESHAPES or op in ("Expand", "Tile"):
            kept = inputs[0]
        elif op == "Slice" and len(inputs) > 1:
            kept = inputs[0] if len(inputs) < 5 or uniform(self.inferred[inputs[4]]) == 1 else None
        elif op == "Where" and (test := uniform(self.inferred[inputs[0]])) is not None:
            kept = inputs[1 if test else 2]
        elif op in _NEUTRAL:
            neutral, places = _NEUTRAL[op]
            found = [i for i in places if uniform(self.inferred[inputs[i]]) == neutral]
            kept = inputs[1 - found[0]] if found else None
            shape = self.inferred[inputs[found[0]]].shape if found else None
            if shape and self.inferred[inputs[found[0]]].static and op in op_families.ARITHMETIC:
                # Only its broadcasting is left, which the next round drops if it does nothing.
                return self.editor.op("Expand", kept, shape)
        if kept is None or result.shape is None or self.inferred[kept].shape != result.shape:
            return None
        return kept

    def _repeated(self, node: gs.Node) -> gs.Tensor | None:
        """Compute once what is the same for each image, such as a position embedding."""
        result = self.inferred[node.outputs[0]]
        if result.item is None or result.dims[0] not in self.origins:
            return None
        if node.op == "Expand" and isinstance(node.inputs[0], gs.Constant):
            return None
        item = result.item if result.fill is None else np.full([1] * result.item.ndim, result.fill)
        key = result.dims, item.dtype, hashlib.sha256(item.tobytes()).digest()
        if key not in self.repeats:
            batch = self.editor.size(*self.origins[result.dims[0]])
            shape = self.editor.join(batch, *result.dims[1:])
            self.repeats[key] = self.editor.op("Expand", item, shape)
        return self.repeats[key]

    def _skip_expansion(self, node: gs.Node) -> None:
        """Leave to broadcasting what the other operand's shape would broadcast anyway."""
        shape = self.inferred[node.outputs[0]].shape
        if node.op in op_families.ARITHMETIC and shape is not None:
            for index in (0, 1):
                if not (expand := made_by(node.inputs[index], "Expand")):
                    continue
                item = self.inferred[node.inputs[index]].item
                other = self.inferred[node.inputs[1 - index]].shape
                has_batch = other and (len(other), other[0]) == (len(shape), shape[0])
                if other == shape:
                    node.inputs[index] = expand.inputs[0]
                elif has_batch and item is not None and item.ndim == len(shape):
                    node.inputs[index] = self.editor.constant(item)
                else:
                    continue
                self.changed = True
                return

    def _size(self, node: gs.Node) -> gs.Tensor | None:
        """Read a size where it first appears, so that no tensor is kept only for its shape."""
        result = self.inferred[node.outputs[0]]
        if node.op not in ("Gather", "Slice", "Shape") or result.sizes is None:
            return None
        measure = node if node.op == "Shape" else made_by(node.inputs[0], "Shape")
        if measure is None or result.shape not in ((), (1,)):
            return None
        tensor, axis = self.origins.get(result.sizes.item(), (measure.inputs[0], 0))
        if tensor is measure.inputs[0]:
            return None
        index = np.full(result.shape, axis, np.int64)
        return self.editor.op("Gather", self.editor.op("Shape", tensor), index)

    def _unstack(self, node: gs.Node) -> gs.Tensor | None:
        """Take one item of a stack from its source, as detectors do with their last layer's."""
        stack = made_by(node.inputs[0], "Concat") if node.op == "Gather" else None
        if stack is None:
            return None
        shape, index = self.inferred[stack.outputs[0]].shape, self.inferred[node.inputs[1]].value
        if not shape or index is None or index.ndim:
            return None
        axis, count = stack.attrs["axis"] % len(shape), len(stack.inputs)
        if id(stack) not in self.stacks:
            shapes = [self.inferred[tensor].shape or () for tensor in stack.inputs]
            self.stacks[id(stack)] = all(part[axis : axis + 1] == (1,) for part in shapes)
        stacked = self.stacks[id(stack)]
        if stacked and node.attrs.get("axis", 0) % len(shape) == axis and -count <= index < count:
            return self.editor.along("Squeeze", stack.inputs[int(index)], [axis])
        return None

    def _unjoined(self, node: gs.Node) -> list[gs.Tensor]:
        """The parts of a Concat that is split again where it was joined."""
        join = made_by(node.inputs[0], "Concat") if node.op == "Split" else None
        if join is None or len(join.inputs) != len(node.outputs):
            return []
        shapes = [self.inferred[tensor].shape for tensor in node.outputs]
        same = None not in shapes and shapes == [self.inferred[t].shape for t in join.inputs]
        return list(join.inputs) if same else []

    def _only_item(self, node: gs.Node) -> gs.Tensor | None:
        """A Gather from an axis of one item, or a Concat of one part that is not empty."""
        if node.op not in ("Concat", "Gather") or not self.inferred[node.outputs[0]].is_float:
            return None
        if node.op == "Concat":
            parts = [tensor for tensor in node.inputs if 0 not in self.inferred[tensor].dims]
            return parts[0] if len(parts) == 1 else None
        x, index = (self.inferred[tensor] for tensor in node.inputs)
        axis = node.attrs.get("axis", 0)
        single = index.shape == () and x.dims[axis:][:1] == (1,)
        return self.editor.along("Squeeze", node.inputs[0], [axis]) if single else None

    def _reshape(self, node: gs.Node) -> gs.Tensor | None:
        """Merge a run of reshapes into one, with a constant shape."""
        shape = self.inferred[node.outputs[0]].shape
        if node.op not in RESHAPES or shape is None or 0 in shape or not shape:
            return None
        if self.inferred[node.outputs[0]].sizes is not None:
            return None
        inner = made_by(node.inputs[0], *RESHAPES)
        for source in [inner.inputs[0], node.inputs[0]] if inner else [node.inputs[0]]:
            old = self.inferred[source].shape or ()
            if old == shape:
                return source
            dims = [
                dim if isinstance(dim, int) else 0 if old[axis : axis + 1] == (dim,) else -1
                for axis, dim in enumerate(shape)
            ]
            # -1 has no solution beside a size that turns out to be zero.
            may_be_empty = any(is_unknown(d) for d, n in zip(shape, dims) if n == 0)
            if dims.count(-1) > (0 if may_be_empty else 1):
                continue
            if source is node.inputs[0]:
                given = self.inferred[node.inputs[1]].value if node.op == "Reshape" else dims
                if given is not None and list(given) == dims:
                    return None
            return self.editor.reshape(source, *dims)
        return None

    def _transpose(self, node: gs.Node) -> gs.Tensor | None:
        order = node.attrs.get("perm") if node.op == "Transpose" else None
        if not order:
            return None
        if list(order) == sorted(order):
            return node.inputs[0]
        inner = made_by(node.inputs[0], "Transpose")
        if inner is None or len(inner.attrs.get("perm", ())) != len(order):
            return None
        return self.editor.transpose(inner.inputs[0], *(inner.attrs["perm"][i] for i in order))


def _key(part: object) -> Hashable:
    """Equal for attributes or tensors that are interchangeable."""
    if isinstance(part, dict):
        return tuple((name, _key(value)) for name, value in sorted(part.items()))
    if isinstance(part, gs.Constant) and (part.values.size <= MAX_SIZES or not part.name):
        return part.values.dtype.str, part.values.shape, part.values.tobytes()
    return id(part) if isinstance(part, gs.Tensor) and part.name else repr(part)
