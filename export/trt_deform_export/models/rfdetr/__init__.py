"""Roboflow's rfdetr package: its `RFDETR` objects, their networks, checkpoints and ONNX files."""

from __future__ import annotations

import json
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Mapping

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

_PACKAGE = "rfdetr"
#: Where its ONNX files have their metadata, as JSON.
_KEY = "rfdetr_inference"
_ROLES, _MASKS = ("pred_logits", "pred_boxes"), "pred_masks"
_KEYPOINTS = "keypoints that depend on a box's class and change its score"


def restore(contents: Contents, path: Path, key: str | None) -> object | None:
    from . import checkpoints

    if (model := checkpoints.restore(contents, path, key)) is not None:
        model.model.model.register_forward_hook(_without_training_outputs)
    return model


def _without_training_outputs(_: object, __: object, outputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in outputs.items() if name.startswith("pred_")}


def network(model: Any, whole: bool) -> nn.Module | None:
    """An `RFDETR` object is no module: it holds one, beside its pre- and postprocessing."""
    if whole and getattr(_inner(model), "use_grouppose_keypoints", False):
        raise unsupported(_KEYPOINTS)
    if not is_a(model, _PACKAGE, "RFDETR"):
        return None
    if model.model.model is None:
        raise InputError(
            "This RFDETR object was optimised for inference in place, and has lost its network.",
            "Load it again, and export it before optimising it.",
        )
    return model.model.model


def of_model(model: Any, given: Fields) -> Source | None:
    masks = None if getattr(_inner(model), "segmentation_head", None) is None else _MASKS
    if is_a(model, _PACKAGE, "RFDETR"):
        from rfdetr.utilities.class_names import prediction_labels

        side, most = model.model.resolution, model.model.postprocess.num_select
        source = _source(model.means, model.stds, masks, size=(side, side), max_detections=most)
        labels = prediction_labels(model)
        source.fields["classes"] = _names(labels.class_id_to_name, labels.num_classes)
        source.predict = partial(_predict, model)
        return source
    if _inner(model) is None:
        return None
    from rfdetr.detr import RFDETR

    source = _source(RFDETR.means, RFDETR.stds, masks)
    source.predict = _decode
    return source


def of_file(model: onnx.ModelProto, path: Path, given: Fields) -> Source | None:
    stored = next((entry.value for entry in model.metadata_props if entry.key == _KEY), None)
    if stored is None:
        return None
    try:
        notes = json.loads(stored)
        if notes["schema_version"] != 1:
            raise ValueError(
                f"it is of version {notes['schema_version']}, and this release reads 1"
            )
        if "pred_keypoints" in notes["outputs"]:
            raise unsupported(_KEYPOINTS)
        source = _source(
            notes["means"],
            notes["stds"],
            notes["outputs"].get(_MASKS),
            size=tuple(notes["input_shape"][2:]),
            scale=notes["pixel_scale"],
            antialias=notes["resize_antialias"],
            network_order=notes["channel_order"].lower(),
            classes=_names(notes["class_id_to_name"], notes["num_classes"]),
            max_detections=notes["num_select"],
        )
        if notes["outputs"].keys() >= set(_ROLES):
            source.outputs = [notes["outputs"][role] for role in _ROLES]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(
            f"rfdetr's metadata in {path} cannot be read: {type(error).__name__}: {error}.",
            "Export the file again with rfdetr, or upgrade trt-deform.",
        ) from error
    if find_spec(_PACKAGE):
        source.predict = partial(_predict_from_file, path)
    return source


def _inner(model: Any) -> Any:
    held = model.model.model if is_a(model, _PACKAGE, "RFDETR") else model
    return next(within(held, _PACKAGE, "LWDETR"), None)


def _source(mean: Any, std: Any, masks: str | None, **more: object) -> Source:
    fields = {"mean": list(mean), "std": list(std), "resize": "stretch", "antialias": False, **more}
    training = r"(aux|enc)_outputs_.*"
    source = Source(_PACKAGE, fields, ("detr",), training_outputs=training, spare_label=True)
    source.clamps_sizes = True
    if masks:
        fields["masks"], source.extras = {}, {"masks": masks}
    return source


def _names(by_label: Mapping[Any, str], count: int) -> list[str]:
    """COCO's labels have gaps, and the head has one more than `count`."""
    names = class_names.by_number(by_label)
    return names + [str(label) for label in range(len(names), count)]


def _predict(model: Any, check: CheckFrame) -> Prediction:
    """It resizes in floating point, so its whole prediction can be compared as it is."""
    shape = check.config.size if check.resized else None
    found = model.predict(check.frame, threshold=check.config.threshold, shape=shape)
    return Prediction(None, (found.xyxy, found.confidence, found.class_id), found.mask)


def _predict_from_file(path: Path, check: CheckFrame) -> Prediction:
    from rfdetr.inference import RFDETRInference

    return _predict(RFDETRInference(path, device="cpu"), check)


def _decode(check: CheckFrame) -> Prediction:
    """For a network without its `RFDETR` object, which has the code for the image."""
    import torch
    from rfdetr.models.postprocess import PostProcess

    outputs = dict(zip(_ROLES, map(torch.tensor, check.outputs)))
    outputs.update({_MASKS: torch.tensor(check.extras["masks"])} if "masks" in check.extras else {})
    (found,) = PostProcess(check.config.max_detections)(
        outputs, torch.tensor([check.frame.shape[:2]])
    )
    masks = found["masks"][:, 0] if "masks" in found else None
    return Prediction(None, (found["boxes"], found["scores"], found["labels"]), masks)
