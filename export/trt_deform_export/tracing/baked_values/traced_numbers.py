"""Replacements for Python's arithmetic on traced numbers, so that the graph computes it.

A line is followed if its numbers stay tensors. That is done only where an earlier trace baked in
something that varies: elsewhere a model may well need a real number.
"""

from __future__ import annotations

import builtins
import linecache
import math
import re
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import reduce
from types import FrameType
from typing import Callable, Collection, Iterator, List, Sequence, Union

import torch
from torch import Tensor

from trt_deform_export.ops.emit import untraced
from trt_deform_export.ops.traced_sizes import holds_tensor, tensor_of_sizes
from trt_deform_export.patching import swap
from trt_deform_export.patching.exporter_patches import size_of_first_axis
from trt_deform_export.stack_frames import Role, role_of

_OURS = __name__.partition(".")[0]
_COMPREHENSIONS = ("<listcomp>", "<genexpr>", "<dictcomp>", "<setcomp>")
_FOLLOWABLE = {"int", "float", "len", "max", "min", "sorted", "item", "tolist"}
_FOLLOWABLE |= {"round", "math"}
# A longer list is data, not a few sizes, and each entry would be a node.
_MAX_ENTRIES = 64

_Entries = Union[Tensor, List["_Entries"]]


@dataclass(frozen=True)
class Line:
    """A line of the model's source."""

    file: str
    number: int
    namespace: swap.Namespace = field(compare=False, repr=False)
    #: Whether its function names anything that can be followed.
    followable: bool = field(compare=False)

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.number, self.namespace).strip()

    @property
    def chooses(self) -> bool:
        """Whether it compares only by calling max or min, which dynamo follows."""
        calls = re.search(r"(?<![\w.])(max|min)\(", self.code)
        return bool(calls) and not re.search(r"\b(if|while|and|or|key)\b", self.code)


def caller() -> FrameType:
    """The innermost frame that is the model's own."""
    frame = sys._getframe()
    while frame.f_back is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        inner = package in ("torch", "numpy") or Role.TRANSPARENT in role_of(frame)
        if not inner and frame.f_code.co_name not in _COMPREHENSIONS:
            break
        frame = frame.f_back
    return frame


def caller_line() -> Line:
    frame = caller()
    code = frame.f_code
    inner = [name for part in code.co_consts for name in getattr(part, "co_names", ())]
    followable = not _FOLLOWABLE.isdisjoint([*code.co_names, *inner])
    return Line(code.co_filename, frame.f_lineno, frame.f_globals, followable)


def replacement(name: str, args: swap.Args, kwargs: swap.Kwargs, signed: bool) -> Tensor | None:
    """The result of a call that the tracer would write wrongly; None for any other."""
    if name == "data":
        return args[0].detach()
    if name == "__deepcopy__":
        return args[0].clone()
    if name in ("add", "mul") and type(args[-1]) is bool and args[0].dtype != torch.bool:
        return getattr(args[0], name)(int(args[-1]), **kwargs)  # it has no such op for a bool
    if name == "new_tensor" and len(args) > 1 and holds_tensor(args[1]):
        return tensor_of_sizes(args[1]).to(kwargs.get("dtype") or args[0].dtype)
    if name.strip("_") not in ("floordiv", "rfloordiv", "ifloordiv", "floor_divide") or kwargs:
        return None
    # The tracer's floor division rounds towards zero.
    a, b = args[::-1] if name == "__rfloordiv__" else args
    with untraced():
        if not (signed or torch.as_tensor(a < 0).any() or torch.as_tensor(b < 0).any()):
            return None
        dtype = torch.result_type(a, b)
    a, b = (torch.as_tensor(side).to(dtype) for side in (a, b))
    result = torch.floor(a / b) if dtype.is_floating_point else torch.floor_divide(a - a % b, b)
    in_place = name in ("__ifloordiv__", "floor_divide_") and args[0].dim()
    return args[0].copy_(result) if in_place else result


def entries(tensor: Tensor, nested: bool) -> _Entries:
    """`tolist` or `item`, with a tensor in place of each number."""
    if not tensor.dim():
        return tensor.clone()
    if not nested:
        return tensor.reshape(())
    with untraced():
        count, rows = tensor.numel(), len(tensor)
    if count > _MAX_ENTRIES:
        raise ValueError(f"tolist() of {count} numbers cannot be followed")
    # Unlike indexing, a split fails in the graph if the number of rows changes.
    return [entries(row, True) for row in tensor.unbind()] if rows else []


