"""Which rows of a model's outputs rounding may reorder, or exchange for others.

The edge of a ranked list is its last rows, whose scores are so near the cut-off that rounding may
drop them for others. A partner is the row of another run that matches a row.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Iterable, Mapping

import numpy as np


@dataclass(frozen=True)
class Order:
    """Outputs whose rows follow one top-k, sort, NMS or threshold, in one run of a model.

    The examples file stores these fields as JSON.
    """

    #: For each output, the axes that the rows lie along; two for a table of pairs.
    axes: dict[str, list[int]]
    #: For each output, the axes whose items are ordered each by itself, such as the images.
    lists: dict[str, list[int]]
    #: For each list, how many rows at its end are at the edge, and so may lack a partner.
    edge: list[int]
    #: For each list, how many of those may lack one at once.
    spare: list[int]
    #: Whether the number of rows depends on the values.
    ragged: bool = False


def best_rows(rows: int) -> int:
    """How many rows at the start of a ranked list are never excused."""
    return math.ceil(rows / 10)


def loose_edge(rows: int) -> tuple[int, int]:
    """The edge and the spare rows of a ranked list whose scores do not show where its edge is.

    Behind an earlier top-k, or an NMS, a row that came or went may have almost any rank.
    """
    return rows - math.ceil(rows / 4), math.ceil(rows / 10)


def along_axis_1(outputs: Mapping[str, np.ndarray], names: Iterable[str]) -> list[Order]:
    """The orders of outputs of which it is only known that their rows follow a top-k."""
    groups: dict[tuple[int, ...], list[str]] = {}
    for name in names:
        if name in outputs and np.ndim(outputs[name]) > 1:
            groups.setdefault(np.shape(outputs[name])[:2], []).append(name)
    orders = []
    for (images, rows), group in groups.items():
        edge, spare = loose_edge(rows)
        axes, lists = ({name: [axis] for name in group} for axis in (1, 0))
        orders.append(Order(axes, lists, [edge] * images, [spare] * images))
    return orders
