"""Assignments through a mask, as a choice between two tensors of fixed shape.

Both exporters write `x[torch.where(m)] = 0` and `x[m] += y[m]` with NonZero. Its size depends on
values, so an engine must wait for it, and cannot run as a CUDA graph. Here each selection is also
computed for all rows, and the assignment reads that. If nothing else reads the selection, it is
dead code.
"""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Hashable, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trt_deform_export.ops.emit import untraced
from trt_deform_export.patching import swap

from .view_writes import Views, tensors_in

_ALSO_POINTWISE = {"and", "or", "xor", "invert", "rdiv", "rpow", "iand", "ior", "ixor", "where"}
_ALSO_POINTWISE |= {"bool", "float", "int", "long", "to", "type_as", "detach", "gelu", "clip"}
_ALSO_POINTWISE |= {"full_like", "ones_like", "zeros_like"}
#: On integers they fail at a zero, which the mask may be there to leave out.
_DIVISIONS = {"div", "floordiv", "floor_divide", "fmod", "remainder"}
_RESHAPES = {"flatten", "reshape", "squeeze", "view"}
_ALL, _UNKNOWN = slice(None), object()


@dataclass(frozen=True)
class _Mask:
    values: Tensor
    #: Equal for masks that were computed in the same way.
    key: Hashable


@dataclass(frozen=True)
class _Places:
    """The indices of a mask's true elements along one of its axes; for None, `nonzero`'s table."""

    mask: _Mask
    axis: int | None


@dataclass(frozen=True)
class _Rows:
    """A selection as it would be if its mask were all true."""

    mask: _Mask
    values: Tensor
    #: The number of axes after the selected one.
    after: int


