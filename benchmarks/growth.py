"""How the graph passes' CPU time grows with the graph: python -m benchmarks.growth [CASE...]

Each case is timed at some number of layers and at ten times as many. It needs no GPU and no torch.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Callable, NamedTuple, Sequence

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from trt_deform_export import lower, rewrite
from trt_deform_export.graph.compat.targets import TARGETS
from trt_deform_export.graph.ir.storage import load_model
from trt_deform_export.graph.pipeline import prepare

#: Ten times the layers may take this many times as long.
LIMIT = 12
_MAPS, _TOKENS = ("n", 16, 8, 8), ("n", 64, 16)


class Stack:
    """A graph in the making. An input that is no name becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        #: Further outputs, tensors to join to the last layer's, and a size that layers pass on.
        self.outputs: list[str] = []
        self.parts: list[str] = []
        self.count = ""
        self._rng = np.random.default_rng(0)

    def __call__(self, op: str, *inputs: ArrayLike, **attributes: float | Sequence[int]) -> str:
        name, (domain, _, op) = f"n{len(self.nodes)}", op.rpartition("::")
        node = helper.make_node(op, [*map(self._name, inputs)], [name], f"{name}/{op}", "", domain)
        node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
        self.nodes.append(node)
        return name

    def random(self, *shape: int) -> np.ndarray:
        return self._rng.standard_normal(shape, np.float32) / 16

    def linear(self, x: str, width: int) -> str:
        return self("Add", self("MatMul", x, self.random(16, width)), self.random(width))

    def view(self, x: str, count: str, *sizes: int) -> str:
        return self("Reshape", x, self("Concat", count, sizes, axis=0))

    def batch(self, x: str) -> str:
        return self("Gather", self("Shape", x), [0])

    def norm(self, x: str) -> str:
        return self("LayerNormalization", x, 1 + self.random(16), self.random(16))

    def _name(self, value: ArrayLike) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name


def attention(s: Stack, x: str) -> str:
    """GridSample attention, as stock exporters write it, with a residual around its norm."""
    y, n = s.norm(x), s.batch(x)
    rows = s("Mul", n, [2])
    offsets = s("Div", s.view(s.linear(y, 16), n, 64, 2, 4, 2), 8.0)
    places = s("Transpose", s("Add", 0.5 + s.random(1, 64, 1, 1, 2), offsets), perm=[0, 2, 1, 3, 4])
    grid = s("Sub", s("Mul", s.view(places, rows, 64, 4, 2), 2.0), 1.0)
    weights = s("Softmax", s.view(s.linear(y, 8), n, 64, 2, 4))
    weights = s.view(s("Transpose", weights, perm=[0, 2, 1, 3]), rows, 1, 64, 4)
    maps = s.view(s("Transpose", s.linear(y, 16), perm=[0, 2, 1]), rows, 8, 8, 8)
    total = s("ReduceSum", s("Mul", s("GridSample", maps, grid), weights), [3], keepdims=0)
    return s("Add", x, s.linear(s("Transpose", s.view(total, n, 16, 64), perm=[0, 2, 1]), 16))


def dcnv2(s: Stack, x: str) -> str:
    both = s("Conv", x, s.random(27, 16, 3, 3), pads=[1] * 4)
    offset, mask = s("Slice", both, [0], [18], [1]), s("Slice", both, [18], [27], [1])
    inputs = x, offset, s("Sigmoid", mask), s.random(16, 16, 3, 3)
    y = s("mmdeploy::MMCVModulatedDeformConv2d", *inputs, padding=[1, 1])
    return s("Relu", s("BatchNormalization", y, *(1 + s.random(16) for _ in range(4))))


def dcnv3(s: Stack, x: str) -> str:
    sizes = {"kernel_": 3, "stride_": 1, "pad_": 1, "dilation_": 1}
    attributes = {stem + axis: size for stem, size in sizes.items() for axis in "hw"}
    inputs = s.linear(x, 16), s.linear(x, 18), s("Softmax", s.linear(x, 9))
    y = s("mmdeploy::TRTDCNv3", *inputs, group=1, group_channels=16, offset_scale=1.0, **attributes)
    return s.norm(s("Add", x, y))


def dcnv4(s: Stack, x: str) -> str:
    attributes = {stem + axis: size for stem, size in zip("kspd", (3, 1, 1, 1)) for axis in "hw"}
    inputs = s.linear(x, 16), s.linear(x, 32)
    y = s(
        "custom_op::DCNv4_Plugin", *inputs, group=1, group_channels=16, offscale=1.0, **attributes
    )
    return s.norm(s("Add", x, y))


