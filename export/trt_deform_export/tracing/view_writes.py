"""Carries a write to one view of a tensor over to the others, which the tracer does not do.

After `grid[..., 0].mul_(2)`, its graph would go on with the old `grid`. Here the view is scattered
into the tensor that it came from, and other views are taken again. That happens only once
something reads what has changed, so a graph with no such read gets no node.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Callable, Iterator, Sequence, Tuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trt_deform_export.ops import emit
from trt_deform_export.ops.emit import untraced
from trt_deform_export.patching import swap

#: Sizes, strides and the offset in the storage.
_Region = Tuple[Sequence[int], Sequence[int], int]

#: These read no values.
_METADATA = {"__len__", "dim", "ndim", "is_contiguous", "is_floating_point", "is_cuda"}
_METADATA |= {"dtype", "device", "layout", "requires_grad"}
_PARTS = {"__getitem__", "chunk", "narrow", "select", "split", "unbind"}
#: The tracer carries these over itself, from a plain slice that is made on the same line.
_ASSIGNMENTS = {"__setitem__", "copy_", "index_put_"}
_WRITES = re.compile(r"\w*[^_]_|__(setitem|i(add|and|(floor|true)?div|mod|mul|x?or|pow|sub))__")


@dataclass
class _Aliases:
    """A tensor and its views."""

    writes: list[_Region] = field(default_factory=list)
    #: The views whose values the tensor lacks in the graph, by their place in `writes`.
    pending: dict[int, Tensor] = field(default_factory=dict)


@dataclass
class _View:
    parent: Tensor
    take: Callable[[Tensor], Tensor]
    root: Tensor
    #: How many of the writes to its storage its value in the graph has.
    seen: int


class Views:
    """With `assignments`, those to a view are carried over too; `assigned` tells of one."""

    def __init__(self, assignments: bool = False) -> None:
        self.assignments, self.assigned = assignments, False
        self._views, self._aliases = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def run(self, forward: swap.Call, *inputs: Tensor) -> object:
        def node(original: swap.Call, op: str, tensors: Sequence[Tensor], *rest: object) -> object:
            with torch._C.DisableTorchFunction():  # none sees them before the tracer does
                for tensor in tensors:
                    self._refresh(tensor)
            return original(op, tensors, *rest)

        try:
            with swap.member(emit, "node", node):
                outputs = forward(*inputs)
            for tensor in outputs:
                self._refresh(tensor)
            return outputs
        finally:
            self._views.clear()
            self._aliases.clear()

    def call(self, name: str, func: swap.Call, args: swap.Args, kwargs: swap.Kwargs) -> object:
        """Make one of the trace's calls. `name` is that of the function or the property."""
        if name in _METADATA:
            return func(*args, **kwargs)
        first = args[0] if args else None
        first = first if isinstance(first, Tensor) and first.layout == torch.strided else None
        if name == "__setitem__":
            self._put_back(*args)
        for tensor in tensors_in([*args, *kwargs.values()]):
            if self._is_stale(tensor) and not (
                tensor is first and _only_slices(name, func, args, kwargs)
            ):
                self._refresh(tensor)
        writes = bool(_WRITES.fullmatch(name) or kwargs.get("inplace"))
        shared = first is not None and (first in self._views or first in self._aliases)
        region = _region(args[0]) if writes and shared else None
        assigns = shared and name in _ASSIGNMENTS and first in self._views
        self.assigned |= assigns
        if assigns and self.assignments:
            result = _assign(name, func, args, kwargs)
        else:
            # The only such line: the tracer joins a slice to a write if their stacks are equal.
            result = func(*args, **kwargs)
        if region and (self.assignments or not assigns):
            self._note_write(region, name, func, args, kwargs)
        elif first is not None and not writes:
            self._note_views(first, result, lambda parent: func(parent, *args[1:], **kwargs))
        return result

    def _note_write(
        self, region: _Region, name: str, func: swap.Call, args: swap.Args, kwargs: swap.Kwargs
    ) -> None:
        target, view = args[0], self._views.get(args[0])
        if _region(target) != region or name in ("detach_", "requires_grad_"):  # no value changed
            if view and _region(target) != region:
                take = view.take
                view.take = lambda parent: func(take(parent).clone(), *args[1:], **kwargs)
            return
        aliases = self._aliases[view.root if view else target]
        if view:
            aliases.pending = {n: each for n, each in aliases.pending.items() if each is not target}
            aliases.pending[len(aliases.writes)] = target
            view.seen = len(aliases.writes) + 1
        part = _part(target, args[1]) if name == "__setitem__" else None
        aliases.writes.append(part or region)

    def _note_views(self, parent: Tensor, result: object, take: swap.Call) -> None:
        several = isinstance(result, (tuple, list))
        for index, part in enumerate(result if isinstance(result, (tuple, list)) else [result]):
            if isinstance(part, Tensor) and part is not parent and _shares(part, parent):
                above = self._views.get(parent)
                root = above.root if above else parent
                aliases = self._aliases.setdefault(root, _Aliases())
                seen = above.seen if above else min(aliases.pending, default=len(aliases.writes))
                one = (lambda tensor, index=index: take(tensor)[index]) if several else take
                self._views[part] = _View(parent, one, root, seen)

    def _put_back(self, target: Tensor, index: object, value: object) -> None:
        """`x[i] *= 2` ends by assigning the view to its own place, which the tracer follows."""
        if not isinstance(value, Tensor):
            return
        view = self._views.get(value)
        if view and view.parent is target and _part(target, index) == _region(value):
            aliases = self._aliases[view.root]
            aliases.pending = {n: each for n, each in aliases.pending.items() if each is not value}

    def _is_stale(self, tensor: Tensor) -> bool:
        if view := self._views.get(tensor):
            later = self._aliases[view.root].writes[view.seen :]
            return bool(later) and _overlaps(tensor, later)
        return tensor in self._aliases and bool(self._aliases[tensor].pending)

    def _refresh(self, tensor: Tensor) -> None:
        if not self._is_stale(tensor):
            return
        view = self._views.get(tensor)
        root = view.root if view else tensor
        aliases = self._aliases[root]
        for written in aliases.pending.values():
            places = self._taken(written, torch.arange(root.numel()).reshape(root.shape))
            flat = root.reshape(-1).scatter(0, places.reshape(-1), written.reshape(-1))
            _redirect(root, flat.reshape(root.shape))
        aliases.pending = {}
        if view:
            _redirect(tensor, self._taken(tensor, root))
            view.seen = len(aliases.writes)

    def _taken(self, tensor: Tensor, root: Tensor) -> Tensor:
        """The same view, of another root."""
        view = self._views.get(tensor)
        return view.take(self._taken(view.parent, root).contiguous()) if view else root


