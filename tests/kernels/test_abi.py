"""Validation, shapes and launch plans through the C ABI, which need no GPU."""

from contextlib import suppress
from ctypes import byref, c_int32

import numpy as np
import pytest

from benchmarks.workloads import Workload
from tests.device.operators import forms
from trt_deform import PluginError
from trt_deform.library import abi
from trt_deform.library.layouts import describe
from trt_deform.operators import nodes

from . import cases

TX2 = abi.DeviceLimits(62, 2, 1024, 32768, 48 << 10)
XAVIER = abi.DeviceLimits(72, 8, 1024, 65536, 96 << 10)
ORIN = abi.DeviceLimits(87, 8, 1024, 65536, 163 << 10)
CONV = {"padding": (1, 1, 1, 1)}


def conv_tensors(batch, channels, height, width, type=abi.HALF, format=abi.HWC8):
    return [
        abi.Tensor.of((batch, channels, height, width), type, format),
        abi.Tensor.of((batch, 18, height, width), type, format),
        abi.Tensor.of((channels, 3, 3, channels), type),
    ]


def test_schemas_and_defaults_are_those_of_the_python_side(library):
    assert {op: set(s) for op, s in library.schemas.items()} == {
        op: set(defaults) for op, defaults in nodes.DEFAULTS.items()
    }
    for op, defaults in nodes.DEFAULTS.items():
        given = forms.required(op)
        stored = library.create(op, given).stored_fields()
        for name, value in {**defaults, **given}.items():
            assert stored[name].tolist() == np.atleast_1d(value).astype(stored[name].dtype).tolist()


@pytest.fixture
def shapes_only(monkeypatch):
    """An INT8 case takes its output's scale from the reference. No shape or plan depends on it."""
    monkeypatch.setattr(Workload, "expected", lambda _: np.ones(1))


def random_case(name, seed):
    return cases.EVERY_OPERATOR[name]("float16" if seed % 2 else "float32", seed)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", cases.EVERY_OPERATOR)
def test_each_output_has_the_references_shape(library, name, seed):
    case = random_case(name, seed)
    op = library.create(case.op, case.attributes)
    shapes = [output.shape for output in op.outputs(describe(op, case.inputs))]
    assert shapes == [array.shape for array in case.expected_all()]


def test_every_operator_has_random_cases(shapes_only):
    assert {random_case(name, 0).op for name in cases.EVERY_OPERATOR} == set(nodes.SPECS)


@pytest.mark.parametrize("name", cases.EVERY_OPERATOR)
def test_the_short_forms_serve_only_an_operator_with_one_output(library, name, shapes_only):
    case = random_case(name, 0)
    op, rules, rank = library.create(case.op, case.attributes), (abi.DimRule * 8)(), c_int32()
    tensors = describe(op, case.inputs)
    if name in cases.RANDOM:
        assert bytes(op.output(tensors)) == bytes(*op.outputs(tensors))
        op._call("td_output_rules", rules, byref(rank))
        assert list(map(bytes, rules[: rank.value])) == list(map(bytes, op.output_rule(0)[1]))
    else:
        for call in (
            lambda: op.output(tensors),
            lambda: op._call("td_output_rules", rules, byref(rank)),
            lambda: op.enqueue(tensors, [0] * len(tensors), 0),
            lambda: op.enqueue(tensors, [0] * len(tensors), 0, plan=op.plans(tensors, ORIN)[0]),
        ):
            with pytest.raises(PluginError, match="several outputs"):
                call()
    with pytest.raises(PluginError, match="output's index"):
        op.output_rule(op.output_count)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", cases.EVERY_OPERATOR)
def test_shapes_and_plans(library, name, seed, shapes_only):
    case = random_case(name, seed)
    op = library.create(case.op, case.attributes)
    tensors = describe(op, case.inputs)
    spec = nodes.spec_of(case.op).of(case.attributes)
    shapes = [list(output.shape) for output in op.outputs(tensors)]
    assert shapes == spec.output_shapes([x.shape for x in case.inputs])
    for device in (TX2, XAVIER, ORIN):
        plans = op.plans(tensors, device)
        assert len({plan.variant for plan in plans}) == len(plans) > 0
        for plan in plans:
            assert plan.block_size * plan.registers <= device.registers_per_block
            assert plan.shared_bytes <= device.shared_per_block
            assert plan.workspace_bytes <= op.workspace(tensors)


