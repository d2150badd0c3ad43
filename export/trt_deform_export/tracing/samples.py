"""Inputs made from the example, at other sizes and values, to check a graph with."""

from __future__ import annotations

from typing import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from .declared_sizes import AxisRules
from .dynamic_axes import Axes, Sizes

# Fewer distinct values than this are a mask, a table or a setting.
_DISTINCT = 16
_MATRICES = {(2, 3), (3, 3), (3, 4), (4, 4)}


class Samples:
    """Each kind of size comes as candidates, of which the first that the model takes is used.

    All obey the `rules` that the user has declared.
    """

    def __init__(
        self, inputs: Mapping[str, Tensor], axes: Axes, rules: AxisRules | None = None
    ) -> None:
        self.inputs, self.axes, self.rules = inputs, axes, rules or {}
        self.sizes: Sizes = {}
        self._batches: list[str] = []
        self._sides: list[str] = []
        for name, labels in axes.items():
            for axis, label in sorted(labels.items()):
                if label not in self.sizes:
                    self.sizes[label] = inputs[name].shape[axis]
                    (self._sides if axis else self._batches).append(label)

    def larger(self) -> Iterator[Sizes]:
        """Models mostly want multiples of a stride or a patch, and some want squares."""
        for step, uneven in ((32, True), (64, True), (56, True), (32, False), (0, False)):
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
        for step in (32, 64, 56):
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

    def at(self, sizes: Sizes) -> list[Tensor]:
        """The example, cropped or repeated. Its values are thus valid ones."""
        tensors = []
        for name, tensor in self.inputs.items():
            for axis, label in self.axes.get(name, {}).items():
                tensor = _resized(tensor, axis, sizes.get(label, self.sizes[label]))
            tensors.append(tensor.contiguous())
        return tensors

    def fresh(self, sizes: Sizes) -> list[Tensor]:
        return [_blended(tensor) for tensor in self.at(sizes)]


def _resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Added images are upside down."""
    old = tensor.shape[axis]
    if size <= old or not old:
        return tensor.narrow(axis, 0, min(size, old))
    added = tensor.index_select(axis, torch.arange(size - old) % old)
    if axis == 0 and tensor.dim() > 2 and tensor.is_floating_point() and not _is_matrix(tensor):
        added = added.flip(-2)
    return torch.cat([tensor, added], axis)


def _is_matrix(tensor: Tensor) -> bool:
    return tuple(tensor.shape[-2:]) in _MATRICES


def _blended(tensor: Tensor) -> Tensor:
    """New values, each a weighted mean of two from its own channel or column, and so in range.

    Masks, token ids, tables of sizes and camera matrices stay as they are.
    """
    measured = tensor.is_floating_point() or tensor.dtype == torch.uint8
    if not measured or not tensor.numel() or _is_matrix(tensor):
        return tensor
    whole = bool((tensor == tensor.float().round()).all())
    if not tensor.dim() or (whole and len(tensor.unique()) < _DISTINCT):
        return tensor
    spatial = range(2 if tensor.dim() > 3 else 0, tensor.dim())
    axis = max(spatial, key=lambda axis: tensor.shape[axis])
    shift = tensor.shape[axis] // 3 + 1
    mixed = 0.8 * tensor.roll(shift, axis) + 0.2 * tensor.flip(axis)
    return (mixed.round() if whole else mixed).to(tensor.dtype)
