"""Replacing each group of row-wise nodes with a chain where that is faster, and the reverse."""

from __future__ import annotations

from collections import Counter
from typing import Iterator, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.operators import nodes
from trt_deform.operators.chain import MAX_STEPS, Chain
from trt_deform.operators.chain_cost import speedup
from trt_deform.operators.chain_steps import Kind
from trt_deform.operators.limits import MAX_RANK, LimitError
from trt_deform_export.graph.analysis.shape_inference.symbolic import Dim, Size, product
from trt_deform_export.graph.fusion.merge_offsets import may_pack, packed_order
from trt_deform_export.graph.ir.editor import Editor, is_pinned, producer, unpinned
from trt_deform_export.graph.ir.plugin_nodes import Plugin, add_operator
from trt_deform_export.graph.passes.lowering import lower_plugins
from trt_deform_export.graph.precision.float_conversion import int8_nodes

from .grouping import Member, groups, halves, uses
from .program import Program
from .row_wise import NotRowWise, RowWise, row_axes, viewed
from .values import BOX, Value, picked

#: The kernel's warps share a product's columns, so most would idle if all layers were narrower.
_LEAST_WIDTH = 64
#: Exporters write some steps as many nodes, but not as more than this on average.
_MOST_NODES = 4 * MAX_STEPS
#: Where an image's rows are dynamic, a chain must pay with each dynamic size at each of these.
_SIZES = 64, 1024
_INPUT = "chain_input"


def fuse_chains(e: Editor, fp16: bool = False) -> None:
    """It runs after pinning: a pinned node becomes a step in FP32."""
    if not e.find("Gemm", "MatMul"):
        return
    pending, repeated = groups(e, int8_nodes(e))
    pending.reverse()
    while pending:
        group = pending.pop()
        layers = [member.results[0].constants[0] for member in group if member.is_linear]
        if any(max(weight.shape) >= _LEAST_WIDTH for weight in layers):
            if len(group) > _MOST_NODES or not _fused(e, group, repeated, fp16):
                pending += halves(group)[::-1]
            e.settle()
    e.tidy()


def _fused(e: Editor, group: list[Member], repeated: set[int], fp16: bool) -> bool:
    first = next(member.node for member in group if member.is_linear)
    try:
        with e.naming(unpinned(first.name)):
            return _Fusion(e, group, repeated).apply(fp16)
    except (LimitError, NotRowWise):
        return False


