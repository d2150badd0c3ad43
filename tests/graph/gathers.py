"""Attention that samples with gathers, as a plain graph."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

from trt_deform_export import rewrite

from . import attention
from .attention import HEADS, SIZE
from .build import Net


def sample(op, maps, places, height, width, swap=False):
    """[B, Q, P, D] from maps [B, D, H, W] and locations [B, Q, P, 2]. `op` adds a node."""
    ring = op("Transpose", op("Pad", maps, [0, 0, 1, 1] * 2), perm=[0, 2, 3, 1])
    pixels = op("Sub", op("Mul", places, np.float32([width, height])), 0.5)
    first = op("Floor", pixels)
    rest = op("Sub", pixels, first)
    shares = op("Sub", 1.0, rest), rest
    terms = []
    for corner in ([0, 0], [0, 1], [1, 0], [1, 1]):
        moved = op("Min", op("Add", first, np.float32(corner) + 1), np.float32([width, height]) + 1)
        index = op("Cast", op("Gather", op("Max", moved, 0.0), [1, 0], axis=3), to=7)
        term = op("GatherND", ring, index, batch_dims=1)
        for axis in (0, 1):
            term = op("Mul", term, op("Gather", shares[corner[axis ^ swap]], [axis], axis=3))
        terms.append(term)
    return op("Sum", *terms)


def core(net, value, _, sizes, locations, weights, points, **options):
    def heads_first(tensor, *tail):
        order = [0, 2, 1, 3, 4][: 3 + len(tail)]
        return net.view(net.Transpose(tensor, perm=order), -1, 5, *tail)

    levels = net.Split(net.Transpose(value, perm=[0, 2, 3, 1]), [54, 12], axis=3, outputs=2)
    places = net.Split(heads_first(locations, sum(points), 2), points, axis=2, outputs=2)
    samples = [
        sample(net.op, net.view(level, -1, SIZE, *size), place, *size, **options)
        for level, place, size in zip(levels, places, [(6, 9), (3, 4)])
    ]
    weights = net.Unsqueeze(heads_first(weights, sum(points)), [3])
    total = net.ReduceSum(net.Mul(net.Concat(*samples, axis=2), weights), [2], keepdims=0)
    return net.Reshape(
        net.Transpose(net.view(total, -1, HEADS, 5, SIZE), perm=[0, 2, 1, 3]), [0, 5, -1]
    )


def rewritten(model, path, **options):
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(model, source := Path(scratch, "theirs.onnx"))
        return rewrite(source, path, **options)


def write(folder):
    """For the engine tests. The examples are onnxruntime's outputs for the gathers."""
    net, path = Net(opset=13), Path(folder, "gather_attention.onnx")
    model = attention.layer(net, core, points=(2, 3))
    return path, rewritten(model, path, target="jetpack5", inputs=net.feeds)
