"""What each framework knows about its models. General code reaches them only through this module.

A framework is one module here, named in `_FRAMEWORKS`, with any of these functions. Each returns
None for what is not its own. It imports its package, and torch, only once it has met its own.

| Function | Gives |
| --- | --- |
| `load(spec, weights, key)` | the model that a command line names |
| `network(model, whole)` | the module to export, where the user's object is not that itself |
| `patched(model)` | a context in which the module can be traced |
| `of_model(model, given)` | the `Source` of the user's object; `given` are the user's settings |
| `of_file(model, path, given)` | the `Source` of an ONNX file that the package wrote |
"""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Iterator, Sequence

from trt_deform.errors import InputError
from trt_deform.files import PathLike
from trt_deform.formats import detector
from trt_deform_export.graph.detector.source import Fields, Source
from trt_deform_export.graph.ir.metadata import recorded_preprocessing

from . import huggingface, mmdet, rfdetr, ultralytics

if TYPE_CHECKING:
    import onnx
    from torch import nn

# Hugging Face comes last: any name may be one of its hub, and its files may lie beside any other.
_FRAMEWORKS = (ultralytics, rfdetr, mmdet, huggingface)


def load(spec: str, weights: PathLike | None, key: str | None) -> object | None:
    """The model that `spec` names, with its weights; None if it is no framework's."""
    return _first(_FRAMEWORKS, "load", spec, weights, key)


def network(model: object, whole: bool = False) -> Any:
    """The module to export for `model`. `whole` is set if it is to become a whole detector."""
    found = _first(_FRAMEWORKS, "network", model, whole)
    return model if found is None else found


@contextmanager
def patched(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for framework in _FRAMEWORKS:
            if hasattr(framework, "patched"):
                stack.enter_context(framework.patched(model))
        yield


def of_model(model: object, given: Fields) -> Source:
    """What the framework of `model`, or of a model inside it, says about how to use it."""
    return _first(_asked(given), "of_model", model, given) or Source()


def of_file(model: onnx.ModelProto, path: PathLike, given: Fields) -> Source:
    """What an ONNX file's metadata, or the files beside it, say about how to use it."""
    if any(entry.key == detector.KEY for entry in model.metadata_props):
        raise InputError("The file is a whole detector already.", "Start from the bare network.")
    source: Source = _first(_asked(given), "of_file", model, Path(path), given) or Source()
    if "mean" not in source.fields and (ours := recorded_preprocessing(model, path)):
        mean, std = ([*values] * (3 // len(values)) for values in (ours.mean, ours.std))
        source.fields.update(mean=mean, std=std, network_order="bgr" if ours.bgr else "rgb")
    return source


def _asked(given: Fields) -> Sequence[ModuleType]:
    return [huggingface] if given.get("preprocessor") is not None else _FRAMEWORKS


def _first(frameworks: Sequence[ModuleType], function: str, *arguments: object) -> Any:
    answers = (
        getattr(each, function)(*arguments) for each in frameworks if hasattr(each, function)
    )
    return next((answer for answer in answers if answer is not None), None)
