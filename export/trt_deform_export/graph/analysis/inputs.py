"""Made-up inputs at other sizes and with other values, to check a graph with."""

from __future__ import annotations

import math
from typing import Dict, Iterator, Mapping, Sequence

import numpy as np

from trt_deform.formats.shapes import Shape
from trt_deform.formats.size_rules import Rule
from trt_deform.operators import nodes
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.ir.plugin_nodes import plugins

from .probes import MAX_ELEMENTS, Example, Probe, ancestors, moves
from .shape_inference.tensor_info import MAX_SIZES, is_small_integers

#: The size of each named axis.
Sizes = Dict[str, int]

#: Sizes to try for a dynamic axis, by its position. Networks with strides need multiples of 32.
GUESSES = ((2, 96, 192, 256), (3, 160, 256, 192))
#: What the strides or patches of most networks divide.
_STRIDES = (32, 64, 56)
#: Large enough that the coarsest levels of a pyramid still differ.
_PYRAMID_SIDE = 512
#: Fewer distinct values than this are a mask, a table or a setting.
_DISTINCT = 16
_MATRICES = {(2, 3), (3, 3), (3, 4), (4, 4)}


class InputGenerator:
    """Proposes sizes for an example's dynamic axes, and makes inputs of those sizes.

    A model may not take every size, so each kind comes as candidates, the best first. `axes` names
    each input's dynamic axes. `rules` are what the user has declared of those, by their names.
    """

    def __init__(
        self,
        example: Example,
        axes: Mapping[str, Mapping[int, str]],
        rules: Mapping[str, Rule] | None = None,
    ) -> None:
        self.example, self.axes, self.rules = example, axes, rules or {}
        #: The first input and axis that has each name.
        self._places: dict[str, tuple[str, int]] = {}
        for name, labels in axes.items():
            for axis, label in sorted(labels.items()):
                self._places.setdefault(label, (name, axis))
        self.sizes = self._sizes_of(example)
        self._batches = [label for label, (_, axis) in self._places.items() if not axis]
        self._sides = [label for label, (_, axis) in self._places.items() if axis]

    @classmethod
    def for_graph(
        cls, editor: Editor, example: Example | None, shapes: Mapping[str, Shape] | None = None
    ) -> InputGenerator | None:
        """With the axes that a graph declares; None if it leaves a type or a rank open.

        `shapes` fix the sizes of some inputs, and of all other axes of the same names.
        """
        infos, shapes = {t.name: editor.inferred[t] for t in editor.graph.inputs}, shapes or {}
        fixed = {dim: size for name in shapes for dim, size in zip(infos[name].dims, shapes[name])}
        arrays, axes = {}, {}
        for name, info in infos.items():
            if info.dtype is None or (info.shape is None and name not in shapes):
                return None
            dims = shapes.get(name) or [
                d if isinstance(d, int) else fixed.get(d, d) for d in info.dims
            ]
            axes[name] = {axis: str(d) for axis, d in enumerate(dims) if not isinstance(d, int)}
            own = np.shape(example[name]) if example else [1] * len(dims)
            shape = [d if isinstance(d, int) else own[axis] for axis, d in enumerate(dims)]
            if math.prod(shape) > MAX_ELEMENTS:
                return None
            array = np.resize(example[name], shape) if example else _zeros(shape, info.dtype)
            arrays[name] = np.asarray(array, info.dtype)
        return cls(arrays, axes)

    def larger(self) -> Iterator[Sizes]:
        """Models mostly want multiples of a stride or a patch, and some want squares."""
        for step, uneven in (*((stride, True) for stride in _STRIDES), (32, False), (0, False)):
            sizes = {label: self.sizes[label] + 1 for label in self._batches}
            for index, label in enumerate(self._sides):
                # Unequal growth shows up a height that was taken for a width.
                times, size = 2 if uneven and index % 2 else 1, self.sizes[label]
                sizes[label] = size + (times * (step if size >= 32 else 2) if step else size)
            yield self._allowed(sizes)
            if not self._sides:
                return

    def odd(self) -> Iterator[Sizes]:
        """Every axis differs from every other, and each side is an odd multiple of a small unit."""
        for unit in (1, 4, 16) if self._sides else (1,):
            sizes: Sizes = {}
            for label in (*self._batches, *self._sides):
                step = unit if label in self._sides else 1
                if label in self.rules:
                    step = int(np.lcm(step, self.rules[label].multiple_of))
                # A batch is costly, and grows here only if nothing else can.
                keep = label in self._batches and self._sides
                size = self.sizes[label] if keep else (self.sizes[label] // step + 2 | 1) * step
                while size in sizes.values():
                    size += 2 * step
                sizes[label] = size
            yield self._allowed(sizes)

    def turned(self) -> Iterator[Sizes]:
        """The other orientation, in multiples of a stride, with a batch of one."""
        single = dict.fromkeys(self._batches, 1)
        pairs = [
            [labels[axis] for axis in sorted(labels) if labels[axis] in self._sides][-2:]
            for labels in self.axes.values()
        ]
        for step in _STRIDES:
            rounded = {label: -(-self.sizes[label] // step) * step for label in self._sides}
            sizes = dict(rounded)
            for pair in pairs:
                if len(set(pair)) == 2:
                    short, long = sorted(pair, key=self.sizes.__getitem__)
                    sizes[short], sizes[long] = rounded[long] + step, rounded[short]
            if any(size != self.sizes[label] for label, size in sizes.items()):
                yield self._allowed({**single, **sizes})
        if any(self.sizes[label] > 1 for label in single):
            yield self._allowed(single)

    def moved(self, label: str) -> Iterator[Sizes]:
        """One axis alone, larger or smaller."""
        own = self.sizes[label]
        for size in (own + 1, own + 32, 2 * own, own - 32, own - 1, own // 2):
            if size > 0 and (sizes := self._allowed({label: size}))[label] != own:
                yield sizes

    def by_position(self, guess: Sequence[int]) -> Sizes:
        """`guess[i]` for axis i, and 32 beyond its end."""
        return {label: (*guess[axis:], 32)[0] for label, (_, axis) in self._places.items()}

    def with_batch(self, batch: int) -> Sizes:
        return dict.fromkeys(self._batches, batch)

    def at(self, sizes: Sizes, flip: bool = True) -> dict[str, np.ndarray]:
        """The example, cropped or repeated, so that its values are valid ones.

        With `flip`, the images that are added to a batch are upside down.
        """
        arrays = {}
        for name, array in self.example.items():
            for axis, size in enumerate(self._shape(name, sizes)):
                array = _resized(array, axis, size, flip)
            arrays[name] = np.asarray(array, order="C")
        return arrays

    def fresh(self, sizes: Sizes) -> dict[str, np.ndarray]:
        """As `at`, with new values in the example's range."""
        return {name: _blended(array) for name, array in self.at(sizes).items()}

    def random(self, sizes: Sizes) -> dict[str, np.ndarray]:
        """Floats from 0 to 1. Integers are a table of sizes, or a mask that hides nothing."""
        rng, arrays = np.random.default_rng(0), {}
        for name, like in self.example.items():
            shape = self._shape(name, sizes)
            if like.dtype.kind == "f":
                array: np.ndarray = rng.random(shape, np.float32)
            else:
                small = math.prod(shape) <= MAX_SIZES
                array = rng.integers(2, 50, shape) if small else np.ones(shape)
            arrays[name] = np.asarray(array, like.dtype)
        return arrays

    def asymmetric(self, examples: Sequence[Example]) -> Iterator[Iterator[Example]]:
        """Inputs at which what holds only by a coincidence of `examples` would fail.

        Gives candidates for each kind that they lack. They are for probes, and have no real values.
        """
        base, sides = self.example, self._sides
        if len(sides) > 1:
            seen = [sizes[sides[1]] - sizes[sides[0]] for sizes in map(self._sizes_of, examples)]
            yield self._growing(sides[::-1] if max(seen) > 0 else sides)
            if not any(seen):
                yield self._growing(sides[::-1])
        elif sides or len(self._batches) > 1:
            yield self._growing(sides)
        if tables := {name: _reshaped_levels(a) for name, a in base.items() if _is_table(a)}:
            yield iter([{**base, **tables}])
        # An index that is an input may pick everything in order, at the examples alone.
        for name, array in base.items():
            if is_small_integers(array) and array.size and name not in tables:
                moved = np.roll(array, 1)
                yield iter([{**base, name: moved if (moved != array).any() else array + 1}])

    def is_too_large(self, sizes: Sizes) -> bool:
        return any(math.prod(self._shape(name, sizes)) > MAX_ELEMENTS for name in self.example)

    def _growing(self, sides: Sequence[str]) -> Iterator[Example]:
        """The sides grow in this order, and no two axes are equal."""
        for unit in (1, *_STRIDES) if sides else (1,):
            sizes = {label: 3 + 2 * index for index, label in enumerate(self._batches)}
            size = max([*sizes.values(), *(self.sizes[label] for label in sides)])
            for label in sides:
                # A fifth apart, so that they still differ after a backbone's strides.
                size = sizes[label] = ((size * 6 // 5 // unit + 1) | (unit == 1)) * unit
            shapes = {name: self._shape(name, sizes) for name in self.example}
            yield {
                name: np.resize(a, shapes[name])
                if is_small_integers(a)
                else _zeros(shapes[name], a.dtype)
                for name, a in self.example.items()
            }

    def _sizes_of(self, example: Example) -> Sizes:
        return {label: np.shape(example[n])[axis] for label, (n, axis) in self._places.items()}

    def _shape(self, name: str, sizes: Sizes) -> list[int]:
        shape = list(self.example[name].shape)
        for axis, label in self.axes.get(name, {}).items():
            shape[axis] = sizes.get(label, self.sizes[label])
        return shape

    def _allowed(self, sizes: Sizes) -> Sizes:
        """Where the example is at the top of its range, a larger size becomes a smaller one."""
        allowed = dict(sizes)
        for label in sizes.keys() & self.rules.keys():
            rule, own = self.rules[label], self.sizes[label]
            allowed[label] = rule.fitted(sizes[label])
            if allowed[label] == own < sizes[label]:
                below = min(2 * own - sizes[label], own - rule.multiple_of)
                allowed[label] = rule.fitted(below)
        return allowed


def invented(
    editor: Editor,
    guess: Sequence[int],
    base: Example | None,
    shapes: Mapping[str, Shape] | None = None,
) -> Example | None:
    """Random inputs with `guess` on their dynamic axes; or `base`, with its batch from `guess`."""
    generator = InputGenerator.for_graph(editor, base, shapes)
    if generator is None:
        return None
    sizes = generator.with_batch(guess[0]) if base else generator.by_position(guess)
    if generator.is_too_large(sizes):
        return None
    return generator.at(sizes, flip=False) if base else generator.random(sizes)


def pyramids(editor: Editor) -> Iterator[Example]:
    """Float inputs for shape inference, each larger than the one before; then each smaller."""
    infos = {tensor.name: editor.inferred[tensor] for tensor in editor.graph.inputs}
    names = [name for name, info in infos.items() if info.is_float and info.shape]
    for order in (names, names[::-1])[: len(names)]:
        sizes: dict[object, int] = {}
        example = {}
        for index, name in enumerate(order, 1):
            shape = [
                d if isinstance(d, int) else sizes.setdefault(d, _PYRAMID_SIDE * index if i else 1)
                for i, d in enumerate(infos[name].dims)
            ]
            example[name] = _zeros(shape, np.dtype(np.float32))
        yield example


def with_level_tables(editor: Editor, example: Example) -> Example:
    """`example` with levels that share the pixels evenly, where random sizes would fit nothing."""
    result, probe = dict(example), Probe(editor, example)
    for plugin in plugins(editor, nodes.ATTN, nodes.MULTIVIEW):
        shapes, maps = plugin.inputs["shapes"], plugin.node.inputs[0]
        for name in (t.name for t in ancestors(shapes, moves) if t.name in example):
            table = example[name]
            if table.shape[-1:] != (2,) or not probe.shape(maps) or not probe.shape(shapes):
                continue
            # One table may serve every camera.
            pixels = probe.shape(maps)[1] * table.size // math.prod(probe.shape(shapes))
            count = table.size // 2
            if pixels < count:
                continue
            areas = np.diff(np.arange(count + 1) * pixels // count)
            result[name] = np.array(list(map(_squarest, areas)), table.dtype).reshape(table.shape)
            starts = (areas.cumsum() - areas).reshape(table.shape[:-1])
            for other, array in example.items():
                if array.shape == starts.shape and array.dtype.kind == "i":
                    result[other] = starts.astype(array.dtype)
    return result


def _squarest(area: int) -> tuple[int, int]:
    height = next(n for n in range(math.isqrt(area), 0, -1) if area % n == 0)
    return height, area // height


def _is_table(array: np.ndarray) -> bool:
    return is_small_integers(array) and array.shape[1:] == (2,) and bool((array > 0).all())


def _reshaped_levels(table: np.ndarray) -> np.ndarray:
    """Other level sizes with the same numbers of pixels, turned or no longer square."""
    rows = []
    for height, width in table.tolist():
        factor = next((n for n in range(2, width) if width % n == 0), width)
        rows.append((width, height) if height != width else (height * factor, width // factor))
    return np.array(rows, table.dtype)


def _zeros(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """They take no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def _resized(array: np.ndarray, axis: int, size: int, flip: bool) -> np.ndarray:
    old = array.shape[axis]
    if size == old or not old:
        return array
    result = array.take(np.arange(size) % old, axis)
    if flip and not axis and array.ndim > 2 and array.dtype.kind == "f" and not _is_matrix(array):
        result[old:] = np.flip(result[old:], -2)
    return result


def _is_matrix(array: np.ndarray) -> bool:
    return array.shape[-2:] in _MATRICES


def _blended(array: np.ndarray) -> np.ndarray:
    """New values, each a weighted mean of two from its own channel or column, and so in range.

    Masks, token ids, tables of sizes and camera matrices stay as they are.
    """
    measured = array.dtype.kind == "f" or array.dtype == np.uint8
    if not measured or not array.size or not array.ndim or _is_matrix(array):
        return array
    whole = bool((array == array.round()).all())
    if whole and len(np.unique(array)) < _DISTINCT:
        return array
    axis = max(range(2 if array.ndim > 3 else 0, array.ndim), key=array.shape.__getitem__)
    wide = array.astype(np.promote_types(array.dtype, np.float32))
    with np.errstate(invalid="ignore"):  # opposite infinities
        mixed = 0.8 * np.roll(wide, array.shape[axis] // 3 + 1, axis) + 0.2 * np.flip(wide, axis)
    return np.asarray(mixed.round() if whole else mixed, array.dtype, order="C")
