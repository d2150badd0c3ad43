"""Running a few nodes on random values, to confirm what they compute.

Only the nodes between the fed tensors and the wanted ones run, so the rest of the graph may be
large or hold ops that onnxruntime lacks.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict, deque
from typing import Callable, Mapping, Sequence, Tuple

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import Editor, producer, walk

from .shape_inference.inference import ShapeInference, compute

#: No tensor of a graph that is probed may have more.
MAX_ELEMENTS = 1 << 30
#: How far back a fusion looks. Exporters put up to about 15 nodes between a layer and a plugin.
_MAX_DEPTH = 40

Example = Mapping[str, np.ndarray]
Feeds = Sequence[Tuple[gs.Tensor, np.ndarray]]
Formula = Callable[[np.ndarray], np.ndarray]


class Probe:
    """The graph at one set of input shapes."""

    def __init__(self, editor: Editor, example: Example | None = None) -> None:
        self.example = example or {}
        self.inferred = ShapeInference(editor.opset, example) if example else editor.inferred
        self.rng = np.random.default_rng(0)
        self._editor = editor
        #: On the first of a list of probes, what `input_search.confirming` has chosen for it.
        self.chosen: list[Probe] = []

    @property
    def tolerance(self) -> float:
        """Everything runs in FP32 here, but an FP16 graph's constants were rounded."""
        return 2e-3 if self._editor.reads_fp16 else 2e-5

    def shape(self, tensor: gs.Tensor) -> tuple[int, ...]:
        """Empty if it is not known."""
        info = self.inferred[tensor]
        return info.numbers if info.static else ()

    def random(self, tensor: gs.Tensor) -> np.ndarray:
        return self.rng.standard_normal(self.shape(tensor), np.float32)

    def agree(self, actual: np.ndarray | None, expected: np.ndarray) -> bool:
        if actual is None or actual.shape != expected.shape or not actual.size:
            return False
        return bool((abs(actual - expected) <= self.tolerance * (1 + abs(expected))).all())

    def evaluate(self, target: gs.Tensor, feeds: Feeds) -> np.ndarray | None:
        """`target`, given the fed tensors; None if it also depends on some unknown value."""
        values = {tensor.name: array for tensor, array in feeds}
        order = self._plan(target, [tensor for tensor, _ in feeds])
        if order is None:
            return None
        uses = Counter(tensor.name for node in order for tensor in node.inputs)
        for node in order:
            inputs = [values[t.name] if t.name in values else self._known(t) for t in node.inputs]
            results = [self.inferred[tensor] for tensor in node.outputs]
            if node.op == "Cast" and results[0].is_float:
                outputs: list[np.ndarray] | None = [np.asarray(inputs[0], np.float32)]
            else:
                outputs = compute(node, inputs, results, self.inferred.opset)
            if outputs is None:
                return None
            values.update((tensor.name, array) for tensor, array in zip(node.outputs, outputs))
            for tensor in node.inputs:
                uses[tensor.name] -= 1
                if not uses[tensor.name]:
                    values.pop(tensor.name, None)
        return values[target.name] if target.name in values else self._known(target)

    def _known(self, tensor: gs.Tensor) -> np.ndarray | None:
        value = self.inferred[tensor].value
        return value.astype(np.float32) if value is not None and value.dtype == "f2" else value

    def _plan(self, target: gs.Tensor, fed: list[gs.Tensor]) -> list[gs.Node] | None:
        """The nodes to run. A known value does not count where it derives from a fed tensor."""
        names, derived = {tensor.name for tensor in fed}, self._derived(target, fed)
        if derived is None:
            return None
        order: dict[int, gs.Node] = {}
        pending = [(target, False)]
        while pending:
            tensor, ready = pending.pop()
            source = producer(tensor)
            if not tensor.name or tensor.name in names or id(source) in order:
                continue
            if source is None or id(source) not in derived:
                if self.inferred[tensor].value is None:
                    return None
            elif ready:
                order[id(source)] = source
            else:
                pending += [(tensor, True), *((each, False) for each in source.inputs)]
        return list(order.values())

    def _derived(self, target: gs.Tensor, fed: list[gs.Tensor]) -> set[int] | None:
        """The ids of the nodes between `fed` and `target`; None if those cannot be enough.

        The search goes back from the target, nearest first, so that where it misses the fed
        tensors it ends at the previous plugin node, and not at the graph's inputs.
        """
        names, inferred = {tensor.name for tensor in fed}, [self.inferred[tensor] for tensor in fed]
        fed_is_known = any(x is not None for i in inferred for x in (i.value, i.fill, i.item))
        readers: dict[str, list[gs.Node]] = defaultdict(list)
        seen: set[int] = set()
        queue = deque([(target, True)])
        while queue:
            tensor, needed = queue.popleft()
            source, known = producer(tensor), self.inferred[tensor].value is not None
            if not tensor.name or tensor.name in names or (known and not fed_is_known):
                continue
            if source is None or source.domain or source.op in op_families.MEASURES:
                if needed and not known:
                    return None
            elif id(source) not in seen:
                seen.add(id(source))
                for each in source.inputs:
                    readers[each.name].append(source)
                    queue.append((each, needed and not known))
        starts = [node for name in names for node in readers[name]]
        return set(map(id, walk(starts, lambda n: [r for t in n.outputs for r in readers[t.name]])))


