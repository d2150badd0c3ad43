"""A chain of row-wise layers, which runs as one launch with its rows on the chip."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence

import numpy as np

from .arithmetic import noise
from .attributes import AttributeValue, attribute
from .chain_steps import ARITHMETIC, REMAINDER_SCALE, Kind, Step, computed, padded, tiled, untiled
from .limits import MAX_ELEMENTS, MAX_RANK, LimitError, NodeError, within
from .shapes import InputShapes, divide, times
from .spec import FP32, INT32, InputSpec, Operator, OutputAxis, OutputSpec

MAX_STEPS = 96
#: Of inputs that hold rows, and of outputs.
MAX_TENSORS = 8
MAX_WIDTH = 4096
#: The columns of all values that are needed at one time.
MAX_LIVE = 6144
_NORM_STEP = 8


@dataclass(frozen=True)
class Chain(Operator):
    op = "TrtDeformChain"
    is_deformable = False
    most_batch = MAX_ELEMENTS

    #: The fields of each Step in turn.
    steps: tuple[int, ...] = attribute((), 0, MAX_WIDTH)
    #: For each output, its step, and into how many heads its last axis is split, or 0.
    results: tuple[int, ...] = attribute((), 0, MAX_WIDTH)
    #: How many leading axes of each tensor count rows.
    row_axes: int = attribute(2, 1, MAX_RANK - 2)

    @property
    def program(self) -> list[Step]:
        return [Step(*fields) for fields in zip(*[iter(self.steps)] * len(Step._fields))]

    @property
    def stored(self) -> list[tuple[int, int]]:
        """Each output's step and heads."""
        return list(zip(self.results[::2], self.results[1::2]))

    @property
    def loads(self) -> dict[str, Step]:
        """By role, the inputs that hold rows."""
        return {f"x{i}": s for i, s in enumerate(s for s in self.program if s.kind == Kind.INPUT)}

    def inputs(self) -> list[InputSpec]:
        _, *others = self.loads.items()
        rows = [InputSpec(r, FP32) if s.fp32 else InputSpec(r, like="x0") for r, s in others]
        return [InputSpec("x0"), *rows, InputSpec("weights", INT32), InputSpec("vectors", FP32)]

    def outputs(self) -> list[OutputSpec]:
        rows: list[OutputAxis] = [("x0", axis) for axis in range(self.row_axes)]
        made = [(self.program[index], heads) for index, heads in self.stored]
        return [
            OutputSpec([*rows, *([n, s.width // n] if n else [s.width])], "float32" * s.fp32)
            for s, n in made
        ]

    def check_attributes(self) -> None:
        program = self.program
        if len(self.steps) % len(Step._fields) or len(self.results) % 2:
            raise NodeError("steps must have 5 numbers for each step, and results 2 for each")
        within("the number of steps", len(program), MAX_STEPS)
        for index, step in enumerate(program):
            _check_step(step, program[:index])
        within("the number of inputs with rows", len(self.loads), MAX_TENSORS)
        within("the number of outputs", len(self.stored), MAX_TENSORS)
        if program[0].fp32:
            raise NodeError("the first input gives the node its type, and cannot be marked FP32")
        if not any(step.kind == Kind.LINEAR for step in program):
            raise LimitError("it must have a linear step")
        for index, heads in self.stored:
            if index >= len(program):
                raise NodeError(f"an output is step {index}, of {len(program)} steps")
            divide(program[index].width, "an output's number of heads", heads or 1)
        live = max(sum(padded(program[i].width) for i in held) for held in self.live())
        within("the columns that are needed at one time", live, MAX_LIVE)

    def live(self) -> list[list[int]]:
        """For each step, itself and the earlier ones that it or a later one reads."""
        program = self.program
        last = {operand: i for i, step in enumerate(program) for operand in step.operands}
        return [[j for j in range(i + 1) if last.get(j, j) >= i] for i in range(len(program))]

    def matrices(self) -> list[tuple[int, int]]:
        """The outputs and inputs of each linear step."""
        program = self.program
        return [(s.width, program[s.first].width) for s in program if s.kind == Kind.LINEAR]

    def check_shapes(self, shapes: InputShapes) -> None:
        batch, *rows = shapes.leading("x0", self.row_axes)[0]
        for role, step in self.loads.items():
            (images, *_), rest = shapes.leading(role, self.row_axes)
            if rest is not None:
                shapes.expect(role, None if images == 1 else batch, *rows, *rest)
                if times(*rest) not in (None, step.width):
                    raise NodeError(f"a row of {role} must hold {step.width} numbers, got {rest}")
        words = sum(padded(n) * padded(k) for n, k in self.matrices()) // 2
        if shapes.expect("weights", "1 or 2", words)[0] not in (None, 1, 2):
            raise NodeError("weights must have one plane or two")
        shapes.expect("vectors", sum(padded(n) for s in self.program for n in s.vector_sizes))

    def constants(self, weights: np.ndarray, vectors: np.ndarray) -> list[list[np.ndarray]]:
        """Each step's own: a linear step's matrix [outputs, inputs], and then its vectors."""
        planes = np.ascontiguousarray(weights, "<i4").view("<f2").astype(float)
        run, program = planes[0] + planes[1:].sum(0) / REMAINDER_SCALE, self.program
        found: list[list[np.ndarray]] = [[] for _ in program]
        for step, own in zip(program, found):
            if step.kind == Kind.LINEAR:
                shape = step.width, program[step.first].width
                tiles, run = np.split(run, [padded(shape[0]) * padded(shape[1])])
                own.append(untiled(tiles, *shape))
            for size in step.vector_sizes:
                own.append(vectors[:size])
                vectors = vectors[padded(size) :]
        return found

    def reference(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray | tuple[np.ndarray, ...]:
        rows, given = arrays["x0"].shape[: self.row_axes], iter(arrays.values())
        values: list[np.ndarray] = []
        for step, own in zip(self.program, self.constants(arrays["weights"], arrays["vectors"])):
            if step.kind == Kind.INPUT:
                x = next(given)
                x = np.broadcast_to(x, rows + x.shape[self.row_axes :])
                values.append(x.reshape(-1, step.width))
            else:
                values.append(computed(step, values, own))
        shapes = self.output_shapes([array.shape for array in arrays.values()])
        results = tuple(values[i].reshape(np.array(s)) for (i, _), s in zip(self.stored, shapes))
        return results if len(results) > 1 else results[0]

    @classmethod
    def self_test(cls, dtype: str) -> tuple[dict[str, AttributeValue], list[np.ndarray]]:
        x, wide, narrow, bias = noise(dtype, (2, 37, 64), (96, 64), (64, 96), (96,))
        chain = ChainBuilder()
        rows = chain.input(64)
        hidden = chain.apply(Kind.RELU, chain.linear(rows, wide / 8, bias))
        total = chain.apply(Kind.ADD, chain.linear(hidden, narrow / 8), rows)
        chain.output(chain.norm(total, 1, bias[:64], 1e-5))
        operator, *constants = chain.finish()
        return dict(vars(operator)), [x, *constants]


def _check_step(step: Step, earlier: Sequence[Step]) -> None:
    name = f"step {len(earlier)}"
    within(f"the width of {name}", step.width, MAX_WIDTH)
    if step.kind > max(Kind) or step.fp32 > 1 or any(i >= len(earlier) for i in step.operands):
        raise NodeError(f"{name} must be of a known kind and read earlier steps, got {step}")
    widths = [earlier[i].width for i in step.operands]
    if step.kind == Kind.SLICE:
        fits = step.second + step.width <= widths[0]
    elif step.kind == Kind.MAX:
        fits = step.width == 1
    elif step.kind in ARITHMETIC:
        fits = widths[0] == step.width and widths[1] in (1, step.width)
    else:
        fits = step.kind in (Kind.INPUT, Kind.LINEAR) or sum(widths) == step.width
    if not fits or (step.kind == Kind.SOFTMAX and (not step.second or step.width % step.second)):
        raise NodeError(f"{name} is {step}, which does not go with operands of widths {widths}")
    if step.kind == Kind.NORM and step.width % _NORM_STEP:
        raise LimitError(f"a norm's {step.width} channels must be a multiple of {_NORM_STEP}")


class ChainBuilder:
    """Writes a chain. Each method adds a step and gives its number, by which others read it.

    A step computes in FP32, and `fp32` keeps its value so. But a linear step whose operand is FP16
    multiplies that by FP16 weights.
    """

    def __init__(self, row_axes: int = 2) -> None:
        self.row_axes = row_axes
        self.steps: list[Step] = []
        self._results: list[int] = []
        self._matrices: list[np.ndarray] = []
        self._vectors: list[np.ndarray] = []

    def input(self, width: int, fp32: bool = False) -> int:
        return self._add(Step(Kind.INPUT, width, 0, 0, fp32))

    def linear(
        self, x: int, weight: np.ndarray, bias: np.ndarray | float = 0, fp32: bool = False
    ) -> int:
        """`weight` is [outputs, inputs]."""
        if weight.shape[1:] != (self.steps[x].width,):
            raise NodeError(f"weights of {weight.shape} cannot read {self.steps[x].width} columns")
        self._matrices.append(weight)
        return self._add(Step(Kind.LINEAR, len(weight), x, 0, fp32), bias)

    def norm(
        self,
        x: int,
        scale: np.ndarray | float,
        bias: np.ndarray | float,
        epsilon: float,
        fp32: bool = False,
    ) -> int:
        return self._add(Step(Kind.NORM, self.steps[x].width, x, 0, fp32), scale, bias, epsilon)

    def apply(
        self,
        kind: Kind,
        x: int,
        second: int = 0,
        constants: Sequence[np.ndarray | Sequence[float] | float] = (),
        fp32: bool = False,
    ) -> int:
        """Any other step but a slice. Step.vector_sizes lists its `constants`."""
        width = self.steps[x].width + (self.steps[second].width if kind == Kind.CONCAT else 0)
        return self._add(Step(kind, 1 if kind == Kind.MAX else width, x, second, fp32), *constants)

    def slice(self, x: int, start: int, end: int, fp32: bool = False) -> int:
        return self._add(Step(Kind.SLICE, end - start, x, start, fp32))

    def output(self, x: int, heads: int = 0) -> None:
        """The next output is [rows..., width], or [rows..., heads, width / heads]."""
        self._results += [x, heads]

    def operator(self) -> Chain:
        """LimitError says why the kernel does not take it."""
        steps = [int(number) for step in self.steps for number in step]
        return Chain.of({"steps": steps, "results": self._results, "row_axes": self.row_axes})

    def finish(self) -> tuple[Chain, np.ndarray, np.ndarray]:
        """The operator and its last two inputs, weights and vectors."""
        operator = self.operator()
        run = np.concatenate([tiled(matrix) for matrix in self._matrices]).astype(np.float32)
        if not np.all(abs(run) <= np.finfo(np.float16).max):
            raise LimitError("its weights must be within FP16's range")
        rounded = run.astype("<f2")
        remainders = ((run - rounded) * REMAINDER_SCALE).astype("<f2")
        planes = np.stack([rounded, remainders] if remainders.any() else [rounded])
        return operator, planes.view("<i4"), np.concatenate(self._vectors)

    def _add(self, step: Step, *vectors: np.ndarray | Sequence[float] | float) -> int:
        if len(vectors) != len(step.vector_sizes):
            raise NodeError(f"{step} takes {len(step.vector_sizes)} constants, got {len(vectors)}")
        for size, vector in zip(step.vector_sizes, vectors):
            self._vectors.append(np.zeros(padded(size), np.float32))
            self._vectors[-1][:size] = vector
        self.steps.append(step)
        return len(self.steps) - 1
