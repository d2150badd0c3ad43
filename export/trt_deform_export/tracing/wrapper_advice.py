"""Writes the wrapper that a model needs, when it takes or returns something other than tensors."""

from __future__ import annotations

import inspect
import re
import traceback
from contextlib import suppress
from itertools import islice
from typing import Iterator, Mapping, Sequence

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trt_deform.errors import ExportError, InputError

#: What Python raises where code takes a tensor, or None, for a richer object.
_WRONG_KIND = (TypeError, AttributeError, IndexError, KeyError, AssertionError, ValueError)
_SAMPLES = re.compile("meta|sample|info|target", re.IGNORECASE)
_BATCHES = re.compile("^batch(ed_inputs)?$|^data(_dict|_batch)?$|^inputs?_dict$|^samples$")
_KEY = re.compile(r"""\[["'](\w+)["']\]""")
_METAS = '[dict.fromkeys(["img_shape", "ori_shape", "pad_shape"], (*{0}.shape[-2:], 3))] * len({0})'
WRAP = "The model needs a wrapper that takes and returns only tensors"
_MAX_DEPTH = 6
_MAX_OUTPUTS = 8


class NeedsWrapper(ExportError, InputError):
    """It holds the wrapper's class, for whoever knows how the model is made."""

    def __init__(self, cause: str, parameters: Sequence[str], body: Sequence[str]) -> None:
        self.source = "\n".join(
            [
                "class Wrapper(torch.nn.Module):",
                "    def __init__(self, model):",
                "        super().__init__()",
                "        self.model = model",
                "",
                f"    def forward({', '.join(['self', *parameters])}):",
                *(f"        {line}" for line in body),
            ]
        )
        usage = f'export(Wrapper(model), ({", ".join(parameters)},), "model.onnx")'
        super().__init__(cause, f"{WRAP}:\n\n{self.source}\n\n{usage}")