class MaskedWrites:
    def __init__(self, views: Views | None) -> None:
        self._views = views
        #: These two hold a tensor's version beside each fact, which a write to it outdates.
        self._facts, self._keys = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._calls: dict[Hashable, object] = {}

    def run(self, forward: swap.Call, *inputs: Tensor) -> object:
        with swap.TorchCalls(self._call):
            return forward(*inputs)

    def _call(self, func: swap.Call, /, *args: Any, **kwargs: Any) -> object:
        name = getattr(func, "__name__", "")
        if write := self._as_assignment(name.strip("_"), args, kwargs):
            target = args[0] if name.endswith("_") else args[0].clone()
            if self._assign(target, *write):
                return None if name == "__setitem__" else target
        operator, key, rows = name.strip("_"), None, None
        if args and "out" not in kwargs and (operator == "getitem" or _is_pointwise(operator)):
            key = func, self._key(args), self._key(list(kwargs.items()))
        if args and (key or operator == "linear"):
            rows = self._for_all_rows(operator, func, args, kwargs)
        # The only such line: the tracer joins a slice to a write if their stacks are equal.
        result = func(*args, **kwargs)
        if key and isinstance(result, Tensor):
            self._keys[result] = _version(result), self._calls.setdefault(key, object())
        if rows and isinstance(result, Tensor):
            self._facts[result] = _version(result), rows
        elif args and isinstance(args[0], Tensor):
            self._note_places(operator, args, result)
        return result

    def _as_assignment(self, operator: str, args: swap.Args, kwargs: swap.Kwargs) -> swap.Args:
        """The index and the value, if the call is `x[index] = value` by any name."""
        if operator == "setitem":
            return args[1:]
        if operator == "index_put" and len(args) > 2 and not any([*args[3:], *kwargs.values()]):
            return tuple(args[1]), args[2]
        if operator == "index_fill" and len(args) == 4:
            return (*[_ALL] * (args[1] % args[0].dim()), args[2]), args[3]
        rows = self._fact(args[2]) if operator == "masked_scatter" and len(args) == 3 else None
        return args[1:] if isinstance(rows, _Rows) and _shape(args[0]) == _shape(args[1]) else ()

    def _fact(self, value: object) -> _Places | _Rows | None:
        return _current(self._facts, value) if isinstance(value, Tensor) else None

    def _key(self, value: object) -> Hashable:
        if isinstance(value, Tensor):
            if (key := _current(self._keys, value)) is None:
                self._keys[value] = _version(value), (key := object())
            return key
        if isinstance(value, slice):
            return slice, self._key((value.start, value.stop, value.step))
        if isinstance(value, (list, tuple)):
            return type(value), *map(self._key, value)
        plain = isinstance(value, (int, float, str, torch.dtype)) or value is None or value is ...
        return repr(value) if plain else object()

    def _note_places(self, operator: str, args: swap.Args, result: object) -> None:
        x, parts = args[0], list(tensors_in([result]))
        axes: Sequence[int | None] = range(len(parts))
        if operator in ("argwhere", "nonzero") or (operator == "where" and len(args) == 1):
            mask = _Mask(x.clone().bool(), self._key(x))
            axes = axes if isinstance(result, tuple) else [None]
        elif isinstance(table := self._fact(x), _Places) and table.axis is None:
            mask, rank = table.mask, table.mask.values.dim()
            column = args[1] if operator == "getitem" and isinstance(args[1], tuple) else ()
            if [*map(type, column)] == [slice, int] and column[0] == _ALL:
                axes = [column[1] % rank]
            elif not (operator == "unbind" and args[1:] in ((1,), (-1,))):
                axes = [0] * (operator in _RESHAPES and rank == 1 == parts[0].dim())
        else:
            return
        for part, axis in zip(parts, axes):
            self._facts[part] = _version(part), _Places(mask, axis)

    def _parsed(self, x: Tensor, index: object) -> tuple[_Mask, tuple, int] | None:
        """The index's one mask, the index with slices in its place, and the axes after those."""
        parts = list(index) if isinstance(index, tuple) else [index]
        places = [i for i, part in enumerate(parts) if not _is_basic(part)]
        if not places or not isinstance(first := parts[places[0]], Tensor):
            return None
        start = places[0]
        if isinstance(known := self._fact(first), _Places):
            mask, count = known.mask, known.mask.values.dim()
            facts = [self._fact(part) for part in parts[start : start + count]]
            found = [(each.mask.key, each.axis) for each in facts if isinstance(each, _Places)]
            if known.axis is None and count == 1:  # the table's one column is a further axis
                parts.insert(start + 1, None)
            elif found != [(mask.key, axis) for axis in range(count)]:
                return None
        elif first.dtype == torch.bool and first.dim():
            mask, count = _Mask(first, self._key(first)), 1
        else:
            return None
        if len(places) != count:
            return None
        head, tail, rank = parts[:start], parts[start + count :], mask.values.dim()
        basic = (*head, *[_ALL] * rank, *tail)
        shape = _shape(x, basic)
        if any(part is ... for part in head):
            after = _kept_axes(tail)
        else:
            after = len(shape) - rank - _kept_axes(head)
        # Unlike a mask, its indices may go into a larger tensor.
        fits = shape[len(shape) - after - rank :][:rank] == _shape(mask.values)
        return (mask, basic, after) if fits else None

    def _for_all_rows(
        self, operator: str, func: swap.Call, args: swap.Args, kwargs: swap.Kwargs
    ) -> _Rows | None:
        """Of the call's result, if that is a selection or is computed row by row from such."""
        if operator == "getitem":
            if not (parsed := self._parsed(args[0], args[1])):
                return None
            mask, basic, after = parsed
            return _Rows(mask, _flattened(_part(args[0], basic), mask, after).clone(), after)
        known = [rows for rows in map(self._fact, args) if isinstance(rows, _Rows)]
        if not known or (operator == "where" and len(args) == 1):
            return None
        rows, tensors = known[0], list(tensors_in([*args, *kwargs.values()]))
        if operator in _DIVISIONS and not any(each.is_floating_point() for each in tensors):
            return None
        if operator == "linear":
            if len(known) > 1 or not rows.after or self._fact(args[0]) is not rows:
                return None
            return replace(rows, values=func(rows.values, *args[1:], **kwargs))
        wide = [self._operand(each, rows) for each in args]
        named = {name: self._operand(each, rows) for name, each in kwargs.items()}
        if any(each is _UNKNOWN for each in [*wide, *named.values()]):
            return None
        return replace(rows, values=func(*wide, **named))

    def _operand(self, value: object, like: _Rows) -> object:
        """What stands for `value` beside all rows: its own, or itself if it is the same in each."""
        if isinstance(rows := self._fact(value), _Rows):
            same = (rows.mask.key, rows.after) == (like.mask.key, like.after)
            return rows.values.clone() if same else _UNKNOWN
        if not isinstance(value, Tensor) or value.dim() <= like.after:
            return value
        return value if _shape(value)[-1 - like.after] == 1 else _UNKNOWN

    def _assign(self, x: Tensor, index: object, value: object) -> bool:
        """False for any other assignment."""
        if not (parsed := self._parsed(x, index)):
            return False
        mask, basic, after = parsed
        value = self._operand(value, _Rows(mask, x, after))
        if not isinstance(value, (Tensor, int, float)):
            return False
        old, chosen = _part(x, basic), mask.values
        if isinstance(value, Tensor) and value.dim() > after:
            old, chosen = _flattened(old, mask, after), chosen.flatten()
        new = _choice(chosen[(..., *[None] * after)] if after else chosen, value, old)
        # The tracer follows no write through a new axis.
        part = _part(x, basic := tuple(each for each in basic if each is not None))
        with swap.attribute(self._views, "assignments", True) if self._views else nullcontext():
            if part is x:
                x.copy_(new.reshape_as(x))
            else:
                x[basic] = new.reshape_as(part)
        return True


