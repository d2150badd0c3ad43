"""Finding deformable attention that samples with gathers, bilinearly or at the nearest pixel.

No two projects write it alike, so little is asked of the nodes: a sum of gathered samples, and the
tensors that its maps, locations and weights come from. The levels are measured, and the layouts
guessed from the shapes. A guess replaces the sum only if both give the same numbers, also on the
maps' borders and outside them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice, product
from typing import Iterator, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.errors import ExportError
from trt_deform.operators import nodes
from trt_deform_export.graph.analysis.input_search import confirming
from trt_deform_export.graph.analysis.probes import Feeds, Probe, ancestors, moves
from trt_deform_export.graph.ir.editor import Editor, SizeOperand, producer, unpinned, walk
from trt_deform_export.graph.ir.plugin_nodes import Plugin, add_plugin

from .gather_layouts import LAYOUTS, Arrangement, Part, arrangements, own_size, reordered
from .gather_levels import Level, LevelFinder, Locations, is_live, shared, size_tensor
from .grid_attention import CHECKED_QUERIES, OTHER_NUMBERS, UNKNOWN_SHAPES, reproduces
from .sample_flow import GATHERS, POINTWISE, PRODUCTS, Flow

#: The sums over corners, points and levels, and one to spare.
_MAX_TOTALS = 4
_MAX_SOURCES, _MAX_GUESSES = 3, 6
#: Each level is confirmed on this many samples, if `_MAX_RUNS` runs of the sum give as many.
_SAMPLES, _MAX_RUNS = 256, 8
#: Pixels from the first one's centre, outwards; the same are tried from the last one's.
_EDGES = np.array([0, 0.3, 0.5, 0.8, 1, 1.2, 1.7, 2.4, 3.3, 1000.3])


@dataclass
class Match:
    samplers: list[gs.Node]
    #: The sums that hold all of their samples, in the graph's order.
    totals: list[gs.Tensor]


def find(flow: Flow) -> list[Match]:
    totals: dict[frozenset[int], list[gs.Tensor]] = {}
    taken: set[int] = set()
    for node in reversed(flow.nodes):
        samples = flow.samples.get(node.outputs[0].name)
        if not (samples and samples.summed and node.op in ("Add", "ReduceSum", "Sum", *PRODUCTS)):
            continue
        if taken.isdisjoint(samples.samplers) or samples.samplers in totals:
            totals.setdefault(samples.samplers, []).append(node.outputs[0])
            taken |= samples.samplers
    matches = [Match(flow.at(places), sums[::-1][:_MAX_TOTALS]) for places, sums in totals.items()]
    return [match for match in matches[::-1] if all(n.op in GATHERS for n in match.samplers)]


def convert(editor: Editor, flow: Flow, match: Match, probes: Sequence[Probe]) -> None:
    """Replace the sum by a plugin node. ExportError gives the reason why it has to stay."""
    probes = confirming(editor, probes)
    pixels = [flow.coordinates(node) for node in match.samplers]
    needed = [*match.totals, *(tensor for each in pixels for tensor in each)]
    if not probes or not all(probe.shape(tensor) for probe in probes for tensor in needed):
        raise ExportError(UNKNOWN_SHAPES)
    if not all(pixels := [[t for t in each if is_live(probes[0], t)] for each in pixels]):
        raise ExportError("its locations are constant")
    # Bilinear weights are what rounding leaves over, so they read the same tensor.
    readers = (node for each in pixels for tensor in each for node in tensor.outputs)
    bilinear = any(node.op in ("Mod", "Sub") for node in readers)

    reason = "its tensors are not laid out as deformable attention's are"
    scope = unpinned(match.samplers[0].name).rpartition("/")[0] or "attention"
    readings = LevelFinder(probes, bilinear).readings(pixels)
    for reading, total in product(readings, match.totals):
        weights = _weights(flow, probes[0], total, reading)
        for guesses in islice(_guesses(probes, match, reading, weights, total), _MAX_SOURCES):
            checker, reason = _Checker(probes, reading, total), OTHER_NUMBERS
            for guess, discrete in product(guesses, (0,) if bilinear else (1, 2)):
                with editor.naming(scope):
                    plugin, ours = _build(editor, probes, guess, reading, discrete)
                if checker.confirms(guess, plugin, ours):
                    editor.replace(total, ours)
                    return
                if bilinear and checker.confirms(guess, plugin, ours, inside=True):
                    raise ExportError("it does not take what lies outside the map as zero")
    raise ExportError(reason)


def _weights(
    flow: Flow, probe: Probe, total: gs.Tensor, reading: Sequence[Locations]
) -> list[gs.Tensor]:
    """What the sum reads besides samples and coordinates, in the order of the levels."""
    found: dict[str, gs.Tensor] = {}

    def step(node: gs.Node) -> list[gs.Node]:
        if node.op in GATHERS and node.inputs[1].name in flow.rounded:
            return []
        live = [tensor for tensor in node.inputs if is_live(probe, tensor)]
        inner = [t for t in live if t.name in flow.samples or t.name in flow.rounded]
        found.update((t.name, t) for t in live if not any(t is each for each in inner))
        return [source for source in map(producer, inner[::-1]) if source]

    walk(total.inputs, step)
    sources = {locations.tensor.name for locations in reading}
    return [
        tensor
        for tensor in found.values()
        if sources.isdisjoint(t.name for t in ancestors(tensor, lambda n: n.op in POINTWISE))
    ]


def _guesses(
    probes: Sequence[Probe],
    match: Match,
    reading: Sequence[Locations],
    weights: Sequence[gs.Tensor],
    total: gs.Tensor,
) -> Iterator[list[Arrangement]]:
    """For each choice of sources whose shapes allow any, the farthest first."""
    levels = [level for locations in reading for level in locations.levels]
    maps = [node.inputs[0] for node in match.samplers]
    for value, factors in product(_sources(maps, levels), _sources(weights, levels)):
        parts = {
            "value": value,
            "locations": [Part(locations.tensor, locations.levels) for locations in reading],
            "weights": factors,
            "output": [Part(total, levels)],
        }
        if guesses := list(islice(arrangements(probes, parts), _MAX_GUESSES)):
            yield guesses


def _sources(ends: Sequence[gs.Tensor], levels: Sequence[Level]) -> Iterator[list[Part]]:
    """Where `ends` may all come from: one tensor for all levels, or one for each."""
    ancestries = [ancestors(t, lambda node: moves(node) or node.op == "Pad") for t in ends]
    for tensor in shared(ancestries) if ends else []:
        yield [Part(tensor, levels)]
    roots = [
        next((t for t in each if not isinstance(t, gs.Constant)), each[0]) for each in ancestries
    ]
    distinct = {tensor.name: tensor for tensor in roots}.values()
    if len(distinct) == len(levels) > 1:
        yield [Part(tensor, [level]) for tensor, level in zip(distinct, levels)]


def _build(
    e: Editor,
    probes: Sequence[Probe],
    guess: Arrangement,
    reading: Sequence[Locations],
    discrete: int,
) -> tuple[Plugin, gs.Tensor]:
    (output,) = guess.parts["output"]
    sides = {id(v): [size_tensor(e, probes, v, axis) for axis in (0, 1)] for v in output.levels}
    sizes: dict[str, SizeOperand] = {**guess.sizes[0], "N": -1, "X": 2}
    queries = tuple(each["Q"] for each in guess.sizes)
    for role in ("weights", "output", "locations"):
        sizes["Q"] = own_size(e, probes, guess, role, guess.parts[role][0], "Q") or sizes["Q"]
    if isinstance(sizes["Q"], int) and len(set(queries)) > 1:
        raise ExportError("its queries vary in number, and have no axis of their own")

    inputs = {"shapes": e.reshape(e.join(*(s for pair in sides.values() for s in pair)), -1, 2)}
    for role, axis in (("value", 1), ("locations", 3), ("weights", 3)):
        pieces = []
        for part in guess.parts[role]:
            sizes["P"] = sum(level.points for level in part.levels)
            if role == "value":
                areas = (e.op("Mul", *sides[id(level)]) for level in part.levels)
                own = own_size(e, probes, guess, role, part, "S")
                sizes["S"] = own or reduce(partial(e.op, "Add"), areas)
            pieces.append(reordered(e, part.tensor, sizes, guess.layouts[role], LAYOUTS[role][0]))
        inputs[role] = e.op("Concat", *pieces, axis=axis) if pieces[1:] else pieces[0]
    if reading[0].is_grid:
        grid = e.cast(inputs["locations"], np.float32)
        inputs["locations"] = e.op("Add", e.op("Mul", grid, 0.5), 0.5)
    points = [level.points for level in output.levels]
    plugin = add_plugin(e, nodes.ATTN, inputs, points=points, discrete=discrete)

    ours = reordered(e, plugin.output, sizes, LAYOUTS["output"][0], guess.layouts["output"])
    columns = list(zip(*(probe.shape(output.tensor) for probe in probes)))[1:]
    dims = [sizes["Q"] if c == queries and len(set(c)) > 1 else c[0] for c in columns]
    dtype = e.inferred[output.tensor].dtype or plugin.dtype
    return plugin, e.cast(e.reshape(ours, -1, *dims), dtype)


class _Checker:
    """Runs one sum on random values, and compares every guess at it with those results."""

    def __init__(
        self, probes: Sequence[Probe], reading: Sequence[Locations], total: gs.Tensor
    ) -> None:
        self._probes, self._reading, self._total = probes, reading, total
        self._runs: dict[tuple[int, int, int, bool], tuple[Feeds, np.ndarray | None]] = {}

    def confirms(
        self, guess: Arrangement, plugin: Plugin, ours: gs.Tensor, inside: bool = False
    ) -> bool:
        """With `inside`, only between the outermost pixels' centres."""
        discrete, points = plugin.attrs["discrete"], min(plugin.attrs["points"])
        for number, (probe, sizes) in enumerate(zip(self._probes, guess.sizes)):
            samples = sizes["N"] * sizes["M"] * min(sizes["Q"], CHECKED_QUERIES) * points
            for run in range(min(math.ceil(_SAMPLES / samples / len(self._probes)), _MAX_RUNS)):
                if (key := (number, run, discrete, inside)) not in self._runs:
                    data = [*guess.parts["value"], *guess.parts["weights"]]
                    feeds = [(part.tensor, probe.random(part.tensor)) for part in data]
                    feeds += [
                        (each.tensor, _random_locations(each, probe, number, discrete, inside))
                        for each in self._reading
                    ]
                    self._runs[key] = feeds, probe.evaluate(self._total, feeds)
                # Of a few samples, all may lie outside the map, and give next to nothing.
                if not reproduces(plugin, ours, probe, *self._runs[key], least=0.1):
                    return False
            if number:  # Wrong guesses fail at the first probe, so only its runs are needed again.
                self._runs = {key: runs for key, runs in self._runs.items() if not key[0]}
        return True


