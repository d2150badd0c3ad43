"""Rewritten files for the engine tests: python -m tests.graph.zoo DIR

Each is a few layers around foreign nodes. The expected outputs are the same layers in
onnxruntime around the float64 formulas of `foreign.py`, so they owe nothing to `rewrite`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from trt_deform.formats import examples
from trt_deform_export import rewrite

from . import foreign, gathers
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


def mmdeploy_old(net):
    """mmdeploy 0.4's GroupNorm, DCNv2, DCNv1 and a warp."""
    x = net.conv(net.input("x", net.random(1, 3, 12, 16), BATCH), 3, 16)
    rows, ones = net.Reshape(x, [0, 4, -1]), np.ones(4, np.float32)
    node = net.TRTInstanceNormalization(rows, ones, 0 * ones, domain="mmdeploy", epsilon=1e-5)
    steps = [([rows], lambda rows: foreign.instance_norm(rows, 1e-5))]
    x = net.Reshape(node, net.Shape(x))

    geometry = {"stride": [1, 1], "dilation": [1, 1], "groups": 1, "domain": "mmdeploy"}
    first, second = (net.random(16, 16, 3, 3, scale=0.1) for _ in range(2))
    offset, logits = net.Split(net.conv(x, 16, 27), axis=1, split=[18, 9], outputs=2)
    operands = [x, offset, net.Sigmoid(logits)]
    x = net.MMCVModulatedDeformConv2d(*operands, first, padding=[1, 1], deform_groups=1, **geometry)
    steps.append((operands, lambda *a: foreign.deform_conv(*a, first, None, *[(1, 1)] * 3)))
    operands = [x, net.conv(x, 16, 36)]
    x = net.MMCVDeformConv2d(*operands, second, padding=[1] * 4, deformable_groups=2, **geometry)
    steps.append((operands, lambda *a: foreign.deform_conv(*a, None, second, None, *[(1, 1)] * 3)))

    centres = np.stack(np.meshgrid(np.linspace(-1, 1, 16), np.linspace(-1, 1, 12)), -1)
    flow = net.Transpose(net.conv(x, 16, 2, scale=0.1), perm=[0, 2, 3, 1])
    operands = [x, net.Add(flow, np.float32(centres[None]))]
    modes = {"interpolation_mode": 0, "padding_mode": 0, "align_corners": 1}
    x = net.grid_sampler(*operands, domain="mmdeploy", **modes)
    steps.append((operands, lambda x, grid: foreign.grid_sample(x, grid, align_corners=True)))
    return x, *(part for step in steps for part in step)


def bevformer_nodes(net):
    """BEVFormer_tensorrt's rotation of the last BEV, and a warp by the inverse of a pose."""
    bev = net.input("bev", net.random(1, 8, 10, 12), BATCH)
    last = net.input("last", net.random(8, 10, 12))
    operands = [last, net.input("angle", net.random(1, scale=20))]
    turned = net.RotateTRT(*operands, [6.0, 5.0], interpolation=0)
    steps = [(operands, lambda image, angle: foreign.rotate(image, angle[0], (6, 5)))]

    motion = net.input("motion", net.random(1, 3, 3), BATCH)
    pose = net.Add(net.Mul(motion, 0.1), np.eye(3, dtype=np.float32))
    steps.append(([pose], lambda pose: np.linalg.inv(np.float64(pose))))
    points = np.stack([*np.meshgrid(np.linspace(-9, 9, 9), np.linspace(-9, 9, 7)), np.ones((7, 9))])
    moved = net.MatMul(net.InverseTRT(pose), np.float32(points.reshape(1, 3, 63)))
    operands = [
        net.Add(bev, net.Unsqueeze(turned, axes=[0])),
        net.Reshape(net.Slice(moved, [0], [2], [1]), [0, 2, 7, 9]),
    ]
    warped = net.GridSampler2DTRT(*operands, interpolation_mode=0, padding_mode=0, align_corners=0)
    steps.append((operands, lambda x, grid: foreign.grid_sample(x, np.moveaxis(grid, 1, 3) / 10)))
    return net.conv(warped, 8, 8), *(part for step in steps for part in step)


def expected_output(net, output, steps, feeds):
    """`steps` has the operands of each foreign node and then its formula, in the graph's order."""
    known = Net(net.opset)
    known.constants = net.constants
    for name, array in feeds.items():
        known.input(name, array)
    pairs = zip(steps[::2], steps[1::2])
    for node in net.nodes:
        if onnx.defs.has(node.op_type):
            known.nodes.append(node)
        else:
            operands, formula = next(pairs)
            values = run(known.model(*operands), known.feeds)
            known.input(node.output[0], np.float32(formula(*values)))
    return run(known.model(output), known.feeds)[0]


def write(make, folder):
    net = Net(opset=11)
    output, *steps = make(net)
    batched = {info.name for info in net.inputs if info.type.tensor_type.shape.dim[0].dim_param}
    larger = {
        name: net.random(3, *array.shape[1:]) if name in batched else -2 * array
        for name, array in net.feeds.items()
    }
    cases = [
        examples.Case(feeds, {"y": expected_output(net, output, steps, feeds)})
        for feeds in (net.feeds, larger)
    ]
    path = Path(folder, f"rewritten_{make.__name__}.onnx")
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "foreign.onnx")
        onnx.save(net.model(output), source)
        examples.save(source, examples.Examples(cases))
        return path, rewrite(source, path, target="jetpack5")


MODELS = (conv, aggregate, attn, mmdeploy_old, bevformer_nodes)

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for model in MODELS:
        print(f"Wrote {write(model, sys.argv[1])[0]}")
    print(f"Wrote {gathers.write(sys.argv[1])[0]}")
