"""Pairing the rows that rounding has reordered."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Mapping, Sequence

import numpy as np

from trt_deform.formats.orders import Order, best_rows

from .judging import NARROW, Expected

#: Rows are paired this many at a time, since every two of them have a distance.
_BLOCK = 2048
#: One column adds at most this to a distance, so that a wrong class does not part two rows.
_FAR = 0.25


@dataclass
class Alignment:
    """Outputs with their rows in the reference's order; an excused row has the reference's."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    #: For each output, true at the values of the best rows.
    best: dict[str, np.ndarray] = field(default_factory=dict)
    excused: int = 0
    fault: str = ""


@dataclass(frozen=True)
class _Table:
    """One output of one list, as [row, value]."""

    got: np.ndarray
    want: np.ndarray
    scale: np.ndarray
    whole: np.ndarray


def align(
    order: Order,
    got: Mapping[str, np.ndarray],
    want: Mapping[str, np.ndarray],
    references: Mapping[str, Expected],
    tolerance: float,
) -> Alignment:
    """Match the rows of the order's outputs one to one, jointly, and each list by itself."""
    result = Alignment()
    for name in order.axes:
        result.arrays[name] = np.zeros(want[name].shape)
        result.best[name] = np.zeros(want[name].shape, bool)

    def part(arrays: Mapping[str, np.ndarray], name: str, index: int) -> np.ndarray:
        """A view of one list, with the axes of its rows first."""
        lists = order.lists[name]
        front = [*lists, *order.axes[name]]
        array = np.moveaxis(arrays[name], front, range(len(front)))
        return array[np.unravel_index(index, array.shape[: len(lists)]) if lists else ()]

    scales = {name: references[name].scale for name in order.axes}
    wholes = {name: references[name].whole for name in order.axes}
    # A table of pairs has its columns reordered too, so it has a say only if it is alone.
    voters = [name for name, axes in order.axes.items() if len(axes) == 1] or list(order.axes)
    partners = []
    for index, edge in enumerate(order.edge):
        tables = [
            _table(
                [part(arrays, name, index) for arrays in (got, want, scales, wholes)],
                len(order.axes[name]),
                references[name].mask_level,
            )
            for name in voters
        ]
        partners.append(_partners(tables, edge))
        for name, axes in order.axes.items():
            source = part(got, name, index)
            if source.size:
                part(result.arrays, name, index)[...] = source[np.ix_(*[partners[-1]] * len(axes))]

    deviations = {name: references[name].deviations(result.arrays[name]) for name in voters}
    for index, (partner, edge, spare) in enumerate(zip(partners, order.edge, order.spare)):
        rows = len(partner)
        lacking = partner < 0
        for name in voters:
            errors = part(deviations, name, index)[rows - edge :]
            lacking[rows - edge :] |= ~(_row_errors(errors) <= tolerance)
        strays = np.setdiff1d(np.arange(len(part(got, voters[0], index))), partner[~lacking])
        fault = _fault(lacking, strays, edge, spare)
        # Indices with no scores beside them say something only by their order.
        if not fault and rows > edge and all(wholes[name].all() for name in voters):
            moves = abs(partner - np.arange(rows))[: rows - edge]
            fault = "has its rows in another order" if moves.mean() > 1 + rows / 10 else ""
        for name, axes in order.axes.items():
            aligned, expected = part(result.arrays, name, index), part(want, name, index)
            masked = (abs(expected) >= references[name].mask_level).any(0)
            if not (np.isfinite(part(got, name, index)[strays]) | masked).all():
                fault = fault or f"has infinite values in {name}, in rows without a partner"
            for axis in range(len(axes)):
                np.moveaxis(aligned, axis, 0)[lacking] = np.moveaxis(expected, axis, 0)[lacking]
            part(result.best, name, index)[: min(best_rows(rows), rows - edge)] = True
        result.excused += int(lacking.sum())
        if fault and not result.fault:
            images = want[voters[0]].shape[0] if order.lists[voters[0]][:1] == [0] else 1
            result.fault = f"image {index * images // len(order.edge)} {fault}"
    return result


