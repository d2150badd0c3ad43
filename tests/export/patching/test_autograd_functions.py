"""Ordinary autograd Functions under the tracing exporter."""

from functools import partial

import pytest
import torch
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint
from torchvision.ops import deform_conv2d

from tests.export.parity import Calls, assert_computes, operators
from trt_deform.operators import nodes
from trt_deform_export import export


class Swish(Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.wanted = ctx.needs_input_grad[0]
        return x * x.sigmoid()


class Doubled(Swish):
    @staticmethod
    def forward(ctx, x):
        return 2 * Swish.forward(ctx, x)


class Inherits(Swish):
    pass


class Several(Function):
    @staticmethod
    def forward(ctx, gain, x, sizes, label=None):
        order = x.argmax(1)
        ctx.mark_non_differentiable(order)
        return Swish.apply(x) * gain, label, x.reshape(*sizes), order


class WithContext(Function):
    @staticmethod
    def forward(x, power=2):
        return x**power

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], output)


class Reversal(Function):
    forward = staticmethod(lambda ctx, x: x)


class InPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(3)


def written_as(symbolic):
    class Written(Function):
        forward = staticmethod(lambda ctx, x: x.sin())

    Written.symbolic = staticmethod(symbolic)
    return Written.apply


def several(x):
    first, _, flat, order = Several.apply(0.5, x, (x.shape[0], -1), "label")
    return first, flat + 1, order


def defined_late(x):
    class Late(Function):
        forward = staticmethod(lambda ctx, y: y * x.cos())

    return Late.apply(x + 1)


def in_place(x):
    y = x + 1
    InPlace.apply(y)
    return y


FORMS = {
    "alias in a partial": partial(Swish.apply),
    "subclasses": lambda x: Doubled.apply(Inherits.apply(x)),
    "several outputs, nested": several,
    "setup_context": lambda x: WithContext.apply(x) + WithContext.apply(x, 3),
    "identity": lambda x: Reversal.apply(Reversal.apply(x)),
    "in place": in_place,
    "defined in forward": defined_late,
    "checkpoint": lambda x: checkpoint(torch.tanh, x, use_reentrant=True),
    "wrong symbolic": written_as(lambda g, x: g.op("Cos", x)),
    "broken symbolic": written_as(lambda g, x: g.op("Squeeze", x, axes_i=[1]).missing),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("form", FORMS)
def test_forward_is_exported(path, form):
    before = dict(vars(Swish)), dict(vars(Inherits)), dict(vars(Function))
    options = {"input_names": ["x"], "dynamic_axes": {"x": [0, 2]}, "exporter": "tracing"}
    report = export(Calls(FORMS[form]), torch.randn(1, 4, 5), path, **options)
    assert len(report.warnings) == 1  # that there is no deformable layer
    assert_computes(path, FORMS[form], torch.randn(3, 4, 2))
    assert before == (dict(vars(Swish)), dict(vars(Inherits)), dict(vars(Function)))


def test_a_symbolic_serves_a_forward_that_cannot_be_traced(path):
    class Outside(Function):
        forward = staticmethod(lambda ctx, x: torch.from_numpy(-x.numpy()))
        symbolic = staticmethod(lambda g, x: g.op("Neg", x))

    export(Calls(Outside.apply), torch.randn(2, 3), path, exporter="tracing")
    assert operators(path) == ["Neg"]


def test_a_foreign_symbolic_gives_way_to_forward(path):
    model = Calls(written_as(lambda g, x: g.op("theirs::Sine", x)))
    assert export(model, torch.randn(2, 3), path).exporter == "tracing"
    assert operators(path) == ["Sin"]


def test_a_deformable_call_inside_is_replaced(path):
    class Wraps(Function):
        forward = staticmethod(lambda ctx, x, offset: deform_conv2d(x, offset, weight))

    weight, inputs = torch.randn(4, 4, 1, 1), (torch.randn(1, 4, 5, 6), torch.randn(1, 2, 5, 6))
    export(Calls(Wraps.apply), inputs, path, exporter="tracing")
    assert operators(path) == [nodes.CONV]
    assert_computes(path, Wraps.apply, *(torch.randn_like(each) for each in inputs))


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_layer_called_inside(path):
    model = Calls(lambda x: checkpoint(model.layer, x, use_reentrant=True) + 1)
    model.layer = torch.nn.Sequential(torch.nn.Linear(3, 3), Calls(Swish.apply))
    export(model, torch.randn(2, 3), path, exporter="tracing")
    assert_computes(path, model, torch.randn(2, 3))