@pytest.mark.parametrize("device, math", [(TX2, "simt"), (XAVIER, "wmma"), (ORIN, "mma")])
def test_each_board_gets_its_own_arithmetic(library, device, math):
    plans = library.create(nodes.CONV, CONV).plans(conv_tensors(16, 256, 26, 20), device)
    assert {plan.kernel.split()[0] for plan in plans} == {math}


def test_block_size_that_cannot_launch_names_those_that_can(library):
    op = library.create(nodes.CONV, {**CONV, "block_size": 1024}, layer="dcn")
    with pytest.raises(PluginError, match=r"(?s)'dcn'.*1024.*sm_62.*one of 64, 128, 256\."):
        op.plans(conv_tensors(16, 256, 26, 20), TX2)


def test_block_size_comes_from_the_node_then_the_build_then_the_environment(library, monkeypatch):
    def sizes(**attributes):
        op = library.create(nodes.CONV, {**CONV, **attributes})
        return {plan.block_size for plan in op.plans(conv_tensors(1, 64, 32, 32), ORIN)}

    assert sizes() == {64, 128, 256, 512}
    monkeypatch.setenv("TRT_DEFORM_BLOCK_SIZE", "64")
    assert sizes() == {64}
    with library.block_size(128):
        assert sizes() == {128}
        assert sizes(block_size=256) == {256}
    monkeypatch.setenv("TRT_DEFORM_BLOCK_SIZE", "large")
    with pytest.raises(PluginError, match="TRT_DEFORM_BLOCK_SIZE is 'large'"):
        sizes()


@pytest.mark.parametrize("format", [abi.HWC8, abi.LINEAR])
def test_workspace_of_the_largest_shape_serves_every_smaller_one(library, format):
    op = library.create(nodes.CONV, CONV)
    size = op.workspace(conv_tensors(24, 256, 128, 128, format=format))
    assert size <= 50 << 20  # a column buffer would be 1,728 MiB
    for shape in [(1, 256, 8, 8), (3, 256, 40, 40), (23, 256, 127, 128), (24, 256, 50, 50)]:
        plans = op.plans(conv_tensors(*shape, format=format), ORIN)
        assert max(plan.workspace_bytes for plan in plans) <= size


@pytest.mark.parametrize(
    "shape, message",
    [
        ((128, 256, 256, 256), "exceeds the limit of 2147483647 elements"),
        ((2**40, 2**16, 2**40, 2**40), "exceeds the limit"),
        ((70000, 8, 1, 1), "batch size is 70000"),
        ((1, 8, 1, 2**23), "height or width"),
    ],
)
def test_limits_are_stated(library, shape, message):
    with pytest.raises(PluginError, match=message):
        library.create(nodes.CONV, CONV).output(conv_tensors(*shape))


@pytest.mark.parametrize(
    "op, attributes, message",
    [
        (nodes.CONV, {"stride": (1, 0)}, "stride: expected 1 to 1024, got 0"),
        (nodes.CONV, {"padding": (1, 1)}, "padding: expected 4 values, got 2"),
        (nodes.CONV, {"groups": 1.5}, "groups must hold integers"),
        (nodes.CONV, {"block_size": 100}, "100 is not a block size"),
        (nodes.AGGREGATE, {"offset_scale": float("nan")}, "offset_scale"),
        (nodes.AGGREGATE, {"kernel": (2, 3), "remove_center": 1}, "odd kernel"),
        (nodes.ATTN, {}, "points is missing"),
        (nodes.ATTN, {"points": (1,) * 33}, "number of levels is 33"),
        ("Other", {}, "no such operator"),
    ],
)
def test_bad_attributes(library, op, attributes, message):
    with pytest.raises(PluginError, match=message):
        library.create(op, attributes)


