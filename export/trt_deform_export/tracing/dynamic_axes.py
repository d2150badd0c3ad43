"""Dynamic axes: their spelling, and the shapes that they admit."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Collection, Dict, Iterable, Mapping, Sequence, Union

import numpy as np
from torch import Tensor

from trt_deform.errors import InputError
from trt_deform.formats.shapes import MAX_ELEMENTS, Shape, spell
from trt_deform.formats.size_rules import Rule, Rules

#: For each input, the name of each dynamic axis. Axes of one name have one size.
Axes = Dict[str, Dict[int, str]]
#: The size of each named axis.
Sizes = Dict[str, int]
#: The rule of each named axis that has one.
AxisRules = Dict[str, Rule]
#: As the user gives them: for each input an axis, a list of axes, or their names by axis.
DynamicAxes = Mapping[str, Union[int, Iterable[int], Mapping[int, str]]]
BATCH = "batch"
_FORMS = 'Write {"x": {0: "batch"}} or {"x": [0, 2, 3]}.'
#: For some of the named axes, the size at each point.
Points = Dict[str, np.ndarray]
#: About how many points a grid has.
GRID = 1 << 17


def normalise(
    dynamic_axes: DynamicAxes | None, inputs: Mapping[str, Tensor], outputs: Sequence[str]
) -> Axes:
    """Outputs may be named, as torch.onnx.export demands, but their axes follow from the inputs."""
    if not isinstance(dynamic_axes or {}, Mapping):
        raise InputError(f"dynamic_axes must be a dict, got {dynamic_axes!r}.", _FORMS)
    axes: Axes = {}
    sizes: dict[str, int] = {}
    for name, given in (dynamic_axes or {}).items():
        if name in outputs:
            continue
        if name not in inputs:
            raise InputError(f"dynamic_axes names {name!r}, but the inputs are {list(inputs)}.")
        rank = inputs[name].dim()
        for axis in given if isinstance(given, Iterable) else [given]:
            if not isinstance(axis, int) or not -rank <= axis < rank:
                raise InputError(f"{name} has {rank} axes; dynamic_axes names axis {axis!r}.")
            size = inputs[name].shape[axis]
            label = f"{name}_{axis % rank}"
            if isinstance(given, Mapping):
                label = given[axis]
                if not isinstance(label, str):
                    raise InputError(f"The name of {name}'s axis {axis} is {label!r}.", _FORMS)
            elif axis % rank == 0 and sizes.get(BATCH, size) == size:
                label = BATCH
            if sizes.setdefault(label, size) != size:
                raise InputError(
                    f"The axis {label!r} has the sizes {sizes[label]} and {size} in the example.",
                    "Give axes of different sizes different names.",
                )
            axes.setdefault(name, {})[axis % rank] = label
    return axes


def guessed_batches(dynamic_axes: DynamicAxes | None, axes: Axes) -> list[str]:
    """The inputs whose first axis is called the batch for its size alone."""
    return [
        name
        for name, given in (dynamic_axes or {}).items()
        if not isinstance(given, Mapping) and axes.get(name, {}).get(0) == BATCH
    ]


def admit(
    axes: Axes,
    guessed: Sequence[str],
    first: Mapping[str, Tensor],
    other: Mapping[str, Tensor],
    example: str,
) -> None:
    """Refuse an example that `axes` do not allow. A guessed batch gives way to it instead."""
    sizes: dict[str, int] = {}
    for name in sorted(first, key=guessed.__contains__):
        labels, old, new = axes.get(name, {}), first[name].shape, other[name].shape
        if len(old) != len(new) or any(
            a != b and axis not in labels for axis, (a, b) in enumerate(zip(old, new))
        ):
            raise InputError(
                f"In {example}, {name} has the shape {list(new)}; in the first it is {list(old)}.",
                "Give the examples one shape, or list the axes that differ in dynamic_axes.",
            )
        for axis, label in labels.items():
            if sizes.setdefault(label, new[axis]) == new[axis]:
                continue
            if axis or name not in guessed:
                raise InputError(
                    f"In {example}, the axis {label!r} is both {sizes[label]} and {new[axis]}.",
                    "Give axes of different sizes different names.",
                )
            labels[0] = f"{name}_0"


@dataclass(frozen=True)
class Domain:
    """The input shapes that a file declares. Axes that must be equal share a label."""

    #: The inputs' shapes at the example.
    shapes: Mapping[str, Shape]
    axes: Axes
    rules: AxisRules

    @cached_property
    def example(self) -> Sizes:
        return self.sizes_in([size for shape in self.shapes.values() for size in shape])

    @cached_property
    def declared(self) -> Rules:
        """What the file says of its inputs' sizes."""
        found: Rules = {}
        for name, labels in self.axes.items():
            for axis, label in sorted(labels.items()):
                if label in self.rules:
                    found.setdefault(name, {})[axis] = self.rules[label]
        return found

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

    def allows(self, sizes: Sizes) -> bool:
        return all(self.rule(label).allows(size) for label, size in sizes.items())

    def narrowed(self, label: str, **limits: int) -> Domain:
        """With other values in those fields of one axis's rule."""
        return replace(self, rules={**self.rules, label: replace(self.rule(label), **limits)})

    def in_multiples(self, labels: Collection[str], unit: int) -> Domain | None:
        """None if that leaves an axis no size."""
        domain = self
        for label in labels:
            multiple = int(np.lcm(self.rule(label).multiple_of, unit))
            try:
                domain = domain.narrowed(label, multiple_of=multiple)
            except ValueError:
                return None
        return domain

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
