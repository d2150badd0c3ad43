"""The feature levels of attention that is written with gathers, measured from its coordinates.

What it rounds is size · location + a constant. Three runs of those few nodes therefore tell which
point of the locations each number comes from, and the size of that point's level.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import groupby
from typing import Iterator, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.errors import ExportError
from trt_deform.formats.float_types import names
from trt_deform.operators.deform_attn import MAX_POINTS
from trt_deform_export.graph.analysis.probes import Probe, ancestors, moves
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import Editor

_AFFINE = op_families.ARITHMETIC | names("Clip Max Min Neg")
#: Both lie inside the map, as locations and as a grid, so that no clamp changes them.
_LOW, _HIGH = 0.25, 0.5
#: Half a pixel, and a padding of up to three.
_MAX_SHIFT = 3.6
_TOLERANCE = 0.05


@dataclass
class Level:
    points: int
    #: (h, w) at each probe.
    sizes: list[tuple[int, int]]
    #: The tensors that are rounded for it.
    pixels: list[gs.Tensor]


@dataclass
class Locations:
    """A tensor whose last axes hold the (x, y) pairs of some levels' points."""

    tensor: gs.Tensor
    #: Whether the map spans −1 to 1, and not 0 to 1.
    is_grid: bool
    levels: list[Level]


@dataclass
class _Line:
    """For each element of a rounded tensor: slope · (the source's element `index`) + start."""

    index: np.ndarray
    slope: np.ndarray
    start: np.ndarray


class LevelFinder:
    """Finds the locations, and the sizes of their levels, behind the tensors that are rounded.

    With `bilinear`, a pixel's centre must be half a pixel from its edge.
    """

    def __init__(self, probes: Sequence[Probe], bilinear: bool) -> None:
        self._probes, self._bilinear = probes, bilinear
        self._lines: dict[tuple[int, str, str], _Line | None] = {}

    def readings(self, samplers: Sequence[Sequence[gs.Tensor]]) -> Iterator[list[Locations]]:
        """The ways to read the locations. Each sampler is given by the tensors that it rounds."""
        sources: dict[str, tuple[gs.Tensor, dict[str, gs.Tensor]]] = {}
        for pixels in samplers:
            source = self._source(pixels)
            sources.setdefault(source.name, (source, {}))[1].update((t.name, t) for t in pixels)
        for is_grid in (False, True):
            for axes in (1, 2):
                found = [self._read(s, [*p.values()], is_grid, axes) for s, p in sources.values()]
                if all(found):
                    yield [locations for locations in found if locations]

    def _source(self, pixels: Sequence[gs.Tensor]) -> gs.Tensor:
        """The farthest is the model's own locations, from which fusion can go on."""
        probe = self._probes[0]
        for source in shared([_ancestry(probe, tensor) for tensor in pixels]):
            if is_live(probe, source) and probe.shape(source)[1:][-1:] == (2,):
                lines = [self._line(0, source, tensor) for tensor in pixels]
                for is_grid in (False, True):
                    if all(line and self._sizes(line, is_grid) is not None for line in lines):
                        return source
        raise ExportError(
            "its pixels are not location · size - 0.5; it may use align_corners"
            if self._bilinear
            else "its pixels are not location · size + 0.5"
        )

    def _line(self, number: int, source: gs.Tensor, pixels: gs.Tensor) -> _Line | None:
        key = number, source.name, pixels.name
        if key not in self._lines:
            self._lines[key] = _measured(self._probes[number], source, pixels)
        return self._lines[key]

    def _sizes(self, line: _Line, is_grid: bool) -> np.ndarray | None:
        sizes, shift = line.slope * (1 + is_grid), line.start - line.slope * is_grid
        whole = shift + 0.5 if self._bilinear else 2 * shift
        exact = all(abs(each - each.round()).max() < _TOLERANCE for each in (sizes, whole))
        fits = sizes.min() > 0.5 and abs(shift).max() < _MAX_SHIFT and np.ptp(shift) < _TOLERANCE
        return sizes.round().astype(np.int64) if exact and fits else None

    def _read(
        self, source: gs.Tensor, pixels: Sequence[gs.Tensor], is_grid: bool, axes: int
    ) -> Locations | None:
        """With the points in the `axes` axes before the last."""
        tails = {probe.shape(source)[1:-1][-axes:] for probe in self._probes}
        points = math.prod(min(tails))
        if len(tails) > 1 or len(min(tails)) < axes or points > MAX_POINTS:
            return None
        table = np.zeros((len(self._probes), 2 * points), np.int64)
        used = np.zeros((len(pixels), 2 * points), bool)
        for number, row in enumerate(table):
            for tensor, uses in zip(pixels, used):
                line = self._line(number, source, tensor)
                if line is None or (sizes := self._sizes(line, is_grid)) is None:
                    return None
                index = line.index % (2 * points)
                row[index] = np.where(row[index], row[index], sizes)
                uses[index] = True
                if (row[index] != sizes).any():
                    return None
        if not table.all():
            return None
        pairs, users = table.reshape(-1, points, 2), used[:, ::2] | used[:, 1::2]
        keys = [(pairs[:, point].tolist(), users[:, point].tolist()) for point in range(points)]
        levels = [
            Level(
                len(list(run)),
                [(height, width) for width, height in extents],
                [tensor for tensor, is_user in zip(pixels, which) if is_user],
            )
            for (extents, which), run in groupby(keys)
        ]
        return Locations(source, is_grid, levels)