def _fault(lacking: np.ndarray, strays: np.ndarray, edge: int, spare: int) -> str:
    """`lacking` marks the reference's rows without a partner; `strays` lists the other side's."""
    firm = len(lacking) - edge
    if lacking[:firm].any():
        return f"lacks row {lacking.argmax()}, which is not at the edge"
    if (count := max(int(lacking.sum()), len(strays))) > spare:
        return f"has {count} rows without a partner, where {spare} may lack one"
    # A row that crossed the edge may land a little before it.
    if len(strays) and strays[0] < max(firm // 2, min(firm, 1)):
        return f"has a row {strays[0]} that the reference lacks, and that is not at the edge"
    return ""


def _row_errors(deviations: np.ndarray) -> np.ndarray:
    flat = _flat(deviations)
    if flat.shape[1] <= NARROW:
        return np.asarray(flat.max(1, initial=0))
    return np.asarray(np.sqrt((flat**2).mean(1)))


def _flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), math.prod(array.shape[1:]))


def _table(parts: Sequence[np.ndarray], row_axes: int, mask_level: float) -> _Table:
    got, want, scale, whole = map(_flat, parts)
    got, want = (np.where(abs(a) < min(mask_level / 4, 1e30), a, 0) for a in (got, want))
    if math.isfinite(mask_level):  # FP16 has turned a large mask into its largest value
        got = np.where(abs(got) == np.finfo(np.float16).max, 0, got)
    if row_axes > 1:
        size = min(got.shape[1], want.shape[1])
        got, want = (np.sort(a, 1)[:, :size] for a in (got, want))
        scale, whole = scale[:, :size], whole[:, :size]
    return _Table(got, want, scale[:1], whole[:1])


def _partners(tables: Sequence[_Table], edge: int) -> np.ndarray:
    """For each of the reference's rows, a row of the other side, or -1 if none is left."""
    rows, others = len(tables[0].want), len(tables[0].got)
    partners = np.full(rows, -1)
    if not rows or not others:
        return partners
    # The rows before the edge choose first, as they must have a partner.
    for waiting in (np.arange(rows - edge), np.arange(rows - edge, rows)):
        while len(waiting) and len(free := np.setdiff1d(np.arange(others), partners)):
            # Rounding moves a row only a little, so its partner is among the first free ones.
            block, waiting, free = waiting[:_BLOCK], waiting[_BLOCK:], free[: 2 * _BLOCK]
            chosen = closest_first(sum(_distances(table, block, free) for table in tables))
            partners[block] = np.where(chosen < 0, -1, free[chosen])
    return partners


def _distances(table: _Table, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """[reference's row, other row]."""
    want, got = table.want[rows] / table.scale, table.got[others] / table.scale
    if want.shape[1] > NARROW:
        squares = (want**2).sum(1)[:, None] + (got**2).sum(1) - 2 * want @ got.T
        return np.asarray(np.sqrt(np.maximum(squares, 0) / want.shape[1]))
    total = np.zeros((len(rows), len(others)))
    for ours, theirs, whole in zip(want.T, got.T, table.whole[0]):
        apart = abs(ours[:, None] - theirs)
        total += np.minimum(apart, _FAR) + (0.01 * (apart > 0) if whole else 0)
    return total


def closest_first(distances: np.ndarray | int) -> np.ndarray:
    """A column for each row, or -1, taking the closest free pair first."""
    distances = np.asarray(distances)
    rows, columns = map(np.arange, distances.shape)
    # Among equal rows, each keeps its place; else only one pair would be mutual in a round.
    distances = distances + 1e-12 * abs(rows[:, None] - columns)
    chosen = np.full(len(rows), -1)
    while rows.size and columns.size:
        free = distances[np.ix_(rows, columns)]
        nearest = free.argmin(1)
        mutual = free.argmin(0)[nearest] == np.arange(rows.size)
        chosen[rows[mutual]] = columns[nearest[mutual]]
        rows, columns = rows[~mutual], np.delete(columns, nearest[mutual])
    return chosen