def outputs(s: Stack, x: str) -> str:
    s.outputs.append(s("Identity", s("Sigmoid", s.linear(x, 4))))
    return s.norm(x)


def sizes(s: Stack, x: str) -> str:
    """Each layer's size is a quotient of the one before."""
    longer = s("Concat", x, x, s("Slice", x, [0], [1], [0]), axis=0)
    half = s("Div", s("Add", s.batch(longer), s.batch("x")), [3])
    return s("Mul", s("Slice", longer, [0], half, [0]), s("Cast", s("Div", half, half), to=1))


def size_chain(s: Stack, x: str) -> str:
    """One long sum of sizes, which no tensor's shape interrupts."""
    s.count = s("Div", s("Add", s("Mul", s.count or s.batch(x), [3]), s.batch("x")), [4])
    return s("Add", x, s("Cast", s.count, to=1))


def readers(s: Stack, x: str) -> str:
    """Every layer reads one tensor, through a node that folding removes."""
    shared = s("Identity", s("Relu", "x"))
    return s("Add", x, s("Mul", s("Cast", shared, to=1), s.random(16)))


def fan(s: Stack, x: str) -> str:
    """One Concat reads every layer."""
    s.parts.append(s("Identity", s("Mul", x, s.random(16))))
    return x


class Case(NamedTuple):
    layer: Callable[[Stack, str], str]
    shape: tuple[int | str, ...]
    #: The smaller graph's. Enough that they outweigh the time that any graph takes.
    layers: int
    command: str = "rewrite"
    target: str | None = None
    fp16: bool = False


CASES = {
    "attention": Case(attention, _TOKENS, 10),
    "attention-fp16": Case(attention, _TOKENS, 10, fp16=True),
    **{f"attention-{name}": Case(attention, _TOKENS, 10, target=name) for name in TARGETS},
    "attention-lower": Case(attention, _TOKENS, 10, "lower"),
    "attention-prepare": Case(attention, _TOKENS, 10, "prepare", "jetpack5", fp16=True),
    "dcnv2": Case(dcnv2, _MAPS, 15),
    "dcnv2-lower": Case(dcnv2, _MAPS, 10, "lower"),
    "dcnv3": Case(dcnv3, ("n", 8, 8, 16), 10),
    "dcnv4": Case(dcnv4, ("n", 8, 8, 16), 10),
    "outputs": Case(outputs, _TOKENS, 50),
    "sizes": Case(sizes, _TOKENS, 40),
    "size-chain": Case(size_chain, _TOKENS, 50),
    "readers": Case(readers, _TOKENS, 200),
    "fan": Case(fan, ("n", 1, 16), 300),
}


def stacked(case: Case, layers: int) -> onnx.ModelProto:
    stack, x = Stack(), "x"
    for _ in range(layers):
        x = case.layer(stack, x)
    x = stack("Concat", x, *stack.parts, axis=1)
    info = partial(helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT)
    ends = [info("x", shape=case.shape)], [info(name, shape=None) for name in [x, *stack.outputs]]
    domains = sorted({node.domain for node in stack.nodes} | {""})
    return helper.make_model(
        helper.make_graph(stack.nodes, "stack", *ends, stack.constants),
        opset_imports=[helper.make_opsetid(domain, 1 if domain else 17) for domain in domains],
        ir_version=9,
    )


def work(case: Case, layers: int, folder: Path) -> Callable[[], object]:
    """What is measured, with its input made ready."""
    source, result = folder / f"{layers}.onnx", folder / "result.onnx"
    onnx.save(stacked(case, layers), source)
    if case.command == "rewrite":
        return partial(rewrite, source, result, target=case.target, fp16=case.fp16)
    rewrite(source, converted := folder / f"{layers}.plugins.onnx", target="jetpack6")
    if case.command == "lower":
        return partial(lower, converted, result)
    example = {"x": Stack().random(2, *map(int, case.shape[1:]))}
    model = load_model(converted)
    return partial(prepare, model, case.target or "jetpack5", case.fp16, [example])


def seconds(case: Case, layers: int, repeats: int) -> float:
    """The mean CPU time."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        run = work(case, layers, Path(folder))
        start = time.process_time()
        for _ in range(repeats):
            run()
        return (time.process_time() - start) / repeats


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    worst = 0.0
    for name in names:
        case = CASES[name]
        seconds(case, 1, 1)  # imports and caches
        few, many = seconds(case, case.layers, 3), seconds(case, 10 * case.layers, 1)
        worst = max(worst, many / few)
        times = f"{case.layers:4} layers {few:6.2f} s, {10 * case.layers:5} layers {many:6.2f} s"
        print(f"{name:20}{times}: {many / few:5.1f} times", flush=True)
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
