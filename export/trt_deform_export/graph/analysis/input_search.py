"""Choosing, among made-up inputs, some that a graph takes. Dynamic axes often promise too much."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from trt_deform.errors import InputError
from trt_deform.formats.shapes import Shape, spell
from trt_deform_export.graph.ir.editor import Editor

from .inputs import GUESSES, InputGenerator, invented, with_level_tables
from .probes import Example, Probe, fits
from .shape_inference.tensor_info import is_small_integers

#: Heights and widths that models are commonly exported at, or that their strides divide.
_USUAL = (
    *((side, side) for side in (224, 256, 640, 512, 320, 384, 416, 448, 560, 128, 64, 32, 1024)),
    *((480, 640), (384, 640), (800, 1344), (800, 1333), (1280, 1280)),
)
#: What a batch may be baked in as; six is a car's cameras.
_BATCHES = (2, 3, 4, 6, 8, 16, 32)
#: Shapes rule most guesses out. Each of the others costs a run of the whole graph.
_MAX_FAILURES = 6
#: Each probe infers every shape again, so of many examples only some confirm a fusion.
_MAX_EXAMPLES = 3


@dataclass(frozen=True)
class Search:
    """A search for the inputs to probe a graph at.

    Attributes:
        shapes: those that the user gave, for some inputs or all.
        runs: false for inputs on which the original fails.
        widens: whether an invented second shape is saved too, and so widens the default engine.
        batch_of_one: whether to add one, if no example has it.
    """

    shapes: Mapping[str, Shape] = field(default_factory=dict)
    runs: Callable[[Example], bool] = lambda _: True
    widens: bool = True
    batch_of_one: bool = True

    def probes(
        self, editor: Editor, examples: Sequence[Example]
    ) -> tuple[list[Probe], list[Probe]]:
        """Those that stand for the file's use, and any spare one for confirming changes.

        Between them they have two shapes, if the graph takes two.
        """
        found = [Probe(editor, example) for example in examples]
        if not found or not any(self._is_asked(example) for example in examples):
            found += self._start(editor, examples[0] if examples else None)
        if not found:
            return [], []
        base = found[0].example
        single = invented(editor, [1], base) if self.batch_of_one else None
        if single is not None and all(_batches(single) != _batches(p.example) for p in found):
            found += self._first(editor, [single])
        if len({_shapes(probe.example) for probe in found}) > 1:
            return found, []
        # Level sizes that are an input suit only the tensors that they came with.
        others = chain(
            (invented(editor, sizes, None) for sizes in GUESSES[:: 1 if examples else -1]),
            (invented(editor, (1, *sizes[1:]), None) for sizes in GUESSES),
            (invented(editor, [batch], base) for batch in (2, 3)),
        )
        second = self._first(editor, (e for e in others if e and _shapes(e) != _shapes(base)))
        return (found + second, []) if self.widens else (found, second)

    def _is_asked(self, example: Example) -> bool:
        return all(np.shape(example[name]) == shape for name, shape in self.shapes.items())

    def _start(self, editor: Editor, base: Example | None) -> list[Probe]:
        def candidates() -> Iterator[Example | None]:
            first = GUESSES[0][1:]
            batches = [shape[0] for shape in self.shapes.values() if shape][:1]
            sizes = [(batch, *first) for batch in (*batches, 1, 2)]
            sizes += [(1, 3, *sides) for sides in _USUAL]
            sizes += [(batch, *first) for batch in _BATCHES]
            for each in sizes:
                example = invented(editor, each, base, self.shapes)
                yield example if base or not example else with_level_tables(editor, example)

        # Random values may be what the original fails on; the shapes are of use even so.
        found = self._first(editor, candidates()) or Search()._first(editor, candidates())
        if self.shapes and not found:
            asked = ", ".join(f"{name} as {spell(shape)}" for name, shape in self.shapes.items())
            raise InputError(
                f"The graph cannot compute with {asked}.",
                "Give the shapes that it was exported with, for every dynamic input.",
            )
        return found

    def _first(self, editor: Editor, candidates: Iterable[Example | None]) -> list[Probe]:
        seen, failures = set(), 0
        for example in candidates:
            if example is not None and _shapes(example) not in seen:
                seen.add(_shapes(example))
                if not fits(editor, probe := Probe(editor, example)):
                    continue
                if self.runs(example):
                    return [probe]
                if (failures := failures + 1) == _MAX_FAILURES:
                    break
        return []


def confirming(editor: Editor, probes: Sequence[Probe]) -> Sequence[Probe]:
    """The probes that a change must pass: some of these, and others that break their symmetries.

    Examples are often square, or all of one orientation. The added ones are never saved.
    """
    if not probes or not (first := probes[0]).example:
        return probes
    if not first.chosen:
        distinct = sorted({_key(p.example): p for p in probes[::-1]}.values(), key=probes.index)
        first.chosen = distinct[: _MAX_EXAMPLES - 1] + distinct[_MAX_EXAMPLES - 1 :][-1:]
        complete = all(tensor.name in first.example for tensor in editor.graph.inputs)
        if complete and (generator := InputGenerator.for_graph(editor, first.example)):
            for candidates in generator.asymmetric([probe.example for probe in first.chosen]):
                tried = (Probe(editor, example) for example in candidates)
                first.chosen += islice((probe for probe in tried if fits(editor, probe)), 1)
    return first.chosen


def _key(example: Example) -> tuple[object, ...]:
    """Equal for examples that a probe cannot tell apart."""
    arrays = [np.asarray(example[name]) for name in sorted(example)]
    return _shapes(example), *(array.tobytes() for array in arrays if is_small_integers(array))


def _shapes(example: Example) -> tuple[Shape, ...]:
    return tuple(np.shape(example[name]) for name in sorted(example))


def _batches(example: Example) -> list[Shape]:
    return [shape[:1] for shape in _shapes(example)]
