"""Notes, during a trace, each place where Python reads a tensor: the trace bakes the result in.

Under the tracer a size is a tensor too. So one record of what each tensor derives from tells a
read of the inputs' values from a read of sizes, and both from a read of constants.
"""

from __future__ import annotations

import hashlib
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any, Callable, Collection, FrozenSet, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trt_deform_export.ops.emit import untraced
from trt_deform_export.patching import swap
from trt_deform_export.tracing.view_writes import Views, tensors_in

from . import formulas, source, traced_numbers
from .formulas import Formula, Size
from .log import Comparison, Key, Log, Origin, Read
from .traced_numbers import Line

_Counts = FrozenSet[int]

_TESTS = {"__bool__", "is_nonzero", "equal", "allclose", "__contains__"}
_NUMBERS = {"__int__", "__float__", "__index__", "__complex__", "item", "tolist"}
_NUMBERS |= {"__format__", "__repr__"}
#: They hand a tensor's memory to another library.
_SHARE_MEMORY = {"__dlpack__", "data_ptr"}
_SIZE_QUERIES = {"shape", "size", "numel", "nelement"}
_PARTS = {"unbind", "split", "chunk"}
_STEP = ("split_size", "split_size_or_sections")
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
#: Their result has as many rows as the values decide.
_SELECTIONS = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "nms"}
#: Their result's size may be a number that was computed from values.
_SIZED = {"__getitem__", "narrow", "topk", "arange", "zeros", "ones", "full"}
#: They take only a type or a shape from their second argument.
_LIKE_OTHER = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_UNSIGNED = {"add", "radd", "mul", "rmul", "floordiv", "floor_divide", "remainder", "mod"}
_UNSIGNED |= {"maximum", "minimum", "stack", "getitem", "unbind", "to", "prod", "arange"}