def tensors_in(values: Sequence[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)
        elif isinstance(value, slice):
            yield from tensors_in((value.start, value.stop, value.step))


def _assign(name: str, func: swap.Call, args: swap.Args, kwargs: swap.Kwargs) -> object:
    """In the graph, the write goes to a copy, which then stands for the view."""
    if name == "copy_":
        copy = args[1].to(args[0].dtype).expand_as(args[0])
    else:
        func(copy := args[0].clone(), *args[1:], **kwargs)
    _redirect(args[0], copy.clone())
    with untraced():
        return func(*args, **kwargs)


def _redirect(tensor: Tensor, to: Tensor) -> None:
    torch._C._set_value_trace(tensor, torch._C._get_value_trace(to))  # type: ignore[attr-defined]


def _shares(one: Tensor, other: Tensor) -> bool:
    return one.layout == torch.strided and torch._C._is_alias_of(one, other)  # type: ignore[attr-defined]


def _only_slices(name: str, func: swap.Call, args: swap.Args, kwargs: swap.Kwargs) -> bool:
    if name not in _PARTS:
        return False
    with untraced():
        return all(_shares(part, args[0]) for part in tensors_in([func(*args, **kwargs)]))


def _region(tensor: Tensor) -> _Region:
    with untraced():
        return tensor.shape, tensor.stride(), int(tensor.storage_offset())


def _part(tensor: Tensor, index: object) -> _Region | None:
    """None for an index that gives no view."""
    with untraced():
        part = tensor[index]  # type: ignore[index]
    return _region(part) if _shares(part, tensor) else None


def _overlaps(tensor: Tensor, regions: Sequence[_Region]) -> bool:
    with untraced():
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        written = torch.zeros(count, dtype=torch.bool)
        for region in regions:
            written.as_strided(*region).fill_(True)
        return bool(written.as_strided(*_region(tensor)).any())
