"""What a model in memory records about its images. Every pass keeps a model's metadata."""

from __future__ import annotations

import json

import onnx

from trt_deform.formats import preprocessing
from trt_deform.formats.images import Preprocessing


def record_preprocessing(model: onnx.ModelProto, settings: Preprocessing | None) -> None:
    """In place of any earlier record. None changes nothing."""
    if settings is not None:
        earlier = [entry for entry in model.metadata_props if entry.key == preprocessing.KEY]
        entry = earlier[0] if earlier else model.metadata_props.add(key=preprocessing.KEY)
        entry.value = json.dumps(preprocessing.to_dict(settings))


def recorded_preprocessing(model: onnx.ModelProto, source: object) -> Preprocessing | None:
    """None if the model records none. Errors name `source`."""
    notes = {entry.key: entry.value for entry in model.metadata_props}
    return preprocessing.parse(notes.get(preprocessing.KEY), source)
