"""What each framework knows about its models. General code reaches it only through this module.

A framework is a module or a package in this folder, which is found by being there. It defines any
of the functions below, under the same name and with the same parameters. A hook returns None, or
yields nothing, for a model that is not its own, and the first answer counts.

`rewrite` imports every framework and needs no torch, so torch and the framework's own package are
imported inside the hooks. A package may keep the hooks from `network` on in a submodule `patches`,
which only an export imports. Two constants change which framework is asked: `ASK_LAST = True`, and
`SETTINGS`, the names of the detector settings with which a user picks this one.
"""

from __future__ import annotations

import pkgutil
from contextlib import nullcontext
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Iterable, Iterator, Mapping

from trt_deform.errors import InputError
from trt_deform.files import PathLike
from trt_deform.formats import detector
from trt_deform_export.graph.detector.source import Fields, Source
from trt_deform_export.graph.ir.metadata import recorded_preprocessing

if TYPE_CHECKING:
    import onnx
    from torch import Generator, Tensor, nn

    from trt_deform_export.patching.swap import Call, Patch
    from trt_deform_export.tracing.dynamic_axes import Axes


def load(spec: str, weights: PathLike | None, key: str | None) -> object | None:
    """The model that a command line names, with its weights."""
    return _first("load", spec, weights, key)


def restore(contents: Any, path: Path, key: str | None) -> object | None:
    """The model that a checkpoint describes, from its `loading.checkpoint.Contents`."""
    return _first("restore", contents, path, key, among=_frameworks(patches=False))


def weights_key(has: Callable[[str], bool]) -> str | None:
    """Which weights the framework's inference takes, from a checkpoint that `has` certain keys."""
    return _first("weights_key", has, among=_frameworks(patches=False))


def example_input(name: str, shape: tuple[int, ...], generator: Generator) -> Tensor | None:
    """Valid values for an input of this name, where noise will not do."""
    return _first("example_input", name, shape, generator)


def of_model(model: object, given: Fields) -> Source:
    """How to prepare images for `model` and read its outputs. `given` are the user's settings."""
    return _first("of_model", model, given, among=_picked_by(given)) or Source()


def of_file(model: onnx.ModelProto, path: PathLike, given: Fields) -> Source:
    """The same for an ONNX file, from its metadata or the files beside it."""
    if any(entry.key == detector.KEY for entry in model.metadata_props):
        raise InputError("The file is a whole detector already.", "Start from the network alone.")
    source = _first("of_file", model, Path(path), given, among=_picked_by(given)) or Source()
    if "mean" not in source.fields and (ours := recorded_preprocessing(model, path)):
        mean, std = ([*values] * (3 // len(values)) for values in (ours.mean, ours.std))
        source.fields.update(mean=mean, std=std, network_order="bgr" if ours.bgr else "rgb")
    return source


def network(model: object, whole: bool = False) -> Any:
    """The module to export for the user's object. `whole` is set for a whole detector."""
    found = _first("network", model, whole)
    return model if found is None else found


def wrapped(model: nn.Module, example_inputs: object) -> nn.Module:
    """`model` in a wrapper, if its forward needs more than these inputs."""
    found = _first("wrapped", model, example_inputs)
    return model if found is None else found


def argument(value: object, name: object) -> object:
    """An example's argument, with arrays for numbers that must be graph inputs. Or as it is."""
    for hook in _hooks("argument"):  # each gets what the one before returned
        value = hook(value, name)
    return value


class ExtraInputs:
    """Tensors that a model computes in a way that ONNX cannot, and that become graph inputs."""

    #: Those that the model computed in its last run, by name.
    made: Mapping[str, Tensor] = {}

    def axes(self, axes: Axes) -> Axes:
        """Their dynamic axes, given those of the model's own inputs."""
        return {}

    def given(self, tensors: list[Tensor]) -> ContextManager[None]:
        """Have the model use `tensors`. If there are none, it computes them and sets `made`."""
        return nullcontext()


def extra_inputs(model: nn.Module) -> ExtraInputs:
    return _first("extra_inputs", model) or ExtraInputs()


def predictions(result: object, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """The outputs to export by default, of all the tensors in what the model returned."""
    return _first("predictions", result, outputs) or outputs


def replacements() -> Iterator[tuple[str, Call]]:
    """More entries for `patching.catalog`: the name of a deformable call, and its replacement."""
    return _all("replacements")


def export_patches(model: nn.Module) -> Iterator[Patch]:
    """Context managers that hold for the whole export, from before `model.eval()`."""
    return _all("export_patches", model)


def run_patches(model: nn.Module) -> Iterator[Patch]:
    """Those that hold in each run: the trace, and the eager runs that it is checked against."""
    return _all("run_patches", model)


def trace_patches(model: nn.Module, resizable: bool) -> Iterator[Patch]:
    """Those that hold in the trace alone. `resizable` is set if an image's size is dynamic."""
    return _all("trace_patches", model, resizable)


def is_harmless(module: str, code: str) -> bool:
    """Whether what this line of that Python module bakes in can never make the graph wrong."""
    return any(hook(module, code) for hook in _hooks("is_harmless"))


@lru_cache(None)
def _frameworks(patches: bool) -> list[ModuleType]:
    found = []
    for _, name, is_package in pkgutil.iter_modules(__path__, f"{__name__}."):
        found.append(import_module(name))
        if patches and is_package and find_spec(f"{name}.patches"):
            found.append(import_module(f"{name}.patches"))
    return sorted(found, key=lambda each: getattr(each, "ASK_LAST", False))


def _picked_by(given: Fields) -> list[ModuleType]:
    stated = {name for name, value in given.items() if value is not None}
    frameworks = _frameworks(patches=False)
    return [f for f in frameworks if stated & set(getattr(f, "SETTINGS", ()))] or frameworks


def _hooks(name: str, among: Iterable[ModuleType] = ()) -> list[Call]:
    return [vars(each)[name] for each in among or _frameworks(patches=True) if name in vars(each)]


def _first(name: str, *arguments: object, among: Iterable[ModuleType] = ()) -> Any:
    answers = (hook(*arguments) for hook in _hooks(name, among))
    return next((answer for answer in answers if answer is not None), None)


def _all(name: str, *arguments: object) -> Iterator[Any]:
    return (each for hook in _hooks(name) for each in hook(*arguments))
