"""A chain's reference against PyTorch's own layers, and its standard form against the reference."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.graph.build import Net, error, ops, run
from tests.kernels.chain_cases import CHAINS, random_chain
from trt_deform import reference
from trt_deform.operators import nodes
from trt_deform.operators.chain import ChainBuilder
from trt_deform.operators.chain_steps import Kind
from trt_deform.operators.limits import LimitError
from trt_deform_export.graph.pipeline import lower_model


def lowered(case, dynamic=False, **attributes):
    net, (*given, weights, vectors) = Net(), case.inputs
    batched = [dynamic and len(x) == len(given[0]) for x in given]
    inputs = [net.input(f"x{i}", x, {0: "N"} if batched[i] else None) for i, x in enumerate(given)]
    count = len(case.attributes["results"]) // 2
    made = net.plugin(
        case.op, *inputs, weights, vectors, outputs=count, **case.attributes, **attributes
    )
    return lower_model(net.model(*(made if count > 1 else [made]))), net.feeds


@pytest.mark.parametrize("name", [*CHAINS, *range(8)])
def test_the_standard_form_is_the_reference(name):
    case = CHAINS[name]("float32") if name in CHAINS else random_chain("float32", name)
    model, feeds = lowered(case, dynamic=name in ("encoder", "sines", 1, 3, 5))
    assert nodes.CHAIN not in ops(model)
    for actual, expected in zip(run(model, feeds), case.expected_all()):
        assert actual.shape == expected.shape and error(actual, expected) < 1e-5


def test_each_step_keeps_its_layers_name():
    case = CHAINS["reads its residual"]("float32")
    model, _ = lowered(case, scopes="\n/layer/linear\n/layer\n/layer/norm")
    assert [n.name for n in model.graph.node if n.op_type == "MatMul"] == ["/layer/linear/MatMul"]


@pytest.mark.parametrize(
    ("kind", "activation"),
    [
        (Kind.RELU, nn.ReLU()),
        (Kind.GELU, nn.GELU()),
        (Kind.GELU_TANH, nn.GELU("tanh")),
        (Kind.SILU, nn.SiLU()),
        (Kind.SIGMOID, nn.Sigmoid()),
    ],
)
def test_the_reference_is_pytorchs_layers(kind, activation):
    torch.manual_seed(0)
    up, down, norm = nn.Linear(40, 70), nn.Linear(70, 40), nn.LayerNorm(40, 0.1)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    x, boxes = 3 * torch.randn(2, 5, 40), torch.rand(1, 5, 4)
    y = norm(down(activation(up(x))) + x)
    expected = y, torch.sigmoid(y[..., 3:7] + torch.logit(boxes))

    def own(layer):
        return [parameter.detach().numpy() for parameter in layer.parameters()]

    c = ChainBuilder()
    rows, anchors = c.input(40), c.input(4, fp32=True)
    total = c.apply(Kind.ADD, c.linear(c.apply(kind, c.linear(rows, *own(up))), *own(down)), rows)
    c.output(normed := c.norm(total, *own(norm), 0.1))
    logits = c.apply(Kind.INVERSE_SIGMOID, anchors, constants=[1e-5])
    c.output(c.apply(Kind.SIGMOID, c.apply(Kind.ADD, c.slice(normed, 3, 7), logits)))
    operator, *constants = c.finish()
    for actual, wanted in zip(
        reference.compute(nodes.CHAIN, [x.numpy(), boxes.numpy(), *constants], vars(operator)),
        expected,
    ):
        assert error(actual, wanted.detach().numpy()) < 1e-6


@pytest.mark.parametrize("weight", [7e4, np.inf, np.nan])
def test_a_weight_that_fp16_cannot_hold_is_refused(weight):
    c = ChainBuilder()
    c.output(c.linear(c.input(1), np.array([[weight]])))
    with pytest.raises(LimitError, match="within FP16's range"):
        c.finish()