class Watch(swap.TorchCalls):
    """Fills `log` over one traced run. On the `followed` lines, numbers stay tensors.

    With `symbolics`, an autograd Function's `symbolic` writes its nodes, whatever `forward` reads.
    """

    def __init__(
        self, followed: Collection[Line] = (), views: Views | None = None, symbolics: bool = False
    ) -> None:
        super().__init__(self._call)
        self.followed, self.views, self.symbolics = followed, views, symbolics
        self.log = Log()
        self._origins = WeakIdKeyDictionary()
        self._seen: Counter[tuple[str, int]] = Counter()

    def run(self, forward: swap.Call, *inputs: Tensor) -> object:
        for tensor in inputs:
            self._origins[tensor] = Origin(values=True)
            with untraced():
                self.log.input_sizes += tensor.shape
        hashed = swap.member(Tensor, "__hash__", self._hashed)
        scripted = swap.member(torch.jit.ScriptFunction, "__call__", self._scripted)
        followed = traced_numbers.patched_builtins(self.followed, self._rounds_alike)
        with followed, hashed, scripted, self:
            return forward(*inputs)

    def _scripted(self, original: swap.Call, function: object, *args: Any, **kwargs: Any) -> object:
        """No mode is shown a call of TorchScript, or the operations in it."""
        with torch._C.DisableTorchFunction():
            return self._call(partial(original, function), *args, **kwargs)

    def _call(self, func: swap.Call, /, *args: Any, **kwargs: Any) -> object:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(getattr(func, "__self__", None), "__name__", "")
        if name in _SIZE_QUERIES:
            return self._note_sizes(name, args[0], func(*args, **kwargs))
        if name == "_shape_as_tensor":
            result = func(*args, **kwargs)
            with untraced():
                sizes = [self._size(args[0], size) for size in args[0].shape]
            events = frozenset().union(*(size.events for size in sizes))
            self._origins[result] = Origin(any(size.values for size in sizes), events)
            return result
        origin = self._origin(_operands(name, args, kwargs))
        if not torch._C._get_tracing_state():
            result, origin = func(*args, **kwargs), replace(origin, formula=None)
        elif name in ("item", "tolist") and traced_numbers.caller_line() in self.followed:
            result = traced_numbers.entries(args[0], name == "tolist")
            origin = replace(origin, formula=self._formula(args[0]))
        else:
            call = partial(_computed, name, func, origin.values or origin.signed)
            views, numbers = self.views, self._numbers(name, args, kwargs)
            result = views.call(name, call, args, kwargs) if views else call(*args, **kwargs)
            for number, uses in numbers if isinstance(result, Tensor) else ():
                if _uses(number) == uses:
                    self._read(self._origins[number], _number(number), is_argument=True)
            formula = self._applied(name, args, kwargs, result) if origin.events else None
            origin = self._note(name, args, kwargs, result, replace(origin, formula=formula))
        if origin.values or origin.events:
            written = args[0] if name == "__setitem__" else result
            for tensor in tensors_in([written]):
                self._origins[tensor] = origin
                if tensor._base is not None and (name == "__setitem__" or name.endswith("_")):
                    merged = self._origin([tensor, tensor._base])
                    self._origins[tensor._base] = replace(merged, formula=None)
        return result

    def _origin(self, operands: Sequence[object]) -> Origin:
        found = [
            origin
            for tensor in tensors_in(operands)
            for holder in (tensor, tensor._base)
            if holder is not None and (origin := self._origins.get(holder))
        ]
        if len(found) < 2:
            return found[0] if found else _CONSTANT
        counts = frozenset().union(*(origin.counts for origin in found))
        if any(origin.values for origin in found):
            return Origin(True, counts=counts)
        return Origin(
            events=frozenset().union(*(origin.events for origin in found)),
            signed=any(origin.signed for origin in found),
            cyclic=any(origin.cyclic for origin in found),
            roundings=max(origin.roundings for origin in found),
        )

    def _numbers(self, name: str, args: swap.Args, kwargs: swap.Kwargs) -> list[tuple[Tensor, int]]:
        """The traced numbers among a call's options, each with how many nodes read it so far.

        For some, such as the shift of `roll`, the tracer silently writes a constant.
        """
        options = [] if name in _LIKE_OTHER else [*args[1:], *kwargs.values()]
        return [(t, _uses(t)) for t in tensors_in(options) if not t.dim() and t in self._origins]

    def _formula(self, value: object) -> Formula | None:
        if isinstance(value, Tensor):
            if value.dim():
                return None
            if self._origin([value]) is not _CONSTANT:
                return self._origins.get(value, _CONSTANT).formula
        return _number(value) if isinstance(value, (Tensor, int, float)) else None

    def _applied(
        self, name: str, args: swap.Args, kwargs: swap.Kwargs, result: object
    ) -> Formula | None:
        """The formula of a call's result."""
        operator, operands = name.strip("_"), [self._formula(arg) for arg in args]
        if name in _NUMBERS:
            return formulas.applied("trunc" if isinstance(result, int) else "float", operands)
        if name == "__bool__":
            return operands[0]
        if not isinstance(result, Tensor) or result.dim():
            return None
        if operator == "to" and result.dtype != torch.bool:
            operator = "float" if result.is_floating_point() else "trunc"
            return formulas.applied(operator, operands[:1])
        if kwargs == {"rounding_mode": "floor"}:
            return formulas.applied("floordiv", operands)
        return None if kwargs else formulas.applied(operator, operands)

    def _rounds_alike(self, tensor: Tensor) -> bool:
        """One FP32 operation on sizes lands on the same side of an integer as in FP64."""
        return self._origin([tensor]).roundings < 2

    def _key(self) -> Key:
        frame = traced_numbers.caller()
        place = frame.f_code.co_filename, frame.f_lineno
        self._seen[place] += 1
        return (*place, self._seen[place])

    def _size(self, of: Tensor, size: int) -> Origin:
        if size in self._origin([of]).counts:
            return Origin(values=True)
        key = self._key()
        self.log.sizes[key] = size
        return Origin(events=frozenset([key]), formula=Size(key))

    def _note_sizes(
        self, name: str, tensor: Tensor, sizes: Tensor | torch.Size
    ) -> Tensor | torch.Size:
        for size in tensors_in([sizes]):
            self._origins[size] = self._size(tensor, int(_number(size)))
            if name in ("numel", "nelement") and self._origin([tensor]).counts & _shapes([tensor]):
                self._origins[size] = Origin(values=True)
        return sizes

    def _note(
        self, name: str, args: swap.Args, kwargs: swap.Kwargs, result: Any, origin: Origin
    ) -> Origin:
        """Log the call if it reads or compares, and give its result's origin."""
        if name == "__bool__" and origin.events and args[0].dtype != torch.bool:
            self._read(self._compared("ne", args[0], 0), result)
        elif isinstance(result, np.ndarray):
            self._read(origin, hashlib.sha256(result.tobytes()).digest())
        elif name in _TESTS or name in _NUMBERS:
            self._read(origin, result)
        elif name in _SHARE_MEMORY:
            self._read(origin, None)
        elif name == "split" and type(step := _argument(args, kwargs, 1, *_STEP)) is int:
            # Its count stays the same over many sizes, and then changes.
            with untraced():
                length = args[0].shape[_argument(args, kwargs, 2, "dim") or 0]
            size = self._size(args[0], length)
            parts = formulas.applied("ceil", [formulas.applied("div", [size.formula, float(step)])])
            self._read(replace(size, formula=parts), len(result))
        elif name == "__len__" or name in _PARTS:
            count = int(result) if name == "__len__" else len(result)
            # A split into listed sizes has as many parts as the list.
            if not any(isinstance(arg, (list, tuple)) for arg in (*args, *kwargs.values())):
                self._read(size := self._size(args[0], count), count)
                if name == "__len__":  # `list` reads this tensor, which is a size and no value
                    return size
        if origin.values:
            if _selects(name, args):
                with untraced():
                    counts = _new_sizes(name, args[0], next(tensors_in([result])))
                return replace(origin, counts=origin.counts | counts)
            return replace(origin, counts=self._counts(name, args, kwargs, result, origin.counts))
        if not origin.events or not isinstance(result, Tensor):
            return origin
        operator = name.strip("_")
        if operator in _COMPARISONS and len(args) == 2 and not result.dim():
            return self._compared(operator, *args)
        scalars = [arg for arg in args if isinstance(arg, (int, float))]
        signed = operator not in _UNSIGNED or min(scalars, default=0) < 0
        roundings = result.is_floating_point() and operator not in ("to", "float")
        inexact = operator in ("rdiv", "rtruediv") or any(
            abs(scalar) < 1e30 and float(np.float32(scalar)) != scalar for scalar in scalars
        )
        return replace(
            origin,
            signed=origin.signed or signed,
            cyclic=origin.cyclic or operator in ("remainder", "mod", "fmod", "and"),
            roundings=origin.roundings + roundings + inexact,
        )

    def _counts(
        self, name: str, args: swap.Args, kwargs: swap.Kwargs, result: object, counts: _Counts
    ) -> _Counts:
        """The result's sizes that values decide: the operands' `counts`, or new ones."""
        numbers = (t for t in tensors_in(args) if not t.dim() and not t.is_floating_point())
        sized = name.replace("new_", "") in _SIZED
        by_value = name == "bincount" or (sized and any(self._origin([t]).values for t in numbers))
        if name == "repeat_interleave":
            repeats = _argument(args, kwargs, 1, "repeats")
            by_value = repeats is None or self._origin([repeats]).values
        if not (by_value or counts):
            return counts
        before, after = _shapes(args), _shapes([args[0] if name == "__setitem__" else result])
        merged = counts & before and not counts & after  # as joining two selections does
        new = after - before - {1, *(arg for arg in args if isinstance(arg, int))}
        return counts & after | (new if by_value or merged else set())

    def _hashed(self, original: Callable[[Tensor], int], tensor: Tensor) -> int:
        """A traced size is found in no set or dict, whatever its value."""
        origin = self._origins.get(tensor)
        if origin and origin.events and source.looks_up(traced_numbers.caller()):
            self._read(replace(origin, formula=None), None)
        return original(tensor)

    def _compared(self, operator: str, left: Tensor, right: Tensor | float) -> Origin:
        key = self._key()
        origins = self._origin([left]), self._origin([right])
        self.log.comparisons[key] = Comparison(operator, (_number(left), _number(right)), origins)
        formula = formulas.applied(operator, [self._formula(left), self._formula(right)])
        return Origin(events=frozenset([key]), formula=formula)

    def _read(self, origin: Origin, result: object, is_argument: bool = False) -> None:
        if not (origin.values or origin.events):
            return
        caller = traced_numbers.caller()
        # A function that is named like a check may change a tensor all the same.
        frame: FrameType | None = None if source.guards_a_write(caller) else sys._getframe()
        while frame is not None and frame.f_code is not Watch.run.__code__:
            ours = frame.f_globals is globals()
            if not ours and source.only_checks(frame, assignments=frame is caller):
                return
            if self.symbolics and _has_a_symbolic(frame):
                return
            frame = frame.f_back
        self.log.reads[self._key()] = Read(
            traced_numbers.caller_line(), origin, result, caller.f_lasti, is_argument
        )


