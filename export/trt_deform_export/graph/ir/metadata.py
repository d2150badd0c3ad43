"""What a model in memory records about its images and input sizes. Every pass keeps it."""

from __future__ import annotations

import json
from typing import Mapping

import onnx

from trt_deform.formats import preprocessing, size_rules
from trt_deform.formats.images import Preprocessing
from trt_deform.formats.shapes import Shape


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


def record_size_rules(model: onnx.ModelProto, rules: size_rules.Rules) -> None:
    """In place of any earlier ones."""
    for entry in [entry for entry in model.metadata_props if entry.key == size_rules.KEY]:
        model.metadata_props.remove(entry)
    if rules:
        model.metadata_props.add(key=size_rules.KEY, value=size_rules.to_json(rules))


def recorded_size_rules(model: onnx.ModelProto) -> size_rules.Rules:
    stored = next((e.value for e in model.metadata_props if e.key == size_rules.KEY), None)
    return size_rules.parse(stored, "the model")


def check_size_rules(model: onnx.ModelProto, shapes: Mapping[str, Shape]) -> None:
    """Refuse shapes that the model was not exported for."""
    for name, rules in recorded_size_rules(model).items():
        size_rules.check(name, rules, shapes.get(name, ()))
