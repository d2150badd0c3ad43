"""Slice assignments become Concat where that is the same, and stay where it is not."""

import pytest
import torch

from tests.export.parity import TARGET, Calls, assert_computes, operators
from trt_deform_export import export


def star(x):
    """As mmdet's VFNet fills its offsets."""
    y = x.new_zeros(2, 8, 4, 5)
    y[:, 0, :, :] = -x[:, 0]
    y[:, 1] = x[:, 1]
    y[:, 3:6, :, :] = 2 * x[:, :3]
    y[:, 4, :, :] = x[:, 2]
    y[:, -1] = 0.5
    return y


def two_axes_and_a_reader(x):
    y = x + 1
    y[:, :2] = x[:, 2:]
    seen = y.sum(1, keepdim=True)
    y[:, 3] = y[:, 0] * 3
    y[..., 1:3] = x[..., :2]
    return y * seen


def scattered(x):
    y = x + 1
    y[:, [2, 0]] = x[:, :2]
    y[:, ::3] = x[:, :2]
    y[:, :2, :2] = x[:, 2:, 2:]
    return y


@pytest.mark.parametrize(
    ("function", "left"), [(star, 0), (two_axes_and_a_reader, 0), (scattered, 3)]
)
def test_assignments(path, function, left):
    export(Calls(function), torch.randn(2, 4, 4, 5), path, TARGET["tracing"], exporter="tracing")
    assert_computes(path, Calls(function), torch.randn(2, 4, 4, 5))
    found = operators(path)
    assert found.count("ScatterND") == left
    assert function is not star or found.count("Concat") == 1


def shifted_centres(x):
    """As Deformable DETR adds its reference points."""
    y = x + 1
    y[..., :2] += x[..., 2:4]
    return y


def first_images(x):
    y = x + 1
    y[:2] = 3 * x[:2]
    return y


@pytest.mark.parametrize(("function", "left"), [(shifted_centres, 0), (first_images, 1)])
def test_a_dynamic_batch(path, function, left):
    options = {"input_names": ["x"], "dynamic_axes": {"x": [0]}, "exporter": "tracing"}
    export(Calls(function), torch.randn(2, 4, 5), path, TARGET["tracing"], **options)
    assert_computes(path, Calls(function), torch.randn(9, 4, 5))
    assert operators(path).count("ScatterND") == left
