"""Makes a model from `module:callable`, or writes the file that would make it."""

from __future__ import annotations

import importlib
import inspect
import itertools
import shlex
import sys
from contextlib import contextmanager, suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, Iterator, Sequence

from torch import nn

from trt_deform.errors import Error, InputError, raise_if_exhausted
from trt_deform_export import models


@contextmanager
def importable(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def call(spec: str, words: Sequence[str]) -> object:
    """What `spec` is or returns: a module, or a framework's object that holds one."""
    module, _, name = spec.rpartition(":")
    file = Path(module)
    is_file, required = file.suffix == ".py", []
    imports, function = _reference(spec)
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
        if required:
            filled = f"{function}({', '.join(f'{each}=...' for each in required)})  # fill in"
            if required == ["config"] and hasattr(found, "from_pretrained"):
                filled = f"{function}.from_pretrained(...)  # fill in its folder or name"
            text = script(spec, words, imports, filled)
            remedy = f"It needs a wrapper that gives the arguments. {text}"
        raise InputError(cause, remedy) from error
    if not isinstance(models.network(model), nn.Module):
        remedy = ""
        if step := _accessor(model):
            text = script(spec, words, imports, f"{function}(){step}")
            remedy = f"It needs a wrapper that picks the model out. {text}"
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


def _reference(spec: str) -> tuple[str, str]:
    """The imports for `module:callable`, and the expression that gives the callable."""
    module, _, name = spec.rpartition(":")
    file, lines = Path(module), []
    if file.suffix == ".py":
        module = file.stem
        if file.resolve().parent != Path.cwd():
            lines = ["import sys", f"sys.path.insert(0, {str(file.parent)!r})"]
    if all(part.isidentifier() for part in module.split(".")):
        return "\n".join([*lines, f"import {module} as theirs"]), f"theirs.{name}"
    lines += ["import importlib", f"theirs = importlib.import_module({module!r})"]
    return "\n".join(lines), f"theirs.{name}"


def loading_code(spec: str, model: object) -> tuple[str, str]:
    """The imports and the expression with which `call` made `model`."""
    imports, expression = _reference(spec)
    module, _, name = spec.rpartition(":")
    made = sys.modules[Path(module).stem if module.endswith(".py") else module]
    return imports, expression if attrgetter(name)(made) is model else f"{expression}()"


def script(spec: str, words: Sequence[str], preamble: str, model: str) -> str:
    """A file whose `make` returns `model`, and the command `words` with it in place of `spec`."""
    names = (f"wrapper{number or ''}.py" for number in itertools.count())
    file = next(name for name in names if not Path(name).exists())
    command = [f"{file}:make" if word == spec else word for word in words or ["export", spec]]
    return (
        f"Save this as {file}:\n\n{preamble}\n\ndef make():\n    return {model}\n\n"
        f"Then run: trt-deform {shlex.join(command)}"
    )
