"""Deformable attention layers as graphs, around a plugin node or GridSample."""

import numpy as np

from trt_deform.operators import nodes

HEADS, SIZE, WIDTH = 2, 4, 8


def layer(net, core, boxes=None, points=(2, 2), dynamic=False, normaliser=None, softmax_over=None):
    """Attention of 5 queries over two feature maps; `core` does the sampling.

    `boxes` is the box scale, or None for reference points.
    """
    maps = [
        net.input(f"map{i}", net.random(1, WIDTH, *size), _axes(dynamic, f"h{i}", f"w{i}"))
        for i, size in enumerate([(6, 9), (3, 4)])
    ]
    queries = net.input("queries", net.random(1, 5, WIDTH), _axes(dynamic))
    anchors = net.rng.random((1, 5, 1, 4 if boxes else 2)).astype(net.dtype)
    anchors = net.Unsqueeze(net.input("anchors", anchors, _axes(dynamic)), [2])
    sizes = [[net.size(level, axis) for axis in (2, 3)] for level in maps]
    batch, total = net.size(queries, 0), sum(points)

    pixels = net.Concat(*(net.view(level, batch, WIDTH, -1) for level in maps), axis=2)
    value = net.linear(net.Transpose(pixels, perm=[0, 2, 1]), WIDTH, HEADS * SIZE)
    value = net.view(value, batch, -1, HEADS, SIZE)
    offsets = net.view(net.linear(queries, WIDTH, HEADS * total * 2), batch, 5, HEADS, total, 2)
    logits = net.linear(queries, WIDTH, HEADS * total)
    weights = net.Softmax(net.view(logits, batch, 5, -1, softmax_over or total), axis=-1)
    weights = net.view(weights, batch, 5, HEADS, total)
    shapes = net.Reshape(net.Concat(*sizes[0], *sizes[1], axis=0), [2, 2])
    if boxes:
        steps = net.Mul(offsets, (1 / np.repeat(points, points))[:, None].astype(net.dtype))
        steps = net.Mul(net.Mul(steps, net.Slice(anchors, [2], [4], [4])), boxes)
        anchors = net.Slice(anchors, [0], [2], [4])
    else:
        extents = net.Gather(shapes, [1, 0], axis=1) if normaliser is None else normaliser
        extents = net.Cast(extents, to=10 if net.dtype == np.float16 else 1)
        steps = net.Div(offsets, net.Gather(extents, np.repeat([0, 1], points)))
    output = core(net, value, shapes, sizes, net.Add(anchors, steps), weights, points)
    return net.model(net.linear(output, HEADS * SIZE, 3))


def _axes(dynamic, *sizes):
    return {0: "batch", **dict(zip((2, 3), sizes))} if dynamic else None


def other_feeds(net):
    """Another batch and other level sizes, for a dynamic layer."""
    feeds = {name: net.random(3, *array.shape[1:]) for name, array in net.feeds.items()}
    feeds.update(map0=net.random(3, WIDTH, 7, 5), map1=net.random(3, WIDTH, 2, 3))
    return {**feeds, "anchors": abs(feeds["anchors"]) / 2}


def plugin(net, value, shapes, sizes, locations, weights, points):
    inputs = value, net.Cast(shapes, to=6), net.Cast(locations, to=1), weights
    return net.plugin(nodes.ATTN, *inputs, points=points)


def grid_samples(per_level=False, reduce="ReduceSum", reverse=False, **options):
    """The usual formulation. `per_level` sums each level before adding them up."""

    def core(net, value, shapes, sizes, locations, weights, points):
        batch = net.size(value, 0)
        rows = net.Mul(batch, [HEADS])
        areas = net.Concat(*(net.Mul(*size) for size in sizes), axis=0)
        levels = net.Split(net.Transpose(value, perm=[0, 2, 3, 1]), areas, axis=3, outputs=2)
        grids = net.Transpose(net.Sub(net.Mul(locations, 2.0), 1.0), perm=[0, 2, 1, 3, 4])
        grids = net.Split(net.view(grids, rows, 5, -1, 2), points, axis=2, outputs=2)
        samples = [
            net.GridSample(net.view(level, rows, SIZE, *size), grid, **options)
            for level, size, grid in zip(levels, sizes, grids)
        ]
        weights = net.view(net.Transpose(weights, perm=[0, 2, 1, 3]), rows, 1, 5, -1)
        if per_level:
            terms = zip(samples, net.Split(weights, points, axis=3, outputs=2))
            total = net.Add(*(net.ReduceSum(net.Mul(*term), [3]) for term in terms))
        else:
            if reverse:  # points before levels, which the weights' order does not follow
                stacked = net.Concat(*(net.Unsqueeze(part, [4]) for part in samples), axis=4)
                joined = net.view(stacked, rows, SIZE, 5, -1)
            else:
                joined = net.Concat(*samples, axis=3)
            axes = ([[3]], {}) if reduce == "ReduceSum" else ([], {"axes": [3]})
            total = net.op(reduce, net.Mul(weights, joined), *axes[0], keepdims=0, **axes[1])
        return net.Transpose(net.view(total, batch, HEADS * SIZE, 5), perm=[0, 2, 1])

    return core
