"""For each operator, the input shapes that go with its attributes, and the nodes at its limits.

Written from docs/plugins.md, with the limits spelled out, so as to depend on neither side's checks.
"""

from functools import partial

from trt_deform.operators import nodes

CONV, AGGREGATE, ATTN, MULTIVIEW = nodes.CONV, nodes.AGGREGATE, nodes.ATTN, nodes.MULTIVIEW
CONV_INT8, LAYER_NORM, GROUP_NORM = nodes.CONV_INT8, nodes.LAYER_NORM, nodes.GROUP_NORM
FRAME, DECODE, CHAIN = nodes.FRAME, nodes.DECODE, nodes.CHAIN
INPUT, LINEAR, NORM, AFFINE, CLIP, INVERSE_SIGMOID, SOFTMAX, SLICE, CONCAT, ADD = range(10)
RELU, MAX = 14, 22
DETR, DETR_SOFTMAX, DETR_END2END, CENTERNET, YOLO, YOLOV5, YOLO_END2END = range(7)


def _out(*geometry):
    return [
        max((n + pad - d * (k - 1) - 1) // max(s, 1) + 1, 0) for n, k, s, pad, d in zip(*geometry)
    ]


def conv(a, batch=2, size=(9, 11), channels=12, outputs=6, taps=(2, 3), bias=True):
    pads = [sum(a["padding"][axis::2]) for axis in (0, 1)]
    out = _out(size, taps, a["stride"], pads, a["dilation"])
    samples = a["offset_groups"] * taps[0] * taps[1]
    return [
        (batch, channels, *size),
        (batch, (3 if a["mask_mode"] == 2 else 2) * samples, *out),
        *[(batch, samples, *out)] * (a["mask_mode"] == 1),
        (outputs, *taps, channels // max(a["groups"], 1)),
        *[(outputs,)] * bias,
    ]


def conv_int8(a, channels=48, bias=True, **sizes):
    *maps, (*filters, inner) = conv(a, channels=channels, bias=False, **sizes)
    return [*maps, (*filters, inner // 4), *[(filters[0],)] * (1 + bias)]


def layer_norm(a, batch=2, rows=3, channels=12):
    x = (batch, *[rows, 1, 2, 1, 1, 1][: max(a["rank"] - 2, 0)], channels)
    return [x, *[x] * (a["residual"] == 1), (channels,), (channels,)]


def group_norm(_, batch=2, size=(9, 11), channels=12):
    return [(batch, channels, *size), (channels,), (channels,)]


def dense_attn(_, batch=2, queries=5, keys=7, heads=3, channels=8):
    return [(batch, rows, heads, channels) for rows in (queries, keys, keys)]


def upsample(a, batch=2, size=(4, 5), channels=8, taps=(4, 3)):
    axes = zip(size, taps, a["stride"], a["padding"])
    out = [max((n - 1) * s + k - 2 * pad, 0) for n, k, s, pad in axes]
    return [(batch, channels, *size), (batch, channels, *out), (*taps, channels)]


def flatten_maps(a, batch=2, channels=8):
    return [(batch, channels, *((2, n // 2) if n % 2 == 0 else (n, 1))) for n in a["pixels"]]


def gather_rows(_, batch=2, images=None, rows=9, picked=3, channels=4):
    return [(batch if images is None else images, rows, channels), (batch, picked)]


def aggregate(a, batch=2, size=(9, 11), channels=24, spare=2):
    out = _out(size, a["kernel"], a["stride"], [2 * pad for pad in a["padding"]], a["dilation"])
    samples = a["groups"] * (a["kernel"][0] * a["kernel"][1] - a["remove_center"])
    rows = [3 * samples + spare] if a["packed"] else [2 * samples, samples]
    maps = [(*size, channels), *((*out, row) for row in rows)]
    return [(batch, c, h, w) if a["channels_first"] else (batch, h, w, c) for h, w, c in maps]


def attn(a, batch=2, pixels=47, heads=2, channels=3, queries=5, anchors=(None, None, 4), spare=1):
    levels, points, rows = len(a["points"]), sum(a["points"]), (batch, queries, heads)
    samples = [(*rows, 3 * points)] if a["packed"] else [(*rows, points, 2), (*rows, points)]
    reference = (anchors[0] or batch, queries, anchors[1] or levels, anchors[2])
    value = (batch, pixels, heads + spare * any(a["value_slice"]), channels)
    return [value, (levels, 2), *samples, *[reference] * bool(a["reference_mode"])]


def multiview(
    _, batch=2, pixels=94, channels=6, anchors=5, points=3, cameras=2, levels=2, groups=3
):
    views = (batch, anchors, points, cameras)
    tables = [(cameras, levels, 2), (cameras, levels)]
    return [(batch, pixels, channels), *tables, (*views, 2), (*views, levels, groups)]


def frame(a, batch=2, words=30, sides=(9, 11)):
    return [(batch, *sides, 3)] if a["floats"] else [(batch, words), (batch, 5)]


def decode(a, batch=2, rows=7, cells=(4, 5), classes=1, placed=True):
    head = a["head"]
    if head == CENTERNET:
        parts = [(batch, channels, *cells) for channels in (classes, 2, 2)][: a["parts"]]
    elif a["parts"] == 2:
        parts = [(batch, rows, classes + (head == DETR_SOFTMAX)), (batch, rows, 4)]
    else:
        columns = 4 + classes + (head in (DETR_END2END, YOLOV5, YOLO_END2END))
        parts = [(batch, columns, rows) if a["transposed"] else (batch, rows, columns)]
    return parts + [(batch, 6)] * placed


def chain(a, batch=2, rows=3, images=None, planes=1, heads=()):
    steps = [a["steps"][i : i + 5] for i in range(0, len(a["steps"]) - 4, 5)]
    tiles = [-(-step[1] // 32) for step in steps]
    leading = [rows, 1, 2, 1, 1, 1][: max(a["row_axes"] - 1, 0)]
    given = [(batch, *leading, *heads, step[1]) for step in steps if step[0] == INPUT]
    given[1:] = [(images or batch, *shape[1:]) for shape in given[1:]]
    words = sum(512 * n * tiles[s[2] % len(steps)] for s, n in zip(steps, tiles) if s[0] == LINEAR)
    vectors = (
        {LINEAR: n, NORM: 2 * n + 1, AFFINE: 2 * n, CLIP: 1, INVERSE_SIGMOID: 1}.get(s[0], 0)
        for s, n in zip(steps, tiles)
    )
    return [*given, (planes, words), (32 * sum(vectors),)]


def _steps(*later, width=8):
    """An input and a linear step, and then others of (kind, width, first, second, fp32)."""
    steps = [(INPUT, 4), (LINEAR, width), *later]
    return tuple(number for step in steps for number in (*step, 0, 0, 0)[:5])


SHAPES = {
    CHAIN: chain,
    CONV: conv,
    AGGREGATE: aggregate,
    ATTN: attn,
    MULTIVIEW: multiview,
    CONV_INT8: conv_int8,
    nodes.ATTN_INT8: partial(attn, channels=16),
    LAYER_NORM: layer_norm,
    GROUP_NORM: group_norm,
    nodes.DENSE_ATTN: dense_attn,
    nodes.UPSAMPLE: upsample,
    nodes.FLATTEN_MAPS: flatten_maps,
    nodes.GATHER_ROWS: gather_rows,
    FRAME: frame,
    DECODE: decode,
}
#: Values for the integer inputs of those shapes, in order.
TABLES = {
    nodes.GATHER_ROWS: [[[8, 0, 9], [-1, 3, 3]]],
    ATTN: [[[5, 7], [3, 4]]],
    MULTIVIEW: [[[[5, 7], [3, 4]], [[4, 3], [7, 5]]], [[0, 35], [82, 47]]],
}

#: Usual values of the attributes that are not modes. The first is the one to start from.
VALUES = {
    CONV: {
        "stride": [(1, 1), (2, 1), (1, 3)],
        "padding": [(0, 0, 0, 0), (1, 2, 0, 3)],
        "dilation": [(1, 1), (1, 2), (3, 1)],
        "groups": [1, 2, 3],
        "offset_groups": [1, 2, 4],
        "slope": [0.0, 0.25],
    },
    AGGREGATE: {
        "kernel": [(3, 3), (3, 5), (2, 3)],
        "stride": [(1, 1), (2, 1), (1, 3)],
        "padding": [(0, 0), (1, 2)],
        "dilation": [(1, 1), (1, 2), (3, 1)],
        "groups": [1, 3],
        "offset_scale": [1.0, -1.5],
    },
    ATTN: {"points": [(3, 3), (2, 4)], "box_scale": [0.5, 0.75], "value_slice": [(0, 0), (3, 6)]},
    CHAIN: {
        "steps": [
            _steps((RELU, 8, 1)),
            _steps((NORM, 8, 1, 0, 1), (SOFTMAX, 8, 2, 4)),
            _steps((INPUT, 8), (ADD, 8, 1, 2)),
            _steps((INPUT, 4, 0, 0, 1), (CONCAT, 12, 1, 2), (SLICE, 5, 3, 7)),
        ],
        "results": [(1, 0), (1, 4, 2, 0)],
        "row_axes": [2, 1, 3],
    },
    MULTIVIEW: {"gate": [1, 0]},
    LAYER_NORM: {"rank": [3, 2, 5], "epsilon": [1e-5, 0.5]},
    GROUP_NORM: {"group_size": [1, 3, 12], "epsilon": [1e-5, 0.5], "slope": [0.0, 0.25]},
    nodes.DENSE_ATTN: {"scale": [1.0, -0.25]},
    nodes.UPSAMPLE: {"stride": [(1, 1), (2, 2), (3, 5)], "padding": [(0, 0), (1, 2)]},
    nodes.FLATTEN_MAPS: {"pixels": [(12, 3), (5,), (6, 4, 1)]},
    nodes.GATHER_ROWS: {},
    FRAME: {
        "size": [(16, 20), (5, 7)],
        "fit": [(0, 0), (4, 5)],
        "round_down": [(0, 0), (0, 1)],
        "scale": [(1.0, 1.0, 1.0), (0.5, -0.25, 2.0)],
        "bias": [(0.0, 0.0, 0.0), (1.0, -2.0, 3.0)],
        "fill": [(0.0, 0.0, 0.0), (3.0, 2.0, -1.0)],
        "output_scale": [1.0, 4.0],
    },
    DECODE: {
        "parts": [1, 2, 3],
        "size": [(16, 20), (5, 7)],
        "threshold": [0.0, 0.25],
        "iou": [1.0, 0.5],
        "max_detections": [100, 3],
    },
}
for op, real in ((CONV_INT8, CONV), (nodes.ATTN_INT8, ATTN)):
    VALUES[op] = {**VALUES[real], "input_scale": [1.0, 0.25], "output_scale": [1.0, 4.0]}
VALUES[nodes.ATTN_INT8]["value_slice"] = [(0, 0), (16, 32)]
#: What a mode needs of other attributes.
NEEDS = {"channels_first": {"packed": 1}}


def required(op):
    """Values for the attributes that have no default."""
    return {name: VALUES[op][name][0] for name, value in nodes.DEFAULTS[op].items() if value == ()}


def consistent(settings):
    """Attributes that were each chosen at random, changed so that they go together."""
    for name in NEEDS.keys() & settings.keys():
        settings = {**settings, **(NEEDS[name] if settings[name] else {})}
    if "head" not in settings:
        return settings
    head = settings["head"]
    least, most = {DETR: (1, 2), DETR_SOFTMAX: (2, 2), CENTERNET: (2, 3)}.get(head, (1, 1))
    parts = min(max(settings["parts"], least), most)
    logits = settings["logits"] * (head in (DETR, DETR_SOFTMAX, CENTERNET, YOLO))
    transposed = settings["transposed"] * (parts == 1)
    return {**settings, "parts": parts, "logits": logits, "transposed": transposed}


def choices(op):
    """The usual values of every attribute, and all the values of each mode."""
    attributes = nodes.spec_of(op).attributes()
    modes = {name: range(int(a.most) + 1) for name, a in attributes.items() if a.is_mode}
    found = {**modes, **VALUES[op], "block_size": [0, -1, -2, 64, 1024]}
    assert found.keys() == attributes.keys(), f"give VALUES for each attribute of {op}"
    return found


def node(op, **settings):
    """Attributes and input shapes. `settings` are attributes, or parameters of SHAPES[op]."""
    attributes = {name: settings.pop(name, values[0]) for name, values in choices(op).items()}
    return attributes, SHAPES[op](attributes, **settings)


def _maps(op):
    """The limits that convolution and aggregation share."""
    sides, word = 2 if op == AGGREGATE else 4, 4 if op == CONV_INT8 else 1
    taps, one = ("kernel", {}) if op == AGGREGATE else ("taps", {"outputs": 1})

    def at(axis, value, rest, count=2):
        return tuple(value if i == axis else rest for i in range(count))

    for axis in (0, 1):
        yield 1024, +1, lambda n, i=axis: {"stride": at(i, n, 1)}
        yield 1, -1, lambda n, i=axis: {"stride": at(i, n, 1)}
        yield 1024, +1, lambda n, i=axis: {"dilation": at(i, n, 1), taps: (1, 1)}
        yield 1, -1, lambda n, i=axis: {"dilation": at(i, n, 1)}
        yield 1 << 22, +1, lambda n, i=axis: {"size": at(i, n, 3)}
        yield 1, -1, lambda n, i=axis: {"size": at(i, n, 3), "padding": (2,) * sides}
        yield 5, -1, lambda n, i=axis: {"size": at(i, n, 9), taps: (3, 3), "dilation": (2, 2)}
        yield 1024, +1, lambda n, i=axis: {taps: at(i, n, 1), "size": at(i, 1025, 1)}
        yield 1, -1, lambda n, i=axis: {taps: at(i, n, 1)}
    for side in range(sides):
        yield 65535, +1, lambda n, i=side: {"padding": at(i, n, 0, sides)}
        yield 0, -1, lambda n, i=side: {"padding": at(i, n, 0, sides)}
    yield 32, +1, lambda n: {taps: (32, n), "size": (33, 33)}
    yield 32768, +word, lambda n: {"channels": n}
    yield word, -word, lambda n: {"channels": n}
    yield 1, -1, lambda n: {"groups": n}
    huge = {"batch": 1, "channels": 512, "stride": (1024, 1024), **one}
    yield 2047, +1, lambda n: {"size": (2048, n), **huge}


def _range(name, least, most=1e6):
    """Of a float. The steps lead to FP32's next number."""
    return [(most, +0.0625, lambda n: {name: n}), (least, -0.0625, lambda n: {name: n})]


def _frame():
    for pair in (lambda n: (n, 1), lambda n: (1, n)):
        yield 16384, +1, lambda n, pair=pair: {"size": pair(n)}
        yield 1, -1, lambda n, pair=pair: {"size": pair(n)}
        yield 16384, +1, lambda n, pair=pair: {"size": pair(16384), "fit": pair(n)}
        yield 5, +1, lambda n, pair=pair: {"size": pair(5), "fit": pair(n)}
        yield 0, -1, lambda n, pair=pair: {"fit": pair(n)}
        yield 1, +1, lambda n, pair=pair: {"round_down": pair(n)}
        yield 0, -1, lambda n, pair=pair: {"round_down": pair(n)}
        yield 16384, +1, lambda n, pair=pair: {"floats": 1, "sides": pair(n)}
        yield 1, -1, lambda n, pair=pair: {"floats": 2, "sides": pair(n)}
    for name in ("scale", "bias", "fill"):
        yield 1e6, +0.0625, lambda n, name=name: {name: (n, 0.0, 0.0)}
        yield -1e6, -0.0625, lambda n, name=name: {name: (0.0, 0.0, n)}
    yield 1 << 29, +1, lambda n: {"words": n}
    yield 1, -1, lambda n: {"words": n}
    yield 3, +1, lambda n: {"words": 1 << 29, "batch": n}
    yield 2, +1, lambda n: {"size": (16384, 16384), "batch": n}
    yield from _range("output_scale", 0.0625)


def _decode():
    for head, least, most in [(DETR, 1, 2), (DETR_SOFTMAX, 2, 2), (CENTERNET, 2, 3), (YOLO, 1, 1)]:
        yield most, +1, lambda n, head=head: {"head": head, "parts": n, "placed": False}
        yield least, -1, lambda n, head=head: {"head": head, "parts": n}
        yield 32768, +1, lambda n, head=head, p=most: {"head": head, "parts": p, "classes": n}
        yield 1, -1, lambda n, head=head, p=least: {"head": head, "parts": p, "classes": n}
    for head in (DETR_END2END, YOLOV5, YOLO_END2END):
        yield 0, +1, lambda n, head=head: {"head": head, "logits": n}
        yield 32768 if head == YOLOV5 else 1, +1, lambda n, head=head: {"head": head, "classes": n}
    for pair in (lambda n: (n, 1), lambda n: (1, n)):
        yield 16384, +1, lambda n, pair=pair: {"size": pair(n)}
        yield 1, -1, lambda n, pair=pair: {"size": pair(n)}
        yield 1 << 22, +1, lambda n, pair=pair: {"head": CENTERNET, "parts": 2, "cells": pair(n)}
        yield 1, -1, lambda n, pair=pair: {"head": CENTERNET, "parts": 3, "cells": pair(n)}
    yield 0, +1, lambda n: {"parts": 2, "transposed": n}
    yield 1, -1, lambda n: {"rows": n}
    yield 2**28 - 1, +1, lambda n: {"batch": 1, "classes": 4, "rows": n}
    yield 16384, +1, lambda n: {"max_detections": n}
    yield 1, -1, lambda n: {"max_detections": n}
    yield 32767, +1, lambda n: {"max_detections": 16384, "batch": n}
    yield from (*_range("threshold", 0, 1), *_range("iou", 0, 1))


def _chain():
    def steps(*later, **settings):
        return {"steps": _steps(*later, **settings)}

    yield 94, +1, lambda n: steps(*[(RELU, 8, 1)] * n)
    yield 7, +1, lambda n: steps(*[(INPUT, 1)] * n)
    yield 8, +1, lambda n: {"results": (1, 0) * n}
    yield 4096, +1, lambda n: steps(width=n)
    yield 1, -1, lambda n: steps(width=n)
    yield 3072, +1, lambda n: steps((RELU, n, 1), width=n)
    yield 16, +4, lambda n: steps((NORM, n, 1), width=n)
    yield MAX, +1, lambda n: steps((n, 1, 1))
    yield 1, +1, lambda n: steps((MAX, n, 1))
    yield 1, +1, lambda n: steps((LINEAR, 8, n))
    yield 1, +1, lambda n: steps((RELU, 8, 1, 0, n))
    yield 3, +1, lambda n: steps((SLICE, 5, 1, n))
    yield 12, +1, lambda n: steps((CONCAT, n, 0, 1))
    yield 4, -1, lambda n: steps((SOFTMAX, 8, 1, n))
    yield 1, -1, lambda n: steps((SOFTMAX, 8, 1, n))
    yield 1, +1, lambda n: steps((INPUT, n), (ADD, 8, 1, 2))
    yield 0, +1, lambda n: {"steps": (INPUT, 4, 0, 0, n, LINEAR, 8, 0, 0, 0)}
    yield LINEAR, -1, lambda n: {"steps": (INPUT, 4, 0, 0, 0, n, 8, 0, 0, 0)}
    yield 2, +1, lambda n: {**steps((RELU, 8, 1)), "results": (n, 0)}
    yield 4096, +1, lambda n: {**steps(width=4096), "results": (1, n)}
    yield 2, +1, lambda n: {"results": (1, n)}
    yield 6, +1, lambda n: {"row_axes": n}
    yield 1, -1, lambda n: {"row_axes": n}
    yield 2, +1, lambda n: {"planes": n}
    yield 1, +1, lambda n: {"heads": (n,), "row_axes": 2}
    yield 1, +2, lambda n: {**steps((INPUT, 8)), "images": n}
    yield 0, -1, lambda n: {"rows": n}
    yield 2**28 - 1, +1, lambda n: {"row_axes": 1, "batch": n}


def _value_slice(size):
    sizes = {"channels": size, "heads": 1}
    yield size, +size, lambda n: {"value_slice": (n, size), **sizes}
    yield size, -1, lambda n: {"value_slice": (n, size), **sizes}
    yield size, -size, lambda n: {"value_slice": (size, n), **sizes}
    yield 0, -1, lambda n: {"value_slice": (n, size), **sizes}
    yield 32768, +1, lambda n: {"value_slice": (0, n), "channels": n, "heads": 1, "spare": 0}


#: (the last value that is taken, the step to one that is not, the settings for a value)
LIMITS = {
    CHAIN: [*_chain()],
    FRAME: [*_frame()],
    DECODE: [*_decode()],
    CONV: [
        *_maps(CONV),
        (32768, +1, lambda n: {"outputs": n}),
        (1, -1, lambda n: {"outputs": n}),
        (32768, +1, lambda n: {"groups": n, "channels": n, "outputs": n}),
        (32768, +1, lambda n: {"offset_groups": n, "channels": n}),
        (1, -1, lambda n: {"offset_groups": n}),
        (12, +1, lambda n: {"groups": 2, "channels": n}),
        (12, +1, lambda n: {"groups": 2, "outputs": n}),
        (12, +1, lambda n: {"offset_groups": 2, "channels": n}),
        (255, +1, lambda n: {"batch": 1, "outputs": 32768, "size": (256, n), "taps": (1, 1)}),
        *_range("slope", -1e6),
    ],
    CONV_INT8: [
        *_maps(CONV_INT8),
        (8192, +1, lambda n: {"groups": n, "channels": 4 * n, "outputs": n}),
        (32768, +1, lambda n: {"offset_groups": n, "channels": n}),
        (1, -1, lambda n: {"offset_groups": n}),
        (16, +4, lambda n: {"groups": 2, "channels": n}),
        *_range("slope", -1e6),
        *_range("input_scale", 0.0625),
        *_range("output_scale", 0.0625),
    ],
    nodes.ATTN_INT8: [
        *_value_slice(16),
        (255, +1, lambda n: {"points": (n,)}),
        (1, -1, lambda n: {"points": (2, n)}),
        (32, +8, lambda n: {"channels": n}),
        *_range("box_scale", -1e6),
        *_range("input_scale", 0.0625),
        *_range("output_scale", 0.0625),
    ],
    LAYER_NORM: [
        (8, +1, lambda n: {"rank": n}),
        (2, -1, lambda n: {"rank": n}),
        (32768, +1, lambda n: {"channels": n}),
        (1, -1, lambda n: {"channels": n}),
        (0, -1, lambda n: {"rows": n}),
        (2**31 - 1, +1, lambda n: {"rank": 2, "batch": n, "channels": 1}),
        *_range("epsilon", 0),
    ],
    GROUP_NORM: [
        (32768, +1, lambda n: {"channels": n}),
        (32768, +1, lambda n: {"channels": n, "group_size": n}),
        (1, -1, lambda n: {"channels": n}),
        (1, -1, lambda n: {"group_size": n}),
        (12, +1, lambda n: {"group_size": 2, "channels": n}),
        (2047, +1, lambda n: {"batch": 1, "channels": 512, "size": (2048, n)}),
        *_range("epsilon", 0),
        *_range("slope", -1e6),
    ],
    nodes.DENSE_ATTN: [
        (64, +8, lambda n: {"channels": n}),
        (16, +4, lambda n: {"channels": n}),
        (8, -8, lambda n: {"channels": n}),
        (1, -1, lambda n: {"keys": n}),
        (0, -1, lambda n: {"queries": n}),
        (2**28 - 1, +1, lambda n: {"batch": 1, "heads": 1, "keys": n}),
        *_range("scale", -1e6),
    ],
    nodes.UPSAMPLE: [
        (32768, +8, lambda n: {"channels": n}),
        (16, +4, lambda n: {"channels": n}),
        (8, -8, lambda n: {"channels": n}),
        (32, +1, lambda n: {"taps": (32, n)}),
        (1, -1, lambda n: {"taps": (n, 2)}),
        (1, -1, lambda n: {"size": (n, 2)}),
        (65532, +1, lambda n: {"size": (n, 2)}),
        (1024, +1, lambda n: {"stride": (1, n)}),
        (1, -1, lambda n: {"stride": (n, 1)}),
        (3, +1, lambda n: {"padding": (n, 0)}),
        (65535, +1, lambda n: {"padding": (n, 0), "stride": (1024, 1), "size": (130, 2)}),
        (0, -1, lambda n: {"padding": (0, n)}),
    ],
    nodes.FLATTEN_MAPS: [
        (32768, +8, lambda n: {"channels": n}),
        (16, +4, lambda n: {"channels": n}),
        (8, -8, lambda n: {"channels": n}),
        (6, +1, lambda n: {"pixels": (2,) * n}),
        (1 << 24, +1, lambda n: {"pixels": (2, n)}),
        (1, -1, lambda n: {"pixels": (n, 2)}),
        (7, +1, lambda n: {"pixels": (1 << 24, 1 << 24), "batch": n}),
    ],
    nodes.GATHER_ROWS: [
        (32768, +1, lambda n: {"channels": n}),
        (1, -1, lambda n: {"channels": n}),
        (1 << 24, +1, lambda n: {"rows": n}),
        (1, -1, lambda n: {"rows": n}),
        (0, -1, lambda n: {"picked": n}),
        (1, +1, lambda n: {"batch": 3, "images": n}),
        (2**29 - 1, +1, lambda n: {"batch": 1, "picked": n}),
    ],
    AGGREGATE: [
        *_maps(AGGREGATE),
        (32768, +1, lambda n: {"groups": n, "channels": n}),
        (12, +1, lambda n: {"groups": 2, "channels": n}),
        (25, +2, lambda n: {"kernel": (41, n), "remove_center": 1, "size": (41, 41)}),
        (1023, +2, lambda n: {"kernel": (n, 1), "remove_center": 1, "size": (1025, 1)}),
        (3, -2, lambda n: {"kernel": (1, n), "remove_center": 1}),
        (3, +1, lambda n: {"kernel": (3, n), "remove_center": 1}),
        (0, -1, lambda n: {"packed": 1, "spare": n}),
        (24, +3, lambda n: {"channels_first": 1, "packed": 1, "channels": n}),
        (1, -1, lambda n: {"channels_first": 1, "packed": n}),
        *_range("offset_scale", -1e6),
    ],
    ATTN: [
        *_value_slice(3),
        (32, +1, lambda n: {"points": (1,) * n}),
        (1, -1, lambda n: {"points": (1,) * n}),
        (1024, +1, lambda n: {"points": (n,)}),
        (24, +1, lambda n: {"points": (1000, n)}),
        (1, -1, lambda n: {"points": (2, n)}),
        (1 << 24, +1, lambda n: {"pixels": n}),
        (1, -1, lambda n: {"pixels": n}),
        (32768, +1, lambda n: {"heads": 1, "channels": n}),
        (128, +1, lambda n: {"heads": n, "channels": 256}),
        (1, -1, lambda n: {"heads": n}),
        (0, -1, lambda n: {"queries": n}),
        (65535, +1, lambda n: {"batch": 1, "queries": n, "heads": 1, "channels": 32768}),
        (2, +1, lambda n: {"reference_mode": 1, "anchors": (n, 1, 2)}),
        (2, +1, lambda n: {"reference_mode": 1, "anchors": (1, n, 2)}),
        (6, +1, lambda n: {"reference_mode": 1, "anchors": (1, 1, n)}),
        (2, -2, lambda n: {"reference_mode": 1, "anchors": (1, 1, n)}),
        (4, +2, lambda n: {"reference_mode": 2, "anchors": (1, 1, n)}),
        *_range("box_scale", -1e6),
    ],
    MULTIVIEW: [
        (32, +1, lambda n: {"levels": n}),
        (1 << 24, +1, lambda n: {"pixels": n}),
        (32768, +1, lambda n: {"channels": n, "groups": 1}),
        (6, +1, lambda n: {"channels": n}),
        (0, -1, lambda n: {"anchors": n}),
        (65535, +1, lambda n: {"batch": 1, "anchors": n, "channels": 32768, "groups": 1}),
        (1023, +1, lambda n: {"anchors": 512, "points": 512, "cameras": n, "groups": 2}),
        *(
            (1, -1, lambda n, name=name: {name: n})
            for name in ("pixels", "points", "cameras", "levels", "groups")
        ),
    ],
}
for op in LIMITS.keys() - {LAYER_NORM, CHAIN}:
    LIMITS[op].append((65535, +1, lambda n: {"batch": n}))
#: Those of every operator.
COMMON_LIMITS = [
    (0, -1, lambda n: {"batch": n}),
    (-2, -1, lambda n: {"block_size": n}),
    (64, -1, lambda n: {"block_size": n}),
    (1024, +1024, lambda n: {"block_size": n}),
]
