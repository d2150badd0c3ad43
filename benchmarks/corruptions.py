"""Seeded ways to corrupt one output of one image, each of which the comparison must catch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Dict, Iterator

import numpy as np

Outputs = Dict[str, np.ndarray]


@dataclass
class Output:
    """Views of a copy of one output, as [image, column, …]. Ranked rows lie along axis 2."""

    values: np.ndarray
    #: The same output for another image.
    other: np.ndarray
    random: np.random.Generator

    def column(self) -> int:
        return int(self.random.integers(self.values.shape[1]))

    def place(self) -> tuple[int, ...]:
        return tuple(int(self.random.integers(size)) for size in self.values.shape)


def emptied(v: Output) -> None:
    v.values[...] = 0


def from_another_image(v: Output) -> None:
    v.values[...] = v.other


def scaled_by_5_percent(v: Output) -> None:
    v.values *= 1.05


def scaled_down_by_20_percent(v: Output) -> None:
    v.values *= 0.8


def scaled_up_by_15_percent(v: Output) -> None:
    v.values *= 1.15


def column_zeroed(v: Output) -> None:
    v.values[:, v.column()] = 0


def column_scaled_by_20_percent(v: Output) -> None:
    v.values[:, v.column()] *= 1.2


def columns_off_by_one(v: Output) -> None:
    v.values[...] = np.roll(v.values, 1, 1)


def one_nan(v: Output) -> None:
    v.values[v.place()] = np.nan


def one_infinity(v: Output) -> None:
    v.values[v.place()] = np.inf


def shifted_by_a_pixel(v: Output) -> None:
    v.values[...] = np.roll(v.values, 1, -1)


def one_line_lost(v: Output) -> None:
    v.values[:, :, v.place()[2]] = 0


def best_row_lost(v: Output) -> None:
    v.values[:, :, 0] = v.values[:, :, -1]


def middle_rows_from_another_image(v: Output) -> None:
    start = int(v.random.integers(v.values.shape[2] // 2))
    v.values[:, :, start : start + 3] = v.other[:, :, start : start + 3]


def rows_parted_from_their_other_outputs(v: Output) -> None:
    v.values[...] = np.roll(v.values, 1, 2)


def suited(
    shape: tuple[int, ...], ranked: bool, int8: bool = False
) -> list[Callable[[Output], None]]:
    """The corruptions that change an output of this shape, given as [image, column, …]."""
    kinds: list[Callable[[Output], None]] = [emptied, from_another_image]
    # In INT8, a right engine's own scale is off by a few percent.
    kinds += [scaled_down_by_20_percent, scaled_up_by_15_percent] if int8 else [scaled_by_5_percent]
    kinds += [one_nan, one_infinity, column_zeroed, column_scaled_by_20_percent]
    kinds += [columns_off_by_one] if shape[1] > 1 else []
    if ranked:
        kinds += [best_row_lost, middle_rows_from_another_image]
        kinds += [rows_parted_from_their_other_outputs]
    elif len(shape) > 3:
        kinds += [shifted_by_a_pixel, one_line_lost]
    return kinds


def of_detections(found: Outputs, other: Outputs) -> Iterator[tuple[str, Outputs]]:
    """Corrupted copies of a whole detector's outputs, by name. `other` is another frame's."""
    boxes, scores, count = found["boxes"], found["scores"], found["count"]
    sides = boxes[..., 2:] - boxes[..., :2]
    yield "emptied", {name: 0 * array for name, array in found.items()}
    yield "from another image", other
    for factor in (0.8, 0.9, 1.1):
        yield f"scores times {factor}", {**found, "scores": scores * factor}
    yield "boxes times 1.05", {**found, "boxes": boxes * 1.05}
    yield "boxes moved by a tenth", {**found, "boxes": boxes + np.tile(sides / 10, 2)}
    yield "boxes a fifth larger", {**found, "boxes": boxes + np.dstack([-sides, sides]) / 10}
    labels = found["labels"].copy()
    labels[0, 0] += 1
    yield "best row in another class", {**found, "labels": labels}
    rest = {
        name: np.concatenate([found[name][:, 1:], 0 * found[name][:, :1]], 1)
        for name in ("boxes", "scores", "labels")
    }
    yield "best row lost", {**rest, "count": np.maximum(count - 1, 0)}
