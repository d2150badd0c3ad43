"""Measuring how large and how small a graph's float tensors get on example inputs."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Callable, Collection, Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trt_deform.errors import ExportError, InputError
from trt_deform.formats.float_types import REORDERS, names
from trt_deform_export.graph.analysis.probes import Example
from trt_deform_export.graph.ir.dead_code import reads
from trt_deform_export.graph.ir.editor import Editor, made_by, producer
from trt_deform_export.graph.ir.onnx_runtime import standard_runner
from trt_deform_export.graph.passes import lowering

from . import float_conversion

#: Each example costs a run of the whole graph on the CPU.
MAX_EXAMPLES = 8
#: These give the values of their first input, and all of them.
_COPIES = REORDERS | names("Expand Tile")

_Statistic = Callable[[Editor, gs.Tensor], gs.Tensor]


@dataclass
class Ranges:
    """Finite magnitudes by tensor name. A tensor that was not measured is absent."""

    largest: dict[str, float] = field(default_factory=dict)
    #: Of the elements that are not zero.
    smallest: dict[str, float] = field(default_factory=dict)


def measure(editor: Editor, examples: Sequence[Example], watched: Collection[str]) -> Ranges:
    """Every tensor's largest value, and the smallest of the `watched` ones, computed in FP32.

    Gives nothing for what follows another project's node, which onnxruntime cannot run.
    """
    if not examples:
        return Ranges()
    model, weights = editor.split()
    examples = [{**example, **weights} for example in _spread(examples)]
    tensors = editor.graph.inputs + [t for node in _runnable(editor) for t in node.outputs]
    floats = [tensor for tensor in tensors if editor.inferred[tensor].is_float]
    requests = [(t.name, _largest) for t in floats if not made_by(t, *_COPIES)]
    requests += [(t.name, _smallest) for t in floats if t.name in watched]
    found = _run(model, examples, requests)
    # Leaving out infinite elements is slow, so it is done only where there are some.
    masked = [n for (n, kind), v in found.items() if kind is _largest and not np.all(v < np.inf)]
    found.update(_run(model, examples, [(name, _largest_finite) for name in masked]))

    ranges = Ranges()
    for (name, kind), values in found.items():
        if kind is _smallest:
            ranges.smallest[name] = float(values.min())
        else:
            ranges.largest[name] = float(values[np.isfinite(values)].max(initial=0))
    for tensor in floats:
        source = producer(tensor)
        if source and source.op in _COPIES and source.inputs[0].name in ranges.largest:
            ranges.largest[tensor.name] = ranges.largest[source.inputs[0].name]
    return ranges


def _runnable(editor: Editor) -> list[gs.Node]:
    """The nodes that neither are another project's nor read, however indirectly, from one."""
    found = []
    unknown: set[str] = set()
    for node in editor.graph.nodes:
        known = editor.knows(node)
        if known and unknown.isdisjoint(tensor.name for tensor in reads(node)):
            found.append(node)
        else:
            unknown.update(tensor.name for tensor in node.outputs if tensor.name)
    return found


def _spread(examples: Sequence[Example]) -> list[Example]:
    """The example with the largest value, that with the most elements, and others evenly spaced."""
    if len(examples) <= MAX_EXAMPLES:
        return list(examples)
    arrays = [[np.asarray(array) for array in example.values()] for example in examples]
    peaks = [sum(np.log1p(float(np.abs(a).max(initial=0))) for a in each) for each in arrays]
    sizes = [sum(a.size for a in each) for each in arrays]
    even = np.linspace(0, len(examples) - 1, MAX_EXAMPLES - 2).astype(int)
    return [examples[int(i)] for i in sorted({np.argmax(peaks), np.argmax(sizes), *even})]


def _run(
    model: onnx.ModelProto, examples: Sequence[Example], requests: Sequence[tuple[str, _Statistic]]
) -> dict[tuple[str, _Statistic], np.ndarray]:
    """Each statistic's value on each example that the graph can run."""
    rows: list[np.ndarray] = []
    with suppress(ExportError):
        if requests:
            editor = lowering.opened(model)
            requests = _instrument(editor, requests)
            float_conversion.upcast_all(editor)
            lowering.lower_plugins(editor)
            run = standard_runner(editor.close())
            for example in examples:
                with suppress(ExportError, InputError):
                    rows += run(example).values()
    return dict(zip(requests, np.transpose(rows)))


def _instrument(
    editor: Editor, requests: Sequence[tuple[str, _Statistic]]
) -> list[tuple[str, _Statistic]]:
    """Make the statistics the graph's one output, and return those whose tensors it has."""
    graph, tensors = editor.graph, editor.graph.tensors()
    requests = [request for request in requests if request[0] in tensors]
    place = {id(node): 2 * index for index, node in enumerate(graph.nodes)}
    results = []
    for name, statistic in requests:
        first = len(graph.nodes)
        sizes = editor.op("Abs", editor.cast(tensors[name], np.float32))
        results.append(editor.reshape(statistic(editor, sizes), 1))
        # Straight after its producer, so that no tensor is kept in memory to be measured.
        after = place.get(id(producer(tensors[name])), -2) + 1
        place.update((id(node), after) for node in graph.nodes[first:])
    graph.nodes = sorted(graph.nodes, key=lambda node: place[id(node)])
    editor.set_outputs([editor.op("Concat", *results, axis=0)])
    return requests


def _largest(e: Editor, sizes: gs.Tensor) -> gs.Tensor:
    return e.op("ReduceMax", sizes, keepdims=0)


def _largest_finite(e: Editor, sizes: gs.Tensor) -> gs.Tensor:
    return _largest(e, e.op("Where", e.op("Less", sizes, np.inf), sizes, 0.0))


def _smallest(e: Editor, sizes: gs.Tensor) -> gs.Tensor:
    return e.op("ReduceMin", e.op("Where", e.op("Greater", sizes, 0.0), sizes, np.inf), keepdims=0)
