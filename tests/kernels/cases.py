"""Seeded nodes: random shapes of every form, and the inputs that break other implementations."""

from dataclasses import replace

import numpy as np

from benchmarks.workloads import Workload, in_int8
from trt_deform.operators import nodes

from . import detector_cases
from .chain_cases import random_chain

TOLERANCE = {np.dtype("float32"): 1e-5, np.dtype("float16"): 1e-3}


def _out(size, kernel, stride, padding, dilation):
    return (size + padding - dilation * (kernel - 1) - 1) // stride + 1


def conv(
    dtype,
    shape=(2, 16, 9, 11),
    outputs=16,
    kernel=(3, 3),
    bias=True,
    offset_dtype=None,
    seed=0,
    **attributes,
):
    rng = np.random.default_rng(seed)
    attributes = {"padding": (1, 1, 1, 1), "mask_mode": 1, **attributes}
    a = nodes.with_defaults(nodes.CONV, attributes)
    size = [
        _out(shape[2 + i], kernel[i], a["stride"][i], sum(a["padding"][i::2]), a["dilation"][i])
        for i in range(2)
    ]
    samples = a["offset_groups"] * kernel[0] * kernel[1]
    offset = rng.normal(0, 2, (shape[0], (3 if a["mask_mode"] == 2 else 2) * samples, *size))
    inputs = [rng.normal(size=shape).astype(dtype), offset.astype(offset_dtype or dtype)]
    if a["mask_mode"] == 1:
        inputs.append(rng.uniform(-1, 2, (shape[0], samples, *size)).astype(inputs[1].dtype))
    inputs.append(rng.normal(0, 0.1, (outputs, *kernel, shape[1] // a["groups"])).astype(dtype))
    if bias:
        inputs.append(rng.normal(0, 0.1, outputs).astype(np.float32))
    return Workload(nodes.CONV, inputs, attributes)


def aggregate(dtype, shape=(2, 9, 11, 64), offset_dtype=None, seed=0, **attributes):
    rng = np.random.default_rng(seed)
    attributes = {"padding": (1, 1), "groups": 4, **attributes}
    a = nodes.with_defaults(nodes.AGGREGATE, attributes)
    size = [
        _out(shape[1 + i], a["kernel"][i], a["stride"][i], 2 * a["padding"][i], a["dilation"][i])
        for i in range(2)
    ]
    samples = a["groups"] * (a["kernel"][0] * a["kernel"][1] - a["remove_center"])
    rows = [3 * samples + -3 * samples % 8] if a["packed"] else [2 * samples, samples]
    inputs = [rng.normal(0, 2, (shape[0], *size, n)).astype(offset_dtype or dtype) for n in rows]
    return Workload(nodes.AGGREGATE, [rng.normal(size=shape).astype(dtype), *inputs], attributes)


def attn(
    dtype,
    batch=2,
    levels=((9, 11), (5, 6)),
    queries=37,
    heads=8,
    size=32,
    anchors=(True, True, 1),
    offset_dtype=None,
    seed=0,
    **attributes,
):
    """`anchors` says whether references vary by image and by level, and how many a query has."""
    rng = np.random.default_rng(seed)
    attributes = {"points": (4,) * len(levels), **attributes}
    a = nodes.with_defaults(nodes.ATTN, attributes)
    pixels = sum(h * w for h, w in levels)
    rows = (batch, queries or pixels, heads, sum(a["points"]))
    if a["reference_mode"]:
        locations = rng.normal(0, 2, (*rows, 2)).astype(offset_dtype or dtype)
    else:
        locations = rng.uniform(-0.1, 1.1, (*rows, 2)).astype(np.float32)
    weights = rng.normal(size=rows).astype(offset_dtype or dtype)
    inputs = [rng.normal(size=(batch, pixels, heads, size)).astype(dtype), np.int32(levels)]
    if a["packed"]:
        inputs.append(np.concatenate([locations.reshape(*rows[:3], -1), weights], -1))
    else:
        inputs += [locations, weights]
    if a["reference_mode"]:
        width = 4 if a["reference_mode"] == 2 else 2 * anchors[2]
        shape = (batch if anchors[0] else 1, rows[1], len(levels) if anchors[1] else 1, width)
        inputs.append(rng.random(shape, np.float32))
    return Workload(nodes.ATTN, inputs, attributes)


def multiview(
    dtype,
    batch=2,
    maps=(((9, 11), (5, 6)),) * 3,
    anchors=7,
    points=5,
    groups=4,
    size=16,
    spread=1.0,
    weights_dtype=None,
    seed=0,
    **attributes,
):
    """`maps` has each camera's levels. The points lie up to `spread` from the middle."""
    rng, shapes = np.random.default_rng(seed), np.int32(maps)
    areas = shapes.prod(2).reshape(-1)
    starts = np.int32(areas.sum() - areas.cumsum()).reshape(shapes.shape[:2])  # the last first
    views = (batch, anchors, points, len(maps))
    features = rng.normal(size=(batch, areas.sum(), groups * size)).astype(dtype)
    locations = np.float32(0.5 + rng.uniform(-spread, spread, (*views, 2)))
    weights = rng.normal(size=(*views, shapes.shape[1], groups)).astype(weights_dtype or dtype)
    return Workload(nodes.MULTIVIEW, [features, shapes, starts, locations, weights], attributes)


def conv_int8(dtype, *arguments, **settings):
    """`dtype` is the offsets'."""
    return in_int8(conv(dtype, *arguments, **{"mask_sigmoid": 1, **settings}))


def attn_int8(dtype, *arguments, **settings):
    return in_int8(attn(dtype, *arguments, **{"softmax": 1, **settings}))


def _affine(rng, channels):
    return [np.float32(rng.normal(mean, 0.3, channels)) for mean in (1, 0)]


def layer_norm(dtype, shape=(2, 37, 256), mean=0.5, seed=0, **attributes):
    rng = np.random.default_rng(seed)
    rows = [rng.normal(mean, 1, shape) for _ in range(1 + attributes.get("residual", 0))]
    inputs = [*(x.astype(dtype) for x in rows), *_affine(rng, shape[-1])]
    return Workload(nodes.LAYER_NORM, inputs, {"rank": len(shape), **attributes})


def group_norm(dtype, shape=(2, 64, 9, 11), mean=0.5, seed=0, **attributes):
    rng = np.random.default_rng(seed)
    x = rng.normal(mean, 1, shape) + rng.normal(size=(*shape[:2], 1, 1))
    inputs = [x.astype(dtype), *_affine(rng, shape[1])]
    return Workload(nodes.GROUP_NORM, inputs, {"group_size": 8, **attributes})


def dense_attn(dtype, batch=2, queries=37, keys=50, heads=3, size=32, seed=0, **attributes):
    rng = np.random.default_rng(seed)
    inputs = [rng.normal(size=(batch, n, heads, size)).astype(dtype) for n in (queries, keys, keys)]
    return Workload(nodes.DENSE_ATTN, inputs, {"scale": size**-0.5, **attributes})


def upsample(dtype, shape=(2, 16, 5, 6), kernel=(4, 4), stride=(2, 2), padding=(1, 1), seed=0):
    rng = np.random.default_rng(seed)
    size = [(n - 1) * s + k - 2 * p for n, k, s, p in zip(shape[2:], kernel, stride, padding)]
    shapes = shape, (*shape[:2], *size), (*kernel, shape[1])
    inputs = [rng.normal(size=each).astype(dtype) for each in shapes]
    return Workload(nodes.UPSAMPLE, inputs, {"stride": stride, "padding": padding})


def channels_first(case):
    inputs = [np.moveaxis(x, 3, 1) for x in case.inputs]
    return Workload(case.op, inputs, {**case.attributes, "channels_first": 1})


class _Dice:
    def __init__(self, seed):
        self._rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self._rng.integers(len(choices))]

    def between(self, least, most, count=None):
        values = self._rng.integers(least, most + 1, count)
        return int(values) if count is None else tuple(values.tolist())


def random_conv(dtype, seed, make=conv, widths=(1, 3, 8, 8, 16, 24, 72)):
    dice = _Dice(seed)
    groups, offset_groups = dice.pick(1, 1, 2, 3), dice.pick(1, 1, 2, 4)
    channels = int(np.lcm(groups, offset_groups)) * dice.pick(*widths)
    return make(
        dtype,
        (dice.between(1, 3), channels, *dice.between(9, 24, 2)),
        groups * dice.pick(1, 5, 8, 36, 64, 136),
        dice.pick((3, 3), (3, 3), (1, 1), (2, 3), (5, 4)),
        bias=dice.pick(True, False),
        offset_dtype=dice.pick(None, None, np.float32, np.float16),
        seed=seed,
        stride=dice.between(1, 2, 2),
        padding=dice.between(0, 2, 4),
        dilation=dice.between(1, 2, 2),
        groups=groups,
        offset_groups=offset_groups,
        mask_mode=dice.between(0, 2),
        mask_sigmoid=dice.between(0, 1) or int(make is conv_int8),
        relu=dice.between(0, 3),
        slope=0.1,
    )


def random_conv_int8(dtype, seed):
    return random_conv(dtype, seed, conv_int8, (4, 16, 16, 32, 48, 64, 144))


def random_layer_norm(dtype, seed):
    dice = _Dice(seed)
    channels = dice.pick(3, 8, 24, 77, 256, 256, 384, 2056)
    shape = (*dice.between(1, 7, dice.between(1, 4)), channels)
    return layer_norm(dtype, shape, seed=seed, residual=seed % 2, epsilon=dice.pick(1e-5, 0.1))


def random_dense_attn(dtype, seed):
    dice = _Dice(seed)
    rows = dice.pick(1, 16, 23, 100), dice.pick(1, 3, 32, 33, 77, 300)
    heads, size = dice.pick(1, 3, 8), dice.pick(8, 16, 24, 32, 32, 40, 64)
    return dense_attn(
        dtype, dice.between(1, 3), *rows, heads, size, seed, scale=dice.pick(0.2, 1.0, -0.1)
    )


def random_upsample(dtype, seed):
    dice = _Dice(seed)
    shape = (dice.between(1, 3), dice.pick(8, 24, 64, 264), *dice.between(5, 19, 2))
    kernel, stride = dice.pick((4, 4), (8, 8), (1, 3), (5, 2)), dice.between(1, 4, 2)
    return upsample(dtype, shape, kernel, stride, dice.between(0, 2, 2), seed)


def random_group_norm(dtype, seed):
    dice = _Dice(seed)
    size = dice.pick(1, 2, 3, 8, 8, 10, 16, 33, 256)
    shape = (dice.between(1, 3), size * dice.pick(1, 5, 32), *dice.pick((2, 3), (8, 9), (13, 21)))
    return group_norm(dtype, shape, seed=seed, group_size=size, relu=seed % 4, slope=0.1)


def random_aggregate(dtype, seed):
    dice = _Dice(seed)
    groups, kernel = dice.between(1, 7), dice.pick((3, 3), (3, 3), (5, 3), (1, 3), (2, 4))
    return aggregate(
        dtype,
        (dice.between(1, 3), *dice.between(9, 40, 2), groups * dice.pick(3, 8, 16, 16, 32, 48, 80)),
        offset_dtype=dice.pick(None, None, np.float32, np.float16),
        seed=seed,
        kernel=kernel,
        stride=dice.pick((1, 1), (1, 1), (2, 1), (2, 2)),
        padding=dice.between(0, 2, 2),
        dilation=dice.between(1, 2, 2),
        groups=groups,
        offset_scale=dice.pick(1.0, 0.75, 2.0),
        remove_center=dice.between(0, kernel[0] % 2),
        packed=dice.between(0, 1),
        softmax=dice.between(0, 1),
    )


def random_attn(dtype, seed, make=attn, sizes=(5, 8, 16, 24, 32, 32, 64, 136)):
    dice = _Dice(seed)
    levels = [dice.between(1, 14, 2) for _ in range(dice.between(1, 5))]
    return make(
        dtype,
        dice.between(1, 3),
        levels,
        queries=dice.pick(None, 5, 70),
        heads=dice.pick(1, 3, 8, 16),
        size=dice.pick(*sizes),
        anchors=(dice.pick(True, False), dice.pick(True, False), dice.pick(1, 1, 4)),
        offset_dtype=dice.pick(None, np.float32, np.float16),
        seed=seed,
        points=dice.between(1, 8, len(levels)),
        reference_mode=seed % 3,
        box_scale=dice.pick(0.5, 0.25),
        softmax=dice.between(0, 1),
        packed=dice.pick(0, 0, 1),
        discrete=dice.pick(0, 0, 0, 1, 2),
    )


def random_attn_int8(dtype, seed):
    return random_attn(dtype, seed, attn_int8, (16, 32, 32, 48, 64, 144))


def random_quads(make, seed):
    """Attention with heads of 32, whose levels have their points in fours."""
    dice = _Dice(seed)
    points = dice.pick((4,), (4, 4), (4, 4, 4), (4, 4, 4, 4), (8, 4), (4, 12))
    return make(
        "float16",
        dice.between(1, 3),
        [dice.between(1, 14, 2) for _ in points],
        queries=dice.pick(None, 5, 70),
        heads=dice.pick(1, 3, 8),
        anchors=(dice.pick(True, False), dice.pick(True, False), 1),
        offset_dtype=dice.pick(np.float32, np.float16),
        seed=seed,
        points=points,
        reference_mode=seed % 3,
        softmax=dice.between(0, 1),
        packed=seed % 2,
    )


def random_multiview(dtype, seed):
    dice = _Dice(seed)
    levels, cameras = dice.between(1, 5), dice.pick(1, 2, 6, 7, 40)
    return multiview(
        dtype,
        dice.between(1, 3),
        [[dice.between(1, 12, 2) for _ in range(levels)] for _ in range(cameras)],
        anchors=dice.pick(5, 30),
        points=dice.pick(1, 7, 13, 50),
        groups=dice.pick(1, 3, 8),
        size=dice.pick(1, 5, 8, 12, 32, 32, 72),
        spread=dice.pick(0.55, 1.0),
        weights_dtype=dice.pick(None, np.float32, np.float16),
        seed=seed,
        gate=seed % 2,
    )


def random_flatten_maps(dtype, seed):
    dice, rng = _Dice(seed), np.random.default_rng(seed)
    lead = dice.between(1, 3), dice.pick(8, 24, 264)
    sizes = [dice.between(1, 13, 2) for _ in range(dice.between(1, 6))]
    maps = [rng.normal(size=(*lead, *size)).astype(dtype) for size in sizes]
    return Workload(nodes.FLATTEN_MAPS, maps, {"pixels": tuple(int(h * w) for h, w in sizes)})


def random_gather_rows(dtype, seed):
    """Some indices are beyond the rows."""
    dice, rng = _Dice(seed), np.random.default_rng(seed)
    shape = dice.between(1, 3), dice.between(1, 90), dice.pick(1, 4, 37, 256)
    rows = rng.integers(-2, shape[1] + 2, (shape[0], dice.between(1, 40)), np.int32)
    return Workload(nodes.GATHER_ROWS, [rng.normal(size=shape).astype(dtype), rows], {})


RANDOM = {
    "conv": random_conv,
    "aggregate": random_aggregate,
    "attn": random_attn,
    "multiview": random_multiview,
    "conv_int8": random_conv_int8,
    "attn_int8": random_attn_int8,
    "layer_norm": random_layer_norm,
    "group_norm": random_group_norm,
    "dense_attn": random_dense_attn,
    "upsample": random_upsample,
    "flatten_maps": random_flatten_maps,
    "gather_rows": random_gather_rows,
}
#: With those that have several outputs.
EVERY_OPERATOR = {**RANDOM, **detector_cases.RANDOM, "chain": random_chain}


def _with_input(case, position, change):
    inputs = list(case.inputs)
    with np.errstate(over="ignore"):
        inputs[position] = change(inputs[position]).astype(inputs[position].dtype)
    return replace(case, inputs=inputs)


def wild(case, position=1, usual=np.round):
    """Far and non-finite coordinates among whole ones, which land on every edge of the map."""

    def change(values):
        rng = np.random.default_rng(1)
        bad = rng.choice([1e9, -1e9, np.inf, -np.inf, np.nan], values.shape)
        return np.where(rng.random(values.shape) < 0.1, bad, usual(values))

    return _with_input(case, position, change)


def in_merged(case, before, after):
    """Attention whose values lie between the heads of other layers."""
    _, _, heads, size = case.inputs[0].shape
    sides = [(0, 0), (0, 0), (before, after), (0, 0)]
    case = _with_input(case, 0, lambda value: np.pad(value, sides, constant_values=99))
    return replace(
        case, attributes={**case.attributes, "value_slice": (before * size, heads * size)}
    )


def _on_pixels(locations):
    return (np.round(locations * 10 - 1) + 0.5) / 8


def _on_edges(locations):
    return np.round(locations * 8) / 8


#: Each takes the data type.
FIELD = {
    "batch 33": lambda t: conv(t, (33, 16, 6, 7)),
    "batch 48": lambda t: conv(t, (48, 16, 6, 7)),
    "batch 48, aggregate": lambda t: aggregate(t, (48, 6, 7, 64), packed=1),
    "batch 33, attention": lambda t: attn(t, 33, queries=5),
    "DCNv1 on TX2": lambda t: conv(t, (16, 256, 26, 20), 256, mask_mode=0),
    "DCNv4 on a large map": lambda t: aggregate(t, (1, 160, 160, 64), packed=1),
    "stride 2": lambda t: conv(t, (1, 256, 100, 152), 32, stride=(2, 2)),
    "unequal height and width": lambda t: conv(
        t, kernel=(3, 5), stride=(2, 1), padding=(1, 2, 1, 2), dilation=(1, 2)
    ),
    "unequal groups": lambda t: conv(t, (2, 96, 9, 11), 48, groups=3, offset_groups=2),
    "many short segments": lambda t: conv(t, (1, 160, 9, 11), 24, (7, 7), offset_groups=4),
    "depthwise": lambda t: conv(t, groups=16),
    "16 offset groups": lambda t: conv(t, (1, 128, 9, 11), 64, offset_groups=16),
    "3 channels": lambda t: conv(t, (2, 3, 9, 11)),
    "27 channels": lambda t: conv(t, (2, 27, 9, 11), 27),
    "4 channels an offset group": lambda t: conv(t, (2, 64, 19, 21), 72, offset_groups=16),
    "a channel an offset group": lambda t: conv(t, (2, 12, 9, 11), 12, groups=12, offset_groups=12),
    "offset groups across weight groups": lambda t: conv(
        t, (2, 42, 9, 11), 30, groups=6, offset_groups=7
    ),
    "narrow groups": lambda t: conv(t, (2, 128, 9, 11), 128, groups=16),
    "a prime number of groups": lambda t: conv(t, (1, 131, 5, 6), 262, (5, 5), groups=131),
    "repacked in parts": lambda t: conv(t, (3, 1, 1100, 1000), 5, (1, 2), stride=(40, 30)),
    "values of a merged projection": lambda t: in_merged(attn(t), 8, 8),
    "wild values at the end of one": lambda t: in_merged(
        wild(attn(t, levels=[(8, 8)], heads=3, size=5), 2, _on_pixels), 2, 0
    ),
    "INT8 values of one": lambda t: in_merged(attn_int8(t), 3, 1),
    "heads of 12": lambda t: attn(t, size=12),
    "groups of 12": lambda t: aggregate(t, (2, 19, 21, 60), groups=5, packed=1),
    "wild groups of 20": lambda t: wild(aggregate(t, (1, 30, 30, 60), groups=3)),
    "groups of 3": lambda t: aggregate(t, (2, 9, 11, 24), groups=8),
    "wild narrow convolution": lambda t: wild(conv(t, (2, 24, 9, 11), 40, offset_groups=4)),
    "wild heads of 7": lambda t: wild(attn(t, levels=[(8, 8)], size=7), 2, _on_pixels),
    "wild groups of 10": lambda t: wild(aggregate(t, (2, 9, 11, 40))),
    "no bias or mask": lambda t: conv(t, bias=False, mask_mode=0),
    "a map of one pixel": lambda t: conv(t, (9, 16, 1, 1)),
    "a map of one column": lambda t: aggregate(t, (2, 9, 1, 64)),
    "a long map": lambda t: conv(t, (1, 8, 2, 5000), 8),
    "wild convolution": lambda t: wild(conv(t)),
    "wild direct convolution": lambda t: wild(conv(t, (2, 3, 9, 11))),
    "groups of whole slabs on an odd map": lambda t: aggregate(t, (1, 13, 7, 128), softmax=1),
    "wild aggregate": lambda t: wild(aggregate(t, (2, 30, 30, 64))),
    "wild attention": lambda t: wild(attn(t, levels=[(8, 8)]), 2, _on_pixels),
    "wild discrete attention": lambda t: wild(attn(t, discrete=1), 2, np.positive),
    "wild multiview": lambda t: wild(multiview(t, spread=0.6), 3, _on_edges),
    "wild multiview with no gate": lambda t: wild(multiview(t, spread=0.6, gate=0), 3, _on_edges),
    "batch 33, multiview": lambda t: multiview(t, 33),
    "no camera sees a point": lambda t: _with_input(multiview(t), 3, lambda places: places + 2),
    "1,100 views, all visible": lambda t: multiview(t, 1, [[(4, 5)] * 3] * 11, 2, 100, spread=0.4),
    "channels first": lambda t: channels_first(aggregate(t, (2, 19, 21, 64), packed=1)),
    "channels first, with padding": lambda t: channels_first(
        _with_input(aggregate(t, packed=1), 1, lambda x: x[..., :108])
    ),
    "wild INT8 convolution": lambda t: wild(conv_int8(t, (2, 32, 9, 11), 40)),
    "wild INT8 attention": lambda t: wild(attn_int8(t, levels=[(8, 8)]), 2, _on_pixels),
    "INT8 with packed offsets": lambda t: conv_int8(t, (2, 256, 9, 11), 256, mask_mode=2, relu=1),
    "INT8 on a map of one column": lambda t: conv_int8(t, (2, 64, 9, 1), 64),
    "INT8 with 4 offset groups": lambda t: conv_int8(t, (1, 64, 9, 11), 24, offset_groups=4),
    "more rows than a batch has": lambda t: layer_norm(t, (70000, 16)),
    "rows far from zero": lambda t: layer_norm(t, mean=50, residual=1),
    "groups far from zero": lambda t: group_norm(t, (1, 64, 50, 84), mean=50),
    "groups on a map of one pixel": lambda t: group_norm(t, (3, 64, 1, 1)),
    "a group with a spike": lambda t: _with_input(
        group_norm(t, (1, 8, 70, 100)),
        0,
        lambda x: x + 3e4 * (np.arange(7000) == 3000).reshape(70, 100),
    ),
    "scores that grow with every key": lambda t: _with_input(
        dense_attn(t, keys=200), 1, lambda keys: keys * np.linspace(0, 20, 200)[:, None, None]
    ),
    "thousands of keys": lambda t: dense_attn(t, 1, 20, 5000, size=64),
    "upsampling a map of one pixel": lambda t: upsample(t, (3, 8, 1, 1)),
    "locations near 1": lambda t: _with_input(
        attn(t, 1, [(200, 200)], heads=2), 2, lambda places: 0.95 + places / 20
    ),
}
