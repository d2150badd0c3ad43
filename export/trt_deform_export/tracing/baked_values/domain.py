"""The input shapes that a file declares, and enough of them to try a formula on."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Collection, Dict, Mapping, Sequence

import numpy as np

from trt_deform.formats.shapes import MAX_ELEMENTS, Shape, spell
from trt_deform.formats.size_rules import Rule
from trt_deform_export.tracing.declared_sizes import AxisRules
from trt_deform_export.tracing.dynamic_axes import Axes, Sizes

#: For some of the named axes, the size at each point.
Points = Dict[str, np.ndarray]
#: About how many points a grid has.
GRID = 1 << 17


@dataclass(frozen=True)
class Domain:
    """Each dynamic axis goes by its label, which the axes that must be equal share."""

    #: The inputs' shapes at the example.
    shapes: Mapping[str, Shape]
    axes: Axes
    rules: AxisRules

    @cached_property
    def example(self) -> Sizes:
        return self.sizes_in([size for shape in self.shapes.values() for size in shape])

    def sizes_in(self, flat: Sequence[int]) -> Sizes:
        """From the sizes of all inputs, one after another."""
        labels = [
            self.axes.get(name, {}).get(axis)
            for name, shape in self.shapes.items()
            for axis in range(len(shape))
        ]
        return {label: size for label, size in zip(labels, flat) if label is not None}

    def shapes_at(self, sizes: Sizes) -> dict[str, Shape]:
        """The axes that `sizes` leaves out are as in the example."""
        shapes = {name: list(shape) for name, shape in self.shapes.items()}
        for name, labels in self.axes.items():
            for axis, label in labels.items():
                shapes[name][axis] = sizes.get(label, shapes[name][axis])
        return {name: tuple(shape) for name, shape in shapes.items()}

    def describe(self, sizes: Sizes) -> str:
        return ",".join(f"{name}:{spell(shape)}" for name, shape in self.shapes_at(sizes).items())

    def elements(self, sizes: Sizes) -> int:
        return sum(map(math.prod, self.shapes_at(sizes).values()))

    def rule(self, label: str) -> Rule:
        return self.rules.get(label, Rule())

    def narrowed(self, rules: AxisRules) -> Domain:
        return replace(self, rules={**self.rules, **rules})

    def in_multiples(self, labels: Collection[str], unit: int) -> Domain | None:
        """None if that leaves an axis no size."""
        try:
            rules = {label: self.rule(label) for label in labels}
            return self.narrowed(
                {
                    label: replace(rule, multiple_of=int(np.lcm(rule.multiple_of, unit)))
                    for label, rule in rules.items()
                }
            )
        except ValueError:
            return None

    def count(self, labels: Collection[str]) -> int:
        """How many combinations of sizes those axes take."""
        rules = map(self.rule, labels)
        return math.prod((rule.largest - rule.smallest) // rule.multiple_of + 1 for rule in rules)

    def points(
        self, labels: Sequence[str], through: Sizes, near: Collection[float], grid: int = GRID
    ) -> Points:
        """Every combination, if there are at most `grid`. Otherwise a grid that thins out as
        sizes grow, and a denser line along each axis `through` one point. Both have the ends of
        each range, and the sizes `near` those numbers.
        """
        each = grid if self.count(labels) <= grid else round(grid ** (1 / len(labels)))
        mesh = np.meshgrid(*(self.along(label, each, near) for label in labels))
        blocks = [np.stack([part.ravel() for part in mesh])]
        for index, label in enumerate(labels if each < grid else ()):
            line = self.along(label, grid // 4, near)
            blocks.append(np.array([np.full(len(line), through[other]) for other in labels], float))
            blocks[-1][index] = line
        points = dict(zip(labels, np.concatenate(blocks, axis=1)))
        possible = np.ones(len(points[labels[0]]), bool)
        for name, named in self.axes.items():
            sizes = [
                points.get(named[axis], self.rule(named[axis]).smallest) if axis in named else size
                for axis, size in enumerate(self.shapes[name])
            ]
            possible &= math.prod(sizes) <= MAX_ELEMENTS
        return {label: sizes[possible] for label, sizes in points.items()}

    def along(self, label: str, count: int, near: Collection[float] = ()) -> np.ndarray:
        """About `count` of an axis's sizes, in order."""
        rule = self.rule(label)
        first, last = rule.smallest // rule.multiple_of, rule.largest // rule.multiple_of
        if last - first < count:
            return np.arange(first, last + 1, dtype=float) * rule.multiple_of
        seeds = np.array([*near, self.example[label]], float) // rule.multiple_of
        steps = [first + np.arange(count * 2 // 3), np.geomspace(first, last, count // 3 + 2)]
        found = np.concatenate([*steps, seeds - 1, seeds, seeds + 1]).round()
        return np.unique(found[(first <= found) & (found <= last)]) * rule.multiple_of
