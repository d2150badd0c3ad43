"""Monkeypatches that last for a `with` block."""

from __future__ import annotations

import functools
import inspect
import threading
from collections import OrderedDict
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType
from typing import Any, Callable, ContextManager, Dict, Iterable, Iterator, Mapping, Sequence
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

#: A function of the model's or of torch's, whose arguments and result are only passed on.
Call = Callable[..., Any]
#: Called as handler(original, *args, **kwargs) in the original's place.
Handler = Call
#: The arguments of such a call, as a hook is given them.
Args = Sequence[Any]
Kwargs = Mapping[str, Any]
#: A module's globals, or an object's attributes.
Namespace = Dict[str, Any]
#: Changes something as it is entered, and undoes that as it is left.
Patch = ContextManager[Any]

_ABSENT = object()


@contextmanager
def applied(patches: Iterable[Patch]) -> Iterator[None]:
    """All of `patches`. A generator makes each one with those before it in place."""
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


class TorchCalls(TorchFunctionMode):
    """Sends each call of a torch function or a tensor's method in this thread to `handler`."""

    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self.handler = handler

    def __torch_function__(
        self, func: Call, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return self.handler(func, *args, **(kwargs or {}))


def attribute(owner: object, name: str, value: object) -> Patch:
    return mock.patch.object(owner, name, value, create=True)


@contextmanager
def item(namespace: Namespace, name: str, value: object) -> Iterator[None]:
    """Unlike `mock.patch.dict`, it keeps what the block does to the other items."""
    before = namespace.get(name, _ABSENT)
    namespace[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            del namespace[name]
        else:
            namespace[name] = before


@contextmanager
def attributes_kept(model: torch.nn.Module) -> Iterator[None]:
    """Undo what the block assigns to the model's layers: their modes, and caches of sizes."""
    holders = [vars(module) for module in model.modules()]
    kinds = dict, OrderedDict  # hooks must go with the flag that says they are installed
    holders += [value for holder in holders for value in holder.values() if type(value) in kinds]
    before = [(holder, dict(holder)) for holder in holders]
    try:
        yield
    finally:
        for attributes, saved in before:
            attributes.clear()
            attributes.update(saved)


def bound(handler: Handler, original: Call) -> Call:
    """A function that runs `handler` in this thread, and `original` in any other."""
    thread = threading.get_ident()

    def call(*args: object, **kwargs: object) -> object:
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        return handler(original, *args, **kwargs)

    return call


def member(owner: object, name: str, handler: Handler) -> Patch:
    """Swap `owner.name` for callers that look it up there. This also suits built-in functions."""
    return attribute(owner, name, bound(handler, getattr(owner, name)))


@contextmanager
def function(target: FunctionType, handler: Handler) -> Iterator[None]:
    """Swap a Python function for every caller.

    Models keep functions under other names, on instances, in partials and in closures. So the
    function object stays where it is, and its code is exchanged.
    """
    code, defaults, keywords = target.__code__, target.__defaults__, target.__kwdefaults__
    original = FunctionType(code, target.__globals__, target.__name__, defaults, target.__closure__)
    original.__kwdefaults__ = keywords
    with attribute(target, "__signature__", inspect.signature(target)):  # callers may inspect it
        try:
            target.__code__ = _forwarding_code(len(code.co_freevars))
            target.__defaults__ = None
            target.__kwdefaults__ = {"_swapped_in": bound(handler, original)}
            yield
        finally:
            target.__code__, target.__defaults__, target.__kwdefaults__ = code, defaults, keywords


def _forwarding_code(cells: int) -> CodeType:
    """Code that calls `_swapped_in`. Python demands as many closure cells as the old code has."""
    names = "".join(f"cell{index}, " for index in range(cells))
    namespace: Namespace = {}
    exec(
        f"def outer({names}):\n"
        "    def swapped(*args, _swapped_in, **kwargs):\n"
        "        return _swapped_in(*args, **kwargs)\n"
        f"        ({names})\n"
        "    return swapped",
        namespace,
    )
    return namespace["outer"](*[None] * cells).__code__


def autograd_function(
    target: type[torch.autograd.Function], handler: Handler, namespaces: Iterable[Namespace]
) -> Iterator[Patch]:
    """Swap `target.apply`, and each `alias = target.apply` in the namespaces.

    An alias that is kept anywhere else still ends in `forward`, so that is swapped as well.
    """
    apply, forward, skipped = target.apply, target.forward, takes_context(target)

    def original(*args: object, **kwargs: object) -> object:
        with attribute(target, "forward", staticmethod(forward)):
            return apply(*args, **kwargs)

    def from_forward(_: Call, *args: object, **kwargs: object) -> object:
        return handler(original, *args[skipped:], **kwargs)

    call = bound(lambda _, *args, **kwargs: handler(original, *args, **kwargs), apply)
    for child in target.__subclasses__():
        if child.forward is not target.forward:  # it computes something else
            yield attribute(child, "apply", child.apply)
            if hasattr(child, "symbolic"):
                yield attribute(child, "symbolic", staticmethod(child.symbolic))
    for namespace in namespaces:
        for name, value in list(namespace.items()):
            if type(value) is type(apply) and value == apply:
                yield item(namespace, name, call)
    inner = functools.wraps(forward)(bound(from_forward, forward))
    yield attribute(target, "apply", staticmethod(call))
    yield attribute(target, "forward", staticmethod(inner))
    yield attribute(target, "symbolic", None)


def has_tensor(data: object) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(data))


def takes_context(kind: type[torch.autograd.Function]) -> bool:
    return kind.setup_context is torch.autograd.Function.setup_context
