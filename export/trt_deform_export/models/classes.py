"""Recognising a package's objects without importing the package."""

from __future__ import annotations

from typing import Any, Iterator


def is_a(value: object, package: str, name: str = "") -> bool:
    """Whether `value` is of a class of `package`, or of the one there that has this name."""
    return any(
        kind.__module__.partition(".")[0] == package and name in ("", kind.__name__)
        for kind in type(value).__mro__
    )


def within(model: object, package: str, name: str = "") -> Iterator[Any]:
    """`model` and the modules inside it that are of such a class, outermost first."""
    modules = model.modules() if is_a(model, "torch", "Module") else [model]  # type: ignore[attr-defined]
    return (module for module in modules if is_a(module, package, name))
