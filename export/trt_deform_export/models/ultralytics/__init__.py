"""Ultralytics' YOLO and RT-DETR, and its forks: their models, checkpoints and ONNX files."""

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
from trt_deform_export.graph.detector.source import (
    CheckFrame,
    Fields,
    Prediction,
    Source,
    unsupported,
)
from trt_deform_export.patching.introspection import is_a, within

if TYPE_CHECKING:
    import onnx
    from torch import nn

    from trt_deform_export.loading.checkpoint import Contents
    from trt_deform_export.patching.swap import Patch

_PACKAGE = "ultralytics"
#: A head's task, by its class or an attribute: a fork's heads often derive from none of these.
_HEADS = {"Classify": "classify", "SemanticSegment": "semantic", "Depth": "depth"}
_ATTRIBUTES = {"ne": "obb", "proto": "segment", "kpt_shape": "pose"}
_RESULTS = {
    "obb": "rotated boxes",
    "classify": "a classifier's scores",
    "semantic": "a semantic map",
    "depth": "a depth map",
}
#: What `predict` uses unless the checkpoint names another size.
_SIZE = 640


def restore(contents: Contents, path: Path, key: str | None) -> nn.Module | None:
    from . import checkpoints

    return checkpoints.restore(contents.root, path, key)


def weights_key(has: Callable[[str], bool]) -> str | None:
    return "ema" if has("train_args") and has("ema") else None


def network(model: Any, whole: bool) -> nn.Module | None:
    """A `YOLO` object is a module too, but its forward is `predict`, and its `train` trains."""
    if whole and (inner := _inner(model)) is not None:
        _check_whole(_task(inner.model[-1]), _channels(inner))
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


def trace_patches(model: nn.Module, resizable: bool) -> Iterator[Patch]:
    """Unless it is being exported, a pose head decodes by strided assignments: three scatters."""

    def decode(head: Any, *arguments: object) -> object:
        with mock.patch.dict(vars(head), export=True, format=None):
            return type(head).kpts_decode(head, *arguments)

    for head in within(model, _PACKAGE, "Pose"):
        yield mock.patch.dict(vars(head), kpts_decode=partial(decode, head))


