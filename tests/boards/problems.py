"""Shapes whose plans must launch on every board: the benchmarks, the field cases and odd ones."""

import random
from dataclasses import dataclass

from benchmarks import chain_workloads
from tests.kernels import chain_cases
from trt_deform.library import abi
from trt_deform.library.abi import Tensor
from trt_deform.operators import nodes
from trt_deform.operators.decode import HEADS

ENCODER = ((100, 167), (50, 84), (25, 42), (13, 21))
DECODER = ((80, 80), (40, 40), (20, 20))


@dataclass
class Problem:
    op: str
    attributes: dict
    inputs: list

    def __str__(self):
        tensors = [(t.shape, abi.DTYPES[t.type].name, t.format) for t in self.inputs]
        return f"{self.op} {self.attributes} {tensors}"


def conv(n, c, co, h, w, kernel=(3, 3), stride=1, groups=1, offset_groups=1):
    ho, wo = (h - 1) // stride + 1, (w - 1) // stride + 1
    attributes = {
        "stride": (stride, stride),
        "padding": (kernel[0] // 2, kernel[1] // 2) * 2,
        "groups": groups,
        "offset_groups": offset_groups,
        "mask_mode": 2,
    }
    offsets = (n, 3 * offset_groups * kernel[0] * kernel[1], ho, wo)
    for type, format in ((abi.FLOAT, abi.LINEAR), (abi.HALF, abi.LINEAR), (abi.HALF, abi.HWC8)):
        inputs = [Tensor.of((n, c, h, w), type, format), Tensor.of(offsets, type, format)]
        yield Problem(
            nodes.CONV, attributes, [*inputs, Tensor.of((co, *kernel, c // groups), type)]
        )


def conv_int8(n, c, co, h, w):
    inputs = [Tensor.of((n, c, h, w), abi.INT8, abi.CHW32), Tensor.of((n, 18, h, w))]
    inputs += [Tensor.of((co, 3, 3, c // 4), abi.INT32), Tensor.of((co,))]
    yield Problem(nodes.CONV_INT8, {"padding": (1,) * 4}, inputs)


def attn_int8(*shape):
    for problem in attn(*shape):
        problem.inputs[0].type = abi.INT8
        yield Problem(nodes.ATTN_INT8, problem.attributes, problem.inputs)


def norms(n, c, h, w, group_size):
    affine = [Tensor.of((c,))] * 2
    for type, format in ((abi.FLOAT, abi.LINEAR), (abi.HALF, abi.LINEAR), (abi.HALF, abi.HWC8)):
        x = Tensor.of((n, c, h, w), type, format)
        yield Problem(nodes.GROUP_NORM, {"group_size": group_size}, [x, *affine])
        yield Problem(nodes.LAYER_NORM, {}, [Tensor.of((n, h * w, c), type), *affine])


def aggregate(n, h, w, groups, size, kernel=3):
    attributes = {"kernel": (kernel,) * 2, "padding": (kernel // 2,) * 2, "groups": groups}
    taps = groups * kernel * kernel
    for type, offset_type in ((abi.FLOAT,) * 2, (abi.HALF,) * 2, (abi.HALF, abi.FLOAT)):
        x = Tensor.of((n, h, w, groups * size), type)
        offset, mask, both = (Tensor.of((n, h, w, k * taps), offset_type) for k in (2, 1, 3))
        yield Problem(nodes.AGGREGATE, attributes, [x, offset, mask])
        yield Problem(nodes.AGGREGATE, {**attributes, "packed": 1}, [x, both])


def attn(n, levels, queries, heads=8, size=32, points=4):
    pixels, row = sum(h * w for h, w in levels), (n, queries, heads, points * len(levels))
    for type in (abi.FLOAT, abi.HALF):
        inputs = [Tensor.of((n, pixels, heads, size), type), Tensor.of((len(levels), 2), abi.INT32)]
        inputs += [Tensor.of((*row, 2)), Tensor.of(row, type)]
        yield Problem(nodes.ATTN, {"points": (points,) * len(levels)}, inputs)


def dense_attn(*shape):
    for type in (abi.FLOAT, abi.HALF):
        yield Problem(nodes.DENSE_ATTN, {}, [Tensor.of(shape, type)] * 3)


def rows(n, c, levels, picked):
    pixels = tuple(h * w for h, w in levels)
    for type, format in ((abi.FLOAT, abi.LINEAR), (abi.HALF, abi.LINEAR), (abi.HALF, abi.HWC8)):
        maps = [Tensor.of((n, c, *size), type, format) for size in levels]
        yield Problem(nodes.FLATTEN_MAPS, {"pixels": pixels}, maps)
        inputs = [Tensor.of((n, sum(pixels), c), type), Tensor.of((n, picked), abi.INT32)]
        yield Problem(nodes.GATHER_ROWS, {}, inputs)


def upsample(n, c, h, w):
    for type, format in ((abi.FLOAT, abi.LINEAR), (abi.HALF, abi.LINEAR), (abi.HALF, abi.HWC8)):
        maps = [Tensor.of((n, c, h * k, w * k), type, format) for k in (1, 2)]
        attributes = {"stride": (2, 2), "padding": (1, 1)}
        yield Problem(nodes.UPSAMPLE, attributes, [*maps, Tensor.of((4, 4, c), type)])


def multiview(n, cameras, anchors, points=13, groups=8, size=32, levels=4, pixels=14960):
    views, maps = (n, anchors, points, cameras), (cameras, levels)
    for type in (abi.FLOAT, abi.HALF):
        inputs = [Tensor.of((n, cameras * pixels, groups * size), type)]
        inputs += [Tensor.of((*maps, 2), abi.INT32), Tensor.of(maps, abi.INT32)]
        inputs += [Tensor.of((*views, 2)), Tensor.of((*views, levels, groups), type)]
        yield Problem(nodes.MULTIVIEW, {}, inputs)


def frame(n, size, words=1555200):
    yield Problem(nodes.FRAME, {"size": size}, [Tensor.of((n, k), abi.INT32) for k in (words, 5)])
    yield Problem(nodes.FRAME, {"size": size, "floats": 1}, [Tensor.of((n, 90, 160, 3))])


def decode(n, height, width, classes, most=300):
    """With NMS, whose kept boxes take shared memory."""
    rows, limits = height * width, {"iou": 0.7, "max_detections": most}
    yolo = {**limits, "head": HEADS.index("yolo"), "transposed": 1}
    yield Problem(nodes.DECODE, yolo, [Tensor.of((n, 4 + classes, rows)), Tensor.of((n, 6))])
    for type, format in ((abi.FLOAT, abi.LINEAR), (abi.HALF, abi.HWC8)):
        maps = [Tensor.of((n, c, height, width), type, format) for c in (classes, 2)]
        yield Problem(nodes.DECODE, {**limits, "head": HEADS.index("centernet"), "parts": 2}, maps)


def chain(case, rows):
    """An FP16 workload, at other sizes and in both types."""
    *given, weights, vectors = case.inputs
    for type in (abi.FLOAT, abi.HALF):
        kinds = {"float16": type, "float32": abi.FLOAT}
        inputs = [Tensor.of((*rows, x.shape[-1]), kinds[x.dtype.name]) for x in given]
        constants = [Tensor.of(weights.shape, abi.INT32), Tensor.of(vectors.shape)]
        yield Problem(nodes.CHAIN, case.attributes, inputs + constants)


def _flat(*groups):
    return [problem for group in groups for problem in group]


def _odd(seed):
    pick = random.Random(seed).choice
    n, h, w = pick([1, 2, 33]), pick([1, 2, 7, 61]), pick([1, 3, 16, 75])
    groups, size, kernel = pick([1, 2, 3, 16]), pick([1, 3, 4, 8, 12, 24, 64, 200]), pick([1, 3, 7])
    channels, outputs = groups * size, groups * pick([1, 5, 8, 72])
    return _flat(
        conv(n, channels, outputs, h, w, (kernel, 3), 1, pick([1, groups]), pick([1, groups])),
        aggregate(n, h, w, groups, size, kernel),
        attn(n, [(h, w)] * pick([1, 3, 5]), pick([1, 37, 900]), groups, size, pick([1, 2, 9])),
    )


BENCHMARKS = _flat(
    *(conv(n, 64, 64, 128, 128) for n in (1, 8)),
    *(conv(n, 256, 256, 50, 84) for n in (1, 8)),
    conv(16, 256, 256, 26, 20),
    attn(1, ENCODER, 22223),
    *(attn(n, DECODER, 300) for n in (1, 8)),
    aggregate(1, 160, 160, 4, 16),
    aggregate(64, 56, 56, 4, 16),
    aggregate(64, 14, 14, 16, 16),
    aggregate(8, 200, 200, 4, 32),
    multiview(1, 6, 900),
    conv_int8(1, 64, 64, 128, 128),
    conv_int8(1, 256, 256, 50, 84),
    attn_int8(1, ENCODER, 22223),
    norms(1, 256, 100, 168, 8),
    norms(1, 36, 25, 21, 3),
    upsample(1, 64, 64, 64),
    rows(1, 256, DECODER, 300),
    frame(16, (640, 640)),
    decode(16, 84, 100, 80),
    chain(chain_workloads.decoder((1, 1)), (1, 300)),
    chain(chain_workloads.encoder((1, 1)), (1, 22223)),
    dense_attn(1, 300, 8, 32),
    dense_attn(2, 1600, 6, 64),
    *(
        conv(1, channels, outputs, 180, 320, (3, 3), 1, 1, 16)
        for channels in (32, 64, 128)
        for outputs in (32, 64)
    ),
    conv(4, 36, 36, 76, 136),
    attn(1, DECODER, 8400, size=12),
    aggregate(1, 160, 160, 4, 12),
)
FIELD_CASES = _flat(
    *(conv(n, 16, 16, 12, 12) for n in (33, 48)),
    conv(24, 256, 256, 128, 128),
    conv(4, 64, 64, 256, 256),
    conv(1, 256, 256, 100, 152, stride=2),
    conv(1, 32, 32, 20, 30, kernel=(3, 5)),
    conv(1, 64, 64, 20, 30, groups=2, offset_groups=16),
    conv(1, 64, 64, 20, 30, groups=64),
    *(conv(1, c, 16, 20, 30) for c in (3, 27)),
    attn(1, [(200, 200)], 300),
)
ODD = _flat(
    *map(_odd, range(30)),
    conv(1, 8, 8, 4000, 4000),
    conv(1, 8, 8, 40, 40, kernel=(31, 31)),
    conv(1, 4096, 4096, 3, 3),
    conv_int8(33, 12, 5, 7, 1),
    norms(33, 1024, 1, 1, 256),
    aggregate(1, 2000, 2000, 1, 8),
    aggregate(1, 40, 40, 2, 16, kernel=31),
    attn(1, [(50, 50)], 300, heads=16, size=16, points=2),
    attn(1, DECODER, 2_000_000, heads=1, points=1),
    attn(1, ENCODER, 100, points=64),
    multiview(33, 200, 2, points=1, groups=3, size=1, pixels=5),
    multiview(1, 1, 100_000, groups=1, size=4096, levels=1),
    chain(chain_cases.widest("float16"), (70000, 3)),
    chain(chain_workloads.ffn((1, 1), width=512, hidden=2048), (1, 900)),
    frame(1, (16384, 16384), 1 << 29),
    frame(10000, (1, 1), 1),
    *(decode(2, 7, 1, 1, most) for most in (1, 768, 769, 16384)),
    decode(65535, 1, 1, 9),
    decode(1, 4000, 4000, 8),
)
ALL = BENCHMARKS + FIELD_CASES + ODD