@pytest.mark.parametrize("make", [cases.conv, cases.aggregate, cases.attn])
def test_every_size_that_disagrees_is_refused(library, make):
    case = make("float32")
    op = library.create(case.op, case.attributes)
    for position in range(1, len(case.inputs)):
        for axis in range(case.inputs[position].ndim):
            tensors = describe(op, case.inputs)
            tensors[position].dims[axis] += 1
            with pytest.raises(PluginError, match=r"expected \S+, got \S+"):
                op.output(tensors)
    with pytest.raises(PluginError, match="1 inputs"):
        op.output(describe(op, case.inputs)[:1])


def test_ready_locations_must_be_fp32(library):
    case = cases.attn("float16")
    op = library.create(case.op, case.attributes)
    tensors = describe(op, case.inputs)
    assert op.supports(tensors, 4, 2)
    tensors[2].type = abi.HALF
    assert not op.supports(tensors, 4, 2)


def test_stored_fields_of_version_1_load(library):
    choice = np.frombuffer(np.int32([1, -1, 43, 256]).tobytes() + b"mma".ljust(48, b"\0"), np.int32)
    library.take_loaded()
    library.create(nodes.CONV, {**CONV, "stored_choice": choice}, 'a "name"', building=False)
    assert library.take_loaded() == [
        {"layer": 'a "name"', "op": nodes.CONV, "block_size": 256, "kernel": "mma", "tuned": True}
    ]
    with pytest.raises(PluginError, match="version 3"):
        library.create(nodes.CONV, {"stored_choice": [3, *choice[1:]]}, building=False)


@pytest.mark.parametrize("block_size", [None, 128])
@pytest.mark.parametrize("channels", [3, 36])
def test_an_engine_of_version_1_gets_no_plan_that_needs_more_workspace(
    library, channels, block_size
):
    """It reserved none for odd channels, and may not even have stored a plan."""
    tensors, built = conv_tensors(1, channels, 64, 64), library.create(nodes.CONV, CONV)
    assert built.plans(tensors, ORIN)[0].workspace_bytes > 0
    fields = {name: values.copy() for name, values in built.stored_fields().items()}
    fields["stored_choice"][0] = 1
    with library.block_size(block_size):
        plans = library.create(nodes.CONV, fields, building=False).plans(tensors, ORIN)
    assert {(plan.kernel, plan.workspace_bytes) for plan in plans} == {("direct", 0)}


def test_a_map_too_large_to_repack_leaves_workspace_for_smaller_ones(library):
    op, largest = library.create(nodes.CONV, CONV), conv_tensors(2, 3, 4200, 4200)
    assert {plan.kernel for plan in op.plans(largest, ORIN)} == {"direct"}
    for shape in [(2, 3, 2800, 2900), (1, 3, 8, 8), (2, 3, 1000, 1000)]:
        needs = [plan.workspace_bytes for plan in op.plans(conv_tensors(*shape), ORIN)]
        assert 0 < max(needs) <= op.workspace(largest) < 150 << 20


@pytest.mark.parametrize("name", cases.EVERY_OPERATOR)
def test_damaged_fields_and_shapes_give_errors_or_valid_plans(library, name):
    rng, refused = np.random.default_rng(0), 0
    values = np.int32([0, -1, 1, 2, 3, 7, 1024, 65535, 2**31 - 1, -(2**31)])
    case = cases.EVERY_OPERATOR[name]("float16", 1)
    op = library.create(case.op, case.attributes)
    stored = op.stored_fields()
    for _ in range(1500):
        fields, tensors = (
            {key: value.copy() for key, value in stored.items()},
            describe(op, case.inputs),
        )
        key = rng.choice(list(fields))
        fields[key].view(np.int32)[rng.integers(fields[key].size)] = rng.choice(values)
        if rng.random() < 0.2:
            fields[key] = fields[key][:-1]
        if rng.random() < 0.3:
            tensors[rng.integers(len(tensors))].dims[rng.integers(4)] = int(rng.choice(values))
        refused += 1
        with suppress(PluginError):
            plans = library.create(case.op, fields, building=False).plans(tensors, ORIN)
            assert all(plan.blocks > 0 for plan in plans)
            refused -= 1
        library.take_loaded()
    # An operator with no attributes has only the stored choice and its shapes to refuse.
    assert (500 if case.attributes else 400) < refused < 1500
