"""Puts what an autograd Function's `forward` computes in the Function's place in a trace.

The tracer records the operations inside `forward`, but takes the results from one opaque node.
Models keep `apply` under any name, so that node is bypassed afterwards instead of being avoided.
"""

from __future__ import annotations

import functools
import inspect
from contextlib import ExitStack
from typing import Iterator

import torch
from torch import Tensor
from torch.autograd import Function

from . import swap

_OURS = __name__.partition(".")[0]


def function_classes() -> Iterator[type[Function]]:
    pending = Function.__subclasses__()
    while pending:
        kind = pending.pop()
        pending += kind.__subclasses__()
        yield kind


class Inliner:
    """With `symbolics`, a Function that has a `symbolic` is left to it, and listed in `kept`."""

    def __init__(self, symbolics: bool = True) -> None:
        self.symbolics = symbolics
        self.kept: set[str] = set()
        self._results: dict[torch.Node, list[torch.Value | None]] = {}

    def run(self, forward: swap.Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        with ExitStack() as stack:

            def watch(kind: type[Function]) -> None:
                if kind.forward is not Function.forward and inspect.isfunction(kind.forward):
                    call = swap.bound(functools.partial(self._record, kind), kind.forward)
                    call = functools.wraps(kind.forward)(call)
                    stack.enter_context(swap.attribute(kind, "forward", staticmethod(call)))

            for kind in set(function_classes()):
                watch(kind)
            # Some models define a Function as they run.
            stack.enter_context(swap.attribute(Function, "__init_subclass__", classmethod(watch)))
            try:
                return self._bypass(forward(*inputs))
            finally:
                self._results.clear()

    def _record(
        self, kind: type[Function], forward: swap.Call, *args: object, **kwargs: object
    ) -> object:
        state = torch._C._get_tracing_state()
        node = state.graph().insertPoint().prev() if state else None
        result = forward(*args, **kwargs)
        # The node gets its outputs once `forward` returns. Any other was not called by `apply`.
        if node is None or node.kind() != "prim::PythonOp" or node.outputsSize():
            return result
        self._results.pop(node, None)  # from the `forward` of a base class
        ours = kind.__module__.partition(".")[0] == _OURS
        if not getattr(kind, "symbolic", None) or not (ours or self.symbolics):
            parts = result if isinstance(result, tuple) else (result,)
            self._results[node] = [_value(p) if isinstance(p, Tensor) else None for p in parts]
        elif not ours:
            self.kept.add(kind.__name__)
        return result

    def _bypass(self, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if not self._results:
            return outputs
        # An output must be read by a node, to be redirected with the other readers.
        outputs = tuple(tensor.clone() for tensor in outputs)
        for node, values in reversed(self._results.items()):
            holders = [node]
            if node.output().type().kind() == "TupleType":
                holders.insert(0, node.output().uses()[0].user)
            for opaque, value in zip(holders[0].outputs(), values):
                if value is not None:
                    opaque.replaceAllUsesWith(value)
            for holder in holders:
                holder.destroy()
        return outputs


def _value(tensor: Tensor) -> torch.Value:
    return torch._C._get_value_trace(tensor)  # type: ignore[attr-defined]
