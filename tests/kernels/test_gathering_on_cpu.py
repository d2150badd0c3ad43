"""Aggregation by threes, attention on a slice of its values, and dense attention, on the CPU."""

from functools import partial

import pytest

from benchmarks.gpu import relative_error

from . import cases, emulation

pytestmark = pytest.mark.slow
#: DCNv4 in FP16, which the window kernel sums by threes.
THREES = {
    "packed": partial(cases.aggregate, "float16", (2, 19, 21, 64), packed=1),
    "wild": lambda: cases.wild(cases.aggregate("float16", (1, 9, 37, 32), groups=2)),
    "strided": partial(cases.aggregate, "float16", (1, 9, 40, 80), groups=5, stride=(1, 2)),
    "15 taps on two rows": partial(cases.aggregate, "float16", (1, 2, 9, 64), kernel=(3, 5)),
}


@pytest.fixture(scope="module")
def node_of(tmp_path_factory):
    operators = ["deform_aggregate", "deform_attn", "dense_attn", "transpose"]
    library = emulation.compile_library(tmp_path_factory.mktemp("gathering"), operators=operators)
    return partial(emulation.AlignedNode, library)


@pytest.mark.parametrize("name", THREES)
def test_the_window_by_threes(node_of, name):
    case = THREES[name]()
    node, expected = node_of(case), case.expected()
    plans = [plan for plan in node.plans() if "threes" in plan.kernel]
    by_size = {plan.block_size: plan for plan in plans}
    assert len(by_size) == 5
    for plan in [*by_size.values(), *(plan for plan in plans if plan.block_size == 64)]:
        assert relative_error(node.run(plan), expected) < 1e-3, (plan.kernel, plan.block_size)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", ["values of a merged projection", "wild values at the end of one"])
def test_attention_reads_only_its_slice(node_of, name, dtype):
    case = cases.FIELD[name](dtype)
    node, expected = node_of(case), case.expected()
    assert abs(expected).max() < 50  # the other heads hold 99
    for plan in {plan.kernel: plan for plan in node.plans()}.values():
        assert relative_error(node.run(plan), expected) < cases.TOLERANCE[case.inputs[0].dtype]


@pytest.mark.parametrize(("size", "kernels"), [(24, 2), (32, 2), (64, 1)])
@pytest.mark.parametrize("keys", [1, 32, 77])
def test_dense_attention(node_of, size, kernels, keys):
    case = cases.dense_attn("float16", keys=keys, size=size)
    node, expected = node_of(case), case.expected()
    assert len({plan.kernel for plan in node.plans()}) == kernels
    for plan in node.plans():
        assert relative_error(node.run(plan), expected) < 1e-3, (plan.kernel, plan.block_size)


@pytest.mark.parametrize("softmax", [0, 1])
@pytest.mark.parametrize("channels", [10, 24, 64, 128])
def test_gathering_with_the_taps_split(node_of, softmax, channels):
    case = cases.aggregate("float16", (2, 5, 3, channels), groups=2, softmax=softmax)
    node, expected = node_of(case), case.expected()
    plans = [plan for plan in node.plans() if "gather" in plan.kernel and plan.block_size == 64]
    assert len(plans) > 1
    for plan in plans:
        assert relative_error(node.run(plan), expected) < 1e-3, plan.kernel
