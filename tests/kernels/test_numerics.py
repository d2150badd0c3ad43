"""Every plan of every kernel against the float64 reference."""

import numpy as np
import pytest

from benchmarks import workloads
from benchmarks.gpu import ExactBuffer, GpuNode, relative_error
from trt_deform.operators import nodes

from . import cases

pytestmark = pytest.mark.gpu
each_type = pytest.mark.parametrize("dtype", ["float32", "float16"])


def unrounded(case):
    """An INT8 convolution's result at its output's scale, with nothing rounded on the way."""
    operator = nodes.spec_of(case.op).of(case.attributes)
    arrays = operator.in_reals(operator.by_role(case.inputs))
    del arrays["weight_scale"]
    result = workloads.Workload(nodes.CONV, list(arrays.values()), case.attributes).expected()
    return (result / operator.output_scale).clip(-128, 127)


def int8_references(case):
    """A function of a kernel's name: the convolution's FP16 route does not round its samples."""
    rounded = case.expected()
    other = unrounded(case) if case.op == nodes.CONV_INT8 else rounded
    return lambda kernel: rounded if kernel.startswith("imma") else other


def check_every_int8_plan(library, case, record_property):
    expected, kernels = int8_references(case), set()
    for hwc8 in (True, False):
        node = GpuNode(library, case, hwc8)
        for plan in node.plans():
            kernels.add(plan.kernel.split()[0])
            errors = abs(node.run(plan) - expected(plan.kernel))
            assert errors.max() <= 1 and errors.mean() < 0.3, (plan.kernel, plan.block_size, hwc8)
            record_property(f"worst integer error of {case.op}", int(errors.max()))
    return kernels


def check_every_plan(library, case, record_property):
    if case.op in nodes.INT8:
        return check_every_int8_plan(library, case, record_property)
    expected, dtype = case.expected(), case.inputs[0].dtype
    errors = {}
    has_hwc8 = (
        case.op in (nodes.CONV, nodes.GROUP_NORM, nodes.UPSAMPLE, nodes.FLATTEN_MAPS)
        or "channels_first" in case.attributes
    ) and dtype == np.float16
    for hwc8 in (True, False) if has_hwc8 else (False,):
        node = GpuNode(library, case, hwc8)
        for plan in node.plans():
            errors[plan.kernel, plan.block_size, hwc8] = relative_error(node.run(plan), expected)
    record_property(f"worst {dtype} error of {case.op}", max(errors.values()))
    assert {key: e for key, e in errors.items() if not e <= cases.TOLERANCE[dtype]} == {}
    return {kernel.split()[0] for kernel, _, _ in errors}


@each_type
@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("op", cases.RANDOM)
def test_random_shapes(gpu, op, seed, dtype, record_property):
    check_every_plan(gpu, cases.RANDOM[op](dtype, seed), record_property)


@each_type
@pytest.mark.parametrize("name", cases.FIELD)
def test_field_cases(gpu, name, dtype, record_property):
    check_every_plan(gpu, cases.FIELD[name](dtype), record_property)


@each_type
@pytest.mark.parametrize("sms", [3, 5, 7, 8])
def test_splits_that_fill_a_small_gpu(gpu, sms, dtype, monkeypatch, record_property):
    monkeypatch.setenv("TRT_DEFORM_SM_COUNT", str(sms))
    case = cases.conv(dtype, (1, 96, 7, 8), 24, (5, 5), padding=(2,) * 4, offset_groups=2)
    assert f"split {sms}" in " ".join(plan.kernel for plan in GpuNode(gpu, case).plans())
    check_every_plan(gpu, case, record_property)


@pytest.mark.parametrize("seed", range(18))
@pytest.mark.parametrize("make", [cases.attn, cases.attn_int8])
def test_attention_by_quads(gpu, make, seed, record_property):
    assert "quads," in check_every_plan(gpu, cases.random_quads(make, seed), record_property)


@pytest.mark.parametrize("position", [2, 3])
def test_attentions_locations_and_weights_need_no_alignment(gpu, position):
    case = cases.attn("float16")
    node, values = GpuNode(gpu, case), case.inputs[position].ravel()
    node.inputs[position] = ExactBuffer.of(np.insert(values, 0, np.nan))
    node.inputs[position].address += values.itemsize
    for plan in node.plans():
        assert relative_error(node.run(plan), case.expected()) <= 1e-3, plan.kernel


@pytest.mark.parametrize("path", ["simt", "wmma"])
@pytest.mark.parametrize("name", [*range(24), *cases.FIELD])
def test_paths_of_older_boards(gpu, path, name, monkeypatch, record_property):
    monkeypatch.setenv("TRT_DEFORM_FORCE_PATH", path)
    case = (
        cases.FIELD[name]("float16") if name in cases.FIELD else cases.random_conv("float16", name)
    )
    assert not {"mma", "imma", "warp"} & check_every_plan(gpu, case, record_property)


@pytest.mark.parametrize("seed", range(24))
def test_dense_attention_of_older_boards(gpu, seed, monkeypatch, record_property):
    monkeypatch.setenv("TRT_DEFORM_FORCE_PATH", "wmma")
    case = cases.random_dense_attn("float16", seed)
    assert check_every_plan(gpu, case, record_property) == {"simt"}


@each_type
def test_large_batch_needs_no_column_buffer(gpu, dtype):
    one = workloads.conv(1, 256, 128, 128, dtype)
    signs = np.resize([1, -1, 0.5, 2, -0.25], 24).astype(dtype)[:, None, None, None]
    x, offset, mask, weight = one.inputs
    inputs = [x * signs, offset.repeat(24, 0), mask.repeat(24, 0), weight]
    node = GpuNode(gpu, workloads.Workload(one.op, inputs, one.attributes))
    assert node.workspace.size <= 64 << 20
    expected = one.expected()[0]
    for image, sign in zip(node.run(), signs):
        assert relative_error(image, expected * sign) <= cases.TOLERANCE[x.dtype]


@each_type
@pytest.mark.parametrize(
    "shapes", [[(9, 11), (50, 60)], [(9, 11), (-5, 6)], [(9, 11), (2**30, 2**30)]]
)
def test_a_level_that_does_not_fit_adds_nothing(gpu, shapes, dtype):
    case = cases.attn(dtype, queries=None)
    value, _, locations, weights = case.inputs
    node = GpuNode(
        gpu,
        workloads.Workload(case.op, [value, np.int32(shapes), locations, weights], case.attributes),
    )
    weights[..., 4:] = 0
    expected = case.expected()
    for plan in node.plans():
        assert relative_error(node.run(plan), expected) <= cases.TOLERANCE[value.dtype]


@pytest.mark.parametrize(
    ("shape", "start"),
    [((50, 60), 0), ((-5, 6), 0), ((2**30, 2**30), 0), ((5, 6), -1), ((5, 6), 380)],
)
def test_a_cameras_map_that_does_not_fit_adds_nothing(gpu, shape, start):
    case = cases.multiview("float32")
    features, shapes, starts, locations, weights = (x.copy() for x in case.inputs)
    shapes[1, 1], starts[1, 1] = shape, start
    node = GpuNode(
        gpu, workloads.Workload(case.op, [features, shapes, starts, locations, weights], {})
    )
    case.inputs[4][:, :, :, 1, 1] = 0
    assert relative_error(node.run(), case.expected()) <= 1e-5
