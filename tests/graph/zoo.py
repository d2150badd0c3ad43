"""Rewritten files for the engine tests: python -m tests.graph.zoo DIR

Each is a few layers around one foreign node. The expected outputs are the same layers in
onnxruntime around the float64 formulas of `foreign.py`, so they owe nothing to `rewrite`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from trt_deform.formats import examples
from trt_deform_export import rewrite

from . import foreign
from .build import Net, run

BATCH = foreign.BATCH


def conv(net):
    """CenterNet's DCN with BatchNorm and ReLU, between two convolutions."""
    x = net.Relu(net.conv(net.input("x", net.random(1, 3, 20, 28), BATCH), 3, 32))
    first, second, logits = net.Split(net.conv(x, 32, 27, scale=2), axis=1, outputs=3)
    weight, bias = net.random(32, 32, 3, 3, scale=0.1), net.random(32)
    operands = [x, net.Concat(first, second, axis=1), net.Sigmoid(logits)]
    attrs = {"stride": [1, 1], "padding": [1, 1], "dilation": [1, 1], "groups": 1}
    node = net.MMCVModulatedDeformConv2d(*operands, weight, bias, domain="mmdeploy", **attrs)
    statistics = [net.random(32) for _ in range(3)] + [1 + abs(net.random(32))]
    output = net.conv(net.Relu(net.BatchNormalization(node, *statistics)), 32, 8)
    return output, operands, lambda *a: foreign.deform_conv(*a, weight, bias, *[(1, 1)] * 3)


def aggregate(net):
    """InternImage's DCNv3."""
    x = net.input("x", net.random(1, 14, 18, 64), BATCH)
    weights = net.Softmax(net.Reshape(net.linear(x, 64, 36), [0, 0, 0, 4, 9]), axis=4)
    operands = [net.linear(x, 64, 64), net.linear(x, 64, 72), net.Reshape(weights, [0, 0, 0, 36])]
    sizes = {"kernel": 3, "stride": 1, "pad": 1, "dilation": 1}
    attrs = {f"{name}_{axis}": size for name, size in sizes.items() for axis in "hw"}
    attrs.update(group=4, group_channels=16, offset_scale=2.0)
    node = net.TRTDCNv3(*operands, domain="mmdeploy", **attrs)

    def formula(x, offset, mask):
        mask = mask.reshape(*x.shape[:3], 4, 9)
        return foreign.dcnv3(x, offset.reshape(*mask.shape, 2), mask, (3, 3), *[(1, 1)] * 3, 2, 0)

    return net.linear(node, 64, 16), operands, formula


def attn(net):
    """mmcv's attention, with INT64 level sizes."""
    shapes = np.array([[12, 16], [6, 8]])
    memory = net.input("memory", net.random(1, 240, 64), BATCH)
    queries = net.input("queries", net.random(1, 30, 64), BATCH)
    centres = net.Reshape(net.Sigmoid(net.linear(queries, 64, 2, 0.5)), [0, 0, 1, 1, 1, 2])
    offsets = net.Reshape(net.linear(queries, 64, 64), [0, 0, 4, 2, 4, 2])
    weights = net.Softmax(net.Reshape(net.linear(queries, 64, 32), [0, 0, 4, 8]), axis=3)
    operands = [
        net.Reshape(net.linear(memory, 64, 128), [0, 0, 4, 32]),
        net.Add(centres, net.Div(offsets, np.float32(shapes[:, None, ::-1]))),
        net.Reshape(weights, [0, 0, 4, 2, 4]),
    ]
    inputs = [operands[0], shapes, [0, 192], *operands[1:]]
    node = net.MMCVMultiScaleDeformableAttention(*inputs, domain="mmdeploy", im2col_step=64)

    def formula(value, *rest):
        return foreign.attention(value, shapes, *rest).reshape(len(value), 30, 128)

    return net.linear(node, 128, 16), operands, formula


def expected_output(net, output, operands, formula, feeds):
    (index,) = [index for index, node in enumerate(net.nodes) if node.domain]
    before, after = Net(net.opset), Net(net.opset)
    before.nodes, before.constants, before.inputs = net.nodes[:index], net.constants, net.inputs
    after.nodes, after.constants = net.nodes[index + 1 :], net.constants
    after.input(
        net.nodes[index].output[0], np.float32(formula(*run(before.model(*operands), feeds)))
    )
    return run(after.model(output), after.feeds)[0]


def write(make, folder):
    net = Net(opset=11)
    output, *rest = make(net)
    larger = {name: net.random(3, *array.shape[1:]) for name, array in net.feeds.items()}
    cases = [
        examples.Case(feeds, {"y": expected_output(net, output, *rest, feeds)})
        for feeds in (net.feeds, larger)
    ]
    path = Path(folder, f"rewritten_{make.__name__}.onnx")
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "foreign.onnx")
        onnx.save(net.model(output), source)
        examples.save(source, examples.Examples(cases))
        return path, rewrite(source, path, target="jetpack5")


MODELS = (conv, aggregate, attn)

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for model in MODELS:
        print(f"Wrote {write(model, sys.argv[1])[0]}")
