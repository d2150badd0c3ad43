"""Computing an attention mask once for each image, where the model repeats it for every head.

nn.MultiheadAttention takes a mask as [batch * heads, queries, keys], so Mask2Former and its kin
repeat theirs and work on the copies. With a dynamic batch, TensorRT 8.6 cannot build that in FP32.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trt_deform.formats.float_types import RESHAPES
from trt_deform_export.graph.analysis.shape_inference.symbolic import Dim, is_unknown
from trt_deform_export.graph.analysis.shape_inference.value_rules import uniform
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import Editor, made_by, producer

#: A mask's queries and keys.
_AXES = 2


def broadcast_masks(e: Editor) -> bool:
    """Returns whether there were any such masks."""
    changed = False
    for softmax in e.find("Softmax"):
        masking = made_by(softmax.inputs[0], "Add", "Where")
        if masking and (result := _masked(e, masking)):
            e.replace(masking.outputs[0], result)
            e.settle()
            changed = True
    e.tidy()
    return changed


def _masked(e: Editor, masking: gs.Node) -> gs.Tensor | None:
    dims, mask = e.inferred[masking.outputs[0]].dims, _Mask(e)
    # Reshape cannot be given a size of zero, which one that depends on values may be.
    if any(map(is_unknown, dims)):
        return None
    inputs = [mask.operand(tensor, dims, _AXES) for tensor in masking.inputs]
    others = [old for old, new in zip(masking.inputs, inputs) if new is None]
    if [e.inferred[x].dims for x in others] != [dims] or mask.heads is None:
        return None
    (scores,) = others
    with e.naming(masking.name):
        sizes = [e.size(scores, axis) for axis in range(len(dims))]
        by_head = e.reshape(scores, -1, mask.heads, *sizes[-_AXES:])
        result = e.op(masking.op, *(new or by_head for new in inputs))
        return e.reshape(result, -1, *sizes[1:])


class _Mask:
    """Rebuilds tensors that are the same for each head as [batch, 1, ...].

    The old ones begin with batch and heads, in one axis or two. `own` counts the axes after those.
    """

    def __init__(self, e: Editor) -> None:
        self._e = e
        self.heads: int | None = None
        self._made: dict[tuple[int, int], gs.Tensor | None] = {}

    def operand(self, tensor: gs.Tensor, result: tuple[Dim, ...], own: int) -> gs.Tensor | None:
        """For an elementwise node whose result has those sizes."""
        info = self._e.inferred[tensor]
        if info.shape is not None and len(info.shape) <= own:
            return tensor
        if (fill := uniform(info)) is not None:
            return self._e.constant(fill)
        has_heads = len(info.dims) == len(result) and info.dims[:-own] == result[:-own]
        return self._once(tensor, own) if has_heads else None

    def _once(self, tensor: gs.Tensor, own: int) -> gs.Tensor | None:
        key, dims, node = (id(tensor), own), self._e.inferred[tensor].dims, producer(tensor)
        if not (node and own > 0 and len(dims) - own in (1, 2)) or any(map(is_unknown, dims)):
            return None
        if key not in self._made:
            with self._e.naming(node.name):
                new = None if node.domain else self._rebuilt(node, dims, own)
            # A constant that became a scalar may have been what gave an axis its size.
            self._made[key] = new if new and self._e.inferred[new].dims[2:] == dims[-own:] else None
        return self._made[key]

    def _rebuilt(self, node: gs.Node, dims: tuple[Dim, ...], own: int) -> gs.Tensor | None:
        e = self._e
        if node.op in op_families.ELEMENTWISE:
            inputs = [self.operand(x, dims, own) if x.name else x for x in node.inputs]
            known = [x for x in inputs if x is not None]
            return e.op(node.op, *known, **node.attrs) if len(known) == len(inputs) else None
        if node.op in ("Expand", "Tile"):
            return self._unrepeated(node.inputs[0], dims, own)
        if node.op not in RESHAPES | op_families.REDUCTIONS:
            return None
        source = e.inferred[node.inputs[0]].dims
        lead = len(dims) - own
        if node.op in RESHAPES and source[-own:] == dims[-own:] and source[:lead] != dims[:lead]:
            return self._once(node.inputs[0], own)
        if source[:lead] != dims[:lead] or not (
            x := self._once(node.inputs[0], len(source) - lead)
        ):
            return None
        if node.op in RESHAPES:
            return e.reshape_to(x, (*e.inferred[x].dims[:2], *dims[lead:]), [x])
        axes = [axis % len(source) - len(source) for axis in e.axes(node)]
        if not axes or min(axes) < lead - len(source):
            return None
        return e.along(node.op, x, axes, keepdims=node.attrs.get("keepdims", 1))

    def _unrepeated(self, x: gs.Tensor, dims: tuple[Dim, ...], own: int) -> gs.Tensor | None:
        batch, heads, *rest = dims
        if len(rest) != own or self._e.inferred[x].dims != (batch, 1, *rest):
            return None
        if not isinstance(heads, int) or heads < 2 or self.heads not in (None, heads):
            return None
        self.heads = heads
        return x
