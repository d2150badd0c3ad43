"""Slice assignments, `y[:, 2:4] = v`, as Concat.

Exporters write each as a ScatterND that copies all of y, and stores an index for every element.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform_export.graph.analysis.probes import Probe, at_few_sizes
from trt_deform_export.graph.analysis.shape_inference.inference import ShapeInference
from trt_deform_export.graph.ir.editor import Editor, unpinned


class _Range(NamedTuple):
    axis: int
    start: int
    end: int


def join_assignments(e: Editor) -> bool:
    """A chain of them along one axis becomes one Concat. Returns whether there was any."""
    probes = at_few_sizes(e)
    ranges = {
        id(node): found for node in e.find("ScatterND") if (found := _agreed(e, probes, node))
    }

    def continued(node: gs.Node) -> bool:
        reader = e.only_reader(node.outputs[0])
        if reader is None or id(reader) not in ranges or id(node) not in ranges:
            return False
        is_base = [tensor is node.outputs[0] for tensor in reader.inputs] == [True, False, False]
        return is_base and ranges[id(reader)].axis == ranges[id(node)].axis

    chains = []
    for node in e.find("ScatterND"):
        if id(node) in ranges and not continued(node):
            chains.append(chain := [node])
            while (before := chain[-1].inputs[0].inputs) and continued(before[0]):
                chain.append(before[0])
    for chain in chains:
        with e.naming(unpinned(chain[0].name)):
            joined = _joined(e, [(node, ranges[id(node)]) for node in reversed(chain)])
            e.replace(chain[0].outputs[0], joined)
    e.tidy()
    return bool(chains)


def _agreed(e: Editor, probes: Sequence[Probe], node: gs.Node) -> _Range | None:
    """With a dynamic batch the indices are computed, and must give one range for every batch."""
    data = e.inferred[node.inputs[0]]
    if data.static or not data.shape or data.dims[1:] != data.numbers:
        return _range(e.inferred, node)
    found, *others = {_range(probe.inferred, node) for probe in probes}
    return found if found and found.axis and not others else None


def _range(inferred: ShapeInference, node: gs.Node) -> _Range | None:
    """What it writes, if that is one range of one axis, in order, and all of the other axes."""
    data, indices, updates = (inferred[tensor] for tensor in node.inputs)
    places = indices.value
    if places is None or not (data.static and places.ndim and places.size):
        return None
    if updates.shape != (*places.shape[:-1], *data.numbers[places.shape[-1] :]):
        return None
    if node.attrs.get("reduction", "none") != "none":
        return None
    sizes = np.array(data.numbers[: places.shape[-1]])
    if len(sizes) != places.shape[-1] or ((places < -sizes) | (places >= sizes)).any():
        return None
    places = places.reshape(-1, len(sizes)) % sizes
    start, extent = places[0], places[-1] - places[0] + 1
    partial = np.flatnonzero(extent != sizes)
    if len(partial) > 1 or extent.min() < 1 or extent.prod() != len(places):
        return None
    if not np.array_equal(places - start, np.indices(extent).reshape(len(sizes), -1).T):
        return None
    axis = int(partial[0]) if len(partial) else 0
    return _Range(axis, int(start[axis]), int(start[axis] + extent[axis]))


def _joined(e: Editor, chain: list[tuple[gs.Node, _Range]]) -> gs.Tensor:
    base, axis = chain[0][0].inputs[0], chain[0][1].axis
    shape = [size if isinstance(size, int) else -1 for size in e.inferred[base].dims]
    # For each index along the axis, the last assignment to it; -1 for none.
    writers = np.full(shape[axis], -1)
    for number, (_, written) in enumerate(chain):
        writers[written.start : written.end] = number
    bounds = [0, *(np.flatnonzero(np.diff(writers)) + 1).tolist(), shape[axis]]
    parts = []
    for start, end in zip(bounds, bounds[1:]):
        source, first = base, 0
        if writers[start] >= 0:
            node, written = chain[writers[start]]
            source = e.reshape(
                node.inputs[2], *shape[:axis], written.end - written.start, *shape[axis + 1 :]
            )
            first = written.start
        parts.append(e.slice(source, axis, start - first, end - first))
    return e.op("Concat", *parts, axis=axis)
