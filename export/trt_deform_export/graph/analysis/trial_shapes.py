"""Inputs at which a fusion that holds only by a coincidence of the examples would fail."""

from __future__ import annotations

from typing import Iterator, Mapping, Sequence

import numpy as np

from .shape_inference.symbolic import Dim
from .shape_inference.value_rules import MAX_SIZES

Arrays = Mapping[str, np.ndarray]
#: Each input's shape as the graph declares it.
Declared = Mapping[str, Sequence[Dim]]

#: Odd sizes first. Networks with strides or patches take only their multiples.
_UNITS = (1, 32, 64, 56)


def signature(example: Arrays) -> tuple[object, ...]:
    """Equal for examples that a probe cannot tell apart."""
    return tuple(
        (name, array.shape, array.tobytes() if _is_small_integers(array) else None)
        for name, array in sorted((name, np.asarray(each)) for name, each in example.items())
    )


def trials(declared: Declared, examples: Sequence[Arrays]) -> Iterator[Iterator[Arrays]]:
    """Candidates for each kind of shape that the examples lack: a graph may not take all."""
    base = {name: np.asarray(examples[0][name]) for name in declared}
    places: dict[Dim, tuple[str, int]] = {}
    for name, shape in declared.items():
        for axis, dim in enumerate(shape):
            if not isinstance(dim, int):
                places.setdefault(dim, (name, axis))
    seen = [
        {dim: np.shape(each[name])[axis] for dim, (name, axis) in places.items()}
        for each in examples
    ]
    sides = [dim for dim in places if places[dim][1]]
    batches = [dim for dim in places if dim not in sides]

    def resized(order: Sequence[Dim]) -> Iterator[Arrays]:
        """The sides grow in this order, and no two axes are equal."""
        for unit in _UNITS if order else (1,):
            sizes = {dim: 3 + 2 * index for index, dim in enumerate(batches)}
            size = max([*sizes.values(), *(seen[0][dim] for dim in order)])
            for dim in order:
                # A fifth apart, so that they still differ after a backbone's strides.
                size = sizes[dim] = ((size * 6 // 5 // unit + 1) | (unit == 1)) * unit
            yield {
                name: _filled(base[name], [sizes.get(dim, dim) for dim in shape])
                for name, shape in declared.items()
            }

    if len(sides) > 1:
        wide = any(sizes[sides[0]] < sizes[sides[1]] for sizes in seen)
        tall = any(sizes[sides[0]] > sizes[sides[1]] for sizes in seen)
        yield resized(sides[::-1] if wide else sides)
        if not (wide or tall):
            yield resized(sides[::-1])
    elif sides or len(batches) > 1:
        yield resized(sides)
    if tables := {name: _reshaped_levels(a) for name, a in base.items() if _is_table(a)}:
        yield iter([{**base, **tables}])
    # An index that is an input may pick everything in order, at the examples alone.
    for name, array in base.items():
        if _is_small_integers(array) and array.size and name not in tables:
            moved = np.roll(array, 1)
            yield iter([{**base, name: moved if (moved != array).any() else array + 1}])


def _filled(array: np.ndarray, shape: Sequence[Dim]) -> np.ndarray:
    """Only the values of small integer tensors count, so any other takes no memory."""
    sizes = [size for size in shape if isinstance(size, int)]
    if _is_small_integers(array):
        return np.resize(array, sizes)
    return np.broadcast_to(np.zeros((), array.dtype), sizes)


def _is_small_integers(array: np.ndarray) -> bool:
    return array.dtype.kind in "iu" and array.size <= MAX_SIZES


def _is_table(array: np.ndarray) -> bool:
    return _is_small_integers(array) and array.shape[1:] == (2,) and bool((array > 0).all())


def _reshaped_levels(table: np.ndarray) -> np.ndarray:
    """Other level sizes with the same numbers of pixels, turned or no longer square."""
    rows = []
    for height, width in table.tolist():
        if height != width:
            rows.append((width, height))
        else:
            factor = next((n for n in range(2, width) if width % n == 0), width)
            rows.append((height * factor, width // factor))
    return np.array(rows, table.dtype)
