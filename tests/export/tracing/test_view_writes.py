"""Writes to views, which the tracer alone would lose."""

import pytest
import torch
from torch.nn.functional import relu
from torchvision.ops import deform_conv2d

from tests.export.parity import Calls, assert_computes, operators
from trt_deform_export import export

WEIGHT = torch.ones(2, 4, 1, 1)


def grid(x):
    x[..., 1].div_(x.shape[1] - 1.0).mul_(2.0).sub_(1.0)
    x[..., 0].div_(3.0)
    return x[None].expand(2, -1, -1, -1)


def idle_at_the_example(x):
    x[:, 1:3].clamp_(max=1.0)
    return x


def through_other_views(x):
    left, right = x.transpose(1, 2).chunk(2, 1)
    flat = x.view(-1, 4)
    left += 3
    relu(right[:, :, 0], inplace=True)
    flat.T[3].neg_()
    x.data[0].mul_(5)
    return left * 2, flat, x.sum(1)


def the_base_changes(x):
    row = x[:, 0]
    x.mul_(2)
    x[:, :, 1] = 7
    return row + 1


def fills(x):
    x[:, 0].zero_()
    x[..., 2].fill_(3)
    x[:, 1].masked_fill_(x[:, 2] > 0.5, -1)
    return x


def assignments(x):
    flat, part = x.view(-1), x[:, 1]
    flat[::3] = 2
    part.copy_(x[:, 0] * 3)
    part[:, 2] *= 5
    return x, flat + 1


def into_a_plugin(x):
    x = x[..., None].permute(0, 2, 1, 3) + 0
    offset = x[:, :2] + 0
    offset[:, 0].mul_(3)
    return deform_conv2d(x, offset, WEIGHT)


WRITES = [grid, idle_at_the_example, through_other_views, the_base_changes, fills, assignments]


@pytest.mark.parametrize("write", [*WRITES, into_a_plugin])
def test_the_write_reaches_what_shares_its_memory(path, write):
    model = Calls(lambda x: write(x - 0.25))
    options = {"input_names": ["x"], "dynamic_axes": {"x": [0, 1]}, "exporter": "tracing"}
    report = export(model, torch.rand(2, 3, 4), path, **options)
    assert [text for text in report.warnings if "No deformable" not in text] == []
    assert_computes(path, model, 3 * torch.randn(3, 5, 4))


def test_a_write_that_nothing_reads_through_another_view_adds_no_node(path):
    def scaled(x):
        query, key = (x + 1).chunk(2, 1)
        query *= 2
        return query + key

    export(Calls(scaled), torch.rand(2, 4), path, exporter="tracing")
    assert not [op for op in operators(path) if op.startswith("Scatter")]
    assert_computes(path, scaled, torch.rand(2, 4))
