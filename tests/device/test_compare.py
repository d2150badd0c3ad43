import numpy as np
import pytest

from trt_deform.compare import compare


def only(actual, expected):
    return compare({"y": actual}, {"y": expected}, 1e-3)[0]


def detections(seed=0):
    random = np.random.default_rng(seed)
    return {"logits": random.standard_normal((2, 100, 20)), "boxes": random.random((2, 100, 4))}


def verdicts(actual, expected):
    return [result.passed for result in compare(actual, expected, 1e-3, expected)]


def test_the_error_is_relative_to_the_reference():
    assert only([3, 4.05], [3, 4]).error == pytest.approx(0.01)
    assert only([3, 4.004], [3, 4]).passed
    assert only([0, 0], [0, 0]).passed
    assert not only([0, 1], [0, 0]).passed


@pytest.mark.parametrize(
    ("actual", "expected"),
    [([np.nan], [np.nan]), ([np.nan], [1]), ([np.inf], [1]), ([[1]], [1]), ([1], [-np.inf])],
)
def test_what_never_passes(actual, expected):
    assert not only(actual, expected).passed


def test_a_missing_output_fails():
    assert compare({}, {"y": [1]}, 1)[0].detail == "is missing"


def test_masked_values_must_agree_and_hide_nothing():
    lowest = np.finfo(np.float32).min
    assert only([-np.inf, -65504, 1], [-np.inf, lowest, 1]).passed
    assert not only([lowest, 2], [lowest, 1]).passed
    assert not only([np.inf, 1], [-np.inf, 1]).passed


def test_rows_are_matched_jointly_and_one_to_one():
    expected, order = detections(), np.random.default_rng(1).permutation(100)
    shuffled = {name: array[:, order] for name, array in expected.items()}
    assert verdicts(shuffled, expected) == [True, True]
    assert not compare(shuffled, expected, 1e-3)[0].passed
    assert not all(verdicts({**shuffled, "boxes": expected["boxes"]}, expected))
    repeated = {name: array[:, order // 2] for name, array in expected.items()}
    assert verdicts(repeated, expected) == [False, False]


@pytest.mark.parametrize(("replaced", "passes"), [(5, True), (6, False)])
def test_one_row_in_twenty_may_differ(replaced, passes):
    actual = detections()
    for name, array in detections(1).items():
        actual[name][:, :replaced] = array[:, :replaced]
    assert verdicts(actual, detections()) == [passes, passes]
