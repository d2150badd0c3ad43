"""A two-stage DETR's decoder, as its ONNX graph: maps, the choice of queries, and some layers."""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx

from trt_deform.operators import nodes
from trt_deform_export import quantize, rewrite
from trt_deform_export.graph.fusion.chains import fuse

from .build import Net

LEVELS, QUERIES, POINTS = np.int32([[6, 8], [3, 4]]), 20, 2


def norm(net, x, width):
    return net.LayerNormalization(x, 1 + net.random(width, scale=0.1), net.random(width, scale=0.1))


def mlp(net, x, *widths, scale=1.0):
    for inputs, outputs in zip(widths[:-2], widths[1:]):
        x = net.Relu(net.linear(x, inputs, outputs))
    return net.linear(x, *widths[-2:], scale)


def inverse_sigmoid(net, x):
    x = net.Clip(x, 0.0, 1.0)
    return net.Log(net.Div(net.Clip(x, 1e-5), net.Clip(net.Sub(1.0, x), 1e-5)))


def _layer(net, x, boxes, memory, width):
    def heads(rows, *sizes):
        made = net.linear(rows, width, int(np.prod(sizes)) * width // 32)
        return net.Reshape(made, [0, 0, width // 32, *sizes])

    position = mlp(net, boxes, 4, 2 * width, width)
    placed = net.Add(x, position)
    query, value = (net.Transpose(heads(t, 32), perm=[0, 2, 1, 3]) for t in (placed, x))
    scores = net.MatMul(query, net.Transpose(heads(placed, 32), perm=[0, 2, 3, 1]))
    mixed = net.MatMul(net.Softmax(net.Mul(scores, 32**-0.5), axis=-1), value)
    mixed = net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, width])
    x = norm(net, net.Add(x, net.linear(mixed, width, width, 0.3)), width)

    placed, points = net.Add(x, position), len(LEVELS) * POINTS
    inputs = heads(memory, 32), LEVELS, heads(placed, points, 2), heads(placed, points)
    attributes = {"points": [POINTS] * len(LEVELS), "softmax": 1, "reference_mode": 2}
    sampled = net.plugin(nodes.ATTN, *inputs, net.Unsqueeze(boxes, [2]), **attributes)
    x = norm(net, net.Add(x, net.linear(sampled, width, width)), width)
    x = norm(net, net.Add(x, mlp(net, x, width, 4 * width, width)), width)
    shift = mlp(net, x, width, width, 4, scale=0.3)
    return x, net.Sigmoid(net.Add(shift, inverse_sigmoid(net, boxes)))


def large_rows():
    """The Net and its model, with rows beyond FP16's range on both sides of a reduction."""
    net = Net()
    x = net.input("x", net.random(2, 4, 5, 6))
    maps = net.plugin(nodes.CONV, x, net.conv(x, 4, 18), net.random(64, 3, 3, 4), padding=[1] * 4)
    rows = net.Transpose(net.Reshape(maps, [0, 64, -1]), perm=[0, 2, 1])
    large = net.Mul(net.linear(rows, 64, 64), 1e5)
    y = norm(net, net.Add(net.linear(large, 64, 64), net.ReduceMax(large, axes=[1])), 64)
    return net, net.model(net.linear(y, 64, 64))


def write(folder):
    """The files of the engine tests. The cost rule has no say in their forms."""

    def rewritten(name, net, model, speedup=2, **options):
        with tempfile.TemporaryDirectory() as scratch:
            onnx.save(model, source := Path(scratch, "m.onnx"))
            with mock.patch.object(fuse, "speedup", return_value=speedup):
                rewrite(source, Path(folder, f"{name}.onnx"), inputs=net.feeds, **options)

    net, model = decoder(256, dynamic={0: "n"})
    rewritten("chained", net, model)
    rewritten("chained_fp16", net, model, fp16=True)
    rewritten("sliced_values", net, model, speedup=0)
    rewritten("large_rows", *large_rows())
    layer = [node.name for node in model.graph.node if node.op_type == "MatMul"][-5]
    samples = [{name: net.random(*x.shape) for name, x in net.feeds.items()} for _ in range(16)]
    paths = Path(folder, "chained.onnx"), Path(folder, "chained.int8.onnx")
    quantize(*paths, samples, include=layer, exclude="Conv*", max_drop=99, progress=False)


def decoder(width=64, layers=2, batch=2, dynamic=None):
    """The Net, and its model with the outputs logits and boxes. Some anchors are infinite."""
    net, rows = Net(), []
    for level, size in enumerate(LEVELS):
        maps = net.conv(net.input(f"x{level}", net.random(batch, 8, *size), dynamic), 8, width)
        rows.append(net.Transpose(net.Reshape(maps, [0, width, -1]), perm=[0, 2, 1]))
    memory = net.Concat(*rows, axis=1)
    features = norm(net, net.linear(memory, width, width), width)
    scores = net.ReduceMax(net.linear(features, width, 10), axes=[2], keepdims=0)
    best = net.Unsqueeze(net.op("TopK", scores, [QUERIES], outputs=2, axis=1)[1], [2])
    anchors = net.random(1, LEVELS.prod(1).sum(), 4)
    anchors[:, ::5] = np.inf
    boxes = net.Add(mlp(net, features, width, width, 4, scale=0.3), anchors)
    boxes = net.Sigmoid(net.GatherElements(boxes, net.Tile(best, [1, 1, 4]), axis=1))
    x = net.GatherElements(features, net.Tile(best, [1, 1, width]), axis=1)
    for _ in range(layers):
        x, boxes = _layer(net, x, boxes, memory, width)
    return net, net.model(net.linear(x, width, 10), boxes)
