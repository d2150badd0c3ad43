"""Makes a model from `module:callable`."""

from __future__ import annotations

import importlib
import inspect
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Iterator

from torch import nn

from trt_deform.errors import Error, InputError, raise_if_exhausted
from trt_deform_export import models

_WRAPPER = (
    "It needs a wrapper: write a function that returns `{}`, and name that as file.py:function. "
    "docs/export.md#wrappers has an example."
)


@contextmanager
def importable(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def call(spec: str) -> object:
    """What `spec` is or returns: a module, or a framework's object that holds one."""
    module, _, name = spec.rpartition(":")
    file = Path(module)
    is_file, required = file.suffix == ".py", []
    try:
        with importable(file.resolve().parent if is_file else Path.cwd()):
            found: Any = importlib.import_module(file.stem if is_file else module)
            for part in name.split("."):
                found = getattr(found, part)
            is_made = isinstance(models.network(found), nn.Module)
            required = [] if is_made else _required(found)
            model = found if is_made else found()
    except Error:
        raise
    except Exception as error:  # the user's own code
        raise_if_exhausted(error, f"Cannot make the model {spec}")
        cause = f"Cannot make the model {spec}: {type(error).__name__}: {error}"
        remedy = (
            "Name, as module:callable, something that returns the model when given no arguments."
        )
        if required == ["config"] and hasattr(found, "from_pretrained"):
            remedy = _WRAPPER.format(f"{name}.from_pretrained(...)")
        elif required:
            remedy = _WRAPPER.format(f"{name}({', '.join(f'{each}=...' for each in required)})")
        raise InputError(cause, remedy) from error
    if not isinstance(models.network(model), nn.Module):
        accessor = _accessor(model)
        remedy = accessor and _WRAPPER.format(f"{name}(){accessor}")
        raise InputError(f"{spec} returned {type(model).__name__}, not a torch.nn.Module.", remedy)
    return model


def _accessor(made: object) -> str:
    """As in a builder's (model, criterion, postprocessors), or a predictor's `.model`."""
    steps = {f".{name}": value for name, value in getattr(made, "__dict__", {}).items()}
    if isinstance(made, (tuple, list, dict)):
        items = made.items() if isinstance(made, dict) else enumerate(made)
        steps = {f"[{key!r}]": value for key, value in items}
    return next((step for step, value in steps.items() if isinstance(value, nn.Module)), "")


def _required(function: Any) -> list[str]:
    with suppress(TypeError, ValueError):  # not every callable has a signature
        return [
            p.name
            for p in inspect.signature(function).parameters.values()
            if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
    return []
