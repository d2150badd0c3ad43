"""Models named on the command line: as `module:callable`, or in a framework's own way."""

from __future__ import annotations

import importlib
import inspect
import math
import os
import re
import shlex
import sys
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from trt_deform.errors import Error, InputError, raise_if_exhausted
from trt_deform.files import PathLike
from trt_deform.formats import feeds
from trt_deform.formats.images import Preprocessing
from trt_deform.formats.shapes import MAX_ELEMENTS, Shape, spell
from trt_deform_export import models
from trt_deform_export.exporter import ExportReport, export
from trt_deform_export.graph.detector.settings import Request
from trt_deform_export.graph.detector.source import Source
from trt_deform_export.graph.detector.whole import sample_images
from trt_deform_export.graph.ir import storage
from trt_deform_export.patching.extensions import without_extensions
from trt_deform_export.tracing import detector_examples

from . import checkpoint
from .weights import load_weights

#: Also as browsers rename a download: "best.pt (1)", "best.zip".
_CHECKPOINT = re.compile(r"\.(pt|pth|pth\.tar|ckpt|zip)( \(\d+\))?$", re.IGNORECASE)
_WRAPPER = (
    "It needs a wrapper: write a function that returns `{}`, and name that as file.py:function. "
    "docs/export.md#wrappers has an example."
)


def export_named(
    model_spec: str,
    output: PathLike,
    *,
    weights: PathLike | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dynamic: Mapping[str, Sequence[int]] | None = None,
    target: str = "jetpack5",
    types: Mapping[str, str] | None = None,
    inputs: Sequence[str] = (),
    image_options: Mapping[str, Any] | None = None,
    weights_key: str | None = None,
    detector: Request = None,
    **options: Any,
) -> ExportReport:
    """Export on the files `inputs`, and on seeded values for the `shapes` that those leave out.

    `dynamic` gives the dynamic axes of each input. The name "" stands for every input there, and
    in `shapes` and `types` for the first input that is not named. `image_options` are the fields
    of `Preprocessing` that the user gave; the others are the model's own. `options` go to `export`.
    """
    storage.check_destination(output)
    dynamic, shapes = dict(dynamic or {}), dict(shapes or {})
    preprocessing = _overridden(None, image_options)
    with without_extensions(), _importable(Path.cwd()):
        is_checkpoint = _CHECKPOINT.search(model_spec) and not os.path.isdir(model_spec)
        loaded = (_restore if is_checkpoint else models.load)(model_spec, weights, weights_key)
        made = _call(model_spec) if loaded is None else loaded
        model = models.network(made)
        if loaded is None and weights is not None:
            load_weights(model, weights, key=weights_key)
        parameters = list(_parameters(model.forward))
        first_input = next(iter(parameters), "x")
        chosen = None
        if detector not in (None, False):
            models.network(made, whole=True)  # which refuses a model that can be no detector
            chosen = detector_examples.settings_of(made, detector)
        elif loaded is not None or model is not made:  # a wrapper may prepare images itself
            source = _source(made)
            preprocessing = _overridden(source.preprocessing, image_options)
            if "size" in source.fields and "" not in shapes and (inputs or not shapes):
                channels = len(source.fields.get("mean", "rgb"))
                shapes.setdefault(first_input, (1, channels, *source.fields["size"]))
        named = [*dynamic, *(a.partition("=")[0] for a in inputs if _is_named(a))]
        slots = _slots(shapes, types or {}, named, parameters, bool(inputs))
        reader = feeds.Reader(slots, preprocessing or Preprocessing())
        cases = [
            _tensors(arrays, slots) for arrays in (reader.examples(inputs) if inputs else [{}])
        ]
        if chosen and not inputs:
            sizes = {name: slot.shape for name, slot in slots.items()} or {first_input: None}
            cases = [{next(iter(sizes)): torch.from_numpy(sample_images(sizes, (), chosen)[0])}]
        names = list(cases[0])
        if not names:
            option = shlex.quote(f"{first_input}:1x3x640x640")
            raise InputError(
                f"The input shapes of {model_spec} are not known.",
                f"Give them: --shapes {option}. Or give real examples with --inputs.",
            )
        if other := next((case for case in cases if case.keys() != set(names)), None):
            raise InputError(
                f"One example has the inputs {', '.join(names)}, and another {', '.join(other)}.",
                "Give every example the same inputs.",
            )
        if "" in dynamic:
            dynamic = {**dict.fromkeys(names, dynamic.pop("")), **dynamic}
        # Names that are forward's own pick its parameters; any others just name its first ones.
        by_name = set(names) <= set(parameters)
        first, *others = (
            {n: case[n] for n in names} if by_name else tuple(case[n] for n in names)
            for case in cases
        )
        return export(
            made,
            first,
            output,
            target,
            input_names=names,
            dynamic_axes=dynamic or None,
            examples=others,
            detector=chosen,
            preprocessing=preprocessing,
            **options,
        )