_CONSTANT = Origin()


def _has_a_symbolic(frame: FrameType) -> bool:
    """Whether it is the `forward` of such a Function, which its first argument tells."""
    code = frame.f_code
    if code.co_name not in ("forward", "<lambda>") or not code.co_argcount:
        return False
    context = type(frame.f_locals.get(code.co_varnames[0]))
    return bool(getattr(getattr(context, "_forward_cls", None), "symbolic", None))


def _computed(name: str, func: swap.Call, signed: bool, /, *args: Any, **kwargs: Any) -> Any:
    result = traced_numbers.replacement(name, args, kwargs, signed)
    return func(*args, **kwargs) if result is None else result


def _operands(name: str, args: swap.Args, kwargs: swap.Kwargs) -> Sequence[object]:
    """The arguments whose values reach the result."""
    if name in _LIKE_OTHER:
        return args[:1]
    blank = name.startswith("new_") or name.endswith("_like")
    return [*args[blank:], *kwargs.values()]


def _argument(args: swap.Args, kwargs: swap.Kwargs, place: int, *names: str) -> Any:
    by_name = (kwargs[name] for name in names if name in kwargs)
    return args[place] if place < len(args) else next(by_name, None)


def _number(value: Tensor | float) -> float:
    with untraced():
        return float(value)


def _uses(tensor: Tensor) -> int:
    return len(torch._C._get_value_trace(tensor).uses())  # type: ignore[attr-defined]


def _shapes(values: Sequence[object]) -> set[int]:
    """The sizes of all their tensors."""
    with untraced():
        return {size for tensor in tensors_in(values) for size in tensor.shape}


def _selects(name: str, args: swap.Args) -> bool:
    if name == "__getitem__":
        return any(index.dtype == torch.bool for index in tensors_in(args[1:]))
    return name in _SELECTIONS or (name == "where" and len(args) == 1)


def _new_sizes(name: str, before: Tensor, after: Tensor) -> set[int]:
    """The number of rows that a selection gave."""
    if name == "__getitem__":
        changed = [new for old, new in zip(before.shape, after.shape) if old != new]
        return set(changed[:1] or after.shape[:1])
    return set(after.shape[:1])
