"""Assignments through a mask have fixed shapes, unless a row's value depends on other rows."""

import pytest
import torch
from torch import nn

from tests.export.parity import Calls, assert_computes, operators
from trt_deform_export import export

WEIGHT = torch.arange(25.0).reshape(5, 5).sin()
#: Each is run with x [N, 4, 5], y like it, and the masks m = x > 0 and rows = m[..., 0].
FIXED = [
    "m[torch.where(m.sum(-1) >= 3)] = False; x = x * m",
    "m[rows] = y[rows] > 0; m[y > 1] = True; x = x * m",
    "x[m] = 2",
    "x[rows] = float('-inf'); x = x.sigmoid()",
    "x[torch.where(m)] = y.mean()",
    "x[m.nonzero(as_tuple=True)] = y[m]",
    "b, q = torch.where(rows); x[b, q, 1:3] = y[b, q, :2]",
    "t = rows.nonzero(); x[t[:, 0], t[:, 1]] = 0",
    "x[rows.nonzero().unbind(1)] = 1",
    "x[:, torch.where(rows[0])[0]] = 3",
    "x[..., m[0, 0].nonzero().squeeze(1)] *= 2",
    "x[rows] = WEIGHT[0]",
    "x[rows] = y[0, :1]",
    "x[:, m[0]] = y[:, 0, :1]",
    "x[rows, 2] = y[rows, 0]",
    "x[:, 1, m[0, 0]] = 4",
    "x[..., 0][rows] = 5",
    "x[..., 0][y[..., 0] > 7] = 5",
    "x[m] += y[m] * 2",
    "x[x < 0] = 1 - (x[x < 0] / 3).exp()",
    "x[~m] = torch.where(y[~m] > 0, y[~m].log(), torch.zeros_like(y[~m]))",
    "x[y[..., 0] > 0] = nn.functional.linear(x[y[..., 0] > 0], WEIGHT).relu() + WEIGHT[1]",
    "old = x[m]; x += 1; x[m] = old",
    "t = torch.where(m); m.logical_not_(); x[t] = 0",
    "x = x.index_put((rows,), WEIGHT[2]) + x",
    "x[rows[:, 0].nonzero()] = 6",
    "x[:, rows[0].nonzero()] += 1",
    "x = x.index_fill(-1, torch.where(m[0, 0])[0], 8) - x",
    "x.masked_scatter_(m, y[m].abs())",
    "t = (3 * x).long(); t[m] = 7; x = t.float()",
]
VARYING = [
    "x[m] = x[m] - x[m].sum()",
    "x[rows] = x[rows].cumsum(0)",
    "x[m] = x[m.flip(2)]",
    "t = x[m]; t.view(-1).neg_(); x[m] = t",
    "t = x[m]; m.copy_(m.flip(2)); x[m] = t",
    "b, q = torch.where(m[:, :, 0][:, :1] & m[:, :1, 1]); x[b, q] = 0",
    "t = (3 * y).long(); t[t != 0] = 12 // t[t != 0]; x = x + t",
]
EVERY_WAY = [
    ("tracing", "jetpack4", None),
    ("tracing", "jetpack7", [0]),
    ("dynamo", "jetpack5", [0]),
    ("dynamo", "jetpack6", None),
]


def model_of(lines):
    def run(line, x, y):
        names = {"x": x.clone(), "y": y, "m": x > 0, "rows": x[..., 0] > 0}
        exec(line, {"torch": torch, "nn": nn, "WEIGHT": WEIGHT}, names)
        return names["x"]

    return Calls(lambda x, y: [run(line, x, y) for line in lines])


def check(path, lines, exporter="tracing", target="jetpack5", axes=None):
    model, names = model_of(lines), ["x", "y"]
    options = {"exporter": exporter, "dynamic_axes": axes and {n: {0: "batch"} for n in names}}
    export(model, tuple(torch.randn(2, 2, 4, 5)), path, target, input_names=names, **options)
    for shift in (0, -9, 9):  # then no element is chosen, and then all are
        assert_computes(path, model, *torch.randn(2, 3 if axes else 2, 4, 5) + shift)
    return operators(path)


def test_the_usual_forms(path):
    assert "NonZero" not in check(path, FIXED[:6] + FIXED[16:20])


@pytest.mark.slow
@pytest.mark.parametrize(("exporter", "target", "axes"), EVERY_WAY)
def test_every_form(path, exporter, target, axes):
    assert "NonZero" not in check(path, FIXED, exporter, target, axes)


@pytest.mark.parametrize("line", VARYING)
def test_other_assignments_stay_as_they_are(path, line):
    assert "NonZero" in check(path, [line])