def of_model(model: object, given: Fields) -> Source | None:
    if (inner := _inner(model)) is None:
        return None
    head, options = inner.model[-1], getattr(inner, "args", None) or {}
    options = options if isinstance(options, Mapping) else vars(options)
    names = getattr(inner, "names", None) or range(head.nc)
    is_detr, final = "DETR" in type(head).__name__, bool(getattr(head, "end2end", False))
    stride, trained = int(max(getattr(inner, "stride", [32]))), options.get("imgsz") or _SIZE
    try:
        size = [-(-int(side) // stride) * stride for side in np.broadcast_to(trained, 2)]
    except (ValueError, TypeError, OverflowError) as error:
        cause = f"The model's training size, imgsz={trained!r}, is no height and width."
        raise InputError(cause, "Correct it in the checkpoint's train_args.") from error
    source = _source(_task(head), names, size, is_detr, final, getattr(head, "kpt_shape", None))
    source.fields.update(mean=[0] * _channels(inner), std=[1] * _channels(inner))
    return source


def of_file(model: onnx.ModelProto, path: Path, given: Fields) -> Source | None:
    notes = {entry.key: entry.value for entry in model.metadata_props}
    try:
        names, size, options, points, channels = (
            ast.literal_eval(notes.get(key, "None"))
            for key in ("names", "imgsz", "args", "kpt_shape", "channels")
        )
        if not isinstance(names, dict):
            return None
        final = notes.get("end2end") == "True" or bool((options or {}).get("nms"))
    except (ValueError, SyntaxError, TypeError, AttributeError, RecursionError):
        return None  # another program's notes of those names
    kind, task = notes.get("head") or notes.get("description", ""), notes.get("task", "detect")
    _check_whole(task, channels or 3)
    source = _source(task, names, size, "detr" in kind.lower(), final, points)
    if "task" not in notes:  # YOLOv5's own repository, whose rows have an objectness
        source.heads, source.predict = ("yolo", "yolov5"), None
        source.fields.update(iou=0.45)
    elif "end2end" not in notes and not final and source.heads == ("yolo",):
        source.heads = ("yolo", "yolo-end2end")  # releases that did not note it
    return source


def _inner(model: object) -> Any:
    return next(within(model, _PACKAGE, "BaseModel"), None)


def _task(head: object) -> str:
    tasks = [task for name, task in _HEADS.items() if is_a(head, _PACKAGE, name)]
    tasks += [task for name, task in _ATTRIBUTES.items() if hasattr(head, name)]
    return next(iter(tasks), "detect")


def _channels(inner: Any) -> int:
    description = getattr(inner, "yaml", {})
    return description.get("channels") or description.get("ch") or 3


def _check_whole(task: str, channels: object) -> None:
    if task not in ("detect", "segment", "pose"):
        raise unsupported(_RESULTS.get(task, f"the results of ultralytics' task {task!r}"))
    if channels != 3:
        raise InputError(
            f"This network takes images of {channels} channels, and a whole detector's have 3.",
            "Convert it without --detector, and get its raw outputs from trt_deform.Engine.",
        )


def _source(
    task: str, names: Any, size: Sequence[int] | None, is_detr: bool, final: bool, points: Any
) -> Source:
    classes = class_names.by_number(names if isinstance(names, Mapping) else dict(enumerate(names)))
    fields: Fields = {"classes": classes, "mean": [0] * 3, "std": [1] * 3, "antialias": False}
    fields.update({"size": tuple(size)} if size else {})
    if is_detr:
        heads: tuple[str, ...] = ("detr", "detr-end2end")
        fields.update(resize="stretch", clip=False)
    else:
        heads = ("yolo-end2end",) if final else ("yolo",)
        fields.update(resize="letterbox", fill=114)
    source = Source(_PACKAGE, fields, heads, training_outputs=r"output_1(_.*)?")
    if task == "segment":
        fields["masks"], source.extras = {"crop": True, "drop_empty": True}, {"masks": ""}
        source.training_outputs = r"output_1_(?!2$).*"  # before 8.4, the third is the prototypes
    if task == "pose":
        if np.shape(points) != (2,) or points[1] not in (2, 3) or not isinstance(points[0], int):
            raise InputError(
                f"This pose model's kpt_shape is {points}, not a number of keypoints and 2 or 3.",
                "Export its checkpoint instead, or write the file again with ultralytics.",
            )
        source.extras = {"keypoints": tuple(points)}
    if _has_predictors() and find_spec("torch"):
        source.predict = partial(_predict, "rtdetr" if is_detr else task, points)
    return source


def _has_predictors() -> bool:
    """Early releases of 8.0, and the forks of those, have other ones in `ultralytics.yolo`."""
    homes = getattr(find_spec(_PACKAGE), "submodule_search_locations", None) or ()
    return any(Path(home, "engine").is_dir() for home in homes)


def _predict(task: str, points: object, check: CheckFrame) -> Prediction:
    """What its predictor does, without the set-up that copies the model and picks a GPU."""
    import torch
    from ultralytics.engine import results
    from ultralytics.models import rtdetr, yolo

    boxes_alone = task == "segment" and "masks" not in check.extras  # as --outputs can ask
    kind = {
        "rtdetr": rtdetr.RTDETRPredictor,
        "detect": yolo.detect.DetectionPredictor,
        "segment": yolo.segment.SegmentationPredictor,
        "pose": yolo.pose.PosePredictor,
    }["detect" if boxes_alone else task]
    options = {"conf": check.config.threshold, "rect": False, "save": False, "verbose": False}
    predictor: Any = kind(overrides={**options, "retina_masks": True})  # in the frame's pixels
    predictor.model = SimpleNamespace(
        names=dict(enumerate(check.config.classes)),
        end2end=check.config.head.endswith("end2end"),
        kpt_shape=points,
        fp16=False,
        pt=False,  # or earlier releases leave out the bars
        stride=32,
    )
    predictor.imgsz, predictor.device = list(check.config.size), torch.device("cpu")
    predictor.batch = [[""]]
    frames = [np.ascontiguousarray(check.frame[..., ::-1])]
    image = predictor.preprocess(frames)
    if check.config.head == "detr":  # the table of earlier releases, which chose their own way
        return Prediction(image[0], None)
    if boxes_alone:
        table = torch.tensor(check.outputs[0])
        final = predictor.model.end2end
        outputs: Any = table[..., :6] if final else table[:, : 4 + len(check.config.classes)]
    elif (inner := _inner(check.model)) is not None:
        outputs = inner(torch.from_numpy(check.image))
    else:
        outputs = torch.tensor(check.outputs[0])
        outputs = [outputs, torch.tensor(check.extras["masks"])] if task == "segment" else outputs
    # Earlier releases round a pose's box, and move keypoints of little confidence to (0, 0).
    unrounded = mock.patch.object(torch.Tensor, "round", lambda boxes: boxes)
    with mock.patch.object(results, "Keypoints", results.BaseTensor), unrounded:
        (found,) = predictor.postprocess(outputs, image, frames)
    masks, keypoints = (getattr(part, "data", None) for part in (found.masks, found.keypoints))
    bars = check.config.preprocess.placement(*check.frame.shape[:2])[:4]
    if masks is not None and np.mod(bars, 4).any() and not _cuts_bars_exactly():
        masks = None
    rows = found.boxes.xyxy, found.boxes.conf, found.boxes.cls
    return Prediction(image[0], rows, masks, keypoints)


def _cuts_bars_exactly() -> bool:
    """Earlier releases cut whole cells off the prototypes, which shifts masks by some pixels."""
    import torch
    from ultralytics.utils.ops import process_mask_native

    ramp, box = torch.arange(-0.5, 3).view(1, 4, 1).repeat(1, 1, 4), torch.tensor([[0, 0, 16, 10]])
    mask = process_mask_native(ramp, torch.ones(1, 1), box, (10, 16))
    return mask[0, :2, 0].tolist() == [0, 1]