@contextmanager
def patched_builtins(
    lines: Collection[Line], rounds_alike: Callable[[Tensor], bool]
) -> Iterator[None]:
    """On these lines, have int, float, round, len, max, min, sorted and math give tensors."""

    def whole(rounding: Callable[[Tensor], Tensor]) -> Callable[[object], Tensor | None]:
        def convert(value: object) -> Tensor | None:
            if not isinstance(value, Tensor) or not rounds_alike(value):
                return None
            return (rounding(value) if value.is_floating_point() else value).reshape(()).long()

        return convert

    def on_lines(
        follow: Callable[[object], object], original: swap.Call, spread: bool = False
    ) -> swap.Call:
        def call(*args: object, **kwargs: object) -> object:
            if args and not kwargs and (spread or len(args) == 1) and caller_line() in lines:
                if len(args) == 1 and isinstance(args[0], Iterator) and original is not len:
                    args = (list(args[0]),)
                if (result := follow(args[0] if len(args) == 1 else args)) is not None:
                    return result
            return original(*args, **kwargs)

        return call

    def rounded(value: Tensor, digits: int | None = None) -> Tensor | float:
        """A traced size is a tensor, and those have no `round` of their own."""
        result = whole(torch.round)(value) if digits is None and caller_line() in lines else None
        return round(float(value), digits) if result is None else result

    replacements = {
        "int": _proxy_class(int, on_lines(whole(lambda value: value), int)),
        "float": _proxy_class(float, on_lines(_real, float)),
        "len": on_lines(size_of_first_axis, len),
        "max": on_lines(lambda values: _extreme(torch.maximum, values), max, spread=True),
        "min": on_lines(lambda values: _extreme(torch.minimum, values), min, spread=True),
        "sorted": on_lines(_sorted, sorted),
    }
    functions: dict[str, Callable[[object], Tensor | None]] = {
        "ceil": whole(torch.ceil),
        "floor": whole(torch.floor),
        "sqrt": lambda value: None if (real := _real(value)) is None else real.sqrt(),
    }
    with ExitStack() as stack:
        stack.enter_context(swap.attribute(Tensor, "__round__", rounded))
        for name, follow in functions.items() if lines else ():
            stack.enter_context(swap.attribute(math, name, on_lines(follow, getattr(math, name))))
        for namespace in {id(line.namespace): line.namespace for line in lines}.values():
            for name, replacement in replacements.items():
                own = namespace.get(name, getattr(builtins, name))
                if getattr(own, "__module__", "").partition(".")[0] in ("builtins", _OURS):
                    stack.enter_context(swap.item(namespace, name, replacement))
        yield


def _proxy_class(kind: type, call: swap.Call) -> type:
    """A class that is called as `call`, and serves isinstance as `kind` does."""
    methods = {
        "__call__": lambda _, *args, **kwargs: call(*args, **kwargs),
        "__instancecheck__": lambda _, value: isinstance(value, kind),
        "__subclasscheck__": lambda _, other: issubclass(other, kind),
        "__eq__": lambda self, other: other is self or other is kind,
        "__hash__": lambda _: hash(kind),
    }
    return type("Proxy", (type,), methods)(kind.__name__, (kind,), {})


def _real(value: object) -> Tensor | None:
    return value.reshape(()).float() if isinstance(value, Tensor) else None


def _scalars(values: object) -> list[Tensor]:
    """Numbers, of which some are traced, as tensors of one type; otherwise nothing."""
    if not isinstance(values, Sequence) or not holds_tensor(values):
        return []
    if not all(isinstance(v, (int, float)) or getattr(v, "ndim", 1) == 0 for v in values):
        return []
    tensors = [torch.as_tensor(value) for value in values]
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return [tensor.to(dtype) for tensor in tensors]


def _extreme(choose: Callable[[Tensor, Tensor], Tensor], values: object) -> Tensor | None:
    tensors = _scalars(values)
    return reduce(choose, tensors) if tensors else None


def _sorted(values: object) -> list[Tensor] | None:
    row = _scalars(values)
    for end in range(len(row), 1, -1):
        for i in range(1, end):
            pair = row[i - 1], row[i]
            row[i - 1], row[i] = torch.minimum(*pair), torch.maximum(*pair)
    return row or None
