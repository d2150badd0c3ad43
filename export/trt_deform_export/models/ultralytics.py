"""Ultralytics' YOLO and RT-DETR, and its forks: their models, and the ONNX files they write."""

from __future__ import annotations

import ast
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Callable, Iterator, Mapping, Sequence
from unittest import mock

import numpy as np

from trt_deform.errors import InputError
from trt_deform.formats import class_names
from trt_deform_export.graph.detector.source import CheckFrame, Fields, Prediction, Source
from trt_deform_export.patching.introspection import is_a, within

if TYPE_CHECKING:
    import onnx
    from torch import nn

    from trt_deform_export.patching.swap import Patch

_PACKAGE = "ultralytics"
#: The task of each kind of head that gives more than upright boxes.
_TASKS = {"Segment": "segment", "Pose": "pose", "OBB": "obb", "Classify": "classify"}
#: What `predict` uses unless the checkpoint names another size.
_SIZE = 640


def weights_key(has: Callable[[str], bool]) -> str | None:
    return "ema" if has("train_args") and has("ema") else None


def network(model: Any, whole: bool) -> nn.Module | None:
    """A `YOLO` object is a module too, but its forward is `predict`, and its `train` trains."""
    if not is_a(model, _PACKAGE, "Model"):
        return None
    if not is_a(model.model, "torch", "Module"):
        raise InputError(
            f"This {type(model).__name__} object holds the exported file {model.model}.",
            "Make it from the .pt file; or give an ONNX file to `trt-deform rewrite`.",
        )
    return model.model


def export_patches(model: nn.Module) -> Iterator[Patch]:
    """A wrapper's `eval` calls each child's `train`, with which a `YOLO` would start training."""
    from torch import nn

    for each in within(model, _PACKAGE, "Model"):
        yield mock.patch.dict(vars(each), train=partial(nn.Module.train, each))


def of_model(model: object, given: Fields) -> Source | None:
    inner = next(within(model, _PACKAGE, "BaseModel"), None)
    if inner is None:
        return None
    head, options = inner.model[-1], getattr(inner, "args", None) or {}
    options = options if isinstance(options, Mapping) else vars(options)
    task = next((task for name, task in _TASKS.items() if is_a(head, _PACKAGE, name)), "detect")
    names = getattr(inner, "names", None) or range(head.nc)
    is_detr, final = "DETR" in type(head).__name__, bool(getattr(head, "end2end", False))
    stride = int(max(getattr(inner, "stride", [32])))
    size = -(-np.broadcast_to(options.get("imgsz") or _SIZE, 2) // stride) * stride
    return _source(task, names, size.tolist(), is_detr, final)


def of_file(model: onnx.ModelProto, path: Path, given: Fields) -> Source | None:
    notes = {entry.key: entry.value for entry in model.metadata_props}
    try:
        names, size, options = (
            ast.literal_eval(notes.get(key, "None")) for key in ("names", "imgsz", "args")
        )
        if not isinstance(names, dict):
            return None
        final = notes.get("end2end") == "True" or bool((options or {}).get("nms"))
    except (ValueError, SyntaxError, TypeError, AttributeError, RecursionError):
        return None  # another program's notes of those names
    kind = notes.get("head") or notes.get("description", "")
    source = _source(notes.get("task", "detect"), names, size, "detr" in kind.lower(), final)
    if "task" not in notes:  # YOLOv5's own repository, whose rows have an objectness
        source.heads, source.predict = ("yolo", "yolov5"), None
        source.fields.update(iou=0.45)
    elif "end2end" not in notes and not final and source.heads == ("yolo",):
        source.heads = ("yolo", "yolo-end2end")  # releases that did not note it
    return source


def _source(
    task: str, names: Any, size: Sequence[int] | None, is_detr: bool, final: bool
) -> Source:
    if task != "detect":
        raise InputError(
            f"This is an ultralytics model for the task {task!r}, and a whole detector gives only "
            "upright boxes.",
            "Convert it without the detector's options, to get its raw outputs.",
        )
    classes = class_names.by_number(names if isinstance(names, Mapping) else dict(enumerate(names)))
    fields: Fields = {"classes": classes, "mean": [0] * 3, "std": [1] * 3, "antialias": False}
    fields.update({"size": tuple(size)} if size else {})
    if is_detr:
        heads: tuple[str, ...] = ("detr", "detr-end2end")
        fields.update(resize="stretch", clip=False)
    else:
        heads = ("yolo-end2end",) if final else ("yolo",)
        fields.update(resize="letterbox", fill=114)
    installed = find_spec(_PACKAGE) and find_spec("torch")
    predict = partial(_predict, is_detr) if installed else None
    return Source(_PACKAGE, fields, heads, training_outputs=r"output_1(_.*)?", predict=predict)


def _predict(is_detr: bool, check: CheckFrame) -> Prediction:
    """What its predictor does, without the set-up that copies the model and picks a GPU."""
    import torch
    from ultralytics.models.rtdetr import RTDETRPredictor
    from ultralytics.models.yolo.detect import DetectionPredictor

    options = {"conf": check.config.threshold, "rect": False, "save": False, "verbose": False}
    predictor: Any = (RTDETRPredictor if is_detr else DetectionPredictor)(overrides=options)
    predictor.model = SimpleNamespace(
        names=dict(enumerate(check.config.classes)),
        end2end=check.config.head.endswith("end2end"),
        fp16=False,
        stride=32,
    )
    predictor.imgsz, predictor.device = list(check.config.size), torch.device("cpu")
    predictor.batch = [[""]]
    frames = [np.ascontiguousarray(check.frame[..., ::-1])]
    image = predictor.preprocess(frames)
    if check.config.head == "detr":  # the table of earlier releases, which chose their own way
        return Prediction(image[0], None)
    inner = next(within(check.model, _PACKAGE, "BaseModel"), None)
    table = inner(torch.from_numpy(check.image)) if inner else torch.tensor(check.outputs[0])
    boxes = predictor.postprocess(table, image, frames)[0].boxes
    return Prediction(image[0], (boxes.xyxy, boxes.conf, boxes.cls))
