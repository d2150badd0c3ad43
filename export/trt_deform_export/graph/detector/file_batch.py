"""The batch of a whole detector that is made from an ONNX file."""

from __future__ import annotations

from typing import Mapping, Sequence

import numpy as np
import onnx

from trt_deform.comparison.compare import FP32_MOST
from trt_deform.formats.shapes import Shape
from trt_deform.formats.size_rules import Rule
from trt_deform_export.graph.analysis.probes import Example
from trt_deform_export.graph.ir.onnx_runtime import typed_inputs
from trt_deform_export.graph.ir.storage import input_slots
from trt_deform_export.graph.validation.original import Original

from . import batches
from .settings import Settings
from .source import MASK
from .whole import Plan, feeds, sample_images


def planned(
    model: onnx.ModelProto,
    source: Original,
    sizes: Mapping[str, Shape],
    given: Sequence[Example],
    settings: Settings,
    notes: list[str],
) -> tuple[Plan, list[Example]]:
    """The plan and its inputs. The batch is dynamic unless the file or `sizes` fixes it."""
    declared = {name: slot.shape for name, slot in input_slots(model).items()}
    settings.takes_mask, rule = MASK in declared, batches.rule_of(model)
    first, *others = sample_images({**declared, **sizes}, given, settings)
    batch = next((shape[0] for shape in sizes.values() if shape), rule.smallest)
    images = [np.resize(first, (batch, *first.shape[1:])), *first[batch:, None], *others]

    def attempt(dynamic: bool) -> tuple[Plan, list[Example]]:
        plan = Plan(settings, images, dynamic)
        return plan, [typed_inputs(model, feeds(declared, *each)) for each in plan.inputs]

    if not sizes and rule.smallest < rule.largest:
        plan, inputs = attempt(True)
        if _takes_batches(source, inputs[0], rule, settings.outputs):
            return plan, inputs
        notes.append(
            "The file's batch axis is dynamic, but in a larger batch a frame gives other results "
            f"or none, so the detector has a fixed batch of {batch}."
        )
    return attempt(False)


def _takes_batches(source: Original, example: Example, rule: Rule, outputs: Sequence[str]) -> bool:
    """Whether each frame gives in two larger batches what it gives in the smallest."""
    size, second = rule.smallest, rule.fitted(rule.smallest + 1)
    # The first image and its negative take turns, since the examples may all be alike.
    pair = {n: np.stack([x[0], x[0] if n == MASK else x.max() - x[0]]) for n, x in example.items()}
    runs = (size, 0), (size, 1), (second, 0), (rule.fitted(second + 1), 1)
    orders = [(np.arange(count) + start) % 2 for count, start in runs]
    cases = source.further_cases([{n: x[order] for n, x in pair.items()} for order in orders])
    if len(cases) < len(orders):
        return False
    for name, first in cases[0].outputs.items():
        if first.shape[:1] == (size,) and name in (outputs or [name]):
            alone = [case.outputs[name][0] for case in cases[:2]]
            for order, case in zip(orders, cases):
                got = case.outputs[name]
                if len(got) != len(order) or not all(map(_same, got, (alone[n] for n in order))):
                    return False
    return True


def _same(one: np.ndarray, other: np.ndarray) -> bool:
    """In any order of the rows, since rounding may swap two of a top-k."""
    if one.shape != other.shape:
        return False
    one, other = (np.sort(np.atleast_1d(each), 0) for each in (one, other))
    return bool(np.allclose(one, other, FP32_MOST, FP32_MOST))
