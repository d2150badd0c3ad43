"""Dynamic axes: their spelling, and inputs of a second shape to test them with."""

from __future__ import annotations

from typing import Any, Dict, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from trt_deform.errors import InputError

#: For each input, the name of each dynamic axis. Axes of one name have one size.
Axes = Dict[str, Dict[int, str]]


def normalise(
    dynamic_axes: Mapping[str, Any] | None, inputs: Mapping[str, Tensor], outputs: Sequence[str]
) -> Axes:
    """Outputs may be named, as torch.onnx.export demands, but their axes follow from the inputs."""
    axes: Axes = {}
    sizes: dict[str, int] = {}
    for name, given in (dynamic_axes or {}).items():
        if name in outputs:
            continue
        if name not in inputs:
            raise InputError(f"dynamic_axes names {name!r}, but the inputs are {list(inputs)}.")
        rank = inputs[name].dim()
        for axis in [given] if isinstance(given, int) else given:
            if not isinstance(axis, int) or not -rank <= axis < rank:
                raise InputError(f"{name} has {rank} axes; dynamic_axes names axis {axis!r}.")
            size = inputs[name].shape[axis]
            label = f"{name}_{axis % rank}"
            if isinstance(given, Mapping):
                label = given[axis]
            elif axis % rank == 0 and sizes.get("batch", size) == size:
                label = "batch"
            if sizes.setdefault(label, size) != size:
                raise InputError(
                    f"The axis {label!r} has the sizes {sizes[label]} and {size} in the example.",
                    "Give axes of different sizes different names.",
                )
            axes.setdefault(name, {})[axis % rank] = label
    return axes


def other_inputs(inputs: Mapping[str, Tensor], axes: Axes) -> Iterator[list[Tensor]]:
    """Larger inputs, in which every dynamic axis differs; the least growth first.

    Models mostly want image sizes to be multiples of a stride or patch, and some want them square.
    """
    for step, uneven in ((32, True), (64, True), (56, True), (32, False), (0, False)):
        sizes: dict[str, int] = {}
        grown = 0
        for name, labels in axes.items():
            for axis, label in sorted(labels.items()):
                size = inputs[name].shape[axis]
                if label in sizes:
                    continue
                if axis == 0:
                    sizes[label] = size + 1
                else:
                    # Unequal growth shows up a height that was taken for a width.
                    grown += 1
                    times = 2 if uneven and grown % 2 == 0 else 1
                    sizes[label] = size + (times * (step if size >= 32 else 2) if step else size)
        yield [
            _grown(tensor, {axis: sizes[label] for axis, label in axes.get(name, {}).items()})
            for name, tensor in inputs.items()
        ]
        if not grown:
            return


def _grown(tensor: Tensor, sizes: Mapping[int, int]) -> Tensor:
    """Repeats the example's values, which are thus valid ones. Added images are upside down."""
    for axis, size in sizes.items():
        old = tensor.shape[axis]
        added = tensor.index_select(axis, torch.arange(size - old) % old)
        if axis == 0 and tensor.dim() > 2 and tensor.is_floating_point():
            added = added.flip(-2)
        tensor = torch.cat([tensor, added], axis)
    return tensor
