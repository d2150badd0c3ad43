"""Which rows of a model's outputs rounding may reorder, or exchange for others."""

from __future__ import annotations

from dataclasses import dataclass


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