def _choice(chosen: Tensor, value: Tensor | float, old: Tensor) -> Tensor:
    """onnxruntime has no Where for booleans."""
    if old.dtype == torch.bool:
        if isinstance(value, Tensor):
            return chosen & value.bool() | ~chosen & old
        return old | chosen if value else old & ~chosen
    if not isinstance(value, Tensor):
        with untraced():
            value = torch.full((), value, dtype=old.dtype)
    return torch.where(chosen, value.to(old.dtype), old)


@lru_cache(maxsize=None)
def _is_pointwise(operator: str) -> bool:
    forms: Any = getattr(torch.ops.aten, operator, None)
    overloads = forms.overloads() if hasattr(forms, "overloads") else ()
    tagged = any(torch.Tag.pointwise in getattr(forms, name).tags for name in overloads)
    return tagged or operator in _ALSO_POINTWISE


def _is_basic(part: object) -> bool:
    return type(part) in (int, slice) or part is None or part is ...


def _kept_axes(parts: Sequence[object]) -> int:
    return sum(type(part) is not int for part in parts)


def _part(x: Tensor, index: tuple) -> Tensor:
    return x if all(part is ... or _is_all(part) for part in index) else x[index]


def _is_all(part: object) -> bool:
    return isinstance(part, slice) and part.start is part.stop is part.step is None


def _flattened(part: Tensor, mask: _Mask, after: int) -> Tensor:
    last = part.dim() - 1 - after
    return part.flatten(last + 1 - mask.values.dim(), last)


def _shape(x: Tensor, index: tuple = ()) -> list[int | None]:
    """The example's sizes, and None for one that dynamo knows to depend on values."""
    with untraced():
        sizes = (x[index] if index else x).shape
    return [size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes]


def _version(tensor: Tensor) -> object:
    with torch._C.DisableTorchFunction():
        return object() if tensor.is_inference() else tensor._version


def _current(facts: WeakIdKeyDictionary, tensor: Tensor) -> Any:
    version, fact = facts.get(tensor, (None, None))
    return fact if fact is not None and version == _version(tensor) else None
