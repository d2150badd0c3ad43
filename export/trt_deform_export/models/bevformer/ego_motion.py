"""Keeps calibration and ego motion as graph inputs, where the model reads them through NumPy.

The model's own formulas run. Only the calls that would take a tensor out of the graph change.
"""

from __future__ import annotations

import inspect
import math
import sys
from collections import OrderedDict
from functools import wraps
from types import CodeType, FunctionType
from typing import Any, Callable, Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trt_deform.errors import ExportError, InputError
from trt_deform_export.ops.emit import is_captured
from trt_deform_export.patching import swap

#: The keys of `img_metas` that change from frame to frame.
_KEYS = ("lidar2img", "can_bus")
_TORCHVISION = "torchvision.transforms.functional"


def patches(functions: Iterable[FunctionType]) -> Iterator[swap.Patch]:
    """Let those of the model's `functions` that name the keys take tensors for arrays."""
    for function in functions:
        if not set(_KEYS).isdisjoint(_texts(function.__code__)):
            yield swap.function(function, _with_tensors)
    if module := sys.modules.get(_TORCHVISION):  # it is optional
        yield swap.function(module.rotate, _rotate)


def _with_tensors(original: FunctionType, *args: object, **kwargs: object) -> object:
    namespace = original.__globals__
    # The search for baked-in values knows a method by its name.
    new_tensor = wraps(Tensor.new_tensor)(swap.bound(_new_tensor, Tensor.new_tensor))
    changes: list[swap.Patch] = [swap.attribute(Tensor, "new_tensor", new_tensor)]
    if is_captured():
        changes.append(swap.member(torch, "from_numpy", _from_numpy))
        changes += [swap.item(namespace, n, _TorchNumpy()) for n in namespace if namespace[n] is np]
    with swap.applied(changes):
        return original(*args, **kwargs)


def as_arrays(value: object, name: object) -> object:
    """An example's argument, with arrays for any calibration and ego motion in Python numbers.

    Numbers would be constants of the graph, and arrays are its inputs.
    """
    if name in _KEYS and _are_numbers(value):
        return np.array(value, np.float32)
    if type(value) in (dict, OrderedDict):
        assert isinstance(value, dict)
        return type(value)((key, as_arrays(each, key)) for key, each in value.items())
    if type(value) is list or type(value) is tuple:
        return type(value)(as_arrays(each, name) for each in value)
    for key in _KEYS if pytree.tree_structure(value).is_leaf() else ():
        if key in value if isinstance(value, Mapping) else hasattr(value, key):
            raise InputError(
                f"The example holds {key} in a {type(value).__name__}, so it would be baked in, "
                "and the graph would be wrong for frames in which it differs.",
                f"Give the metas as plain dicts, or wrap the model to take {key} as a tensor.",
            )
    return value


def _are_numbers(value: object) -> bool:
    leaves = pytree.tree_leaves(value) if isinstance(value, (list, tuple)) else []
    return bool(leaves) and all(isinstance(leaf, (int, float, np.number)) for leaf in leaves)


def _texts(code: CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # a comprehension
            yield from _texts(constant)
        elif isinstance(constant, str):
            yield constant


def stacked(data: object) -> Tensor:
    """Nested lists of tensors, arrays and numbers as one FP32 tensor."""
    if isinstance(data, (list, tuple)):
        return torch.stack([stacked(row) for row in data])
    tensor = data if isinstance(data, Tensor) else torch.from_numpy(np.array(data, np.float32))
    return tensor if tensor.dtype == torch.float32 else tensor.float()


def _new_tensor(original: swap.Call, like: Tensor, data: object, **options: Any) -> Tensor:
    dtype = options.get("dtype") or like.dtype
    if not (swap.has_tensor(data) and dtype.is_floating_point):
        return original(like, data, **options)
    return stacked(data).to(dtype).clone()


def _from_numpy(original: swap.Call, array: np.ndarray | Tensor) -> Tensor:
    return array if isinstance(array, Tensor) else original(array)


def _arctan2(y: Tensor, x: Tensor) -> Tensor:
    """The exporters' forms give NaN for a vehicle that stands still, or take the wrong side."""
    upright = x == 0
    angle = torch.atan(y / torch.where(upright, 1.0, x))
    angle = torch.where(x < 0, torch.where(y < 0, angle - math.pi, angle + math.pi), angle)
    return torch.where(upright, y.sign() * (math.pi / 2), angle)


_IN_TORCH: Mapping[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("array", "asarray", "stack"), torch.clone),
    "sqrt": torch.sqrt,
    "sin": torch.sin,
    "cos": torch.cos,
    "arctan2": _arctan2,
    "hypot": lambda x, y: (x * x + y * y).sqrt(),
    **dict.fromkeys(("deg2rad", "radians"), lambda angle: angle * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda angle: angle * (180 / math.pi)),
}


class _TorchNumpy:
    """`numpy` for tensors. A function that it lacks bakes the values in, which export reports."""

    def __getattr__(self, name: str) -> object:
        own = getattr(np, name)
        if name not in _IN_TORCH:
            return own

        def call(*args: object, **kwargs: object) -> object:
            real = kwargs in ({}, {"dtype": np.float32}, {"dtype": np.float64})
            if real and len(args) == getattr(own, "nin", 1) and swap.has_tensor(args):
                return _IN_TORCH[name](*map(stacked, args))
            return own(*args, **kwargs)

        return call


def _rotate(original: swap.Call, *args: object, **kwargs: object) -> Tensor:
    """torchvision's `rotate`, which takes its angle only as a Python number."""
    given = inspect.signature(original).bind(*args, **kwargs)
    given.apply_defaults()
    options = given.arguments
    image, angle = options["img"], options["angle"]
    if not isinstance(angle, Tensor):
        return original(*args, **kwargs)
    if not is_captured():
        return original(**{**options, "angle": float(angle)})
    if options["expand"] or options["fill"] is not None:
        raise ExportError(
            "rotate cannot take its angle from an input together with expand or fill.",
            "Leave those two out, or rotate outside the model.",
        )
    mode = getattr(options["interpolation"], "value", options["interpolation"])
    height, width = map(int, image.shape[-2:])
    grid = _rotated_grid(angle, width, height, options["center"] or (width / 2, height / 2))
    planes = image.reshape(1, -1, height, width)
    mode = {0: "nearest", 2: "bilinear"}.get(mode, mode)  # Pillow's numbers
    return nn.functional.grid_sample(planes, grid, mode, align_corners=False).reshape(image.shape)


def _rotated_grid(degrees: Tensor, width: int, height: int, center: tuple[float, float]) -> Tensor:
    """In torchvision's order of operations: rounding decides which pixel is the nearest."""
    radians = degrees.reshape(1) * (math.pi / 180)
    cos, sin = radians.cos(), radians.sin()
    x, y = center[0] - width / 2, center[1] - height / 2
    matrix = torch.cat([cos, sin, -sin, cos, x - cos * x + sin * y, y - sin * x - cos * y])
    rows, columns = np.mgrid[:height, :width] + 0.5
    pixels = np.stack([columns - width / 2, rows - height / 2, np.ones_like(rows)], -1)
    grid = stacked(pixels.reshape(-1, 3)) @ (
        matrix.reshape(3, 2) / stacked([width / 2, height / 2])
    )
    return grid.reshape(1, height, width, 2)
