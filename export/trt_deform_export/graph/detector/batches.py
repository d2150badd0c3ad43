"""Putting a detector's frames into batches, and taking a batch's results apart."""

from __future__ import annotations

from typing import Hashable, Iterable, Sequence

import numpy as np
import onnx

from trt_deform.comparison.compare import FP32_MOST
from trt_deform.errors import ExportError
from trt_deform.formats.size_rules import Rule
from trt_deform_export.graph.ir.metadata import recorded_size_rules
from trt_deform_export.graph.ir.storage import input_slots

from .heads import Arrays, Head


def rule_of(model: onnx.ModelProto) -> Rule:
    """The batches that a network or a whole detector takes."""
    for name, slot in input_slots(model).items():
        if slot.shape and slot.shape[0] > 0:
            return Rule(least=slot.shape[0], most=slot.shape[0])
        if rule := recorded_size_rules(model).get(name, {}).get(0):
            return rule
    return Rule()


def grouped(kinds: Iterable[Hashable], size: int) -> list[list[int]]:
    """Batches of the frames' numbers, each of one kind. A kind's last is filled with repeats."""
    groups: dict[Hashable, list[int]] = {}
    for number, kind in enumerate(kinds):
        groups.setdefault(kind, []).append(number)
    return [
        np.resize(numbers[at : at + size], size).tolist()
        for numbers in groups.values()
        for at in range(0, len(numbers), size)
    ]


def joined(prepared: Iterable[Sequence[np.ndarray]]) -> tuple[np.ndarray, ...]:
    """A batch's inputs, from those of each frame."""
    return tuple(map(np.concatenate, zip(*prepared)))


def slots(outputs: Arrays, batch: int) -> list[Arrays]:
    """Each frame's outputs, as a batch of 1."""
    return [
        {name: x[slot, None] if x.shape[:1] == (batch,) else x for name, x in outputs.items()}
        for slot in range(batch)
    ]


def check_independent(head: Head, one: Arrays, other: Arrays) -> None:
    """Given the outputs for one frame in one slot, beside different frames."""
    for name in head.reads:
        if not np.allclose(one[name], other[name], FP32_MOST, FP32_MOST, equal_nan=True):
            raise ExportError(
                f"A frame's {name} depends on the other frames of its batch.",
                "Export a whole detector with a batch of 1, or export the bare network.",
            )