def _random_locations(
    locations: Locations, probe: Probe, number: int, discrete: int, inside: bool
) -> np.ndarray:
    """Values for the tensor at probe `number`."""
    shape, levels = probe.shape(locations.tensor), locations.levels
    sizes = [level.sizes[number][::-1] for level in levels]
    extents = np.repeat(sizes, [level.points for level in levels], 0)
    extents = np.broadcast_to(extents, (math.prod(shape) // extents.size, *extents.shape))
    places = (_pixels(probe.rng, discrete, inside, extents) + 0.5) / extents
    return (2 * places - 1 if locations.is_grid else places).astype(np.float32).reshape(shape)


def _pixels(
    rng: np.random.Generator, discrete: int, inside: bool, extents: np.ndarray
) -> np.ndarray:
    """Positions in maps of sizes (w, h): half of them inside, and half around the borders."""
    shape, last = extents.shape, extents - 1
    within = rng.random(shape) * last
    if inside:
        return within
    edges = rng.choice(_EDGES, shape)
    edges = np.where(rng.random(shape) < 0.5, -edges, last + edges)
    pixels = np.where(rng.random(shape) < 0.5, within, edges)
    if discrete:
        # It steps to the next pixel at each whole number, where FP32 may round either way.
        pixels = np.floor(pixels) + rng.uniform(0.05, 0.95, shape)
    if discrete == 2:
        # The code that clamps x to the height reads past the row's end in a tall map.
        x, tall = pixels[..., 0], extents[..., 0] < extents[..., 1]
        pixels[..., 0] = np.where(tall, np.minimum(x, last[..., 0] - 0.5), x)
    return pixels