@contextmanager
def _importable(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _restore(spec: str, weights: PathLike | None, key: str | None) -> object:
    """The model that a checkpoint describes."""
    if weights is not None:
        raise InputError(
            f"{spec} is a checkpoint, and --weights names another.",
            "Name the one to export in the model's place, and leave out --weights.",
        )
    contents = checkpoint.read(Path(spec))
    if (model := models.restore(contents, Path(spec), key)) is None:
        raise InputError(
            f"{spec} does not describe a model of a package that docs/models.md lists for that.",
            "Name the model by its config, or by a function that makes it, and this file as its "
            f"weights: `trt-deform export file.py:function --weights {shlex.quote(spec)}`.",
        )
    return model


def _call(spec: str) -> object:
    """What `spec` is or returns: a module, or a framework's object that holds one."""
    module, _, name = spec.rpartition(":")
    file = Path(module)
    is_file, required = file.suffix == ".py", []
    try:
        with _importable(file.resolve().parent if is_file else Path.cwd()):
            found: Any = importlib.import_module(file.stem if is_file else module)
            for part in name.split("."):
                found = getattr(found, part)
            is_made = isinstance(models.network(found), nn.Module)
            required = [] if is_made else [p for p, needed in _parameters(found).items() if needed]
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


def _source(model: object) -> Source:
    """A network alone can do without one, so a model that is no detector is not refused."""
    try:
        return models.of_model(model, {})
    except InputError:
        return Source()


def _overridden(own: Preprocessing | None, given: Mapping[str, Any] | None) -> Preprocessing | None:
    return replace(own or Preprocessing(), **given) if given else own


def _is_named(argument: str) -> bool:
    return not os.path.exists(argument) and os.path.exists(argument.partition("=")[2])


def _parameters(function: Any) -> dict[str, bool]:
    """Its named parameters, and whether each is required."""
    with suppress(TypeError, ValueError):  # not every callable has a signature
        return {
            name: p.default is p.empty
            for name, p in inspect.signature(function).parameters.items()
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
    return {}


def _slots(
    shapes: Mapping[str, Sequence[int]],
    types: Mapping[str, str],
    named: Sequence[str],
    parameters: Sequence[str],
    from_files: bool,
) -> dict[str, feeds.Slot]:
    """The inputs that options name, and those of forward that files may fill."""
    given = [name for name in dict.fromkeys([*shapes, *named]) if name]
    own = set(given) <= set(parameters)
    # An unnamed shape is for an input that another option names, or else forward's first free one.
    if own and from_files:
        candidates = [*parameters, "x"]
    else:
        candidates = [*given, *(parameters if given and own else ()), "x"]
    unnamed = next((name for name in candidates if name not in shapes), "input")
    slots = {
        name or unnamed: feeds.Slot(tuple(shape), np.dtype(types[name]) if name in types else None)
        for name, shape in shapes.items()
    }
    for slot in slots.values():
        if math.prod(slot.shape or ()) > MAX_ELEMENTS:
            raise InputError(
                f"{spell(slot.shape or ())} exceeds the limit of {MAX_ELEMENTS:,} elements.",
                "Use a smaller batch or image.",
            )
    if not from_files:
        return slots
    order = (parameters or ["x"]) if own else dict.fromkeys([*slots, *given])
    return {name: slots.get(name, feeds.Slot()) for name in order}


def _tensors(
    arrays: Mapping[str, np.ndarray], slots: Mapping[str, feeds.Slot]
) -> dict[str, Tensor]:
    """One example, in the order of `slots`. Integers keep their type, and floats become FP32."""
    tensors = {}
    for name in dict.fromkeys([*slots, *arrays]):
        if name in arrays:
            tensor = torch.from_numpy(arrays[name])
            tensors[name] = tensor.float() if tensor.is_floating_point() else tensor
        elif (shape := slots[name].shape) is not None:
            tensors[name] = _example(name, shape, slots[name].dtype)
    return tensors


def _example(name: str, shape: Shape, dtype: np.dtype | None) -> Tensor:
    """Seeded values of a type. Integers are 0 or 1, which index any table; bytes are pixels."""
    generator = torch.Generator().manual_seed(0)
    values = models.example_input(name, tuple(shape), generator)
    values = torch.randn(*shape, generator=generator) if values is None else values
    if dtype is None:
        return values
    if dtype.kind != "f" and values.is_floating_point():
        values = torch.randint(256 if dtype == np.uint8 else 2, shape, generator=generator)
    return values.to(getattr(torch, dtype.name))
