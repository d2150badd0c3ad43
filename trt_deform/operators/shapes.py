"""Checks of input shapes in which any size may be unknown. Only what is surely wrong fails."""

from __future__ import annotations

import math
from typing import Mapping, Optional, Sequence

from .limits import MAX_ELEMENTS, MAX_SIDE, LimitError, NodeError, within

#: A size, or None if only run time tells.
Extent = Optional[int]


class InputShapes:
    """By role. An input that is left out, or whose rank is unknown, passes every check."""

    def __init__(self, shapes: Mapping[str, Sequence[Extent]]) -> None:
        self._shapes = shapes

    def channels_last(self) -> InputShapes:
        return InputShapes({r: [*s[:1], *s[2:], *s[1:2]] for r, s in self._shapes.items()})

    def expect(self, role: str, *expected: Extent | str) -> list[Extent]:
        """The input's sizes. An expected size that is None or a name is free."""
        if role not in self._shapes:
            return [want if isinstance(want, int) else None for want in expected]
        sizes = self._shapes[role]
        pairs = [(size, want) for size, want in zip(sizes, expected) if isinstance(want, int)]
        if len(sizes) != len(expected) or any(size not in (None, want) for size, want in pairs):
            raise NodeError(f"{role} must be {_shown(expected)}, got {_shown(sizes)}")
        return list(sizes)

    def leading(self, role: str, count: int) -> tuple[list[Extent], list[Extent] | None]:
        """The first `count` sizes, and the one or more others if the rank is known."""
        if role not in self._shapes:
            return [None] * count, None
        sizes = list(self._shapes[role])
        if len(sizes) <= count:
            raise NodeError(f"{role} must have more than {count} axes, got {_shown(sizes)}")
        return sizes[:count], sizes[count:]


def check_elements(name: str, sizes: Sequence[Extent]) -> None:
    count = 1
    for size in sizes:
        if size is not None and size < 0:
            raise NodeError(f"{name} is {_shown(sizes)}, with a negative size")
        count *= 1 if size is None else size
        if count > MAX_ELEMENTS:
            raise LimitError(f"{name} is {_shown(sizes)}, more than {MAX_ELEMENTS} elements")


def times(*sizes: Extent) -> Extent:
    known = [size for size in sizes if size is not None]
    return math.prod(known) if len(known) == len(sizes) else None


def divide(channels: Extent, name: str, groups: int) -> Extent:
    """The channels of each group."""
    if channels is not None and channels % groups:
        raise NodeError(f"{name} is {groups}, which does not divide the {channels} channels")
    return None if channels is None else channels // groups


def output_size(size: Extent, kernel: Extent, stride: int, padding: int, dilation: int) -> Extent:
    """Of a convolution along one axis; `padding` is that of both sides together."""
    within("the map's height or width", size, MAX_SIDE)
    if size is None or kernel is None:
        return None
    span = dilation * (kernel - 1) + 1
    if size + padding < span:
        raise NodeError(f"the kernel spans {span} pixels, and the padded map only {size + padding}")
    return (size + padding - span) // stride + 1


def _shown(sizes: Sequence[Extent | str]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in sizes)}]"
