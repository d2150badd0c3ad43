"""Dynamic axes: their spelling, and the shapes that they admit."""

from __future__ import annotations

from typing import Dict, Iterable, Mapping, Sequence, Union

from torch import Tensor

from trt_deform.errors import InputError

#: For each input, the name of each dynamic axis. Axes of one name have one size.
Axes = Dict[str, Dict[int, str]]
#: The size of each named axis.
Sizes = Dict[str, int]
#: As the user gives them: for each input an axis, a list of axes, or their names by axis.
DynamicAxes = Mapping[str, Union[int, Iterable[int], Mapping[int, str]]]
BATCH = "batch"
_FORMS = 'Write {"x": {0: "batch"}} or {"x": [0, 2, 3]}.'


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
