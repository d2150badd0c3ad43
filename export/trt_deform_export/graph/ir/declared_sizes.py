"""The rules for input sizes that a model in memory declares. Every pass keeps them."""

from __future__ import annotations

from typing import Mapping

import onnx

from trt_deform.formats import size_rules
from trt_deform.formats.shapes import Shape


def record(model: onnx.ModelProto, rules: size_rules.Rules) -> None:
    """In place of any earlier ones."""
    for entry in [entry for entry in model.metadata_props if entry.key == size_rules.KEY]:
        model.metadata_props.remove(entry)
    if rules:
        model.metadata_props.add(key=size_rules.KEY, value=size_rules.to_json(rules))


def check(model: onnx.ModelProto, shapes: Mapping[str, Shape]) -> None:
    """Refuse shapes that the model was not exported for."""
    stored = next((e.value for e in model.metadata_props if e.key == size_rules.KEY), None)
    for name, rules in size_rules.parse(stored, "the model").items():
        size_rules.check(name, rules, shapes.get(name, ()))