def at_few_sizes(editor: Editor) -> list[Probe]:
    """For indices that follow from the batch: all dynamic sizes at 1, at 2 and at 7."""

    def example(size: int) -> Example:
        shapes = {tensor.name: editor.inferred[tensor].dims for tensor in editor.graph.inputs}
        return {
            name: np.broadcast_to(0.0, [n if isinstance(n, int) else size for n in dims])
            for name, dims in shapes.items()
            if not all(isinstance(n, int) for n in dims)
        }

    return [Probe(editor, example(size)) for size in (1, 2, 7)]


def fits(editor: Editor, probe: Probe) -> bool:
    """Whether the graph takes these inputs, as far as shapes can tell."""
    for node in editor.graph.nodes:
        editor.inferred[node.outputs[0]]
        after = probe.shape(node.outputs[0])
        before = probe.shape(node.inputs[0]) if node.op == "Reshape" else ()
        if before and after and math.prod(before) != math.prod(after):
            return False
        if node.op == "GridSample" and len({probe.shape(t)[:1] for t in node.inputs} - {()}) > 1:
            return False
        if math.prod(after) > MAX_ELEMENTS or min(after, default=0) < 0:
            return False
        if node.name in probe.inferred.faults and node.name not in editor.inferred.faults:
            return False
    return probe.inferred.faults.keys() <= editor.inferred.faults.keys()


def ancestors(tensor: gs.Tensor, through: Callable[[gs.Node], bool]) -> list[gs.Tensor]:
    """`tensor` and the data that it is made from by such nodes, farthest first."""
    found: dict[str, gs.Tensor] = {}
    layer = [tensor]
    for _ in range(_MAX_DEPTH):
        for each in layer:
            found.pop(each.name, None)
            found[each.name] = each
        sources = [node for node in map(producer, layer) if node and through(node)]
        layer = list({t.name: t for node in sources for t in _data_inputs(node)}.values())
    return list(found.values())[::-1]


def _data_inputs(node: gs.Node) -> list[gs.Tensor]:
    return (
        node.inputs if node.op in op_families.ARITHMETIC or node.op == "Concat" else node.inputs[:1]
    )


def moves(node: gs.Node) -> bool:
    return not node.domain and (node.op in op_families.LAYOUT or node.op == "Cast")


def moves_or_rescales(node: gs.Node) -> bool:
    scalars = [t for t in node.inputs if isinstance(t, gs.Constant) and t.values.size == 1]
    return moves(node) or (node.op in op_families.ARITHMETIC and bool(scalars))


def reshapes_to(probes: Sequence[Probe], source: gs.Tensor, target: gs.Tensor, lead: int) -> bool:
    """Whether `source` has `target`'s first `lead` sizes and its number of elements."""
    pairs = [(probe.shape(source), probe.shape(target)) for probe in probes]
    alike = all(b and a[:lead] == b[:lead] and math.prod(a) == math.prod(b) for a, b in pairs)
    return alike and len({b[lead:] for _, b in pairs}) == 1


def reshaped(
    editor: Editor, probe: Probe, source: gs.Tensor, target: gs.Tensor, lead: int
) -> gs.Tensor:
    """`source` in `target`'s shape, where `reshapes_to` holds."""
    return editor.reshape(source, *[0] * lead, *probe.shape(target)[lead:])


def computes(
    probes: Sequence[Probe], source: gs.Tensor, target: gs.Tensor, formula: Formula
) -> bool:
    """Whether `target` is `formula` of `source`, and depends on nothing else."""
    for probe in probes:
        values = probe.random(source)
        actual = probe.evaluate(target, [(source, values)])
        if actual is None or not probe.agree(actual, formula(values)):
            return False
    return bool(probes)


def find_source(
    probes: Sequence[Probe],
    target: gs.Tensor,
    candidates: Sequence[gs.Tensor],
    lead: int,
    formula: Formula = np.asarray,
) -> gs.Tensor | None:
    """The first candidate that gives `target` when it is reshaped and put through `formula`."""

    def whole(values: np.ndarray) -> np.ndarray:
        return formula(values.reshape(*values.shape[:lead], *probes[0].shape(target)[lead:]))

    for source in candidates:
        if reshapes_to(probes, source, target, lead) and computes(probes, source, target, whole):
            return source
    return None
