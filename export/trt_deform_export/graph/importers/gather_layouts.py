"""The orders in which attention's tensors may hold their elements.

A layout names the axes, slowest first: N images, M heads, Q queries, P points, S pixels,
D channels, and X for (x, y). A tensor's own shape may merge them, and split S, Q and P.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from itertools import accumulate, product
from typing import Iterator, Mapping, Sequence

import onnx_graphsurgeon as gs

from trt_deform_export.graph.analysis.probes import Probe
from trt_deform_export.graph.ir.editor import Editor, SizeOperand

from .gather_levels import Level

#: By role. The first of each is the plugin's.
LAYOUTS = {
    "value": ("NSMD", "NMDS", "NMSD"),
    "locations": ("NQMPX", "NMQPX"),
    "weights": ("NQMP", "NMQP"),
    "output": ("NQMD", "NMDQ", "NMQD"),
}


@dataclass
class Part:
    """A tensor that holds one role for some of the levels."""

    tensor: gs.Tensor
    levels: Sequence[Level]


Parts = Mapping[str, Sequence[Part]]


@dataclass
class Arrangement:
    """A guess at what the parts hold, which their shapes allow."""

    parts: Parts
    #: N, M, Q and D at each probe.
    sizes: Sequence[Mapping[str, int]]
    layouts: Mapping[str, str]


def arrangements(probes: Sequence[Probe], parts: Parts) -> Iterator[Arrangement]:
    firsts = [each[0] for each in parts.values()]
    counts = [_counts(probe, number, parts) for number, probe in enumerate(probes)]
    if not all(all(each) for each in counts):
        return
    rows = counts[0][0]
    # Any divisor is right for tensors that merge N and M, and the model's own needs no transpose.
    likely = sorted({rows // probes[0].shape(part.tensor)[0] for part in firsts}, reverse=True)
    for heads in dict.fromkeys([*likely, rows, 1]):
        if heads and not any(batch % heads for batch, _, _ in counts):
            sizes = [{"N": b // heads, "M": heads, "Q": q, "D": counts[0][2]} for b, q, _ in counts]
            matching = [
                [name for name in LAYOUTS[role] if all(_fits(probes, sizes, p, name) for p in each)]
                for role, each in parts.items()
            ]
            for layouts in product(*matching):
                yield Arrangement(parts, sizes, dict(zip(parts, layouts)))


def _counts(probe: Probe, number: int, parts: Parts) -> tuple[int, int, int]:
    """N·M, Q and D, from the numbers of elements; zeros if there are none such."""
    shapes = [probe.shape(parts[role][0].tensor) for role in LAYOUTS]
    if not all(shape and min(shape) for shape in shapes):
        return 0, 0, 0
    value, locations, _, output = map(math.prod, shapes)
    rows = locations // (2 * _extents(parts["locations"][0], number)["P"])
    size = output // rows
    batch = size and value // (size * _extents(parts["value"][0], number)["S"])
    return batch, batch and rows // batch, size


def _extents(part: Part, number: int) -> dict[str, int]:
    pixels = sum(math.prod(level.sizes[number]) for level in part.levels)
    return {"S": pixels, "P": sum(level.points for level in part.levels), "X": 2}


def _ends(sizes: Sequence[int]) -> list[int]:
    return list(accumulate(sizes, operator.mul, initial=1))


def _fits(
    probes: Sequence[Probe], sizes: Sequence[Mapping[str, int]], part: Part, layout: str
) -> bool:
    for number, probe in enumerate(probes):
        known = {**sizes[number], **_extents(part, number)}
        ends, own = _ends([known[axis] for axis in layout]), _ends(probe.shape(part.tensor))
        spans = [(a, b) for axis, a, b in zip(layout, ends, ends[1:]) if axis in "SQP"]
        if own[-1] != ends[-1] or not all(
            end in ends or any(end % a == 0 and b % end == 0 for a, b in spans) for end in own
        ):
            return False
    return True


def own_size(
    editor: Editor, probes: Sequence[Probe], guess: Arrangement, role: str, part: Part, axis: str
) -> gs.Tensor | None:
    """The size of one of the layout's axes, if the tensor has it as an axis of its own."""
    layout = guess.layouts[role]
    found = set(range(len(probes[0].shape(part.tensor))))
    for number, probe in enumerate(probes):
        known = {**guess.sizes[number], **_extents(part, number)}
        span = _ends([known[each] for each in layout])[layout.index(axis) :][:2]
        own = _ends(probe.shape(part.tensor))
        found = {index for index in found if own[index : index + 2] == span}
    return editor.size(part.tensor, max(found)) if found else None


def reordered(
    editor: Editor, tensor: gs.Tensor, sizes: Mapping[str, SizeOperand], old: str, new: str
) -> gs.Tensor:
    """A tensor in the layout `old`, with one axis for each of `new`'s."""
    shaped = editor.reshape(tensor, *(sizes[axis] for axis in old))
    return shaped if old == new else editor.transpose(shaped, *map(old.index, new))
