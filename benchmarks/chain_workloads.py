"""Seeded chains of row-wise layers, as detectors and backbones have them."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Callable, Sequence

import numpy as np

from trt_deform.operators import nodes
from trt_deform.operators.chain import ChainBuilder
from trt_deform.operators.chain_steps import Kind

from .workloads import HEADS, POINTS, Workload

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class Seeded(ChainBuilder):
    """A chain with random inputs and weights, which are of `dtype` as a model's would be."""

    def __init__(self, dtype: DTypeLike, rows: Sequence[int], seed: int = 0) -> None:
        super().__init__(len(rows))
        self.dtype, self.rows, self.rng = dtype, tuple(rows), np.random.default_rng(seed)
        self.arrays: list[np.ndarray] = []

    def given(self, width: int, shared: bool = False, boxes: bool = False) -> int:
        shape = (1 if shared else self.rows[0], *self.rows[1:], width)
        draw = self.rng.random if boxes else self.rng.standard_normal
        self.arrays.append(draw(shape, np.float32).astype(np.float32 if boxes else self.dtype))
        return self.input(width, boxes)

    def dense(self, x: int, width: int, kind: Kind | None = None, fp32: bool = False) -> int:
        step = self.steps[x]
        weight = self.rng.normal(0, step.width**-0.5, (width, step.width))
        weight = weight.astype(np.float32 if step.fp32 else self.dtype)
        made = self.linear(x, weight, self.rng.normal(0, 0.3, width), fp32)
        return self.apply(kind, made) if kind else made

    def normed(self, x: int) -> int:
        scale, bias = (self.rng.normal(mean, 0.2, self.steps[x].width) for mean in (1, 0))
        return self.norm(x, scale, bias, 1e-5)

    def add(self, first: int, second: int) -> int:
        return self.apply(Kind.ADD, first, second)

    def mlp(self, x: int, hidden: int, width: int, kind: Kind = Kind.RELU) -> int:
        return self.dense(self.dense(x, hidden, kind), width)

    def workload(self) -> Workload:
        operator, *constants = self.finish()
        return Workload(nodes.CHAIN, [*self.arrays, *constants], dict(vars(operator)))


def _attended(c: Seeded, width: int, hidden: int = 0) -> int:
    """An attention's projection, residual and norm, and with `hidden` the FFN's."""
    x = c.normed(c.add(c.dense(c.given(width), width), c.given(width)))
    return c.normed(c.add(c.mlp(x, hidden, width), x)) if hidden else x


def ffn(
    rows: Sequence[int], dtype: DTypeLike = "float16", width: int = 256, hidden: int = 1024
) -> Workload:
    c = Seeded(dtype, rows)
    c.output(_attended(c, width, hidden))
    return c.workload()


def offsets(rows: Sequence[int], dtype: DTypeLike = "float16", width: int = 256) -> Workload:
    """An RT-DETR decoder layer between its two attentions."""
    c = Seeded(dtype, rows)
    c.output(x := _attended(c, width))
    c.output(c.dense(c.add(x, c.given(width)), HEADS * 3 * 3 * POINTS), HEADS)
    return c.workload()


def decoder(
    rows: Sequence[int], dtype: DTypeLike = "float16", width: int = 256, hidden: int = 1024
) -> Workload:
    """The rest of that layer, its boxes, and the next layer's queries, keys and values."""
    c = Seeded(dtype, rows)
    c.output(x := _attended(c, width, hidden))
    shifts = c.dense(c.dense(c.dense(x, width, Kind.RELU), width, Kind.RELU), 4, fp32=True)
    logits = c.apply(Kind.INVERSE_SIGMOID, c.given(4, boxes=True), constants=[1e-5], fp32=True)
    boxes = c.apply(Kind.SIGMOID, c.apply(Kind.ADD, shifts, logits, fp32=True), fp32=True)
    c.output(boxes, 1)
    c.output(position := c.mlp(boxes, 2 * width, width))
    placed = c.add(x, position)
    for source in (placed, placed, x):
        c.output(c.dense(source, width), HEADS)
    return c.workload()


def encoder(
    rows: Sequence[int], dtype: DTypeLike = "float16", width: int = 256, hidden: int = 1024
) -> Workload:
    """All of a Deformable DETR's encoder from one sampling to the next."""
    c = Seeded(dtype, rows)
    c.output(x := _attended(c, width, hidden))
    c.output(c.dense(x, width), HEADS)
    c.output(c.dense(c.add(x, c.given(width, shared=True)), HEADS * 3 * 4 * POINTS), HEADS)
    return c.workload()


def values(rows: Sequence[int], dtype: DTypeLike = "float16", width: int = 256) -> Workload:
    """Those of three decoder layers."""
    c = Seeded(dtype, rows)
    x = c.given(width)
    for _ in range(3):
        c.output(c.dense(x, width), HEADS)
    return c.workload()


def backbone(rows: Sequence[int], dtype: DTypeLike = "float16", width: int = 64) -> Workload:
    """FlashInternImage from one aggregation to the next one's values."""
    c = Seeded(dtype, rows)
    x = c.add(c.dense(c.given(width), width), c.given(width))
    c.output(x := c.add(c.mlp(c.normed(x), 4 * width, width, Kind.GELU), x))
    c.output(x := c.normed(x))
    c.output(c.dense(x, width))
    return c.workload()


def _batches(
    name: str, make: Callable[..., Workload], rows: Sequence[int], *batches: int, **sizes: int
) -> dict[str, Callable[[], Workload]]:
    return {f"chain-{name}-{n}": partial(make, (n, *rows), **sizes) for n in batches}


CHAIN_WORKLOADS = {
    **_batches("ffn", ffn, [300], 1, 16),
    **_batches("offsets", offsets, [300], 1, 16),
    **_batches("decoder", decoder, [300], 1, 16),
    **_batches("dino", decoder, [900], 1, hidden=2048),
    **_batches("values", values, [8400], 1, 16),
    **_batches("encoder", encoder, [22223], 1, 4),
    **_batches("stage1", backbone, [56, 56], 1, 16),
    **_batches("stage3", backbone, [14, 14], 1, 16, width=256),
    **_batches("stage4", backbone, [7, 7], 1, 16, width=512),
}