class _Fusion:
    """One group's values. Only the end of `apply` changes what the graph computes."""

    def __init__(self, e: Editor, group: list[Member], repeated: set[int]) -> None:
        self._e, self._rows, self._repeated = e, group[0].rows, repeated
        self._dtype = min(e.inferred.dtype(m.node.outputs[0]) for m in group if m.is_linear)
        self._values: dict[str, Value] = {}
        self._inputs: dict[Value, gs.Tensor] = {}
        #: The inputs that all images share, with the axes that count the rows of all.
        self._shared: dict[Value, tuple[Dim, ...]] = {}
        for member in group:
            self._add(member.node)
        inside = {id(member.node) for member in group}
        #: By name, each tensor that is read elsewhere, with those uses.
        self._outputs = {
            tensor.name: (tensor, found)
            for member in group
            for tensor in member.node.outputs
            if (found := [use for use in uses(e, tensor) if id(use[1]) not in inside])
        }

    def _add(self, node: gs.Node) -> None:
        e = self._e
        pinned = is_pinned(node) or e.inferred.dtype(node.outputs[0]) > self._dtype

        def read(tensor: gs.Tensor, width: int, shared: tuple[Dim, ...]) -> Value:
            made = producer(source := viewed(e, tensor))
            if source.name not in self._values and id(made) in self._repeated:
                self._add(made)
            elif source.name not in self._values:
                precise = made is None or is_pinned(made) or made.op == nodes.CHAIN
                value = Value(Kind.INPUT, width, scope=_INPUT, pinned=precise and width <= BOX)
                self._values[source.name], self._inputs[value] = value, source
            if (value := self._values[source.name]).width != width:
                raise NotRowWise  # one node takes it as every image's rows, and another as shared
            value.pinned |= pinned and value.kind == Kind.INPUT
            if shared:
                self._shared[value] = shared
            return value

        results = RowWise(e, node, self._rows, read).values()
        self._values.update(zip((tensor.name for tensor in node.outputs), results))
        while results:
            if not (value := results.pop()).scope:
                value.scope, value.pinned = unpinned(node.name), value.pinned or pinned
                results += value.operands

    def apply(self, fp16: bool) -> bool:
        e, leading = self._e, self._leading_axes()
        packed = list(self._attention())
        outputs = [(self._values[name], *each) for name, each in self._outputs.items()]
        results = [(value, self._heads(found, leading)) for value, _, found in outputs]
        results += [(value, heads) for _, value, heads in packed]
        final = [
            value
            for value, _, found in outputs
            if all(not reader and e.inferred[view].dtype == np.float32 for view, reader in found)
        ]
        first = self._first_input()
        program = Program(len(leading), first, [value for value, _ in results], final, fp16)
        for value, heads in results:
            program.output(program.place(value), heads)
        if not self._pays(program.operator(), leading):
            return False

        operator, *constants = program.finish()
        known = [self._inputs[value] for value in program.loaded]
        inputs = []
        for value, tensor in zip(program.loaded, known):
            lead = (1, *leading[1:]) if value in self._shared else leading
            if e.inferred[tensor].dims[: len(lead)] != lead or e.inferred[tensor].dims == lead:
                tensor = self._reshaped(tensor, (*lead, value.width), known)
            inputs.append(e.cast(tensor, np.float32 if value.pinned else self._dtype))
        plugin = add_operator(e, operator, [*inputs, *map(e.constant, constants)])
        _record_origins(plugin, program)
        made = list(plugin.node.outputs)
        shaped = [
            self._reshaped(new, e.inferred[old].dims, [*known, inputs[0]])
            for new, (_, old, _) in zip(made, outputs)
        ]
        for new, (_, old, _) in zip(shaped, outputs):
            e.replace(old, e.cast(new, e.inferred.dtype(old)))
        for new, (node, _, _) in zip(made[len(outputs) :], packed):
            attention = Plugin(e, node)
            del attention.inputs["weights"]
            attention.inputs["locations"], attention.attrs["packed"] = new, 1
            attention.store()
        return True

    def _pays(self, chain: Chain, leading: tuple[Dim, ...]) -> bool:
        # A single axis holds all images' rows, so one dynamic size of each term is the batch.
        rows, batches = (leading[0], 1) if len(leading) == 1 else (product(leading[1:]), 0)
        terms = rows.terms if isinstance(rows, Size) else (((), rows),)
        counts = {
            sum(n * size ** max(len(symbols) - batches, 0) for symbols, n in terms)
            for size in _SIZES
        }
        return all(speedup(chain, count) > 1 for count in counts)

    def _first_input(self) -> Value:
        """One of the node's type, for every image; if need be, a copy that no step reads."""
        whole = [value for value in self._inputs if value not in self._shared]
        if not whole:
            raise NotRowWise
        if plain := [value for value in whole if not value.pinned]:
            return plain[0]
        narrowest = min(whole, key=lambda value: value.width)
        copy = Value(Kind.INPUT, narrowest.width, scope=_INPUT)
        self._inputs[copy] = self._inputs[narrowest]
        return copy

    def _leading_axes(self) -> tuple[Dim, ...]:
        """The axes that count rows: those that leave the fewest reshapes around the node."""
        views = [view for _, found in self._outputs.values() for view, _ in found]
        shapes = [self._e.inferred[tensor].dims for tensor in [*self._inputs.values(), *views]]
        found = Counter(self._shared.values() or (s[: row_axes(s, self._rows)] for s in shapes))
        usable = [axes for axes in found if 0 < len(axes) <= MAX_RANK - 2]
        if self._shared and (len({axes[0] for axes in found}) > 1 or not usable):
            raise NotRowWise
        return max(usable, key=found.__getitem__, default=(self._rows,))

    def _heads(self, found: Sequence[tuple[gs.Tensor, object]], leading: tuple[Dim, ...]) -> int:
        """As a reader wants them. A chain takes its inputs with or without."""
        for view, _ in found:
            dims = self._e.inferred[view].dims
            if dims[:-2] == leading and isinstance(dims[-2], int):
                return dims[-2]
        return 0

    def _attention(self) -> Iterator[tuple[gs.Node, Value, int]]:
        """Each node whose offsets and weights become one output, with its value and heads."""
        e, outputs = self._e, self._outputs
        readers = {id(n): n for _, found in outputs.values() for _, n in found if n}
        for node in [node for node in readers.values() if node.op == nodes.ATTN]:
            plugin = Plugin(e, node)
            if not may_pack(plugin):
                continue
            names = [viewed(e, plugin.inputs[role]).name for role in ("locations", "weights")]
            *lead, heads, _ = e.inferred[plugin.inputs["weights"]].dims
            own = all(name in outputs and len(outputs[name][1]) == 1 for name in names)
            if own and isinstance(heads, int) and tuple(lead) == self._leading_axes():
                parts = [self._values[name] for name in names]
                columns = [column for part in parts for column in part.columns]
                order = packed_order(heads, parts[1].width // heads)
                joined = picked([columns[index] for index in order])
                layer = joined.operands[0] if joined.kind == Kind.AFFINE else joined
                if layer.kind == Kind.LINEAR:
                    del outputs[names[0]], outputs[names[1]]
                    yield node, joined, heads

    def _reshaped(
        self, tensor: gs.Tensor, dims: Sequence[Dim], known: Sequence[gs.Tensor]
    ) -> gs.Tensor:
        """Dynamic sizes are read from the `known` tensors, which cannot depend on the chain."""
        if (result := self._e.reshape_to(tensor, dims, known)) is None:
            raise NotRowWise
        return result


def _record_origins(plugin: Plugin, program: Program) -> None:
    """A line for each step, in attributes that the plugin ignores."""
    for value in program.loaded:
        value.scope += "_fp32" * value.pinned
    lines = {
        "scopes": [value.scope for value in program.origins],
        "pinned_scopes": [value.scope * value.pinned for value in program.origins],
        "weight_names": [value.weights for value in program.origins],
    }
    plugin.node.attrs.update((name, "\n".join(each)) for name, each in lines.items())


def unfuse_chains(e: Editor) -> set[str]:
    """Standard nodes in their place, with the names by which `quantize` knows the layers.

    Returns the scopes of the nodes that had pins.
    """
    pinned: set[str] = set()
    weights: dict[str, str] = {}
    for node in e.find(nodes.CHAIN):
        scopes, pins, names = (
            str(node.attrs.get(name, "")).split("\n")
            for name in ("scopes", "pinned_scopes", "weight_names")
        )
        pinned.update(filter(None, pins))
        weights.update(pair for pair in zip(scopes, names) if all(pair))
    lower_plugins(e, nodes.CHAIN)
    for node in e.find("MatMul"):
        if name := weights.get(node.name.rpartition("/")[0]):
            node.inputs[1] = e.constant(node.inputs[1].values, name)
    return pinned
