"""The one comparison of a model's outputs with a reference's; docs/checks.md gives its rules."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Mapping, Sequence

import numpy as np

from trt_deform.errors import InputError
from trt_deform.formats.orders import Order

from . import detections
from .judging import Expected
from .matching import align

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from trt_deform.formats.examples import Case, Examples

FP32_TOLERANCE = 1e-4
#: A graph in FP32 that is further than this from its reference is wrong, not badly conditioned.
FP32_MOST = 1e-3
FP16_TOLERANCE = 2e-2  # also for TF32, which has FP16's mantissa
#: A graph with Q/DQ nodes gets the least of these that leaves room for its own rounding.
INT8_TOLERANCES = (0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2)
#: For one whose rounding was not measured.
INT8_TOLERANCE = 0.05


@dataclass(frozen=True)
class Result:
    """One output's worst error, infinite if it cannot be compared, and where that is."""

    name: str
    error: float
    passed: bool
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.name}: error {self.error:.2e} {self.detail}".rstrip()


def tolerance_for(saved: Examples, fp16: bool) -> float:
    """The precision's limit, or the one that the examples record if that is larger."""
    if not fp16 and saved.tolerance < FP16_TOLERANCE:
        return max(FP32_TOLERANCE, saved.tolerance)
    return max(FP16_TOLERANCE, saved.tolerance, *(case.fp16_tolerance for case in saved.cases))


def compare_case(actual: Mapping[str, ArrayLike], case: Case, tolerance: float) -> list[Result]:
    """`compare` with a saved example, by the rules that it records."""
    if case.detector:
        found = detections.judge(actual, case, case.detector, tolerance)
        return [Result(name, error, error <= tolerance, text) for name, error, text in found]
    batches = [len(array) for array in case.inputs.values() if array.ndim]
    batch = batches[0] if batches else 1
    return compare(actual, case.outputs, tolerance, case.orders or (), batch=batch, int8=case.int8)


def compare(
    actual: Mapping[str, ArrayLike],
    expected: Mapping[str, ArrayLike],
    tolerance: float,
    orders: Sequence[Order] = (),
    *,
    batch: int | None = None,
    int8: bool = False,
) -> list[Result]:
    """A result for each of `expected`, in its order.

    Args:
        orders: the rows that rounding may reorder, which are matched one to one first.
        batch: the number of images; by default an output has them along its first axis.
        int8: whether the tolerance allows for quantization noise; drift then has its own limit.
    """
    want = {name: np.asarray(array) for name, array in expected.items()}
    got = {name: np.asarray(actual[name], np.float64) for name in want if name in actual}
    order_of = {name: order for order in orders for name in order.axes}
    for order in orders:
        _check_order(order, want)

    results = {}
    for name in want:
        if fault := _fault(got.get(name), want[name], order_of.get(name), name):
            results[name] = Result(name, math.inf, False, fault)
        elif not want[name].size and not got[name].size:
            results[name] = Result(name, 0.0, True)
        elif name not in order_of:
            reference = Expected(want[name], _image_axis(want[name], batch, []), int8=int8)
            results[name] = _result(name, reference, got[name], tolerance)
    for order in orders:
        if sound := {name: axes for name, axes in order.axes.items() if name not in results}:
            found = _compare_rows(replace(order, axes=sound), got, want, tolerance, batch, int8)
            results.update((result.name, result) for result in found)
    return [results[name] for name in expected]


def _check_order(order: Order, want: Mapping[str, np.ndarray]) -> None:
    try:
        rows = {want[name].shape[axis] for name, axes in order.axes.items() for axis in axes}
        lists = {math.prod(want[n].shape[axis] for axis in order.lists[n]) for n in order.axes}
        sound = len(rows) == 1 and lists == {len(order.edge)} == {len(order.spare)}
        sound = sound and all(0 <= edge <= max(rows) for edge in order.edge)
    except (KeyError, IndexError):
        sound = False
    if not sound:
        raise InputError(
            f"The examples file's record of the rows of {', '.join(order.axes)} does not fit them.",
            "Export again.",
        )


def _fault(got: np.ndarray | None, want: np.ndarray, order: Order | None, name: str) -> str:
    if got is None:
        return "is missing"
    free = order.axes[name] if order and order.ragged else []
    sizes = enumerate(zip(got.shape, want.shape))
    if got.ndim != want.ndim or any(a != b and axis not in free for axis, (a, b) in sizes):
        return f"has shape {got.shape}, expected {want.shape}"
    if (nan := np.isnan(got)).any():
        first = [int(index) for index in np.unravel_index(nan.argmax(), nan.shape)]
        return f"has NaN in {nan.sum()} of {got.size} values, first at {first}"
    return "has NaN in the reference" if np.isnan(want).any() else ""


def _image_axis(want: np.ndarray, batch: int | None, rows: list[int]) -> int | None:
    """The first axis, or the second in a stack of several layers' results."""
    if batch is None:
        return 0 if want.ndim > 1 and 0 not in rows else None
    axes = range(min(want.ndim, 2 if batch > 1 and want.ndim > 2 else 1))
    return next((axis for axis in axes if want.shape[axis] == batch and axis not in rows), None)


def _result(
    name: str,
    reference: Expected,
    got: np.ndarray,
    tolerance: float,
    best: np.ndarray | None = None,
) -> Result:
    error, where, _ = reference.judge(got, tolerance, best)
    return Result(name, error, error <= tolerance, f"at {where}" if error > tolerance else "")


def _compare_rows(
    order: Order,
    got: Mapping[str, np.ndarray],
    want: Mapping[str, np.ndarray],
    tolerance: float,
    batch: int | None,
    int8: bool,
) -> list[Result]:
    counts = {got[name].shape[axis] for name, axes in order.axes.items() for axis in axes}
    if len(counts) > 1:
        fault = f"has another number of rows than the outputs beside it: {sorted(counts)}"
        return [Result(name, math.inf, False, fault) for name in order.axes]
    if not all(want[name].size for name in order.axes):
        passed = max(counts) <= min(order.spare) and all(
            np.isfinite(got[name]).all() for name in order.axes
        )
        detail = f"has {max(counts)} rows, and the reference none"
        return [Result(name, 0.0 if passed else math.inf, passed, detail) for name in order.axes]

    references = {
        name: Expected(want[name], _image_axis(want[name], batch, axes), axes, int8)
        for name, axes in order.axes.items()
    }
    aligned = align(order, got, want, references, tolerance)
    results = []
    for name, reference in references.items():
        result = _result(name, reference, aligned.arrays[name], tolerance, aligned.best[name])
        if result.passed and aligned.excused:
            result = replace(result, detail=f"(rows exchanged at the edge: {aligned.excused})")
        results.append(result)
    if aligned.fault and (all(result.passed for result in results) or order.ragged):
        return [Result(name, math.inf, False, aligned.fault) for name in order.axes]
    return results
