"""Ordinary layers that torch's exporters or TensorRT lack, or get wrong."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.export.parity import Calls, assert_computes
from trt_deform_export import export
from trt_deform_export.graph.compat.targets import TARGETS
from trt_deform_export.patching import folding

EVERY_WAY = [
    pytest.param(*way, marks=[pytest.mark.slow] * (way != ("tracing", "jetpack5")))
    for way in itertools.product(("tracing", "dynamo"), TARGETS)
]


def test_fold_is_torchs_for_every_geometry():
    for k, d, p, s in itertools.product((1, 2, 3, 4), (1, 2, 3, 6), (0, 1, 4), (1, 2, 3, 5)):
        geometry = {"kernel_size": (k, 2), "dilation": (d, 1), "padding": (p, 1), "stride": (s, 3)}
        blocks = torch.randn_like(F.unfold(torch.empty(2, 3, 20, 7), **geometry))
        blocks[0, 0, 0] = torch.inf
        for x in (blocks, blocks[1]):
            ours, right = (fold(x, (20, 7), **geometry) for fold in (folding.fold, F.fold))
            torch.testing.assert_close(ours, right)


class Blocks(nn.Module):
    """ProPainter's mean of overlapping blocks, and blocks of uneven geometry."""

    def __init__(self):
        super().__init__()
        self.unfold, self.fold = nn.Unfold(7, 1, 3, 3), nn.Fold(12, 7, 1, 3, 3)

    def forward(self, x):
        blocks, uneven = self.unfold(x).tanh(), ((2, 3), (3, 1), (1, 2), (1, 2))
        mean = self.fold(blocks) / self.fold(torch.ones_like(blocks[:1]))
        return mean, F.fold(F.unfold(x[..., :9], *uneven).exp(), [12, 9], *uneven)


@pytest.mark.parametrize(("exporter", "target"), EVERY_WAY)
def test_fold(path, exporter, target):
    options = {"exporter": exporter, "dynamic_axes": {"x": [0]}}
    export(Blocks(), torch.randn(2, 2, 12, 12), path, target, **options)
    assert_computes(path, Blocks(), torch.randn(3, 2, 12, 12))


@pytest.mark.slow
@pytest.mark.parametrize("exporter", ["tracing", "dynamo"])
def test_fold_to_a_dynamic_size(path, exporter):
    model = Calls(lambda x: F.fold(F.unfold(x, 3, 1, 1, 2).tanh(), x.shape[2:], 3, 1, 1, 2))
    options = {"exporter": exporter, "input_names": ["x"], "dynamic_axes": {"x": [2, 3]}}
    export(model, torch.randn(1, 2, 8, 12), path, **options)
    assert_computes(path, model, torch.randn(1, 2, 13, 6))


class Rotary(nn.Module):
    """LightGlue's self-attention. Its table's -1 is also that of tensors with other ranks."""

    def __init__(self):
        super().__init__()
        self.angles, self.project = nn.Linear(16, 4), nn.Linear(16, 48)

    def forward(self, x):
        angles = self.angles(x)
        table = torch.stack([angles.cos(), angles.sin()]).unsqueeze(-3).repeat_interleave(2, -1)
        q, k, v = self.project(x).unflatten(-1, (2, -1, 3)).transpose(1, 2).unbind(-1)

        def turned(t):
            first, second = t.unflatten(-1, (-1, 2)).unbind(-1)
            return t * table[0] + torch.stack([-second, first], -1).flatten(-2) * table[1]

        return F.scaled_dot_product_attention(turned(q), turned(k), v)


@pytest.mark.parametrize(("exporter", "target"), EVERY_WAY)
def test_a_rotary_table(path, exporter, target):
    model, options = Rotary(), {"exporter": exporter, "dynamic_axes": {"x": [0, 1]}}
    export(model, torch.randn(2, 10, 16), path, target, **options)
    assert_computes(path, model, torch.randn(3, 7, 16))


@pytest.mark.parametrize("repeats", [2, torch.tensor([1, 2, 3])])
def test_a_negative_axis_leaves_equal_numbers_alone(path, repeats):
    model = Calls(lambda x: (x[0].repeat_interleave(repeats, -2), x.softmax(-2), x.long() * -2))
    export(model, 4 * torch.randn(2, 3, 4), path, exporter="tracing")
    assert_computes(path, model, 4 * torch.randn(2, 3, 4))
