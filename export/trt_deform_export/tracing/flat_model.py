"""Presents any model as a function from a flat list of named tensors to another."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Iterable, Iterator, Mapping, Sequence, Union

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trt_deform.errors import InputError
from trt_deform_export import models

from . import wrapper_advice

#: One tensor, or the model's arguments in order or by name. An argument may be anything.
ExampleInputs = Union[Tensor, np.ndarray, Sequence[object], Mapping[str, object]]


class FlatModel(nn.Module):
    def __init__(
        self,
        model: nn.Module,
        example_inputs: ExampleInputs,
        input_names: Sequence[str] | None,
        output_names: Sequence[str] | None,
    ) -> None:
        super().__init__()
        self.model = model
        self.train(model.training)
        args, kwargs = _arguments(model, example_inputs)
        given = {**dict(zip(_parameter_names(model, len(args)), args)), **kwargs}
        self.call = wrapper_advice.Call(model, given)
        names = [name for label, value in given.items() for name in _leaf_names(label, value)]
        leaves, self._structure = pytree.tree_flatten((args, kwargs))
        self.example = [_on_cpu(leaf) for leaf in leaves if _is_array(leaf)]
        self._keywords = list(kwargs)
        self._leaves = [_TENSOR if _is_array(leaf) else leaf for leaf in leaves]
        if not self.example:
            raise InputError(
                "The example inputs hold no tensor.",
                "Pass a tensor, a tuple of the model's arguments, or a dict of them by name.",
            )
        self.input_names = _named("input", names, input_names)
        self._wanted = None if output_names is None else _listed(output_names)
        #: Known once the model has run.
        self.output_names: list[str] = []
        self.extra_inputs = models.extra_inputs(model)

    def tensors_of(self, example_inputs: ExampleInputs, label: str) -> list[Tensor]:
        """The tensors of a further example, which may differ from the first in nothing else."""
        args, kwargs = _arguments(self.model, example_inputs)
        if kwargs.keys() == set(self._keywords):
            kwargs = {key: kwargs[key] for key in self._keywords}
        leaves = pytree.tree_leaves((args, kwargs))
        tensors = [_on_cpu(leaf) for leaf in leaves if _is_array(leaf)]
        floats = [tensor.is_floating_point() for tensor in self.example]
        if [tensor.is_floating_point() for tensor in tensors] != floats:
            got, wanted = (
                ", ".join(str(tensor.dtype) for tensor in each) or "no tensor"
                for each in (tensors, self.example)
            )
            raise InputError(f"{label} holds {got}; the first example holds {wanted}.", _ONE_FORM)
        settings, first = (
            [leaf for leaf in each if leaf is not _TENSOR and not _is_array(leaf)]
            for each in (leaves, self._leaves)
        )
        plain = (bool, int, float, str, type(None))
        if len(settings) == len(first) and any(
            isinstance(a, plain) and a != b for a, b in zip(settings, first)
        ):
            raise InputError(
                f"{label} has the arguments {settings}, but the graph keeps the first's, {first}.",
                _ONE_FORM,
            )
        return [tensor.to(like.dtype) for tensor, like in zip(tensors, self.example)]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Inputs beyond the example's are the `extra_inputs`."""
        tensors = iter(inputs)
        leaves = [next(tensors) if leaf is _TENSOR else leaf for leaf in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        with self.extra_inputs.given(list(tensors)):
            result = self.model(*args, **kwargs)

        outputs = dict(_named_tensors("", result))
        if self._wanted and set(self._wanted) <= outputs.keys():
            outputs = {name: outputs[name] for name in self._wanted}
        else:
            outputs = models.predictions(result, outputs)
        if not outputs:
            raise self.call.for_result(result)
        if not self.output_names:
            defaults = [
                name if name[:1].isalpha() else f"output_{name}".rstrip("_") for name in outputs
            ]
            defaults = [f"output_{n}" if n in self.input_names else n for n in defaults]
            self.output_names = _named("output", defaults, self._wanted)
            if shared := set(self.input_names) & set(self.output_names):
                raise InputError(f"An input and an output are both named {sorted(shared)}.")
        return tuple(outputs.values())


_TENSOR = object()
_ONE_FORM = "Give every example in the form of example_inputs, differing only in its tensors."


def _arguments(model: nn.Module, example: ExampleInputs) -> tuple[tuple, dict[str, object]]:
    if isinstance(example, Mapping):
        return (), {name: models.argument(value, name) for name, value in example.items()}
    args = example if isinstance(example, (tuple, list)) else (example,)
    return tuple(map(models.argument, args, _parameter_names(model, len(args)))), {}


def _parameter_names(model: nn.Module, count: int) -> list[str]:
    names = [
        name
        for name, parameter in inspect.signature(model.forward).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    return [names[i] if i < len(names) else f"input_{i}" for i in range(count)]


def _leaf_names(label: str, value: object) -> list[str]:
    return [
        "_".join([label, *(str(key).strip("[]'.") for key in path)])
        for path, leaf in pytree.tree_flatten_with_path(value)[0]
        if _is_array(leaf)
    ]


def _is_array(value: object) -> bool:
    return isinstance(value, (Tensor, np.ndarray))


def _on_cpu(array: Tensor | np.ndarray) -> Tensor:
    try:
        tensor = array if isinstance(array, Tensor) else torch.from_numpy(array.copy())
        tensor = tensor.detach().cpu()
    except (TypeError, ValueError, NotImplementedError) as error:
        raise InputError(f"An example input cannot be a tensor on the CPU: {error}") from error
    return (tensor.float() if tensor.is_floating_point() else tensor).contiguous()


def _named_tensors(name: str, value: object) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
        return
    children: Iterable[tuple[object, object]] = ()
    if isinstance(value, Mapping):
        children = value.items()
    elif dataclasses.is_dataclass(value):
        children = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    elif isinstance(value, (tuple, list)):
        children = zip(getattr(value, "_fields", range(len(value))), value)
    for key, child in children:
        yield from _named_tensors(f"{name}_{key}" if name else str(key), child)


def _listed(names: Sequence[str]) -> list[str]:
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


def _named(kind: str, defaults: list[str], given: Sequence[str] | None) -> list[str]:
    names = defaults if given is None else _listed(given)
    texts = {name for name in names if isinstance(name, str) and name}
    if len(texts) != len(defaults) or len(names) != len(defaults):
        raise InputError(
            f"The model has {len(defaults)} {kind} tensors, {defaults}; {kind}_names is {names}.",
            f"Give one distinct name for each {kind}.",
        )
    return names
