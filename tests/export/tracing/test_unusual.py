"""Models that need a second attempt, and what errors say of those that cannot be exported."""

import logging
import re

import onnx
import pytest
import torch
from torch import nn
from torchvision.ops import deform_conv2d

from tests.export.parity import Calls, assert_computes
from trt_deform.errors import ExportError
from trt_deform_export import export


@pytest.mark.parametrize("examples", [[], [torch.rand(4, 6)]])
def test_a_branch_on_a_batch_of_one(path, examples):
    def pick(x):
        rows = table.repeat(x.shape[0], 1) if x.shape[0] > 1 else table
        return rows.gather(1, x.topk(2)[1])

    table = torch.rand(1, 6)
    options = {"input_names": ["x"], "dynamic_axes": {"x": [0]}, "exporter": "tracing"}
    report = export(Calls(pick), torch.rand(1, 6), path, examples=examples, **options)
    assert len(report.warnings) == 1  # that there is no deformable layer
    for batch in (1, 3):
        assert_computes(path, pick, torch.rand(batch, 6))


class Mixed(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.offset, self.last = form, nn.Conv2d(4, 2, 1), nn.Conv2d(4, 4, 1)
        self.weight = nn.Parameter(torch.randn(4, 4, 1, 1))

    def forward(self, x):
        return self.form(self, x)

    def sampled(self, x):
        return deform_conv2d(x, self.offset(x), self.weight)


def autocast(model, x):
    with torch.autocast(x.device.type):
        return model.last(model.sampled(x))


MIXED = {
    "half": lambda m, x: m.last(m.sampled(x).half()),
    "to": lambda m, x: m.last(m.sampled(x.to("cpu", dtype=torch.bfloat16))),
    "type": lambda m, x: m.last(m.sampled(x).type(torch.HalfTensor)),
    "sampled in half": lambda m, x: m.last(
        deform_conv2d(x.half(), m.offset(x).half(), m.weight.half())
    ),
    "autocast": autocast,
}


@pytest.mark.parametrize("form", MIXED)
def test_half_is_computed_in_fp32(path, form):
    model = Mixed(MIXED[form])
    assert export(model, torch.randn(1, 4, 5, 5), path, exporter="tracing").warnings == []
    assert_computes(path, lambda x: model.last(model.sampled(x)), torch.randn(1, 4, 5, 5))


def test_an_output_in_half_stays_so(path):
    export(Calls(lambda x: x.half()), torch.randn(2, 3), path)
    assert onnx.load(path).graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16


def unimplemented(x):
    raise NotImplementedError


def only_while_tracing(x):
    if torch.jit.is_tracing():
        raise ValueError
    return x


@pytest.mark.parametrize(
    ("function", "cause", "code"),
    [
        (unimplemented, "NotImplementedError: `raise NotImplementedError` in unimpl", "raise"),
        (only_while_tracing, "ValueError: `raise ValueError`", "raise ValueError"),
        (lambda x: x @ x, "cannot be multiplied", "x @ x"),
        (lambda x: x.lgamma(), "aten::lgamma", "x.lgamma()"),
    ],
)
def test_an_error_has_a_cause_and_the_users_line(path, function, cause, code):
    with pytest.raises(ExportError, match=cause) as caught:
        export(Calls(function), torch.rand(2, 3), path, exporter="tracing")
    assert re.search(rf"at {re.escape(__file__)}:\d+: .*{re.escape(code)}", caught.value.cause)


def test_a_target_that_fails_too_is_not_recommended(path):
    model = Calls(lambda x: x.nonzero().float().mean() + torch.rand(3))
    with pytest.raises(ExportError, match="lacks NonZero") as caught:
        export(model, torch.rand(2, 3), path, target="jetpack4", exporter="tracing")
    assert set(re.findall(r"jetpack\d", str(caught.value))) == {"jetpack4"}
    assert "No newer target takes the model either: At example 1" in caught.value.cause


def test_a_list_of_a_stack_and_a_fetched_logger_bake_nothing_in(path):
    def forward(x):
        if x.abs().mean() > 50:
            logger = logging.getLogger("model")
            logger.warning("large")
        return list(torch.stack([x, x + 1, x * 2]))

    report = export(Calls(forward), torch.rand(2, 4), path)
    assert len(report.warnings) == 1  # that there is no deformable layer
