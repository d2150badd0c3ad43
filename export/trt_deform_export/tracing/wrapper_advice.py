"""Errors for a model that takes or returns something other than tensors, and so needs a wrapper."""

from __future__ import annotations

import inspect
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Iterator, Mapping

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trt_deform.errors import ExportError, InputError

#: What Python raises where code takes a tensor, or None, for a richer object.
_WRONG_KIND = (TypeError, AttributeError, IndexError, KeyError, AssertionError, ValueError)
_WRAPPER = "needs a wrapper that takes and returns only tensors: see docs/export.md#wrappers."
_MAX_DEPTH = 6
_MAX_SHOWN = 8


class NeedsWrapper(ExportError, InputError):
    """The model cannot be called with tensors alone, or returns none."""


@dataclass
class Call:
    """The model, and the example's arguments by the names of forward's parameters."""

    model: nn.Module
    given: Mapping[str, object]

    def hidden_tensors(self) -> dict[int, str]:
        """By id, an expression for each tensor inside an argument that export cannot take apart."""
        return {
            id(tensor): expression
            for name, value in self.given.items()
            for path, leaf in pytree.tree_flatten_with_path(value)[0]
            if not isinstance(leaf, Tensor)
            for expression, tensor in _tensors_in(leaf, name + pytree.keystr(path), set())
        }

    def for_failure(self, failure: ExportError) -> NeedsWrapper | None:
        """If the model may have failed for want of something that is no tensor."""
        if not isinstance(failure.__cause__, _WRONG_KIND):
            return None
        missing = [
            name
            for name, p in inspect.signature(self.model.forward).parameters.items()
            if name not in self.given and p.default is p.empty
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        if missing:
            return NeedsWrapper(
                f"{type(self.model).__name__}.forward also needs {', '.join(missing)}. "
                "If that is a tensor, give it as an input: in --shapes, or in example_inputs.",
                f"Otherwise the model {_WRAPPER}",
            )
        advice = f"If that line expects metas, a dict or another object, the model {_WRAPPER}"
        return NeedsWrapper(failure.cause, f"{failure.remedy} {advice}")

    def for_result(self, result: object) -> NeedsWrapper:
        cause = f"The model returned no tensor, but {type(result).__name__}."
        if found := dict(islice(_tensors_in(result, "result", set()), _MAX_SHOWN)):
            cause += f" It holds tensors in {', '.join(found)}."
        return NeedsWrapper(cause, f"The model {_WRAPPER}")


def _tensors_in(
    value: object, expression: str, seen: set[int], depth: int = 0
) -> Iterator[tuple[str, Tensor]]:
    """Each tensor that `value` holds, after a Python expression for it."""
    if isinstance(value, Tensor):
        yield expression, value
        return
    if depth > _MAX_DEPTH or id(value) in seen or isinstance(value, (nn.Module, type)):
        return
    seen.add(id(value))
    if isinstance(value, Mapping):
        children = {f"[{key!r}]": child for key, child in value.items()}
    elif isinstance(value, (list, tuple)):
        children = {f"[{index}]": child for index, child in enumerate(value)}
    else:
        children = {f".{name}": child for name, child in _fields(value).items()}
    for step, child in children.items():
        yield from _tensors_in(child, expression + step, seen, depth + 1)


def _fields(value: object) -> dict[str, object]:
    """Public attributes. Some containers keep them under `_name`, or in a private dict."""
    names = list(getattr(type(value), "__slots__", ()))
    for name, held in getattr(value, "__dict__", {}).items():
        names += [name, *(held if name.startswith("_") and isinstance(held, dict) else ())]
    fields = {}
    for name in names:
        with suppress(Exception):  # a property may raise anything
            fields[name.lstrip("_")] = getattr(value, name.lstrip("_"))
    return fields
