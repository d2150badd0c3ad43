"""Seeded chains: real layers at small sizes, random programs, and hard ones."""

from functools import partial

import numpy as np

from benchmarks import chain_workloads as layers
from benchmarks.chain_workloads import Seeded
from trt_deform.operators.chain_steps import Kind

ACTIVATIONS = (Kind.RELU, Kind.GELU, Kind.SILU, Kind.SIGMOID, Kind.SIN, Kind.GELU_TANH)


def random_chain(dtype, seed):
    """Values are read in any order and any number of times, and several are outputs."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    c = Seeded(dtype, pick((19,), (2, 13), (3, 1), (2, 3, 7)), seed)
    width = pick(8, 24, 64, 72)
    live = [c.dense(c.given(pick(width, 5, 36)), width)]
    makers = (
        lambda x, y: c.dense(x, width, pick(None, *ACTIVATIONS), pick(False, True)),
        lambda x, y: c.add(c.mlp(x, pick(1, 4, 7, 91, 136, 300), width, pick(*ACTIVATIONS)), y),
        lambda x, y: c.add(y, c.dense(x, width)),
        lambda x, y: c.apply(pick(Kind.ADD, Kind.MUL), x, y, fp32=pick(False, True)),
        lambda x, y: c.apply(Kind.SUB, x, c.given(width, pick(False, True), pick(False, True))),
        lambda x, y: c.apply(Kind.MUL, x, c.given(1, boxes=pick(False, True))),
        lambda x, y: c.normed(x),
        lambda x, y: c.apply(Kind.AFFINE, x, constants=rng.normal(size=(2, width))),
        lambda x, y: c.apply(Kind.CLIP, x, constants=[(-0.75, pick(1, np.inf))]),
        lambda x, y: c.slice(c.apply(Kind.CONCAT, x, y), 3, 3 + width),
    )
    for _ in range(pick(3, 5, 7)):
        live.append(pick(*makers)(pick(live[-1], *live), pick(*live)))
    c.output(c.add(live[-1], live[0]), pick(0, 1, 4))
    c.output(c.dense(pick(*live), pick(2, 4, 91), fp32=pick(False, True)))
    for _ in range(pick(0, 1, 3)):
        c.output(pick(*live))
    return c.workload()


def every_kind(dtype):
    c = Seeded(dtype, (2, 11))
    x, boxes = c.dense(c.given(20), 132), c.given(6, boxes=True)
    c.output(c.dense(c.apply(Kind.SOFTMAX, x, 33, fp32=True), 4, fp32=True))
    c.output(c.apply(Kind.MAX, c.apply(Kind.AFFINE, x, constants=[1, -9])))
    c.output(c.dense(c.apply(Kind.LOG, boxes), 8))  # its padding would be infinite
    c.output(c.dense(c.apply(Kind.DIV, boxes, c.apply(Kind.EXP, boxes)), 8))
    wide = c.apply(Kind.AFFINE, boxes, constants=[2, -0.5], fp32=True)
    c.output(c.apply(Kind.INVERSE_SIGMOID, wide, constants=[1e-3], fp32=True))
    joined = c.apply(Kind.COPY, x)
    for kind in ACTIVATIONS:
        joined = c.apply(Kind.CONCAT, c.slice(c.apply(kind, x), 5, 26), joined)
    c.output(joined)
    c.output(boxes, 3)
    return c.workload()


def gate(dtype):
    """D-FINE's."""
    c = Seeded(dtype, (1, 21))
    x, y = c.given(64), c.given(64)
    gates = c.dense(c.apply(Kind.CONCAT, x, y), 128, Kind.SIGMOID)
    parts = (c.apply(Kind.MUL, c.slice(gates, i, i + 64), v) for i, v in ((0, x), (64, y)))
    c.output(c.normed(c.add(*parts)))
    return c.workload()


def sines(dtype):
    """DINO's embedding of boxes, at angles that FP16 could not hold. The first input is unused."""
    c = Seeded(dtype, (3, 5))
    c.given(8)
    angles = c.linear(c.given(4, True, True), c.rng.normal(0, 5, (160, 4)), 1.5, fp32=True)
    c.output(c.dense(c.apply(Kind.SIN, angles), 32))
    c.output(angles)
    return c.workload()


def far_from_zero(dtype):
    c = Seeded(dtype, (1, 9))
    x = c.normed(c.given(264))
    c.output(x), c.output(c.dense(x, 8))
    c.arrays[0] += 20
    return c.workload()


def wide_in_a_row(dtype, rows=10):
    """Three hidden layers, of which a chunk is no whole part."""
    c = Seeded(dtype, (1, rows))
    x = c.given(32)
    c.output(c.add(c.mlp(c.mlp(x, 900, 136), 650, 32, Kind.SILU), x))
    return c.workload()


def reads_its_residual(dtype):
    """The sum must not take the place of x, which other warps still read."""
    c = Seeded(dtype, (1, 17))
    x = c.given(96)
    c.output(c.normed(c.add(c.dense(x, 96), x)))
    return c.workload()


def most_tensors(dtype):
    c = Seeded(dtype, (2, 5))
    inputs = [c.given(8 + i, shared=i % 3 == 1) for i in range(8)]
    for x in inputs:
        c.output(c.dense(x, 12))
    return c.workload()


def widest(dtype):
    """At the limit of the columns that are needed at one time."""
    c = Seeded(dtype, (1, 3))
    x, y = c.given(2048), c.given(2048)
    total = c.apply(Kind.ADD, c.apply(Kind.COPY, x, fp32=True), y, fp32=True)
    c.output(c.dense(c.slice(c.normed(total), 2000, 2040), 4))
    return c.workload()


#: Each takes the data type.
CHAINS = {
    "decoder": partial(layers.decoder, (2, 23), width=64, hidden=256),
    "offsets": partial(layers.offsets, (1, 9), width=32),
    "encoder": partial(layers.encoder, (3, 29), width=32, hidden=512),
    "backbone": partial(layers.backbone, (1, 5, 7), width=80),
    **{
        make.__name__.replace("_", " "): make
        for make in (
            every_kind,
            gate,
            sines,
            far_from_zero,
            wide_in_a_row,
            reads_its_residual,
            most_tensors,
            widest,
        )
    },
}
