"""Writing values as a chain's steps, in the order and the types that its kernel runs best."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import reduce
from typing import Collection, Sequence

import numpy as np

from trt_deform.operators.chain import MAX_STEPS, ChainBuilder
from trt_deform.operators.chain_steps import ARITHMETIC, TILE, Kind
from trt_deform.operators.limits import LimitError, within

from .values import BOX, PICK, Value

#: A factor beyond this, or below its inverse, could take weights out of FP16's precise range.
_MOST_FOLDED = 64


class Program(ChainBuilder):
    """Raises LimitError for what the kernel has no step for.

    Args:
        first: the input that gives the node its type and its rows.
        results: the values to store.
        final: those of them that only the caller reads, in FP32.
        fp16: whether the node will be FP16 and nothing else.
    """

    def __init__(
        self,
        row_axes: int,
        first: Value,
        results: Sequence[Value],
        final: Collection[Value],
        fp16: bool,
    ) -> None:
        super().__init__(row_axes)
        #: The inputs, in the node's order.
        self.loaded: list[Value] = []
        #: For each step, the value that it is named after.
        self.origins: list[Value] = []
        self._places: dict[Value, int] = {}
        self._copies: dict[int, int] = {}
        self._uses: Counter[Value] = Counter()
        self._fp16, self._begun, pending = fp16, 0, list(results)
        while pending:
            value = pending.pop()
            self._uses[value] += 1
            pending += value.operands if self._uses[value] == 1 else ()
        self._final = {value for value in final if self._uses[value] == 1}
        self.place(first)

    def place(self, value: Value) -> int:
        """The number of its step, which is added after those that it reads."""
        if value not in self._places:
            self._begun += 1
            within("the depth of its values", self._begun - len(self._places), MAX_STEPS)
            # Coordinates are few, and FP32 costs them nothing.
            narrow = value.width <= BOX and value.kind != Kind.MAX
            self._places[value] = self._write(value, value.pinned or narrow or value in self._final)
            self.origins += [value] * (len(self.steps) - len(self.origins))
        return self._places[value]

    def _write(self, value: Value, fp32: bool) -> int:
        kind, operands = value.kind, value.operands
        if kind == Kind.INPUT:
            self.loaded.append(value)
            return self.input(value.width, value.pinned)
        if kind in (Kind.AFFINE, Kind.LINEAR):
            return self._affine(value, fp32)
        if kind == PICK:
            return self._pick(value, fp32)
        if isinstance(kind, str):
            raise LimitError(f"it has no step for {kind}")
        if kind in ARITHMETIC:
            return self._arithmetic(kind, operands[0], operands[1], fp32)
        angles = self._angles(operands[0]) if kind == Kind.SIN else None
        x = self.place(operands[0]) if angles is None else angles
        return self.apply(kind, x, value.group, value.constants, fp32)

    def _unwrapped(self, x: Value) -> tuple[Value, np.ndarray, np.ndarray]:
        """What it is a scale and shift of, past the affine values that nothing else reads."""
        outer, scale, bias = x, np.ones(x.width), np.zeros(x.width)
        while x.kind == Kind.AFFINE and (x is outer or self._uses[x] == 1):
            scale, bias = scale * x.constants[0], bias + scale * x.constants[1]
            x = x.operands[0]
        return x, scale, bias

    def _affine(self, value: Value, fp32: bool) -> int:
        x, scale, bias = self._unwrapped(value)
        own = x.kind == Kind.LINEAR and (x is value or self._uses[x] == 1)
        if own and ((abs(scale) <= _MOST_FOLDED) & (abs(scale) >= 1 / _MOST_FOLDED)).all():
            weight, shift = x.constants
            weight, bias = weight * scale[:, None], shift * scale + bias
            return self._linear(x, weight, bias, fp32, value.pinned)
        if (scale == 1).all() and not bias.any():
            return self.place(x)
        return self.apply(Kind.AFFINE, self.place(x), 0, (scale, bias), fp32)

    def _linear(
        self, layer: Value, weight: np.ndarray, bias: np.ndarray, fp32: bool, pinned: bool
    ) -> int:
        x = self.place(layer.operands[0])
        with np.errstate(over="ignore"):  # `finish` refuses such weights
            rounded = weight.astype(np.float16)
        # The operand's type is the product's, and one in FP32 costs several times as much.
        if self.steps[x].fp32:
            exact = layer.pinned or self.steps[x].width <= TILE
        else:
            exact = layer.pinned and not np.array_equal(rounded, weight)
        if exact != self.steps[x].fp32:
            if x not in self._copies:
                self._copies[x] = self.apply(Kind.COPY, x, fp32=exact)
                self.origins.append(self.origins[x])
            x = self._copies[x]
        self.origins.append(replace(layer, pinned=layer.pinned or pinned))
        return self.linear(x, rounded if self._fp16 and not exact else weight, bias, fp32)

    def _arithmetic(self, kind: Kind, first: Value, second: Value, fp32: bool) -> int:
        def narrowest(value: Value) -> Value:
            spread = value.kind == PICK and [each.width for each in value.operands] == [1]
            return value.operands[0] if spread else value

        if kind in (Kind.ADD, Kind.MUL) and narrowest(first) is not first:
            first, second = second, first
        operands = first, narrowest(second)
        # A sum is free if it comes straight after a product.
        for value in sorted(operands, key=lambda v: self._unwrapped(v)[0].kind == Kind.LINEAR):
            self.place(value)
        return self.apply(kind, self.place(operands[0]), self.place(operands[1]), fp32=fp32)

    def _angles(self, value: Value) -> int | None:
        """A sine embedding's, which are multiples of a box's numbers, as one product."""
        x, scale, bias = self._unwrapped(value)
        columns = [column for source in x.operands for column in source.columns]
        if x.kind != PICK or len(columns) > BOX:
            return None
        weight = np.array([[pick == column for column in columns] for pick in x.picks])
        box = self._joined([self.place(source) for source in x.operands], True)
        return self.linear(box, weight * scale[:, None], bias, True)

    def _pick(self, value: Value, fp32: bool) -> int:
        runs: list[tuple[int, int, int]] = []
        for source, index in value.picks:
            x = self.place(source)
            start = runs.pop()[1] if runs and runs[-1][::2] == (x, index) else index
            runs.append((x, start, index + 1))
        fp32 = fp32 or any(self.steps[x].fp32 for x, _, _ in runs)
        parts = {
            (x, start, end): self.slice(x, start, end, fp32) if end - start < width else x
            for x, start, end in dict.fromkeys(runs)
            if (width := self.steps[x].width)
        }
        return self._joined([parts[run] for run in runs], fp32)

    def _joined(self, parts: list[int], fp32: bool) -> int:
        return reduce(lambda a, b: self.apply(Kind.CONCAT, a, b, fp32=fp32), parts)
