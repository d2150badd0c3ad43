"""Roboflow's rfdetr package: its `RFDETR` objects, their networks, and the ONNX files it writes."""

from __future__ import annotations

import json
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Mapping

from trt_deform.errors import InputError
from trt_deform.formats import class_names
from trt_deform_export.graph.detector.source import CheckFrame, Fields, Prediction, Source
from trt_deform_export.patching.introspection import is_a, within

if TYPE_CHECKING:
    import onnx
    from torch import nn

_PACKAGE = "rfdetr"
#: Where its ONNX files have their metadata, as JSON.
_KEY = "rfdetr_inference"
_ROLES = ("pred_logits", "pred_boxes")


def network(model: Any, whole: bool) -> nn.Module | None:
    """An `RFDETR` object is no module: it holds one, beside its pre- and postprocessing."""
    if not is_a(model, _PACKAGE, "RFDETR"):
        return None
    if model.model.model is None:
        raise InputError(
            "This RFDETR object was optimised for inference in place, and has lost its network.",
            "Load it again, and export it before optimising it.",
        )
    return model.model.model


def of_model(model: Any, given: Fields) -> Source | None:
    if is_a(model, _PACKAGE, "RFDETR"):
        from rfdetr.utilities.class_names import prediction_labels

        side, most = model.model.resolution, model.model.postprocess.num_select
        source = _source(model.means, model.stds, size=(side, side), max_detections=most)
        labels = prediction_labels(model)
        source.fields["classes"] = _names(labels.class_id_to_name, labels.num_classes)
        source.predict = partial(_predict, model)
        return source
    if next(within(model, _PACKAGE, "LWDETR"), None) is None:
        return None
    from rfdetr.detr import RFDETR

    source = _source(RFDETR.means, RFDETR.stds)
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
        source = _source(
            notes["means"],
            notes["stds"],
            size=tuple(notes["input_shape"][2:]),
            scale=notes["pixel_scale"],
            antialias=notes["resize_antialias"],
            network_order=notes["channel_order"].lower(),
            classes=_names(notes["class_id_to_name"], notes["num_classes"]),
            max_detections=notes["num_select"],
        )
        if notes["outputs"].keys() == set(_ROLES):
            source.outputs = [notes["outputs"][role] for role in _ROLES]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(
            f"rfdetr's metadata in {path} cannot be read: {type(error).__name__}: {error}.",
            "Export the file again with rfdetr, or upgrade trt-deform.",
        ) from error
    if find_spec(_PACKAGE):
        source.predict = partial(_predict_from_file, path)
    return source


def _source(mean: Any, std: Any, **more: object) -> Source:
    fields = {"mean": list(mean), "std": list(std), "resize": "stretch", "antialias": False, **more}
    training = r"(aux|enc)_outputs_.*"
    return Source(_PACKAGE, fields, ("detr",), training_outputs=training, spare_label=True)


def _names(by_label: Mapping[Any, str], count: int) -> list[str]:
    """COCO's labels have gaps, and the head has one more than `count`."""
    names = class_names.by_number(by_label)
    return names + [str(label) for label in range(len(names), count)]


def _predict(model: Any, check: CheckFrame) -> Prediction:
    """It resizes in floating point, so its whole prediction can be compared as it is."""
    shape = check.config.size if check.resized else None
    found = model.predict(check.frame, threshold=check.config.threshold, shape=shape)
    return Prediction(None, (found.xyxy, found.confidence, found.class_id))


def _predict_from_file(path: Path, check: CheckFrame) -> Prediction:
    from rfdetr.inference import RFDETRInference

    return _predict(RFDETRInference(path, device="cpu"), check)


def _decode(check: CheckFrame) -> Prediction:
    """For a network without its `RFDETR` object, which has the code for the image."""
    import torch
    from rfdetr.models.postprocess import PostProcess

    outputs = dict(zip(_ROLES, map(torch.tensor, check.outputs)))
    (found,) = PostProcess(check.config.max_detections)(
        outputs, torch.tensor([check.frame.shape[:2]])
    )
    return Prediction(None, (found["boxes"], found["scores"], found["labels"]))
