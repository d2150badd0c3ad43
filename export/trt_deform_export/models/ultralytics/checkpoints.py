"""The model in one of ultralytics' checkpoints, as its `predict` would run it.

Its layers are rebuilt one by one, and its YAML is not read. Ultralytics evaluates parts of that,
and it often describes another network: fine-tuning to other classes keeps the first head's widths.
A constructor would also download backbones, and call a fork's CUDA operators.
"""

from __future__ import annotations

import os
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

from torch import nn

from trt_deform.errors import InputError, raise_if_exhausted
from trt_deform_export.loading import layers
from trt_deform_export.loading.checkpoint import member
from trt_deform_export.loading.unpickling import Inert
from trt_deform_export.loading.weights import listed
from trt_deform_export.patching.introspection import is_a

_PACKAGE = "ultralytics"
#: All that a checkpoint can cause to be imported. A fork's own layers come with its package.
_LIBRARIES = (
    *("torch.nn.modules", "torchvision.ops", "torchvision.models"),
    *("timm.layers", "timm.models", "mmcv.ops", "mmcv.cnn"),
)
#: These modules are no layers: they load files.
_LOADERS = ("ultralytics.nn.autobackend", "ultralytics.nn.backends", "ultralytics.nn.text_model")
_RENAMED = {
    "ultralytics.nn.modules.block.Silence": "torch.nn.modules.linear.Identity",
    "ultralytics.nn.tasks.YOLOv10DetectionModel": "ultralytics.nn.tasks.DetectionModel",
}
_NOT_IN_FORWARD = ("args", "yaml", "pt_path", "criterion", "transforms", "clip_model")
_MOST_CHANNELS = 4096
_REMEDY = (
    "Install the fork or release of ultralytics that trained it, or export in that fork's folder. "
    "If your own code makes the layer, and you trust the file, write a function that returns "
    "`YOLO(path)`, and name that as file.py:function."
)


def restore(root: object, path: Path, key: str | None) -> nn.Module | None:
    sets = {name: x for name in ("ema", "model") if _is_module(x := member(root, name))}
    sets = {".": root} if _is_module(root) else sets
    records: list[Any] = [*sets.values()]
    if records and records[0].origin.startswith("models.yolo."):
        raise InputError(
            f"{path} is from the repository of YOLOv5 or of a fork, which is no package.",
            "Write an ONNX file with its export.py, and give that to `trt-deform rewrite`.",
        )
    options = member(root, "train_args")
    if not records or (options is None and not records[0].origin.startswith(f"{_PACKAGE}.")):
        return None
    if key is not None and key not in sets:
        raise InputError(
            f"{path} has no model under {key!r}.", f"Give --weights-key one of {listed([*sets])}."
        )
    if member(root, "modelopt"):
        raise InputError(
            f"{path} was trained with quantization, whose layers only ultralytics can put back.",
            "Export it to ONNX with ultralytics, and give that file to `trt-deform rewrite`.",
        )
    record = _network(sets[key] if key else records[0])
    classes = partial(_layer_class, _homes_of_layers(path))
    model = layers.rebuild(record, classes, path, _REMEDY, _NOT_IN_FORWARD)
    if unknown := layers.unknown_parts(model, _PACKAGE):
        raise InputError(
            f"{path} has weights that the installed ultralytics would not use: {listed(unknown)}.",
            _REMEDY,
        )
    if not is_a(model, _PACKAGE, "BaseModel"):
        raise InputError(f"{path} holds a {record.origin}, which is no whole model.", _REMEDY)
    description = record.attributes.get("yaml")
    channels = member(description, "channels") or member(description, "ch")
    model.yaml = {"channels": channels if channels in range(1, _MOST_CHANNELS) else 3}
    model.args = {"imgsz": member(options, "imgsz")}
    try:
        return _for_inference(model)
    except Exception as error:  # the package's code, on layers of another release
        raise_if_exhausted(error, f"Cannot load {path}")
        cause = f"The installed ultralytics cannot use {path}: {type(error).__name__}: {error}"
        raise InputError(cause, _REMEDY) from error


def _is_module(value: object) -> bool:
    return isinstance(value, Inert) and value.is_module


def _network(record: Any) -> Inert:
    """The student of a distillation, or what a `YOLO` object or DataParallel holds."""
    parts = record.attributes["_modules"]
    names = ("student_model", *(() if "yaml" in record.attributes else ("module", "model")))
    return next((parts[name] for name in names if _is_module(parts.get(name))), record)


def _homes_of_layers(path: Path) -> tuple[str, ...]:
    """Its own layers' package, and each other that its code takes a layer from."""
    try:
        with mock.patch.dict(os.environ, YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false"):
            import_module(f"{_PACKAGE}.nn.tasks")
    except Exception as error:  # a fork imports all that any of its blocks needs
        raise_if_exhausted(error, f"Cannot load {path}")
        raise InputError(
            f"{path} needs ultralytics, which cannot be imported: {type(error).__name__}: {error}.",
            "Run `pip install ultralytics`, or install the fork that trained it and what it needs.",
        ) from error
    own = [m for name, m in [*sys.modules.items()] if name.startswith(f"{_PACKAGE}.nn.")]
    used = {x.__module__.partition(".")[0] for m in own for x in vars(m).values() if _is_layer(x)}
    return (f"{_PACKAGE}.nn", *_LIBRARIES, *used - {_PACKAGE, "torch"})


def _is_layer(value: object) -> bool:
    return isinstance(value, type) and nn.Module in value.__mro__


def _layer_class(homes: tuple[str, ...], origin: str) -> type[nn.Module] | None:
    def home(module: str, among: tuple[str, ...]) -> str:
        return next((each for each in among if f"{module}.".startswith(f"{each}.")), "")

    module, _, name = origin.rpartition(".")
    try:
        import_module(home(module, _LIBRARIES) or _PACKAGE)
    except ImportError:
        return None
    found: Any = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if found is None and origin in _RENAMED:
        return _layer_class(homes, _RENAMED[origin])
    offered = _is_layer(found) and home(found.__module__, homes)
    return found if offered and not home(found.__module__, _LOADERS) else None


def _for_inference(model: Any) -> nn.Module:
    """With the head that `predict` takes, and the outputs of the package's own ONNX files."""
    head = model.model[-1]
    vars(head).pop("_end2end", None)  # as the last validation left it
    model.float().eval().fuse(verbose=False)
    head.export, head.format = True, None
    if hasattr(head, "strides"):
        head.dynamic = True  # or it keeps the anchors of the last size that it saw
    return model