class Call:
    """How a wrapper would call the model as the example does."""

    def __init__(
        self, model: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        self.model = model
        self.declared = [
            parameter
            for parameter in inspect.signature(model.forward).parameters.values()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        names = [p.name for p in self.declared if p.kind is not p.KEYWORD_ONLY][: len(args)]
        names += [f"input_{index}" for index in range(len(names), len(args))]
        self.given = dict(zip([*names, *kwargs], [*args, *kwargs.values()]))
        self.arguments = [*names, *(f"{name}={name}" for name in kwargs)]

    def hidden_tensors(self) -> dict[int, str]:
        """By id, an expression for each tensor inside an argument that export cannot take apart."""
        return {
            id(tensor): expression
            for name, value in self.given.items()
            for path, leaf in pytree.tree_flatten_with_path(value)[0]
            if not isinstance(leaf, Tensor)
            for _, expression, tensor in _tensors_in(leaf, name + pytree.keystr(path), "", set(), 0)
        }

    def for_failure(self, failure: ExportError) -> NeedsWrapper | None:
        """If the model seems to have failed for want of something that is no tensor."""
        error = failure.__cause__
        if not isinstance(error, _WRONG_KIND):
            return None
        names = list(self.given)
        unfilled = [p for p in self.declared if p.name not in self.given]
        required = [p.name for p in unfilled if p.default is p.empty]
        optional = [p.name for p in unfilled if p.default is None and _SAMPLES.search(p.name)]
        if required:
            cause = (
                f"{type(self.model).__name__}.forward also needs {', '.join(required)}. "
                "If that is a tensor, give it as an input: in --shapes, or in example_inputs."
            )
            if hasattr(self.model, "forward_dummy"):  # mmdet 2's raw outputs
                return NeedsWrapper(
                    cause, names[:1], [f"return self.model.forward_dummy({names[0]})"]
                )
            return NeedsWrapper(cause, names, self._supplying(required))
        if "NoneType" in str(error) or isinstance(error, AssertionError):
            if not optional:
                return None
            return NeedsWrapper(failure.cause, names, self._supplying(optional))
        packed = self._packing(error)
        return NeedsWrapper(failure.cause, *packed) if packed else None

    def for_result(self, result: object) -> InputError:
        cause = f"The model returned no tensor, but {type(result).__name__}."
        found = list(islice(_tensors_in(result, "result", "output", set(), 0), _MAX_OUTPUTS))
        body = [f"result = self.model({', '.join(self.arguments)})"]
        if not found:
            body = [
                f"return self.model.PART({', '.join(self.given)})  # the part that gives tensors"
            ]
        else:
            keys = [key for key, *_ in found]
            keys = [f"{k}_{i}" if keys.count(k) > 1 else k for i, k in enumerate(keys)]
            body += ["return {", *(f'    "{k}": {f[1]},' for k, f in zip(keys, found)), "}"]
        return NeedsWrapper(cause, list(self.given), body)

    def _supplying(self, names: Sequence[str]) -> list[str]:
        first = next(iter(self.given))
        lines = [
            f"{name} = {_METAS.format(first)}  # add what else the model reads"
            if "meta" in name.lower()
            else f"{name} = ...  # fill in; it becomes a constant"
            for name in names
        ]
        arguments = [*self.arguments, *(f"{name}={name}" for name in names)]
        return [*lines, f"return self.model({', '.join(arguments)})"]

    def _packing(self, error: BaseException) -> tuple[list[str], list[str]] | None:
        """A wrapper for a first argument that is a dict, a list of dicts, or another object."""
        if not self.declared or not isinstance(self.given.get(self.declared[0].name), Tensor):
            return None
        name, annotation = self.declared[0].name, str(self.declared[0].annotation).lower()
        frames = traceback.extract_tb(error.__traceback__)
        keys = [key for frame in frames for key in _KEY.findall(frame.line or "")]
        by_text = bool(keys) and re.search("too many indices|'str'|string", str(error))
        attribute = re.search(r"'Tensor' object has no attribute '(\w+)'", str(error))
        if not (by_text or attribute or _BATCHES.search(name) or "dict" in annotation):
            return None
        source = ""
        with suppress(OSError, TypeError):
            source = inspect.getsource(self.model.forward)
        is_list = re.search(rf"\bin {name}\b(?!\.)|\b{name}\[\d", source) or re.search(
            r"(list|sequence|tuple)\[", annotation
        )
        key = keys[-1] if keys else "image"
        if attribute and attribute[1] not in ("get", "items", "keys", "pop", "values"):
            value = f"...  # fill in: the object with a .{attribute[1]} that is made from x"
        elif is_list or name == "batched_inputs":
            value = f'[{{"{key}": image}} for image in x]  # add what else the model reads'
        else:
            value = f'{{"{key}": x}}  # add what else the model reads'
        others = [other for other in self.given if other != name]
        arguments = ", ".join(["batch", *(f"{other}={other}" for other in others)])
        return ["x", *others], [f"batch = {value}", f"return self.model({arguments})"]


def _tensors_in(
    value: object, expression: str, name: str, seen: set[int], depth: int
) -> Iterator[tuple[str, str, Tensor]]:
    """Each tensor that `value` holds, after a name and a Python expression for it."""
    if isinstance(value, Tensor):
        yield name, expression, value
        return
    if depth > _MAX_DEPTH or id(value) in seen or isinstance(value, (nn.Module, type)):
        return
    seen.add(id(value))
    children: list[tuple[object, str, str]] = []
    if isinstance(value, Mapping):
        children = [(v, f"[{k!r}]", re.sub(r"\W", "_", str(k))) for k, v in value.items()]
    elif isinstance(value, (list, tuple)):
        children = [(v, f"[{index}]", name) for index, v in enumerate(value)]
    else:
        children = [(v, f".{k}", name if k == "tensor" else k) for k, v in _fields(value).items()]
    for child, step, label in children:
        yield from _tensors_in(child, expression + step, label, seen, depth + 1)


def _fields(value: object) -> dict[str, object]:
    """Public attributes. DataSample keeps them under `_name`, and Instances in a private dict."""
    names = list(getattr(type(value), "__slots__", ()))
    for name, held in getattr(value, "__dict__", {}).items():
        names += [name, *(held if name.startswith("_") and isinstance(held, dict) else ())]
    fields = {}
    for name in names:
        with suppress(Exception):  # a property may raise anything
            fields[name.lstrip("_")] = getattr(value, name.lstrip("_"))
    return fields