def _measured(probe: Probe, source: gs.Tensor, pixels: gs.Tensor) -> _Line | None:
    if not min(shape := probe.shape(source), default=0):
        return None
    count = math.prod(shape[-3:] if math.prod(shape[-3:]) <= 2 * MAX_POINTS else shape[-2:])
    results = []
    for steps in (np.zeros(1), np.ones(1), np.arange(count) / count):
        row = (_LOW + (_HIGH - _LOW) * steps).astype(np.float32)
        values = np.tile(row, math.prod(shape) // len(row)).reshape(shape)
        result = probe.evaluate(pixels, [(source, values)])
        if result is None or not result.size or not np.isfinite(result).all():
            return None
        results.append(result.ravel().astype(np.float64))
    low, high, between = results
    if (high <= low).any():
        return None
    slope = (high - low) / (_HIGH - _LOW)
    index = ((between - low) / (high - low) * count).round().astype(np.int64)
    return _Line(index, slope, low - slope * _LOW)


def size_tensor(editor: Editor, probes: Sequence[Probe], level: Level, axis: int) -> gs.Tensor:
    """A level's height or width, of shape [1], from the integer that scales its locations."""
    wanted = [size[axis] for size in level.sizes]
    for tensor in (t for pixels in level.pixels for t in _ancestry(probes[0], pixels)[::-1]):
        values = [v.ravel() for probe in probes if (v := probe.inferred[tensor].value) is not None]
        is_dynamic = editor.inferred[tensor].value is None and editor.inferred[tensor].static
        if is_dynamic and len(values) == len(probes) and values[0].dtype.kind in "iu":
            for index in np.flatnonzero((np.transpose(values) == wanted).all(1))[:1]:
                flat = editor.reshape(editor.cast(tensor, np.int64), -1)
                return editor.op("Gather", flat, [index])
    if len(set(wanted)) > 1:
        raise ExportError("its level sizes change, and are not found as integers in the graph")
    return editor.constant(wanted[:1])


def _ancestry(probe: Probe, pixels: gs.Tensor) -> list[gs.Tensor]:
    def through(node: gs.Node) -> bool:
        rescales = node.op in _AFFINE and sum(is_live(probe, t) for t in node.inputs) < 2
        return moves(node) or rescales

    return ancestors(pixels, through)


def is_live(probe: Probe, tensor: gs.Tensor) -> bool:
    """Whether it depends on the inputs' values, and not only on their sizes."""
    return bool(tensor.name) and probe.inferred[tensor].value is None


def shared(ancestries: Sequence[Sequence[gs.Tensor]]) -> list[gs.Tensor]:
    """The tensors that are in every list, in the first one's order."""
    names = set.intersection(*({tensor.name for tensor in each} for each in ancestries))
    return [tensor for tensor in ancestries[0] if tensor.name in names]
