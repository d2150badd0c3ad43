"""Recognising a model's classes and methods without importing its package, or torch."""

from __future__ import annotations

import inspect
from types import FunctionType
from typing import Any, Iterator


def is_a(value: object, package: str, name: str = "") -> bool:
    """Whether `value` is of a class in `package` that has this name. An empty one matches any."""
    return any(
        package in ("", kind.__module__.partition(".")[0]) and name in ("", kind.__name__)
        for kind in type(value).__mro__
    )


def within(model: Any, package: str, name: str = "") -> Iterator[Any]:
    """`model` and the modules inside it that are of such a class, outermost first."""
    modules = model.modules() if is_a(model, "torch", "Module") else [model]
    return (module for module in modules if is_a(module, package, name))


def classes(model: Any) -> dict[type, list[Any]]:
    """The classes of the model's layers and their bases, each with its instances."""
    found: dict[type, list[Any]] = {}
    for module in model.modules():
        for kind in type(module).__mro__:
            found.setdefault(kind, []).append(module)
    return found


def methods(model: Any) -> dict[FunctionType, list[Any]]:
    """The layers' methods without their decorators, each with its layers. Not torch's own."""
    found: dict[FunctionType, list[Any]] = {}
    for kind, layers in classes(model).items():
        is_torchs = kind.__module__.partition(".")[0] in ("torch", "builtins")
        for member in () if is_torchs else vars(kind).values():
            member = member.__func__ if isinstance(member, (staticmethod, classmethod)) else member
            if inspect.isfunction(member) and inspect.isfunction(plain := inspect.unwrap(member)):
                found.setdefault(plain, []).extend(layers)
    return found


def source_namespaces(model: Any) -> list[dict[str, Any]]:
    """The globals of the files that define the model's layers, except torch's and ours."""
    found = {}
    for kind in classes(model):
        if inspect.isfunction(forward := inspect.unwrap(vars(kind).get("forward", object))):
            package = str(forward.__globals__.get("__name__")).partition(".")[0]
            if package not in ("torch", __name__.partition(".")[0]):
                found[id(forward.__globals__)] = forward.__globals__
    return list(found.values())
